"""What the GPU command runs. To add a stage, give it a name in NAMES and an entry in `plan`."""

import importlib.util
import os
import shutil
import sys

from machine import Machine, cuda_tool
from running import BENCHMARK_FILE, Stage

NAMES = (
    "build",
    "native-tests",
    "other-tests",
    "update",
    "memcheck",
    "racecheck",
    "step",
    "compiled",
)
MODELS, DTYPES = ("gpt2", "gpt-1b"), ("float32", "bfloat16")
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", "-p", "missing_imports"]
WIDE = {"COLUMNS": "240"}  # pytest cuts the summary of a failure to this width
MOST_WORKERS = 6  # each holds a CUDA context


def plan(machine: Machine) -> list[Stage]:
    # A kernel that faults spoils its process, so the two backends are tested apart.
    return [
        _build(machine),
        _tests("native-tests", 70, machine, "native", after="build"),
        _tests("other-tests", 100, machine, "not native"),
        _update("update", 115, machine, "copy,fused-sgd,clip+fused-sgd,native,triton,foreach"),
        _sanitizer("memcheck", 40, machine),
        _sanitizer("racecheck", 25, machine),
        _step("step", 60, machine),
        # Apart, because torch.compile takes long over so many tensors.
        _update("compiled", 70, machine, "compiled-foreach", obstacle=_without_gpu(machine)),
    ]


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
    return Stage("build", 60, command, environment, packages, obstacle=obstacle)


def _tests(
    name: str, share: float, machine: Machine, keyword: str, after: str | None = None
) -> Stage:
    command = [*PYTEST, "-k", keyword, "--continue-on-collection-errors"]
    if machine.gpu is None:
        # Only the native backend's tests have a CPU form.
        command += ["tests/update/gpu", "-m", "not gpu"]
        obstacle = None if after else _without_gpu(machine)
        return Stage(name, share, command, WIDE, ("pytest",), after, obstacle)
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)) // 2, int(machine.gpu_gib // 4))
    if workers > 1 and importlib.util.find_spec("xdist"):
        command += ["-n", str(workers), "--dist", "loadgroup"]
    return Stage(name, share, [*command, "tests", "-m", "gpu"], WIDE, ("pytest",), after)


def _sanitizer(tool: str, share: float, machine: Machine) -> Stage:
    program = cuda_tool("compute-sanitizer") or shutil.which("compute-sanitizer")
    # torch and the runtime both probe the driver with calls that are allowed to fail.
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    tests = ["tests/update/gpu/test_gpu_kernels.py::test_every_kernel", "-m", "gpu"]
    if tool == "racecheck":  # it watches shared memory, which the Triton compiler manages itself
        tests += ["-k", "native"]
    return Stage(
        tool,
        share,
        [program or "", *options, *PYTEST, *tests],
        WIDE | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor has its own bounds
        ("pytest",),
        after="build",
        obstacle=_without_gpu(machine) or (None if program else "compute-sanitizer was not found"),
        refusal="Device not supported",
    )


def _benchmark(name: str, share: float, arguments: list[str], obstacle: str | None = None) -> Stage:
    command = [*PYTEST, *arguments, f"--benchmark-json={BENCHMARK_FILE}"]
    return Stage(name, share, command, WIDE, ("pytest", "pytest-benchmark"), obstacle=obstacle)


def _update(
    name: str, share: float, machine: Machine, contenders: str, obstacle: str | None = None
) -> Stage:
    arguments = ["bench/test_update.py", f"--contenders={contenders}"]
    if machine.gpu:
        arguments += [
            "--device=cuda",
            f"--models={','.join(MODELS)}",
            f"--dtypes={','.join(DTYPES)}",
        ]
    else:
        arguments += ["--device=cpu", "--models=tiny", "--dtypes=float32", "--cases=plain,clipped"]
    return _benchmark(name, share, arguments, obstacle)


def _step(name: str, share: float, machine: Machine) -> Stage:
    arguments = ["--device=cuda", "--tasks=gpt2,long-gpt2,resnet110", "--seconds=0.5"]
    if machine.gpu is None:
        arguments = ["--device=cpu", "--tasks=tiny-gpt", "--seconds=0"]
    # The time allows no compiling of whole steps.
    return _benchmark(name, share, ["bench/test_step.py", "-k", "not compiled", *arguments])
