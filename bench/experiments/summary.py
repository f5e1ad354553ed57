"""The statistics that the tables and the plots share. A row is one of a study's `rows`."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from experiments.loop import Result

Row = dict[str, Any]


def grouped(rows: Iterable[Row], key: str) -> dict[str, list[Row]]:
    return {name: list(group) for name, group in itertools.groupby(rows, lambda row: row[key])}


def settings(row: Row) -> dict[str, Any]:
    return row["equal_steps"][0]["run"]


def finished(results: list[Result]) -> bool:
    return not any(result["diverged"] for result in results)


def curves(results: list[Result], name: str) -> np.ndarray:
    """Seeds × evaluations."""
    return np.array([[point[name] for point in result["curve"]] for result in results])


def by_horizon(rows: list[Row], name: str, skip: float = 0.0) -> np.ndarray:
    """Rows × seeds: a tally's mean over each run, without the first `skip` share of it."""
    tallies = [curves(row["equal_steps"], name) for row in rows]
    return np.array([each[:, round(skip * each.shape[1]) :].mean(1) for each in tallies])


def fitted_rates(rows: list[Row], name: str, skip: float = 0.0) -> np.ndarray:
    """For each seed, the least-squares p of value ∝ T^p."""
    horizons = [settings(row)["steps"] for row in rows]
    return np.polyfit(np.log(horizons), np.log(by_horizon(rows, name, skip)), 1)[0]
