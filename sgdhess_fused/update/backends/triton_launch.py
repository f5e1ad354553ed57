"""Compiles the Triton kernels and binds them to a device.

Signatures are written out, not inferred from a first call's arguments. So no value, count or
address can cause a recompile, and a launch skips Triton's dispatch.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from sgdhess_fused.kernels.hessian.displacement import displacement_kernel
from sgdhess_fused.kernels.update.sweep import sweep_kernel
from sgdhess_fused.kernels.update.upload import upload_kernel
from sgdhess_fused.update.backends.fused import Sweep
from sgdhess_fused.update.backends.table import Format
from sgdhess_fused.update.rule import RuleKernel

Launcher = Callable[..., None]

INTERPRETED = not isinstance(sweep_kernel, triton.JITFunction)
THREADS = 128
# Weights, gradients and arithmetic. kernels/update/tile.py holds bfloat16 as uint16.
TYPES = {
    Format.F32: (tl.float32, tl.float32, tl.float32),
    Format.F64: (tl.float64, tl.float64, tl.float64),
    Format.BF16: (tl.uint16, tl.uint16, tl.float32),
    Format.F16: (tl.float16, tl.float16, tl.float32),
    Format.BF16_F32: (tl.uint16, tl.float32, tl.float32),
    Format.F16_F32: (tl.float16, tl.float32, tl.float32),
}


class Sizes(NamedTuple):
    tile_bytes: int  # of momentum
    page_words: int


# 8 elements a thread make 128 bits of 16-bit weights. Kernel arguments may take up to 4 KiB.
GPU_SIZES = Sizes(tile_bytes=32 * THREADS, page_words=256)
# The interpreter pays by the operation, not by the element.
SIZES = Sizes(tile_bytes=16384, page_words=32) if INTERPRETED else GPU_SIZES


class Kernel(NamedTuple):
    function: Any
    argument_types: tuple[Any, ...]
    constants: tuple[Any, ...] = ()

    def compile(self, target: Any) -> Any:
        names = self.function.arg_names
        types = (*self.argument_types, *["constexpr"] * len(self.constants))
        constants = dict(zip(names[len(self.argument_types) :], self.constants, strict=True))
        source = ASTSource(self.function, dict(zip(names, types, strict=True)), constants)
        options = {
            "num_warps": THREADS // target.warp_size,
            # Room for three programs on a multiprocessor. Without a cap, ptxas spills by choice.
            "maxnreg": 168,
            # Fused multiply-adds could differ between the aligned walk and the other one.
            "enable_fp_fusion": False,
            "enable_reflect_ftz": False,  # keep subnormals
        }
        return triton.compile(source, target=target, options=options)

    def launcher(self, device: torch.device, programs: int) -> Launcher:
        """Compile and load now. Call the result with `stream=`, while `device` is current."""
        constants = self.constants
        if INTERPRETED:
            return functools.partial(_interpret, self.function[(programs,)], constants)
        with torch.cuda.device(device):
            launch = _compiled(self, device)[programs, 1, 1]
        return lambda *arguments, stream: launch(*arguments, *constants, stream=stream)


def sweep(
    sweep: Sweep, rule: RuleKernel, format: Format, nesterov: bool, rounds_state: bool
) -> Kernel:
    weight, grad, real = TYPES[format]
    state = tl.uint16 if rounds_state else real
    if sweep is Sweep.GRADIENT:  # it reads nothing else
        nesterov, weight, state = False, grad, real
    tile = SIZES.tile_bytes * 8 // real.primitive_bitwidth
    types = ("*i64", "*fp64", "*fp64", "*fp64", "i32", "i32", "i32", "i32")
    constants = int(sweep), int(rule), nesterov, weight, grad, real, state, tile
    return Kernel(sweep_kernel, types, constants)


def displacement(dtype: torch.dtype, state_dtype: torch.dtype) -> Kernel:
    real = tl.float64 if dtype == torch.float64 else tl.float32
    state = tl.uint16 if state_dtype == torch.bfloat16 else real
    constants = real, state, SIZES.tile_bytes // dtype.itemsize
    return Kernel(displacement_kernel, ("*i64", "*fp64", "i32"), constants)


def upload() -> Kernel:
    return Kernel(upload_kernel, ("*i64", "i32", ("i64",) * SIZES.page_words))


@functools.cache
def _compiled(kernel: Kernel, device: torch.device) -> Any:
    """One a device, because a compiled kernel stays with the device that first loads it."""
    return kernel.compile(triton.runtime.driver.active.get_current_target())


def _interpret(run: Launcher, constants: tuple[Any, ...], *arguments: Any, stream: int) -> None:
    import numpy  # the interpreter's dependency, not ours
    from triton.runtime.interpreter import TensorHandle

    def word(value: int) -> tl.tensor:
        """Left to itself, the interpreter gives integers from 2³¹ to 2³² too few bytes."""
        return tl.tensor(TensorHandle(numpy.array([value], numpy.int64), tl.int64), tl.int64)

    typed = [tuple(map(word, each)) if isinstance(each, tuple) else each for each in arguments]
    with numpy.errstate(all="ignore"):  # a GPU overflows without a word too
        run(*typed, *constants)
