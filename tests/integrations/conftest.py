import gc
import os

import pytest

trainer_loops = pytest.importorskip("trainer_loops", reason="needs the three trainer libraries")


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
    trainer_loops.reset_accelerate()
    os.environ.clear()
    os.environ.update(environment)
