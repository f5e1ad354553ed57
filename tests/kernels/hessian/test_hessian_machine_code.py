"""The second derivatives' kernels compile for sm_80 and sm_90, into code that can be fast.

SGDHESS_FUSED_ALL_KERNELS=1 compiles every variant for both.
"""

import itertools
import os
import shutil
from pathlib import Path

import pytest
from triton_processes import run_compiled

import sgdhess_fused

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("hessian_machine_code.py")
DTYPES = ("bfloat16", "float32", "float16")
ROWS = {
    **dict.fromkeys(["gelu", "tanh-gelu", "silu"], (1024,)),
    **dict.fromkeys(["layer-norm", "rms-norm"], (768, 8192, 64, 2048, 4096)),
    **dict.fromkeys(["softmax", "log-softmax", "cross-entropy"], (32768, 64, 1024)),
}
ATTENTION = dict.fromkeys(["attention", "attention-bias", "dropout", "dropout-bias"], (32, 64, 128))
# Those nearest to their limits.
HEAVIEST = {
    90: [
        "attention,bfloat16,64",
        "dropout-bias,float16,128",
        "attention-bias,float32,128",
        "rms-norm,float32,8192",
    ],
    80: ["attention,bfloat16,64", "attention-bias,bfloat16,128", "layer-norm,float32,8192"],
}


def variants(capability):
    if os.environ.get("SGDHESS_FUSED_ALL_KERNELS") == "1":
        cases = (ROWS | ATTENTION).items()
        return [f"{c},{dtype},{w}" for c, widths in cases for w in widths for dtype in DTYPES]
    dtypes = itertools.cycle(DTYPES[:2] if capability == 90 else DTYPES[1:])
    return [f"{case},{next(dtypes)},{ROWS[case][0]}" for case in ROWS] + HEAVIEST[capability]


@pytest.mark.parametrize("capability", HEAVIEST)
def test_machine_code(capability):
    asked = [f"{capability},{variant}" for variant in variants(capability)]
    reports = run_compiled(SCRIPT, *asked)
    assert {report["variant"] for report in reports} == set(asked)
    assert [report for report in reports if report["faults"]] == []


def test_planted_faults_are_found(tmp_path):
    package = tmp_path / "sgdhess_fused"
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(sgdhess_fused.__file__).parent, package, ignore=ignored)
    edits = [
        ("attention_operators.py", '"tf32x3"', '"ieee"'),
        ("attention_operators.py", "*tensor.stride())", "*[3] * 4)"),
        ("launch.py", "min(255,", "min(24,"),
    ]
    for name, old, new in edits:
        file = package / "hessian/derivatives/fused" / name
        source = file.read_text(encoding="utf-8")
        assert source.count(old) == 1
        file.write_text(source.replace(old, new), encoding="utf-8")
    reports = run_compiled(SCRIPT, "80,attention,float32,32", PYTHONPATH=tmp_path)
    faults = {fault for report in reports for fault in report["faults"]}
    assert faults >= {"spills", "no tensor cores", "narrow loads"}
