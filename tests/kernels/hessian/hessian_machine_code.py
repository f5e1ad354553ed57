"""Compiles the second derivatives' kernels as a launch would, and lists what is wrong with them.

Run it without TRITON_INTERPRET. Each argument is CAPABILITY,CASE,DTYPE,WIDTH, and gets a line of
JSON for each launch.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton_processes import nvidia_resources

from sgdhess_fused.hessian.derivatives import fused
from sgdhess_fused.hessian.derivatives.formula import Tangents, Wanted
from sgdhess_fused.hessian.derivatives.fused import attention, dropout, launch

# What a block may have on the cards with the least: sm_86 and sm_89 take sm_80's code.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def attend(empty, width, *, has_bias=False, dropout_p=0.0):
    tensors = [empty(2, 256, 4, width).transpose(1, 2)] * 7
    problem = attention.problem_of(tensors, empty(2, 1, 256, 256) if has_bias else None, 0.1, 0)
    if dropout_p:
        words = dropout._words(*tensors[:2])
        dropout.WITH_DROPOUT.run(tensors, problem._replace(words=words, dropout_p=dropout_p))
    else:
        attention.second_derivative(tensors[:6], problem, tensors[6], tensors[6])


def run(case, dtype, width):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    if case.startswith(("attention", "dropout")):
        attend(empty, width, has_bias="bias" in case, dropout_p=0.1 * ("dropout" in case))
        return
    x, row, column = empty(32, width), empty(width), torch.empty(32)
    start = x, Tangents(x, row, row), Wanted(True, True), x
    kernel, args = {
        "gelu": (fused.GELU, (*start, "none")),
        "tanh-gelu": (fused.GELU, (*start, "tanh")),
        "silu": (fused.SILU, start),
        "layer-norm": (fused.LAYER_NORM, (*start, row, column, column, [width])),
        "rms-norm": (fused.LAYER_NORM, (*start, row, None, column, [width])),
        "softmax": (fused.SOFTMAX, (*start, 1)),
        "log-softmax": (fused.LOG_SOFTMAX, (*start, 1)),
        "cross-entropy": (fused.CROSS_ENTROPY, (x, x, column.long(), column)),
    }[case]
    kernel.run(*args)


def facts_of(compiled, capability, dtype):
    ptx, facts = compiled.asm["ptx"], nvidia_resources(compiled)
    facts |= dict(kernel=compiled.name, shared=compiled.metadata.shared)
    is_attention = compiled.name in ("output_kernel", "query_kernel", "key_kernel")
    operand = {"float32": "tf32", "float16": "f16", "bfloat16": "bf16"}[dtype]
    products = re.findall(rf"\b(wgmma|mma)\.\S*\.f32\.{operand}\.{operand}", ptx)
    checks = {
        "spills": facts["spilled"] > 0,
        "too much shared memory": facts["shared"] > SHARED_BYTES[capability],
        "no tensor cores": is_attention and not products,
        "narrow loads": not re.search(r"ld\.global\S*\.v4\.b32|cp\.async\S* [^;]*, 0x10", ptx),
        "atomics": re.search(r"\b(atom|red)\.global", ptx) is not None,
    }
    return facts | {"products": sorted(set(products)), "faults": [n for n in checks if checks[n]]}


def inspect(variant, only=None):
    capability, case, dtype, width = variant.split(",")
    capability, reports, named = int(capability), [], launch.kernel_named
    # Triton keeps a compiler for each device, so each target poses as a device of its own.
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
        )
    )

    class Compiling(str):
        def __getitem__(self, grid):
            def compile_only(*args, **options):
                if only is None or only in self:
                    compiled = named(str(self)).warmup(*args, grid=grid, **options)
                    reports.append({"variant": variant} | facts_of(compiled, capability, dtype))

            return compile_only

    launch.kernel_named = Compiling
    try:
        run(case, getattr(torch, dtype), int(width))
    finally:
        launch.kernel_named = named
    return reports


if __name__ == "__main__":
    for variant in sys.argv[1:]:
        for report in inspect(variant):
            print(json.dumps(report), flush=True)
