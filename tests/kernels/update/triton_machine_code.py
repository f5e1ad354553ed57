"""Compiles Triton kernels as a launch would, and lists what is wrong with their machine code.

Run it without TRITON_INTERPRET. Each argument is TARGET,SWEEP,RULE,FORMAT[,STATE],
TARGET,offset,RULE,FORMAT[,STATE], TARGET,upload or TARGET,displacement, and gets one line of JSON.
"""

import json
import math
import re
import sys

import torch
from triton.backends.compiler import GPUTarget
from triton_processes import nvidia_resources

from sgdhess_fused.update.backends import triton_launch
from sgdhess_fused.update.backends.fused import Format
from sgdhess_fused.update.plan import Sweep
from sgdhess_fused.update.rule import RuleKernel, real_dtype

STATES = {"LEAN": torch.bfloat16, "INT8": torch.int8}
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def wide_accesses(sweep, rule, format, lean):
    """How many 128-bit loads and stores a thread needs for one tile."""
    real = 2  # a thread takes 32 bytes of momentum
    half = format not in ("F32", "F64")
    weight = 1 if half else real
    grad = 1 if format in ("BF16", "F16") else real
    position = 2 * weight if half else weight  # with the compensation
    moment = real if not lean else 0 if format == "F64" or lean == "INT8" else 1
    state = moment * (1 + (rule in ("NESTEROV", "ADAM", "ADAM+TREND")) + rule.endswith("+TREND"))
    if sweep == "GRADIENT":
        return 2 * grad, 0
    if sweep in ("TO_ITERATE", "offset"):
        return position + state, position
    if sweep == "RECORD_STEP":
        return position + grad, position + state
    if sweep == "MEASURE":
        return 2 * grad + state + (0 if rule == "ADAM" else weight), 0
    return position + state + (0 if sweep == "APPLY" else 2 * grad), position + state


def nvidia_facts(compiled):
    ptx = compiled.asm["ptx"]
    return nvidia_resources(compiled) | dict(
        loads=len(re.findall(r"ld\.global\.(v4\.b32|v2\.b64)", ptx)),
        stores=len(re.findall(r"st\.global\.(v4\.b32|v2\.b64)", ptx)),
        inexact=re.search(r"\.(approx|full|ftz)\S*\.f32|fma\.rn\.f32", ptx) is not None,
        ordered=re.search(r"atom\.global\.gpu\.acq_rel\.add", ptx) is not None,
    )


def amd_facts(compiled):
    code = compiled.asm["amdgcn"]
    walk = code.partition("_atomic_add")[0]  # what follows has wide accesses to the device scalars
    return dict(
        loads=len(re.findall(r"(buffer|global)_load_dwordx4", walk)),
        stores=len(re.findall(r"(buffer|global)_store_dwordx4", walk)),
        registers=int(re.search(r"\.vgpr_count:\s+(\d+)", code)[1]),
        spilled=int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", code)[1]),
        inexact=".amdhsa_float_denorm_mode_32 3" not in code,
        ordered=re.search(r"buffer_wbl2.*_atomic_add.*buffer_inv", code, re.DOTALL) is not None,
    )


def was_rounded_to_fp32(literal):
    """Its digits fill an fp32's 24 bits, or nearly, and stop there."""
    fraction, _ = math.frexp(literal)
    return (fraction * 2**24).is_integer() and not (fraction * 2**12).is_integer()


def inspect(target, sweep, rule=None, format=None, lean=None):
    if sweep == "upload":
        kernel, (loads, stores) = triton_launch.upload(), (0, 0)
    elif sweep == "displacement":
        kernel, (loads, stores) = triton_launch.displacement(torch.float32, torch.float32), (4, 2)
    elif sweep == "offset":
        dtype = Format[format].value[0]
        kernel = triton_launch.offset(dtype, STATES.get(lean) or real_dtype(dtype))
        loads, stores = wide_accesses(sweep, rule, format, lean)
    else:
        has_extra = rule == "NESTEROV" or rule.endswith("+TREND")
        code = RuleKernel.SGD if rule == "NESTEROV" else RuleKernel[rule.removesuffix("+TREND")]
        kernel = triton_launch.sweep(
            Sweep[sweep], code, Format[format], has_extra, STATES.get(lean)
        )
        loads, stores = wide_accesses(sweep, rule, format, lean)
    compiled = kernel.compile(TARGETS[target])
    facts = amd_facts(compiled) if target == "gfx942" else nvidia_facts(compiled)

    source = compiled.asm["ttir"]
    # The one fp32 value that may become an fp64 scalar is a tensor lr, straight from its load.
    widened = re.findall(r"arith\.extf (%\S+) : f32 to f64", source)
    rounded = any(not re.search(rf"{name} = tt\.load", source) for name in widened)
    literals = re.findall(r"arith\.constant (?:dense<)?(-?\d[^ >]*)>? : \S*f64", source)
    rounded |= any(was_rounded_to_fp32(float(text)) for text in literals if "x" not in text)
    checks = {
        "narrow loads": facts["loads"] < loads,
        "narrow stores": facts["stores"] < stores,
        "spills": facts["spilled"] > 0,
        "inexact arithmetic": facts["inexact"],
        "fp32 scalars": rounded or (format == "F64" and not lean and "arith.truncf" in source),
        "unordered ticket": sweep in Sweep.__members__ and not facts["ordered"],
    }
    return facts | {"faults": [name for name, failed in checks.items() if failed]}


if __name__ == "__main__":
    for variant in sys.argv[1:]:
        print(json.dumps({"variant": variant} | inspect(*variant.split(","))), flush=True)
