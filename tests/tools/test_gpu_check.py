"""The GPU command: a whole rehearsal, and its parts on made-up stages and timings."""

import importlib
import itertools
import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import contenders
import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
COMMAND = ROOT / "tools/gpu_check"


@pytest.fixture
def parts(monkeypatch):
    """The command's modules. Their plain names must not outlive the test."""
    for folder in (ROOT / "bench", COMMAND):
        monkeypatch.syspath_prepend(folder)
    names = ("machine", "running", "stages", "targets", "step_targets", "report")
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
    # The suite runs these stages' tests anyway, and the two step stages differ only in their tasks.
    repeats = {*parts.stages.OWN_STAGE, "more-steps"}
    names = [name for name in parts.stages.NAMES if name not in repeats]
    options = "--out", tmp_path, "--minutes=30", "--stages", *names
    done = gpu_check("--rehearse", *options, OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stdout + done.stderr
    report = read_report(tmp_path)
    assert [stage["name"] for stage in report["stages"]] == names
    passed = {stage["name"] for stage in report["stages"] if stage["status"] == "passed"}
    only_on_a_gpu = {"other-tests", "memcheck", "racecheck", "compiled-step", "compiled"}
    only_on_a_gpu.add("attention")
    assert passed == set(names) - only_on_a_gpu

    first = [(row["way"], row["precision"], row["backend"]) for row in report["step"][:4]]
    ways = {"sgd": "torch", "correct": "native", "quarter": "native", "lookahead": "native"}
    assert first == [(way, "bfloat16", backend) for way, backend in ways.items()]
    [profile] = report["profile"]
    assert profile["total"]["exact"]["launches"] > 2 * profile["total"]["plain"]["launches"] > 0
    unmeasured = [t["rival"] for t in report["targets"] if t["outcome"] == "not measured"]
    assert unmeasured == ["compiled-foreach"]
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "no GPU was used" in text
    assert f"| `{profile['kernels'][0]['name']}` |" in text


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
        Stage("skips", 1, python("print('2 skipped, 1 deselected in 0.1s')")),
        Stage("is-long", 100, python("")),
        Stage("passes", 1, python("print('1 passed, 2 skipped in 0.1s')")),
    )
    assert [(result.status.value, *result.notes) for result in results] == [
        ("failed", "the cause"),
        ("not run", "it needs the fails stage to pass"),
        ("not run", "pip install absent-package"),
        ("not run", "not this card"),
        ("not run", "2 skipped, 1 deselected in 0.1s"),
        ("not run", "it needs about 100 s. Raise --minutes, or run --stages is-long"),
        ("passed", "1 passed, 2 skipped in 0.1s"),
    ]


def test_no_stage_is_cut_short_for_a_later_one(parts, run):
    Stage = parts.running.Stage
    slow = python("import time; time.sleep(1)")
    results = run(Stage("first", 10, slow), Stage("long", 10_000, python("")), seconds=30)
    assert [result.status.value for result in results] == ["passed", "not run"]


def test_bytecode_is_kept_where_torch_has_none(parts, tmp_path, monkeypatch):
    prepare = runpy.run_path(str(COMMAND / "__main__.py"))["prepare_environment"]
    monkeypatch.setattr(os, "environ", {"PYTHONDONTWRITEBYTECODE": "1"})
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch.py"))
    prepare(tmp_path)
    (tmp_path / "library.py").touch()
    subprocess.run(python("import library"), env=os.environ, check=True)
    assert list((tmp_path / ".bytecode").rglob("library.*.pyc"))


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
    late, after = run(Stage("slow", 1, python(slow)), Stage("next", 18, python("")), seconds=30)
    assert (late.status.value, late.benchmarks) == ("timed out", [measured])
    assert (after.status.value, after.benchmarks) == ("passed", [])


def test_an_interrupt_in_a_first_round_spares_the_earlier_benchmarks(
    parts, run, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # as the command does
    (tmp_path / "test_cut_short.py").write_text(
        "def interrupt():\n"
        "    raise KeyboardInterrupt\n"
        "def test_first(benchmark):\n"
        "    benchmark.pedantic(int)\n"
        "def test_second(benchmark):\n"
        "    benchmark.pedantic(interrupt)\n"
    )
    saving = f"--benchmark-json={parts.running.BENCHMARK_FILE}"
    command = [sys.executable, "-m", "pytest", "-p", "conftest", saving]
    [result] = run(parts.running.Stage("cut", 30, command, {"PYTHONPATH": str(ROOT / "bench")}))
    assert [benchmark["name"] for benchmark in result.benchmarks] == ["test_first"]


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
    stages = parts.stages.plan(h100, ROOT)
    assert not any(stage.obstacle for stage in stages)
    assert stages[0].environment["TORCH_CUDA_ARCH_LIST"] == "9.0"
    assert stages[0].environment["SGDHESS_FUSED_REQUIRE_NATIVE"] == "cuda"


@pytest.mark.slow
def test_every_gpu_test_is_in_a_stage(parts, h100):
    command = [sys.executable, "-m", "pytest", "tests", "-m", "gpu", "--collect-only", "-q"]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    files = {line.partition("::")[0] for line in lines if "::" in line}
    assert len(files) > 10
    assert files <= {word for stage in parts.stages.plan(h100, ROOT) for word in stage.command}


TORCHS = ("fused-sgd", "clip+fused-sgd", "fused-adamw", "clip+fused-adamw")


def timings(parts, dtype, rate_of):
    """The benchmark's results if each contender moved its bytes at `rate_of(case, name)`."""
    params = [torch.ones(8, dtype=getattr(torch, dtype), requires_grad=True)]
    updates = {
        ("baseline", "copy"): contenders.copy(params),
        **{("baseline", name): contenders.torchs(name, params) for name in TORCHS},
    }
    for name, backend in itertools.product(
        (*parts.targets.CASES, *parts.targets.CLIPPED_ADAM.values()), ("native", "triton")
    ):
        updates[name, backend] = contenders.ours(contenders.CASES[name], "auto", params, params)
    for rival in ("eager-foreach", "compiled-foreach"):
        for name in parts.targets.RIVALS[rival]:
            case = contenders.CASES[name]
            updates[name, rival] = contenders.foreach(
                case, params, params, rival != "eager-foreach"
            )

    seconds = {key: update.bytes_per_element / rate_of(*key) for key, update in updates.items()}
    for (case, contender), update in updates.items():
        baseline = contenders.CASES[case].baseline if case != "baseline" else "fused-sgd"
        info = dict(model="gpt2", dtype=dtype, case=case, contender=contender, baseline=baseline)
        info |= dict(baseline_seconds=seconds["baseline", baseline], state_bytes=0)
        info |= dict(bytes_moved=update.bytes_per_element, temporary_bytes=0, host_seconds=8)
        yield dict(extra_info=info, stats=dict(median=seconds[case, contender]))


def outcomes(parts, machine, folder, benchmarks, dtype):
    result = parts.running.Result("update", parts.running.Status.PASSED, benchmarks=benchmarks)
    parts.report.write(folder, machine, [result])
    found = {"native": {}, "triton": {}}
    for target in read_report(folder)["targets"]:
        if (target["model"], target["dtype"]) == ("gpt2", dtype):
            found[target["backend"]][target["rival"]] = target["outcome"]
        else:
            assert target["outcome"] == "not measured"
    return found


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_target_is_ruled_out_or_granted_by_its_byte_count(parts, h100, tmp_path, dtype):
    """Native moves its bytes no faster than the rivals do, and Triton a fifth slower."""
    benchmarks = list(timings(parts, dtype, lambda _, name: 0.8 if name == "triton" else 1))
    assert outcomes(parts, h100, tmp_path, benchmarks, dtype) == {
        "native": dict.fromkeys(parts.targets.RIVALS, "met"),
        "triton": dict.fromkeys(parts.targets.RIVALS, "missed"),
    }
    assert read_report(tmp_path)["backends"]["faster"] == "native"


def test_targets_are_judged_by_their_worst_case(parts, h100, tmp_path):
    slow, unmeasured = ("lookahead", "native"), ("normalized", "triton")
    benchmarks = [
        timing
        for timing in timings(parts, "bfloat16", lambda *key: 0.5 if key == slow else 1)
        if (timing["extra_info"]["case"], timing["extra_info"]["contender"]) != unmeasured
    ]
    found = outcomes(parts, h100, tmp_path, benchmarks, "bfloat16")
    assert {rival for rival, outcome in found["native"].items() if outcome != "met"} == {
        "copy",
        "fused-sgd",
    }
    assert found["triton"]["clip+fused-sgd"] == "not measured"
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    # 18 bytes against 10, at half the rate.
    assert "| fused-sgd | gpt2 bfloat16 | missed: 3.60 (at most 2.00), lookahead | met: " in text
    assert "NVIDIA H100" in text
    assert read_report(tmp_path)["backends"]["faster"] == "triton"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_clipped_adam_step_is_judged(parts, h100, tmp_path, dtype):
    """It moves 8 words to torch's 10. The host takes the time of 8 bytes."""
    benchmarks = list(timings(parts, dtype, lambda _, name: 0.8 if name == "triton" else 1.1))
    outcomes(parts, h100, tmp_path, benchmarks, dtype)
    verdicts = read_report(tmp_path)["adam_targets"]
    assert verdicts[0]["ratio"] == pytest.approx(0.8)
    host = "met" if dtype == "float32" else "missed"
    assert [v["outcome"] for v in verdicts] == ["met", "met", host, "missed", "missed", "met"]


def test_the_hessian_pass_is_judged(parts, h100, tmp_path):
    def step(way, ratio):
        info = dict(task="gpt2", precision="bfloat16", way=way, backend="native", time_ratio=ratio)
        return info | dict(peak_bytes=1, sgd_peak_bytes=1)

    infos = [step("correct", 3.2), step("eighth", 1.4)]
    infos += [dict(attention="fast", time_ratio=0.19), dict(attention="slow", time_ratio=0.21)]
    benchmarks = [dict(extra_info=info, stats=dict(median=1, rounds=1)) for info in infos]
    result = parts.running.Result("step", parts.running.Status.PASSED, 1, [], benchmarks)
    text = parts.report.write(tmp_path, h100, [result])
    outcomes = [verdict["outcome"] for verdict in read_report(tmp_path)["hessian_targets"]]
    assert outcomes == ["met", "not measured", "missed", "not measured", "met", "missed"]
    assert "| eighth on gpt2, to a plain step | 1.40 | 1.30 | missed |" in text
