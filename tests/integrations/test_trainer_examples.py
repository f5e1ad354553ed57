import importlib

import pytest


# Untrained, the losses are ln 32 = 3.5 and about 0.5.
@pytest.mark.parametrize(
    ("name", "bound"), [("hf_trainer", 1.0), ("accelerate_loop", 0.05), ("lightning_module", 0.05)]
)
def test_the_example_learns(name, bound, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert importlib.import_module(name).main() < bound
    assert not list(tmp_path.iterdir())
