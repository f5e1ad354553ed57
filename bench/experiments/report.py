"""One page of tables and plots from every study in a folder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from experiments import plots, tables
from experiments.files import read_json
from experiments.loop import FORMAT
from experiments.run import InputError
from experiments.summary import Row, finished
from experiments.time_to_loss_report import time_plot, time_tables

HEAD = """# Training results

`python bench/experiment.py report` writes this page from the studies' data. Each figure is the
mean ± the standard deviation over the seeds, and differences are taken seed by seed. † marks a
value that was the lowest or highest tried, so a better one may lie beyond it."""


@dataclass(frozen=True)
class Section:
    title: str
    tables: Callable[[list[Row]], list[str]]
    plot: Callable[[list[Row]], Figure]
    shows_divergence: bool = False


def _comparison(title: str, scores: list[str], tuned_on: str) -> Section:
    return Section(
        title,
        partial(tables.comparison_tables, scores=scores, tuned_on=tuned_on),
        partial(plots.comparison_plot, name=tuned_on),
        shows_divergence=True,
    )


SECTIONS = {
    "language": Section("Language model", time_tables, time_plot, shows_divergence=True),
    "int8": _comparison("int8 state", ["loss"], "loss"),
    "shakespeare": _comparison("Tiny Shakespeare", ["loss"], "loss"),
    "finetune": _comparison("Fine-tuning", ["loss"], "loss"),
    "cifar10": _comparison("CIFAR-10", ["accuracy"], "accuracy"),
    "imagenet": _comparison("ImageNet", ["accuracy"], "accuracy"),
    "multi30k": _comparison("Multi30K", ["bleu", "loss"], "loss"),
    "theory": Section("Theory", tables.theory_tables, plots.theory_plot),
    "smoothness": Section("Smoothness", tables.smoothness_tables, plots.smoothness_plot),
}


def read_studies(folder: Path) -> dict[str, dict[str, Any]]:
    studies = {}
    for experiment, section in SECTIONS.items():
        for path in sorted(folder.glob(f"{experiment}-*.json")):
            study = studies[path.stem] = read_json(path)
            if not isinstance(study, dict) or study.get("format") != FORMAT or "rows" not in study:
                raise InputError(f"{path} is not a study of format {FORMAT}. Move it elsewhere.")
            complete = all(finished(row["equal_steps"]) for row in study["rows"])
            if not (complete or section.shows_divergence):
                raise InputError(
                    f"A run in {path} diverged, so it has no figures. Move it elsewhere."
                )
    if not studies:
        raise InputError(
            f"{folder} has no finished study. Run the study command, or give --results."
        )
    return studies


def page(studies: dict[str, dict[str, Any]]) -> str:
    parts = [HEAD]
    for name, study in studies.items():
        section, results = SECTIONS[study["experiment"]], study["rows"][0]["equal_steps"]
        facts = f"{study['hardware']}, torch {study['torch']}. Seeds: {len(results)}."
        if "changes" in study:
            facts += f" Changed from the preset: `{study['changes']}`."
        if study["step_seconds"]:
            run, label = results[0]["run"], study["rows"][0]["label"]
            facts += f" {run['steps']} steps at batch {run['batch']}."
            facts += f" A step of {label} takes {1000 * study['step_seconds'][0]:.0f} ms."
        parts += [f"## {section.title}, {study['preset']} preset", facts]
        parts += [f"![{section.title}](plots/{name}.png)", *section.tables(study["rows"])]
    return "\n\n".join(parts) + "\n"


def write_report(folder: Path, to: Path) -> Path:
    studies = read_studies(folder)
    (to / "plots").mkdir(parents=True, exist_ok=True)
    for name, study in studies.items():
        figure = SECTIONS[study["experiment"]].plot(study["rows"])
        figure.savefig(to / "plots" / f"{name}.png", dpi=90)
    path = to / "results.md"
    path.write_text(page(studies), encoding="utf-8")
    return path
