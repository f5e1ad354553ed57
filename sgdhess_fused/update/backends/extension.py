"""Imports the compiled extension, or says why it cannot be used."""

import functools
import importlib
import json
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

# Equal to kInterfaceVersion in csrc/bindings.cpp. Raise both whenever Python would get a wrong
# result from an earlier build: a function, a record's layout or a kernel's meaning has changed.
INTERFACE_VERSION = 6

PACKAGE = "sgdhess_fused"
REPORT = "build_report.json"  # setup.py writes it beside the extension, even if the build fails.
REINSTALL = "reinstall sgdhess_fused (SGDHESS_FUSED_REQUIRE_NATIVE=1 makes a failed build fatal)"


class Extension(NamedTuple):
    """The imported module and the build's report, or the reason why there is no module."""

    module: Any = None
    problem: str | None = None
    report: Mapping[str, Any] = {}


@functools.cache
def load() -> Extension:
    """Imports `sgdhess_fused._native` and checks that it matches this version of the package."""
    # In a checkout Python imports the source tree, although `pip install .` has put the build in
    # site-packages. That folder then joins the package's search path.
    search_path = sys.modules[PACKAGE].__path__
    folders = [f for f in pkgutil.extend_path(search_path, PACKAGE) if Path(f, REPORT).is_file()]
    if not folders:
        return Extension(problem="the extension has not been built; run `pip install .`")
    if folders[0] not in search_path:
        search_path.append(folders[0])
    report = json.loads(Path(folders[0], REPORT).read_text(encoding="utf-8"))
    if cause := report.get("no_extension"):
        cause = f"the extension failed to build ({cause})"
        return Extension(problem=f"{cause}; fix that and {REINSTALL}")
    try:
        # torch is already imported, so the extension binds to its OpenMP and shares its threads.
        module = importlib.import_module(f"{PACKAGE}._native")
    except ModuleNotFoundError:
        cause = "the extension's file is missing, or was built for another Python"
    except ImportError as error:
        cause = f"the extension does not load ({error})"
    else:
        if getattr(module, "INTERFACE_VERSION", None) == INTERFACE_VERSION:
            return Extension(module, report=report)
        cause = f"{module.__file__} was built from another version of the sources"
    return Extension(problem=f"{cause}; {REINSTALL}")
