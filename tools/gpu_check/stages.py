"""The stages, in the order in which they run. docs/gpu.md describes each."""

import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass, field

from targets import ADAM_CASES, DTYPES, MODELS, PEERS, RIVALS

PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short"]
LISTED_FILES = "@test_files.txt"  # The collect stage writes it, and pytest reads paths from it.
EVERY_KERNEL = "tests/update/gpu/test_gpu_kernels.py::test_every_kernel"


@dataclass(frozen=True)
class Card:
    name: str
    gib: float
    architectures: str | None  # as in TORCH_CUDA_ARCH_LIST; None unless the GPU is NVIDIA's


@dataclass
class Stage:
    name: str
    seconds: float  # an estimate, for an H100 and 16 cores
    command: list[str]
    obstacle: str | None = None  # why it cannot run on this machine
    needs_build: bool = False
    environment: dict[str, str] = field(default_factory=dict)


def cuda_tool(name: str) -> str | None:
    """Finds a program of the CUDA toolkit, in the places where setup.py looks for nvcc."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return shutil.which(name, path=os.path.join(home, "bin") if home else None)


def missing(*packages: str) -> str | None:
    absent = [name for name in packages if not importlib.util.find_spec(name.replace("-", "_"))]
    return f"It needs `pip install {' '.join(absent)}`." if absent else None


def plan(card: Card | None) -> list[list[Stage]]:
    """Returns groups of stages. A group's stages run at the same time. A rehearsal has no card."""
    # Each of pytest-xdist's workers holds a CUDA context.
    count = min(8, len(os.sched_getaffinity(0)) // 2, int(card.gib // 4)) if card else 1
    workers = [f"-n{count}", "--dist=loadgroup"] if count > 1 and not missing("xdist") else []
    place = "gpu" if card else "not gpu"
    parity = ["tests/update/test_parity.py", EVERY_KERNEL, *workers, "-m", place]
    # A GPU test is in exactly one of trainers, nccl, native-tests and other-tests.
    # A faulting kernel breaks its whole process, so the two backends are tested separately.
    rest, others = [LISTED_FILES, *workers, "-m"], "not trainer and not distributed"
    main_modes, larger = "sgd,correct,quarter,lookahead,eighth", "gpt2-batch16,resnet110,long-gpt2"

    def tests(name: str, seconds: float, *arguments: str) -> Stage:
        command = [*PYTEST, f"--junitxml={name}.xml", *arguments]
        return Stage(name, seconds, command, missing("pytest"), needs_build="native" in arguments)

    def timing(name: str, seconds: float, file: str, *arguments: str) -> Stage:
        options = f"--device={'cuda' if card else 'cpu'}", f"--benchmark-json={name}.json"
        stage = tests(name, seconds, f"bench/test_{file}.py", *options, *arguments)
        stage.obstacle = missing("pytest", "pytest-benchmark")
        return stage

    def steps(name: str, seconds: float, file: str, tasks: str, *arguments: str) -> Stage:
        tiny = "tiny-resnet" if "resnet" in tasks else "tiny-gpt"
        size = f"--tasks={tasks if card else tiny}", f"--seconds={1.5 if card else 0}"
        return timing(name, seconds, file, "--precision=bfloat16", *size, *arguments)

    def updates(name: str, seconds: float, cases: list[str], *rivals: str) -> Stage:
        # The larger model's buffers, ours and torch's together, take more than 35 GB.
        models = ["tiny"] if not card else MODELS if card.gib > 60 else MODELS[:1]
        contenders = [*rivals, "native", "triton"]
        lists = dict(models=models, dtypes=DTYPES, cases=cases, contenders=contenders)
        return timing(name, seconds, "update", *(f"--{k}={','.join(v)}" for k, v in lists.items()))

    def sanitizer(tool: str, seconds: float, *arguments: str) -> Stage:
        program = cuda_tool("compute-sanitizer") or shutil.which("compute-sanitizer")
        # torch and the runtime both probe the driver with calls that are allowed to fail.
        prefix = [program or "", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        stage = tests(tool, seconds, EVERY_KERNEL, "-m", "gpu", *arguments)
        stage.command, stage.needs_build = prefix + stage.command, True
        stage.environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # Each tensor gets its own block.
        if not (card and program):
            stage.obstacle = "It needs a GPU and compute-sanitizer."
        return stage

    # These stages time nothing, so they can run together. They also fill Triton's cache before the
    # update is timed. Every later stage runs alone.
    together = [
        _build(card),
        tests("collect", 40, "tests", "-m", "gpu", "--collect-only", "-qqq", "-plist_test_files"),
        tests("triton-parity", 80, *parity, "-k", "triton"),
    ]
    alone = [
        updates("update", 35, [*ADAM_CASES.values(), "int8-adam"], "copy"),
        steps("step", 65, "step", "gpt2", "-k", "not compiled"),
        tests("native-parity", 25, *parity, "-k", "native"),
        tests("other-tests", 110, *rest, f"gpu and {others}", "-k", "not native"),
        tests("native-tests", 45, *rest, f"{place} and {others}", "-k", "native"),
        timing("attention", 45, "attention_derivative"),
        steps("profile", 20, "profile", "gpt2"),
        tests("trainers", 35, LISTED_FILES, "-m", f"{place} and trainer"),
        tests("nccl", 100, LISTED_FILES, "-m", f"{place} and distributed and not trainer"),
        sanitizer("memcheck", 40),
        updates("more-updates", 100, RIVALS["copy"], *(r for r in RIVALS if "compiled" not in r)),
        updates("peers", 60, ["clipped-adam", "int8-adam"], "clip+fused-adamw", *PEERS),
        steps("more-steps", 40, "step", larger, f"--modes={main_modes}"),
        sanitizer("racecheck", 25, "-k", "native"),  # Triton manages shared memory by itself.
        steps("compiled-step", 180, "step", "gpt2", "-k", "compiled"),
        updates("compiled", 150, RIVALS["compiled-foreach"], "compiled-foreach"),
    ]
    return [together, *([stage] for stage in alone)]


def choose(groups: list[list[Stage]], names: list[str]) -> list[list[Stage]]:
    """Keeps the named stages, and those that they need."""
    listed = any(s.name in names and LISTED_FILES in s.command for group in groups for s in group)
    names = ["build", *["collect"] * listed, *names]
    return [chosen for group in groups if (chosen := [s for s in group if s.name in names])]


def _build(card: Card | None) -> Stage:
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    obstacle = missing("setuptools", "pybind11")
    settings = {"SGDHESS_FUSED_REQUIRE_NATIVE": "cuda", "SGDHESS_FUSED_CUDA": "1"}
    if card is None:
        settings = {"SGDHESS_FUSED_REQUIRE_NATIVE": "1", "SGDHESS_FUSED_CUDA": "0"}
        settings["CXXFLAGS"] = "-O0 -Dalways_inline="  # the quickest to build
    elif card.architectures and cuda_tool("nvcc"):
        settings["TORCH_CUDA_ARCH_LIST"] = card.architectures
    else:
        obstacle = "It needs an NVIDIA GPU and the CUDA toolkit's nvcc, in CUDA_HOME or PATH."
    return Stage("build", 60, command, obstacle, environment=settings)
