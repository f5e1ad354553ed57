"""A pytest plugin that skips a test module whose optional library is missing, and names it."""

import re
from collections.abc import Generator

import pytest

# By module, the package to install. Any other failed import is a fault, and stays an error.
OPTIONAL = {
    name: name
    for name in (
        "accelerate",
        "build",
        "hypothesis",
        "lightning",
        "matplotlib",
        "numpy",
        "peft",
        "sacrebleu",
        "sentencepiece",
        "tqdm",
        "transformers",
        "triton",
    )
} | {"PIL": "pillow", "sklearn": "scikit-learn", "pytorch_optimizer": "pytorch-optimizer"}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "xdist_group: known even where pytest-xdist is missing")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    missing = re.search(r"ModuleNotFoundError: No module named '(\w+)'", report.longreprtext)
    if report.failed and missing and missing[1] in OPTIONAL:
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 1, f"Skipped: pip install {OPTIONAL[missing[1]]}")
    return report
