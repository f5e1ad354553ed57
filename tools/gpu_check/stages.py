"""What the GPU command runs. To add a stage, give it a name in NAMES and an entry in `plan`."""

import importlib.util
import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from machine import Machine, cuda_tool
from running import BENCHMARK_FILE, Stage
from targets import CLIPPED_ADAM, RIVALS

NAMES = (
    "build",
    "step",
    "profile",
    "attention",
    "native-tests",
    "other-tests",
    "trainers",
    "nccl",
    "update",
    "memcheck",
    "more-steps",
    "racecheck",
    "compiled-step",
    "compiled",
)
MODELS, DTYPES = ("gpt2", "gpt-1b"), ("float32", "bfloat16")
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", "-p", "missing_imports"]
WIDE = {"COLUMNS": "240"}  # pytest cuts the summary of a failure to this width
MOST_WORKERS = 8  # each holds a CUDA context
# They get a process each: the trainers are slow to import, and a collective can hang.
OWN_STAGE = {
    "trainers": ("tests/integrations/test_trainers_on_device.py",),
    "nccl": (
        "tests/distributed/test_one_rank.py",
        "tests/distributed/shard/test_shard.py",
        "tests/hessian/fsdp/test_fsdp_exact.py",
        "tests/hessian/fsdp/test_fsdp_refusals.py",
    ),
}


def plan(machine: Machine, checkout: Path) -> list[Stage]:
    """In order of what matters to users. The seconds are estimates for an H100 and 16 cores."""
    files, gpu_only = gpu_test_files(checkout), _without_gpu(machine)
    if machine.gpu is None:
        files = ["tests/update/gpu"]  # the native backend's tests that have a CPU form
    kernel_tests = [*files, *_workers(machine), "--continue-on-collection-errors"]
    eager_rivals = [name for name in RIVALS if name != "compiled-foreach"]
    main_ways = "sgd,correct,quarter,lookahead,eighth"
    return [
        _build(machine),
        _steps("step", 60, machine, "gpt2", "-k", "not compiled"),
        _steps("profile", 30, machine, "gpt2", file="bench/test_profile.py"),
        _benchmark(
            "attention", 20, machine, "bench/test_attention_derivative.py", obstacle=gpu_only
        ),
        # A kernel that faults spoils its process, so the two backends are tested apart.
        replace(_tests("native-tests", 45, machine, *kernel_tests, "-k", "native"), after="build"),
        replace(
            _tests("other-tests", 110, machine, *kernel_tests, "-k", "not native"),
            obstacle=gpu_only,
        ),
        _tests("trainers", 35, machine, *OWN_STAGE["trainers"]),
        _tests("nccl", 100, machine, *OWN_STAGE["nccl"]),
        _update("update", 70, machine, eager_rivals),
        _sanitizer("memcheck", 40, machine),
        _steps(
            "more-steps", 40, machine, "gpt2-batch16,resnet110,long-gpt2", f"--ways={main_ways}"
        ),
        _sanitizer("racecheck", 25, machine),
        # torch.compile takes minutes, and a compile that is stopped leaves nothing.
        replace(_steps("compiled-step", 180, machine, "gpt2", "-k", "compiled"), obstacle=gpu_only),
        replace(_update("compiled", 150, machine, ["compiled-foreach"]), obstacle=gpu_only),
    ]


def gpu_test_files(checkout: Path) -> list[str]:
    """Those that can hold a test marked `gpu`. Every worker would import the others for nothing."""
    mentions = re.compile(r"mark\.gpu|gpu_workloads|def test_\w+\([^)]*\b(device|where)\b")
    paths = sorted(checkout.glob("tests/**/test_*.py"))
    found = [path for path in paths if mentions.search(path.read_text(encoding="utf-8"))]
    names = [path.relative_to(checkout).as_posix() for path in found]
    return [name for name in names if not any(name in own for own in OWN_STAGE.values())]


def _without_gpu(machine: Machine) -> str | None:
    return None if machine.gpu else "a rehearsal uses no GPU"


def _build(machine: Machine) -> Stage:
    environment, obstacle = (
        {"SGDHESS_FUSED_REQUIRE_NATIVE": "cuda", "SGDHESS_FUSED_CUDA": "1"},
        None,
    )
    if machine.gpu is None:
        environment = {"SGDHESS_FUSED_REQUIRE_NATIVE": "1", "SGDHESS_FUSED_CUDA": "0"}
        environment["CXXFLAGS"] = "-O0 -Dalways_inline="  # the quickest to build
    elif machine.architecture is None:
        obstacle = "the extension has kernels for NVIDIA GPUs only"
    elif cuda_tool("nvcc") is None:
        obstacle = "nvcc was not found (CUDA_HOME, then PATH); install the CUDA toolkit"
    else:
        environment["TORCH_CUDA_ARCH_LIST"] = machine.architecture
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    packages = ("setuptools", "pybind11", "ninja")
    return Stage("build", 75, command, environment, packages, obstacle=obstacle)


def _workers(machine: Machine) -> list[str]:
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)) // 2, int(machine.gpu_gib // 4))
    is_worth_it = workers > 1 and importlib.util.find_spec("xdist")
    return ["-n", str(workers), "--dist", "loadgroup"] if is_worth_it else []


def _tests(name: str, seconds: float, machine: Machine, *arguments: str) -> Stage:
    command = [*PYTEST, *arguments, "-m", "gpu" if machine.gpu else "not gpu"]
    return Stage(name, seconds, command, WIDE, ("pytest",))


def _sanitizer(tool: str, seconds: float, machine: Machine) -> Stage:
    program = cuda_tool("compute-sanitizer") or shutil.which("compute-sanitizer")
    # torch and the runtime both probe the driver with calls that are allowed to fail.
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    tests = ["tests/update/gpu/test_gpu_kernels.py::test_every_kernel", "-m", "gpu"]
    if tool == "racecheck":  # it watches shared memory, which the Triton compiler manages itself
        tests += ["-k", "native"]
    return Stage(
        tool,
        seconds,
        [program or "", *options, *PYTEST, *tests],
        WIDE | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor has its own bounds
        ("pytest",),
        after="build",
        obstacle=_without_gpu(machine) or (None if program else "compute-sanitizer was not found"),
        refusal="Device not supported",
    )


def _benchmark(
    name: str, seconds: float, machine: Machine, *arguments: str, obstacle: str | None = None
) -> Stage:
    device = "cuda" if machine.gpu else "cpu"
    command = [*PYTEST, *arguments, f"--device={device}", f"--benchmark-json={BENCHMARK_FILE}"]
    return Stage(name, seconds, command, WIDE, ("pytest", "pytest-benchmark"), obstacle=obstacle)


def workloads(machine: Machine) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The models and dtypes on which the update is timed."""
    return (MODELS, DTYPES) if machine.gpu else (("tiny",), ("float32",))


def _update(name: str, seconds: float, machine: Machine, rivals: list[str]) -> Stage:
    """It times our backends too, so that it can be run and judged alone."""
    models, dtypes = workloads(machine)
    cases = dict.fromkeys(case for rival in rivals for case in RIVALS[rival])
    if "copy" in rivals:
        cases |= dict.fromkeys(CLIPPED_ADAM.values())
    contenders = [*rivals, "native", "triton"]
    lists = {"models": models, "dtypes": dtypes, "cases": cases, "contenders": contenders}
    options = (f"--{option}={','.join(values)}" for option, values in lists.items())
    return _benchmark(name, seconds, machine, "bench/test_update.py", *options)


def _steps(
    name: str,
    seconds: float,
    machine: Machine,
    tasks: str,
    *arguments: str,
    file: str = "bench/test_step.py",
) -> Stage:
    size = [f"--tasks={tasks}", "--seconds=1.5"]
    if machine.gpu is None:
        size = ["--tasks=tiny-gpt" + ",tiny-resnet" * ("resnet" in tasks), "--seconds=0"]
    return _benchmark(name, seconds, machine, file, "--precision=bfloat16", *size, *arguments)
