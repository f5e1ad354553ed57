"""The examples in the docs run, and what the docs point to exists."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sgdhess_fused import theory
from sgdhess_fused.optim import sgd

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(text(p))], ids=lambda p: p.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "docs"}
    for block in BLOCK.findall(text(page)):
        exec(compile(block, str(page), "exec"), namespace)
    models = [value for value in namespace.values() if isinstance(value, torch.nn.Module)]
    assert all(p.isfinite().all() for model in models for p in model.parameters())


@pytest.mark.parametrize("module", [sgd, theory])
def test_docstring_examples(module):
    result = doctest.testmod(module, extraglobs={"torch": torch})
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_and_named_tests_exist(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text(page)):
        assert (page.parent / target).exists(), target
    for file, name in re.findall(r"(test_\w+\.py)::(\w+)", text(page)):
        assert any(f"def {name}(" in text(path) for path in ROOT.glob(f"tests/**/{file}")), name


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in text(PAGES[0])] == []


@pytest.mark.slow
def test_the_first_command_learns_the_digits():
    command = [sys.executable, ROOT / "examples" / "digits.py", "--epochs", "2", "--device", "cpu"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"SGDHess +native +([\d.]+)%", output)[1]) > 70
