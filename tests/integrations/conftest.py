import gc
import importlib.util
import os
import sys
from pathlib import Path

import pytest

# CI must have them all. Elsewhere, one file runs whichever are there and names the others.
LIBRARIES = ("transformers", "accelerate", "lightning", "trl")
if not (os.environ.get("CI") or all(map(importlib.util.find_spec, LIBRARIES))):
    files = {path.name for path in Path(__file__).parent.glob("test_*.py")}
    collect_ignore = sorted(files - {"test_trainers_on_device.py"})


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """The trainers collect garbage on every run, which would visit all that is imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def fresh_libraries():
    """Accelerate keeps its settings in singletons, and the trainers put theirs in os.environ."""
    environment = dict(os.environ)
    yield
    if "accelerate" in sys.modules:
        importlib.import_module("loop_accelerate").reset_accelerate()
    os.environ.clear()
    os.environ.update(environment)
