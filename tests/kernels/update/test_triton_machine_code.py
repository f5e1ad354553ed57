"""The Triton kernels compile for real GPUs, into code that can be fast and exact.

SGDHESS_FUSED_ALL_KERNELS=1 compiles every variant for every target, sm_80 included.
"""

import itertools
import os
import shutil
from pathlib import Path

import pytest
from triton_processes import run_compiled

import sgdhess_fused
from sgdhess_fused.update.backends.fused import Format
from sgdhess_fused.update.plan import Sweep

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("triton_machine_code.py")
ALL_KERNELS = os.environ.get("SGDHESS_FUSED_ALL_KERNELS") == "1"
TARGETS = ["sm_80", "sm_90", "gfx942"]
FORMATS = [format.name for format in Format]
NEVER = {
    "NESTEROV": ["GRADIENT"],
    "NORMALIZED": ["SINGLE", "GRADIENT"],
    "ADAM": ["ACCUMULATE", "APPLY"],
}
STEPS = [
    f"{sweep.name},{rule}"
    for rule in ("SGD", "NESTEROV", "NORMALIZED", "ADAPTIVE", "ADAM")
    for sweep in Sweep
    if sweep.name not in NEVER.get(rule, ()) and (rule == "SGD" or sweep < Sweep.TO_ITERATE)
] + ["SINGLE,ADAM+TREND", "UPDATE,ADAM+TREND", "RECORD_STEP,SGD+TREND"]


def variants(target):
    if ALL_KERNELS:
        rounding = [step for step in STEPS if step.startswith(("SINGLE", "MEASURE", "UPDATE"))]
        pairs = [
            *itertools.product(STEPS, FORMATS),
            *itertools.product(rounding, FORMATS, ["LEAN", "INT8"]),
        ]
    else:
        # Each rule's sweeps and each format on each target, paired differently on each.
        formats = itertools.islice(itertools.cycle(FORMATS), 2 * TARGETS.index(target), None)
        heaviest = [
            ("SINGLE,ADAM+TREND", "BF16"),
            ("SINGLE,ADAM+TREND", "BF16", "LEAN"),
            ("UPDATE,NESTEROV", "F16", "LEAN"),
            ("SINGLE,ADAM+TREND", "BF16", "INT8"),
            ("UPDATE,NESTEROV", "F32", "INT8"),
            ("RECORD_STEP,SGD+TREND", "BF16", "INT8"),
        ]
        pairs = dict.fromkeys([*zip(STEPS, formats, strict=False), *heaviest])
    offsets = [f"offset,ADAM,{kind}" for kind in ("F32", "F64", "BF16", "F16,LEAN", "BF16,INT8")]
    kernels = "upload", "displacement", *offsets, *map(",".join, pairs)
    return [f"{target},{kernel}" for kernel in kernels]


@pytest.mark.parametrize(
    "target",
    [*["sm_80"] * ALL_KERNELS, "sm_90", pytest.param("gfx942", marks=pytest.mark.thorough)],
)
def test_machine_code(target):
    reports = run_compiled(SCRIPT, *variants(target))
    assert [report["variant"] for report in reports] == variants(target)
    assert [report for report in reports if report["faults"]] == []


# Edits that the interpreter cannot tell from the real thing, with the faults that they must raise.
UNALIGNED = ("kernels/update/chunk.py", "tl.multiple_of(first, 16)", "first")
RELAXED = ("kernels/update/sweep.py", 'sem="acq_rel"', 'sem="relaxed"')
APPROXIMATE = ("kernels/update/tile.py", "tl.sqrt_rn(square)", "tl.sqrt(square)")
# Triton 3.8's LLVM renamed the attribute that allow_flush_denorm sets, so plant it in the IR.
# `make_llir` in triton/backends/amd/compiler.py sets it, and `make_amdgcn` takes that IR as text.
FLUSH = (
    '"denormal-fp-math-f32"="preserve-sign"'
    if triton.__version__.startswith(("3.6.", "3.7."))
    else "denormal_fpenv(float: preservesign)"
)
FLUSHING_BACKEND = f"""
from triton.backends.amd.compiler import HIPBackend
def flushing(source, *rest, make=HIPBackend.make_amdgcn):
    return make(source.replace('"denormal-fp-math-f32"="ieee"', {FLUSH!r}), *rest)
HIPBackend.make_amdgcn = staticmethod(flushing)
"""
FLUSHED = ("update/backends/triton_launch.py", "\nTHREADS = ", f"{FLUSHING_BACKEND}THREADS = ")
CRAMPED = ("update/backends/triton_launch.py", '"maxnreg": 168', '"maxnreg": 32')
LITERAL = (
    "kernels/update/scalars.py",
    "tl.full((), 1, tl.float64) / 3",
    "tl.full((), 1 / 3, tl.float32)",
)
NARROWED = ("kernels/update/scalars.py", "=momentum_coef.to(", "=momentum_coef.to(tl.float32).to(")
SLOW_OR_RACY = {"narrow loads", "narrow stores", "unordered ticket", "inexact arithmetic"}
PLANTED = {
    "sm_90,SINGLE,ADAM,F32": ([UNALIGNED, RELAXED, APPROXIMATE], SLOW_OR_RACY),
    "gfx942,SINGLE,ADAM,F32": ([UNALIGNED, RELAXED], SLOW_OR_RACY - {"inexact arithmetic"}),
    "gfx942,APPLY,SGD,F32": ([FLUSHED], {"inexact arithmetic"}),
    "sm_80,SINGLE,SGD,F64": ([CRAMPED, NARROWED], {"spills", "fp32 scalars"}),
    "sm_80,SINGLE,ADAPTIVE,F32": ([LITERAL], {"fp32 scalars"}),
}


@pytest.mark.parametrize("variant", PLANTED)
@pytest.mark.thorough
def test_planted_faults_are_found(variant, tmp_path):
    edits, faults = PLANTED[variant]
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    package = tmp_path / "sgdhess_fused"
    shutil.copytree(Path(sgdhess_fused.__file__).parent, package, ignore=ignored)
    for name, old, new in edits:
        source = (package / name).read_text(encoding="utf-8")
        assert source.count(old) == 1
        (package / name).write_text(source.replace(old, new), encoding="utf-8")
    # A cache of its own, since Triton's key does not cover every edit.
    [report] = run_compiled(
        SCRIPT, variant, PYTHONPATH=tmp_path, TRITON_CACHE_DIR=tmp_path / "cache"
    )
    assert faults <= set(report["faults"])
