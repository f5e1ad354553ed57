"""Finds the compiled extension, and knows why when it is not there."""

import functools
import hashlib
import importlib.machinery
import importlib.util
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[2]
REINSTALL = "reinstall sgdhess_fused (SGDHESS_FUSED_REQUIRE_NATIVE=1 makes a failed build fatal)"


@dataclass(frozen=True)
class Extension:
    module: Any = None
    problem: str | None = None
    report: dict[str, Any] = field(default_factory=dict)  # written by setup.py


def _build_folder() -> Path | None:
    # Run from a checkout, Python imports the source tree even if the build went to site-packages.
    folders = [PACKAGE, *(Path(entry, PACKAGE.name) for entry in sys.path)]
    return next((f for f in folders if (f / "build_report.json").is_file()), None)


def _is_stale(report: dict[str, Any]) -> bool:
    sources = PACKAGE.parent / "csrc"
    if not (sources / "layout.h").is_file():
        return False
    return any(
        not (sources / name).is_file()
        or hashlib.sha256((sources / name).read_bytes()).hexdigest() != digest
        for name, digest in report["sources"].items()
    )


@functools.cache
def load() -> Extension:
    folder = _build_folder()
    if folder is None:
        return Extension(problem="the extension has not been built; run `pip install .`")
    report = json.loads((folder / "build_report.json").read_text(encoding="utf-8"))
    if "no_extension" in report:
        cause = report["no_extension"]
        return Extension(
            problem=f"the extension failed to build ({cause}); mend that and {REINSTALL}"
        )
    if _is_stale(report):
        return Extension(problem=f"csrc/ has changed since the extension was built; {REINSTALL}")

    spec = importlib.machinery.PathFinder.find_spec(f"{PACKAGE.name}._native", [str(folder)])
    if spec is None or spec.loader is None:
        others = [file.name for file in folder.glob("_native.*") if file.suffix in (".so", ".pyd")]
        cause = (
            f"the extension was built for another Python ({', '.join(sorted(others))})"
            if others
            else f"the extension's file is missing from {folder}"
        )
        return Extension(problem=f"{cause}; {REINSTALL}")
    try:
        # torch is already imported, so the extension binds to its OpenMP and shares its threads.
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        return Extension(problem=f"the extension does not load ({error}); {REINSTALL}")
    return Extension(module, report=report)
