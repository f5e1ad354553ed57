"""Builds, tests and times the GPU kernels, and writes a report. docs/gpu.md describes it."""

import argparse
import importlib.util
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import machine
import stages
import torch
from running import Status, run_stages

ROOT = Path(__file__).resolve().parents[2]
NOT_COPIED = (".*", "__pycache__", "*.egg-info", "*.so", "build_report.json")
COPIED = (
    *("sgdhess_fused", "kernels", "csrc", "tests", "bench", "examples", "tools", "docs"),
    *("setup.py", "pyproject.toml", "README.md"),
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python tools/gpu_check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/gpu_check"), help="default: %(default)s")
    add("--minutes", type=float, default=9, help="for all stages together; default: %(default)s")
    add(
        "--stages",
        nargs="+",
        choices=stages.NAMES,
        default=stages.NAMES,
        metavar="STAGE",
        help=f"run only these, after the build: {', '.join(stages.NAMES)}",
    )
    add("--rehearse", action="store_true", help="run on the CPU, with small sizes")
    arguments = parser.parse_args()
    if not arguments.minutes > 0:
        parser.error("--minutes must be above 0")
    return arguments


def copy_checkout(target: Path) -> None:
    """The build is for one card only, so it must not replace the checkout's own."""
    for name in COPIED:
        if (ROOT / name).is_dir():
            ignored = shutil.ignore_patterns(*NOT_COPIED)
            shutil.copytree(ROOT / name, target / name, symlinks=True, ignore=ignored)
        elif (ROOT / name).exists():
            shutil.copy(ROOT / name, target)


def prepare_environment(checkout: Path) -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.pop("PYTEST_XDIST_WORKER", None)  # it would turn pytest-benchmark off
    # First, so that the copy is imported and not an installed package.
    paths = [checkout, checkout / "tools/gpu_check/plugin", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    if not Path(importlib.util.cache_from_source(torch.__file__)).exists():
        # As in a read-only image. Every process would compile all that it imports again.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(checkout / ".bytecode")


def main() -> int:
    sys.path[1:1] = [str(ROOT), str(ROOT / "bench")]
    import report  # needs the checkout's package and its benchmark report

    arguments, start = parse_arguments(), time.monotonic()
    found = machine.describe(ROOT, use_gpu=not arguments.rehearse)
    if found.gpu is None and not arguments.rehearse:
        print(
            f"torch {found.versions['torch']} finds no GPU. --rehearse runs on the CPU.",
            file=sys.stderr,
        )
        return 2
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    print(f"Checking on {found.gpu or 'the CPU'}. The stages' output goes to {out / 'stages.log'}.")

    with tempfile.TemporaryDirectory() as folder:
        checkout = Path(folder)
        copy_checkout(checkout)
        prepare_environment(checkout)
        chosen = [s for s in stages.plan(found, checkout) if s.name in ("build", *arguments.stages)]
        results = []
        deadline = start + 60 * arguments.minutes
        for result in run_stages(chosen, checkout, out / "stages.log", deadline):
            print(f"{result.name}: {result.status.value} in {result.seconds:.0f} s", flush=True)
            results.append(result)
            report.write(out, found, results)  # in case the run is cut short

    print(f"\n{report.write(out, found, results)}\nThe report is in {out}.")
    outcomes = {result.status for result in results} - {Status.NOT_RUN}
    return int(outcomes != {Status.PASSED})


if __name__ == "__main__":
    sys.exit(main())
