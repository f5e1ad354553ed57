"""The GPU command: a whole rehearsal, and its parts on made-up stages and timings."""

import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).resolve().parents[2]
COMMAND = ROOT / "tools/gpu_check"


@pytest.fixture
def parts(monkeypatch):
    """The command's modules. Their plain names must not outlive the test."""
    for folder in (ROOT / "bench", COMMAND):
        monkeypatch.syspath_prepend(folder)
    names = ("machine", "running", "stages", "targets", "report")
    yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in names:
        del sys.modules[name]


@pytest.fixture
def h100(parts):
    return parts.machine.Machine("NVIDIA H100", 1, 80.0, "9.0", "2000-01-01", {"torch": "2.11"})


@pytest.fixture
def run(parts, tmp_path):
    def run_stages(*stages, seconds=60):
        deadline = time.monotonic() + seconds
        return list(parts.running.run_stages(stages, tmp_path, tmp_path / "log", deadline))

    return run_stages


def gpu_check(*arguments, **environment):
    command = [sys.executable, COMMAND, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def python(code):
    return [sys.executable, "-c", code]


def read_report(folder):
    return json.loads((folder / "report.json").read_text(encoding="utf-8"))


@pytest.mark.slow
def test_the_rehearsal(tmp_path, parts):
    done = gpu_check("--rehearse", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    report = read_report(tmp_path)
    assert tuple(stage["name"] for stage in report["stages"]) == parts.stages.NAMES
    passed = {stage["name"] for stage in report["stages"] if stage["status"] == "passed"}
    assert {"build", "native-tests", "update", "step"} <= passed
    assert report["step"]
    assert all(target["worst_case"] for target in report["targets"][:4])
    assert "no GPU was used" in (tmp_path / "report.md").read_text(encoding="utf-8")


def test_a_failed_build_is_reported_and_fails_the_command(tmp_path):
    done = gpu_check("--rehearse", "--out", tmp_path, "--stages", "native-tests", CXX="absent-c++")
    assert done.returncode == 1
    assert "cannot run absent-c++" in done.stdout
    assert [stage["status"] for stage in read_report(tmp_path)["stages"]] == ["failed", "not run"]


def test_no_gpu_is_not_taken_for_a_rehearsal(tmp_path):
    done = gpu_check("--out", tmp_path, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "finds no GPU" in done.stderr


def test_it_goes_on_past_any_stage(parts, run):
    Stage = parts.running.Stage
    results = run(
        Stage("fails", 1, python("raise SystemExit('the cause')")),
        Stage("depends", 1, python(""), after="fails"),
        Stage("lacks", 1, python(""), packages=("pytest", "absent-package")),
        Stage("refuses", 1, python("raise SystemExit('not this card')"), refusal="not this card"),
        Stage("passes", 1, python("")),
    )
    assert [(result.status.value, *result.notes) for result in results] == [
        ("failed", "the cause"),
        ("not run", "it needs the fails stage to pass"),
        ("not run", "pip install absent-package"),
        ("not run", "not this card"),
        ("passed",),
    ]


def test_a_stage_that_runs_over_keeps_what_it_measured(parts, run):
    stats = dict(median=1, min=1, max=1, iqr=0, rounds=1)
    measured = dict(name="first", extra_info={}, stats=stats)
    slow = f"""
import json, pathlib, time
try:
    time.sleep(60)
finally:
    pathlib.Path({parts.running.BENCHMARK_FILE!r}).write_text(json.dumps(dict(benchmarks=[{measured}])))
"""
    Stage = parts.running.Stage
    late, after = run(Stage("slow", 1, python(slow)), Stage("next", 18, python("")), seconds=20)
    assert (late.status.value, late.benchmarks) == ("timed out", [measured])
    assert (after.status.value, after.benchmarks) == ("passed", [])


def test_only_an_optional_library_may_be_missing(parts, run, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import sys\n"
        "class Absent:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'sklearn':\n"
        "            raise ModuleNotFoundError(f'No module named {name!r}')\n"
        "sys.meta_path.insert(0, Absent)\n"
    )
    (tmp_path / "test_optional.py").write_text("import sklearn")
    (tmp_path / "test_broken.py").write_text("import misspelt")
    environment = {"PYTHONPATH": str(COMMAND / "plugin"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    [result] = run(parts.running.Stage("tests", 1, [*parts.stages.PYTEST, "-ra"], environment))
    assert result.status.value == "failed"
    assert "pip install scikit-learn" in result.notes[0]
    assert result.notes[1].startswith("ERROR test_broken.py")


def test_it_builds_for_the_card_alone_and_requires_its_kernels(parts, h100, monkeypatch):
    monkeypatch.setattr(parts.stages, "cuda_tool", lambda name: name)
    stages = parts.stages.plan(h100)
    assert not any(stage.obstacle for stage in stages)
    assert stages[0].environment["TORCH_CUDA_ARCH_LIST"] == "9.0"
    assert stages[0].environment["SGDHESS_FUSED_REQUIRE_NATIVE"] == "cuda"


def timing(case, contender, seconds, bytes_moved=0):
    info = dict(model="gpt2", dtype="float32", case=case, contender=contender)
    info |= dict(baseline="fused-sgd", baseline_seconds=10, bytes_moved=bytes_moved)
    return dict(
        extra_info=info | dict(state_bytes=0, temporary_bytes=0), stats=dict(median=seconds)
    )


def test_targets_are_judged_by_their_worst_case(parts, h100, tmp_path):
    timings = [timing("baseline", "copy", 10, 100), timing("baseline", "clip+fused-sgd", 15)]
    for case in (*parts.targets.PLAIN_CASES, *parts.targets.NORM_CASES):
        timings += [timing(case, "native", 20 if case == "lookahead" else 12, 114)]
        timings += [timing(case, "triton", 10, 95), timing(case, "foreach", 22)]
    timings.append(timing("plain", "compiled-foreach", 11))
    result = parts.running.Result("update", parts.running.Status.PASSED, benchmarks=timings)
    summary = parts.report.write(tmp_path, h100, [result])

    report = read_report(tmp_path)
    outcomes = {"native": [], "triton": []}
    for target in report["targets"]:
        if (target["model"], target["dtype"]) == ("gpt2", "float32"):
            outcomes[target["backend"]].append(target["outcome"])
        else:
            assert target["outcome"] == "not measured"
    assert outcomes == {
        "native": ["missed", "missed", "met", "missed", "missed", "not measured"],
        "triton": ["met", "met", "met", "met", "not measured", "not measured"],
    }
    assert "| missed: 2.00, lookahead | met: 1.00, plain |" in summary
    assert "NVIDIA H100" in summary
    assert report["backends"]["faster"] == "triton"
