"""tools/gpu_check: a rehearsal, the plan for an H100, and real pytest runs on made-up tests."""

import asyncio
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
TOOL = ROOT / "tools/gpu_check"
TEST_STAGES = ("other-tests", "native-tests", "trainers", "nccl")


@pytest.fixture
def tool(monkeypatch):
    """The tool's modules. Their plain names must not outlive the test."""
    monkeypatch.syspath_prepend(TOOL)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # as the tool does
    names = ("targets", "stages", "running", "report")
    modules = {name: importlib.import_module(name) for name in names}
    yield SimpleNamespace(**modules, main=SimpleNamespace(**runpy.run_path(TOOL / "__main__.py")))
    for name in names:
        del sys.modules[name]


@pytest.fixture
def h100(tool, monkeypatch):
    """The plan for an H100 with 16 cores and the CUDA toolkit."""
    # It stands in for _CudaDeviceProperties, of torch/csrc/cuda/Module.cpp.
    card = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, total_memory=81559 * 2**20)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "get_device_properties", lambda index: card)
        patch.setattr(torch.version, "hip", None)
        patch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
        patch.setattr(shutil, "which", lambda name, path=None: name)
        return tool.stages.plan(tool.main.find_card())


@pytest.fixture
def run(tool, tmp_path):
    """Runs each stage, or list of stages, in `tmp_path`, and returns the results by name."""

    async def run_all(groups, seconds):
        groups = [group if isinstance(group, list) else [group] for group in groups]
        results = tool.running.run_all(
            groups, tmp_path, tmp_path / "log", time.monotonic() + seconds
        )
        return {result.name: result async for result in results}

    # As the tool does: in a shell's background job, the stages would inherit an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *groups, seconds=200: asyncio.run(run_all(groups, seconds))
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def script(tool):
    def stage(name, code, seconds=10, **options):
        return tool.stages.Stage(name, seconds, [sys.executable, "-c", code], **options)

    return stage


@pytest.fixture
def benchmarks(tool, tmp_path):
    """A stage that runs the given tests under bench/conftest.py."""

    def stage(name, source):
        (tmp_path / f"test_{name}.py").write_text(source)
        reports = f"--junitxml={name}.xml", f"--benchmark-json={name}.json"
        plugins = "-ppytest_benchmark.plugin", "-pconftest"
        environment = {"PYTHONPATH": str(ROOT / "bench"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [*tool.stages.PYTEST, *plugins, *reports, f"test_{name}.py"]
        return tool.stages.Stage(name, 10, command, environment=environment)

    return stage


def by_name(groups):
    return {stage.name: stage for group in groups for stage in group}


def statuses(results):
    return {name: result.status for name, result in results.items()}


def gpu_check(*arguments, **environment):
    command = [sys.executable, TOOL, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def read_report(folder):
    return json.loads((folder / "report.json").read_text(encoding="utf-8"))


@pytest.mark.slow
@pytest.mark.thorough
def test_a_rehearsal(tmp_path):
    names = ["update", "step", "profile", "memcheck"]
    done = gpu_check("--rehearse", "--out", tmp_path, "--minutes=30", "--stages", *names)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"report.md", "report.json", "stages.log"}
    report = read_report(tmp_path)
    passed = [stage["name"] for stage in report["stages"] if stage["status"] == "passed"]
    assert passed == ["build", "update", "step", "profile"]

    timed = {(row["case"], row["contender"], row["baseline"]) for row in report["update"]}
    assert ("clipped-adam", "native", "clip+fused-adamw") in timed
    first = [(row["way"], row["precision"], row["backend"]) for row in report["step"][:2]]
    assert first == [("sgd", "bfloat16", "torch"), ("correct", "bfloat16", "native")]
    assert {target["outcome"] for target in report["targets"]} == {"not measured"}
    [profile] = report["profile"]
    assert profile["kernels"][0]["name"] in (tmp_path / "report.md").read_text(encoding="utf-8")


def test_a_failed_build_is_reported_and_fails_the_command(tmp_path):
    done = gpu_check("--rehearse", "--out", tmp_path, "--stages", "native-parity", CXX="absent-c++")
    assert done.returncode == 1
    assert "absent-c++" in done.stdout
    assert [stage["status"] for stage in read_report(tmp_path)["stages"]] == ["failed", "not run"]


def test_the_command_fails_if_no_stage_ran(tmp_path):
    assert gpu_check("--rehearse", "--out", tmp_path, "--minutes=0.01").returncode == 1
    assert {stage["status"] for stage in read_report(tmp_path)["stages"]} == {"not run"}


def test_no_gpu_is_not_taken_for_a_rehearsal(tmp_path):
    done = gpu_check("--out", tmp_path, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "--rehearse" in done.stderr
    assert not any(tmp_path.iterdir())


def test_bytecode_is_kept_where_torch_has_none(tool, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PYTHONDONTWRITEBYTECODE": "1"})
    monkeypatch.setattr(torch.__spec__, "cached", str(tmp_path / "absent.pyc"))
    tool.main.prepare(tmp_path)
    (tmp_path / "library.py").touch()
    subprocess.run([sys.executable, "-c", "import library"], env=os.environ, check=True)
    assert list((tmp_path / ".bytecode").rglob("library.*.pyc"))


def test_the_first_five_minutes_survive_one_overrun(tool, h100):
    first = h100[:4]
    assert {"update", "step", "triton-parity", "native-parity"} <= by_name(first).keys()
    estimates = [max(stage.seconds for stage in group) for group in first]
    overrun = (tool.running.OVERRUN - 1) * max(estimates) + tool.running.GRACE_SECONDS
    assert sum(estimates) + overrun <= 300


def test_nothing_runs_beside_a_timing(h100):
    timings = [g for g in h100 if any("--benchmark-json" in " ".join(s.command) for s in g)]
    assert {len(group) for group in timings} == {1}


def test_it_builds_for_the_card_alone_and_requires_its_kernels(h100):
    stages = by_name(h100)
    assert not any(stage.obstacle for stage in stages.values())
    assert stages["build"].environment["TORCH_CUDA_ARCH_LIST"] == "9.0"
    assert stages["build"].environment["SGDHESS_FUSED_REQUIRE_NATIVE"] == "cuda"


def test_a_chosen_stage_brings_those_that_it_needs(tool, h100):
    assert list(by_name(tool.stages.choose(h100, ["step"]))) == ["build", "step"]
    assert list(by_name(tool.stages.choose(h100, ["nccl"]))) == ["build", "collect", "nccl"]


@pytest.mark.slow
def test_each_gpu_test_runs_in_one_stage_or_is_named(h100, run, tmp_path, monkeypatch):
    """It runs the H100's own commands, on tests with every mix of markers."""
    files = {
        "conftest.py": "collect_ignore = ['test_hidden.py']",
        "test_hidden.py": "import pytest\n@pytest.mark.gpu\ndef test_hidden(): pass",
        "test_optional.py": "import absent_library",
        "test_broken.py": "import json.misspelt",
        "test_mixes.py": """
import pytest
def either(name, marker):
    return pytest.mark.parametrize(name, [0, pytest.param(1, marks=getattr(pytest.mark, marker))])
@either("a", "gpu")
@either("b", "trainer")
@either("c", "distributed")
@pytest.mark.parametrize("backend", ["native", "triton"])
def test_mix(a, b, c, backend):
    with open("ran", "a") as file:
        print(f"{a}{b}{c}{backend}", file=file)
""",
    }
    (tmp_path / "tests").mkdir()
    for name, source in files.items():
        (tmp_path / "tests" / name).write_text(source)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(TOOL / "plugin"))
    stages = [by_name(h100)[name] for name in ("collect", *TEST_STAGES)]
    for stage in stages:
        stage.command = ["-n2" if word == "-n8" else word for word in stage.command]
        stage.needs_build = False
    results = run(*stages, seconds=1000)

    assert statuses(results) == {"collect": "failed"} | dict.fromkeys(TEST_STAGES, "passed")
    broken, optional = results["collect"].notes
    assert "test_broken" in broken
    assert "test_optional" in optional and "absent_library" in optional
    mixes = [f"1{b}{c}{name}" for b in "01" for c in "01" for name in ("native", "triton")]
    assert sorted((tmp_path / "ran").read_text().split()) == mixes
    assert sum(results[name].tests["passed"] for name in TEST_STAGES) == len(mixes) + 1


def test_it_goes_on_past_any_stage(run, script, tmp_path):
    results = run(
        script("build", "raise SystemExit('the cause')"),
        script("depends", "", needs_build=True),
        script("lacks", "", obstacle="pip install something"),
        script("long", "", seconds=10_000),
        script("crashes", "import os; os.kill(os.getpid(), 9)"),
        script("last", "print('the output')"),
    )
    assert list(statuses(results).values()) == ["failed", *["not run"] * 3, "failed", "passed"]
    assert "the cause" in results["build"].notes
    assert all(result.notes for name, result in results.items() if name != "last")
    assert "\nthe output\n" in (tmp_path / "log").read_text()


def test_a_group_runs_side_by_side_and_ends_before_the_next_starts(run, script):
    meet = "import os, time\nopen('{}', 'w')\nwhile not os.path.exists('{}'): time.sleep(0.01)\n"
    late = "time.sleep(0.3); open('done', 'w')"
    group = [script("build", meet.format(1, 2) + late), script("other", meet.format(2, 1))]
    results = run(group, script("next", "open('done')", needs_build=True))
    assert set(statuses(results).values()) == {"passed"}


def test_a_stage_that_ignores_the_interrupt_is_killed_with_its_children(
    tool, run, tmp_path, monkeypatch
):
    monkeypatch.setattr(tool.running, "GRACE_SECONDS", 0.1)
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    command = ["sh", "-c", "trap '' INT; sleep 100 > pipe & wait"]
    assert run(tool.stages.Stage("hangs", 0.1, command), seconds=1)["hangs"].status == "timed out"
    # A process that has been killed closes its end of the pipe. One that lives would block this.
    assert select.select([pipe], [], [], 60)[0] and os.read(pipe, 1) == b""
    os.close(pipe)


@pytest.mark.slow
def test_failures_and_skips_are_named_and_their_timings_dropped(run, benchmarks):
    skips = "import pytest\ndef test_skips(): pytest.skip('no such card')\n"
    mixed = """
def test_right(benchmark): benchmark.pedantic(int)
def test_wrong(benchmark):
    benchmark.pedantic(int)
    assert False, 'a wrong result'
"""
    results = run(benchmarks("mixed", skips + mixed), benchmarks("skipped", skips))
    assert statuses(results) == {"mixed": "failed", "skipped": "not run"}
    assert results["mixed"].tests == {"passed": 1, "failure": 1, "skipped": 1}
    failure, skip = results["mixed"].notes
    assert "test_wrong" in failure and "a wrong result" in failure
    assert "test_skips" in skip and "no such card" in skip
    assert [benchmark["name"] for benchmark in results["mixed"].benchmarks] == ["test_right"]


@pytest.mark.slow
def test_a_benchmark_that_times_out_keeps_what_it_measured(run, benchmarks, tmp_path, monkeypatch):
    source = """
import time
def hang():
    open("hanging", "w").close()
    time.sleep(600)
def test_first(benchmark): benchmark.pedantic(int)
def test_second(benchmark): benchmark.pedantic(hang)
"""
    wait_for = asyncio.wait_for

    async def once_it_hangs(awaitable, seconds):
        """The limit runs out during the second benchmark's first round, on any machine."""
        monkeypatch.setattr(asyncio, "wait_for", wait_for)
        ended = asyncio.ensure_future(awaitable)
        while not (ended.done() or (tmp_path / "hanging").exists()):
            await asyncio.sleep(0.05)
        return await wait_for(ended, 0.1)

    monkeypatch.setattr(asyncio, "wait_for", once_it_hangs)
    [result] = run(benchmarks("slow", source)).values()
    assert (result.status, result.tests) == ("timed out", {"passed": 1})
    assert [benchmark["name"] for benchmark in result.benchmarks] == ["test_first"]


def update(model, dtype, case, contender, seconds, bytes_moved):
    """A result of bench/test_update.py. Each of torch's optimizers moves 10 bytes in 10 seconds."""
    from contenders import CASES

    baseline = CASES[case].baseline if case in CASES else "fused-sgd"
    info = dict(model=model, dtype=dtype, case=case, contender=contender, baseline=baseline)
    info |= dict(baseline_seconds=10, host_seconds=1, bytes_moved=bytes_moved)
    return dict(
        extra_info=info | dict(state_bytes=0, temporary_bytes=0, parameter_bytes=0),
        stats=dict(median=seconds),
    )


def step(task, mode, ratio):
    """A result of bench/test_step.py."""
    info = dict(task=task, precision="bfloat16", way=mode, backend="native", time_ratio=ratio)
    info |= dict(peak_bytes=1, sgd_peak_bytes=1)
    return dict(extra_info=info, stats=dict(median=1, rounds=1))


def attention(case, dtype, ratio, chosen):
    """A result of bench/test_attention_derivative.py."""
    info = dict(attention=case, dtype=dtype, time_ratio=ratio, chosen=chosen)
    return dict(extra_info=info, stats=dict(median=1))


@pytest.fixture
def report(tool, tmp_path):
    def write(*benchmarks):
        result = tool.running.Result("timings", "passed", benchmarks=list(benchmarks))
        tool.report.write(tmp_path, {"gpu": "NVIDIA H100"}, [result])
        return read_report(tmp_path)

    return write


def outcomes(report, *words):
    return [t["outcome"] for t in report["targets"] if all(w in t["time_of"] for w in words)]


@pytest.mark.parametrize(
    ("seconds", "to_torch", "to_a_copy"),
    [
        (8.4, "met", "met"),
        (8.6, "missed", "met"),
        (9, "missed", "missed"),
        (None, *["not measured"] * 2),
    ],
)
def test_the_clipped_adam_step_is_judged_by_its_worst_case(report, seconds, to_torch, to_a_copy):
    timings = []
    for model in ("gpt2", "gpt-1b"):
        for dtype, case in (("float32", "clipped-adam"), ("bfloat16", "lean-adam")):
            ours = seconds if (model, dtype) == ("gpt-1b", "bfloat16") else 8
            timings += [update(model, dtype, "baseline", "copy", 2, 2)]
            timings += [update(model, dtype, case, "native", ours, 8)] if ours else []
    found = report(*timings)
    assert outcomes(found, "clipped Adam, native")[:2] == [to_torch, to_a_copy]
    assert set(outcomes(found, "triton")) == {"not measured"}


def test_the_step_and_attention_are_judged(report):
    found = report(
        step("gpt2", "correct", 3.29),
        step("gpt2-batch16", "correct", 3.31),
        step("gpt2", "eighth", 1.31),
        attention("small", "bfloat16", 0.19, "kernels"),
        attention("large", "bfloat16", 0.21, "formula"),
        attention("small", "float32", 1.5, "kernels"),
        attention("large", "float32", 1.5, "formula"),
    )
    assert outcomes(found, "exact step") == ["met", "missed"]
    assert outcomes(found, "eighth") == ["missed", "not measured"]
    assert outcomes(found, "attention") == ["met", "missed"]
    assert [row["chosen_is_faster"] for row in found["attention"]] == [True, False, False, True]


def planned(stage, module):
    """The cases that a benchmark would run, from its own pytest_generate_tests."""
    options = dict(word[2:].split("=") for word in stage.command if word.startswith("--"))
    lists = []
    # It stands in for pytest.Metafunc, of _pytest/python.py.
    metafunc = SimpleNamespace(
        config=SimpleNamespace(getoption=options.get),
        parametrize=lambda names, values, **_: lists.append(values),
    )
    runpy.run_path(ROOT / "bench" / module)["pytest_generate_tests"](metafunc)
    return [(first, second) for first in lists[0] for second in lists[1]]


def test_the_plan_measures_every_target(h100, report):
    """Native moves its bytes as fast as its rivals, and Triton a fifth slower."""
    stages, timings = by_name(h100), [attention("small", "bfloat16", 0.1, "kernels")]
    costs = {"native": (8, 8), "triton": (10, 8)}
    for name in ("update", "step", "more-updates", "more-steps", "compiled"):
        if "step" in name:
            timings += [step(*case, 1) for case in planned(stages[name], "test_step.py")]
        else:
            for workload, (case, contender) in planned(stages[name], "test_update.py"):
                timings += [update(*workload, case, contender, *costs.get(contender, (10, 10)))]
        if name == "step":
            early = report(*timings)
    assert outcomes(early, "clipped Adam, native") == ["met"] * 3
    assert outcomes(early, "int8 Adam, native") == ["missed"]  # 0.8 is above its bound
    assert outcomes(early, "exact step, gpt2,") == ["met"]
    found = report(*timings)
    assert (outcomes(found, "native") + outcomes(found, "step")).count("missed") == 1
    assert "not measured" not in outcomes(found, "")
    assert set(outcomes(found, "triton")) == {"met", "missed"}
    assert set(outcomes(found, "byte", "triton")) == {"missed"}
    assert found["backends"] == {"faster": "native", "triton_over_native": pytest.approx(1.25)}
