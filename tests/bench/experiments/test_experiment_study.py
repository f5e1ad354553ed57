"""The comparison's protocol, its report, and the command from end to end."""

import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import sample_data
import torch
from experiments import costs, report
from experiments.command import main
from experiments.methods import METHODS
from experiments.presets import PRESETS
from experiments.run import Run
from experiments.study import Entry, Protocol, Study, climb
from experiments.summary import fitted_rates
from experiments.tables import comparison_tables
from experiments.tasks.characters import Characters

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[3]


@pytest.mark.parametrize(
    ("best", "diverges_from", "expected"),
    [
        (1, math.inf, [0.5, 1, 2, 4]),
        (0.9, math.inf, [0.25, 0.5, 1, 2]),
        (100, math.inf, [1, 2, 4, 8]),
        (0.01, math.inf, [0.25, 0.5, 1, 2]),
        (100, 2, [0.25, 0.5, 1, 2]),
        (100, 0.1, [0.125, 0.25, 0.5, 1]),
    ],
)
def test_tuning_spends_its_budget_around_the_best_rate(best, diverges_from, expected):
    def trial(lr):
        return {"lr": lr, "diverged": lr >= diverges_from, "objective": abs(math.log2(lr / best))}

    assert [result["lr"] for result in climb(trial, 1, Protocol(factor=2))] == expected


@pytest.mark.parametrize(
    ("best", "expected"),
    [
        (1, [0.5, 1, 2]),
        (4, [1, 2, 4, 8]),
        (0.25, [0.125, 0.25, 0.5, 1, 2]),
        (99, [1, 2, 4, 8, 16, 32]),
    ],
)
def test_tuning_widens_while_the_best_is_at_an_end(best, expected):
    def trial(lr):
        return {"lr": lr, "diverged": False, "objective": abs(math.log2(lr / best))}

    protocol = Protocol(trials=3, factor=2, widening=3)
    assert [result["lr"] for result in climb(trial, 1, protocol)] == expected


def test_a_study_tunes_on_validation_and_buys_steps_with_time(tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "step_seconds", lambda *_: [0.01, 0.0301])
    task = Characters(sample_data.text_file(tmp_path), torch.device("cpu"), 8)
    base = Run(steps=6, batch=4, evaluate_every=6, model=dict(layers=1, width=8, heads=2))
    entries = [Entry("A", name, 0.01, tuned=True, timed=True) for name in ("adamw", "adamhess")]
    entries.append(Entry("B", "nadam", lr_from=entries[1]))
    protocol = Protocol(seeds=(3, 4), trials=3)
    results = Study(task, base, entries, protocol, tmp_path).results()
    adamw, adamhess, borrower = results["rows"]
    for row, steps in [(adamw, 6), (adamhess, 2)]:
        best = min(row["trials"], key=lambda trial: trial["curve"][-1]["loss"])["run"]
        assert len(row["trials"]) == 3
        assert [result["run"] for result in row["equal_steps"]] == [best, best | {"seed": 4}]
        assert [result["curve"][-1]["step"] for result in row["equal_time"]] == [steps] * 2
    assert borrower["equal_steps"][0]["run"]["lr"] == best["lr"]
    monkeypatch.delattr(costs, "step_seconds")
    assert Study(task, base, entries, protocol, tmp_path).results() == results


def test_a_table_pairs_the_seeds_and_hides_no_divergence():
    def row(name, losses):
        run = {"optimizer": name, "lr": 0.1}
        results = [{"run": run, "diverged": not x, "test": {"loss": x}} for x in losses]
        return {"table": "T", "label": name, "equal_steps": results}

    rows = [row("sgd", [1, 2, 3]), row("better", [0.5, 1.5, 2.5]), row("wild", [0.1, None, 0.1])]
    (table,) = comparison_tables(rows, ["loss"], "loss")
    assert table.splitlines()[-3:] == [
        "| sgd | 0.1 | 2.000 ± 1.000 |  |",
        "| better | 0.1 | 1.500 ± 1.000 | −0.500 ± 0.000 |",
        "| wild | 0.1 | 1 of 3 diverged |  |",
    ]


def test_the_fit_finds_a_known_rate():
    rows = [
        {"equal_steps": [{"run": {"steps": T}, "curve": [{"g": 9}, {"g": 5 * T**-0.4}]}]}
        for T in (10, 100, 1000)
    ]
    assert fitted_rates(rows, "g", skip=0.5) == pytest.approx([-0.4])


@pytest.mark.parametrize("experiment", PRESETS)
def test_the_presets_are_complete(experiment):
    assert any(name.startswith("small") for name in PRESETS[experiment])
    for preset in PRESETS[experiment].values():
        assert preset.epochs or preset.run.steps > 1
        assert {entry.optimizer for entry in preset.entries} <= set(METHODS)


@pytest.mark.parametrize(
    ("experiment", "data", "options"),
    [
        ("cifar10", sample_data.cifar_binary, "--optimizers sgd"),
        ("smoothness", sample_data.cifar_arrays, ""),
        ("multi30k", sample_data.parallel_text, "--optimizers adaptive"),
        ("shakespeare", sample_data.text_file, "--optimizers adamw adamhess"),
        ("theory", None, ""),
    ],
)
def test_a_study_runs_and_is_reported(experiment, data, options, tmp_path, monkeypatch):
    preset = PRESETS[experiment]["small"]
    preset = replace(preset, protocol=replace(preset.protocol, timing_rounds=1))
    arguments = ["study", experiment, "--seeds", "0", "--trials", "1", *options.split()]
    if data:
        arguments += ["--data", str(data(tmp_path)), "--steps", "2", "--batch", "4"]
    else:
        shorter = [e.changes | {"steps": e.changes["steps"] // 128} for e in preset.entries]
        entries = [
            replace(entry, changes=changes | {"evaluate_every": 1})
            for entry, changes in zip(preset.entries, shorter, strict=True)
        ]
        preset = replace(preset, entries=entries)
    monkeypatch.setitem(PRESETS[experiment], "small", preset)
    monkeypatch.chdir(tmp_path)
    main(arguments)
    main(["report"])
    assert table_rows(Path("results/results.md").read_text(encoding="utf-8"))
    assert not Path(f"results/{experiment}-small.json").exists()  # that name is the whole study's
    (plot,) = Path("results/plots").iterdir()
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_script_shows_progress_and_writes_its_result(tmp_path, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    command = [sys.executable, ROOT / "bench" / "experiment.py", "run", "cifar10", "--data"]
    command += [sample_data.cifar_archive(tmp_path), "--optimizer", "sgdhess", "--seed", "5"]
    command += ["--allow-pickle"]
    command += ["--preset", "full", "--model", "resnet32", "--batch", "2", "--steps", "2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "2/2" in done.stderr
    run = json.loads((tmp_path / done.stdout.split("Result: ")[1].strip()).read_text())["run"]
    assert (run["seed"], run["model"], run["l2"]) == (5, {"name": "resnet32"}, 5e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run cifar10 --optimizer sgd", "--data is missing"),
        ("run cifar10 --optimizer sgd --data absent", "absent does not exist"),
        ("run cifar10 --optimizer sgd --data .", "data_batch_1 is missing"),
        ("run cifar10 --optimizer sgd --data cifar.npz --batch 99", "Lower --batch"),
        ("run cifar10 --optimizer sgd --data cifar.npz --model vgg", "resnet20, resnet32"),
        ("run cifar10 --optimizer sgd --data cifar.npz --device cuda:99", "no device cuda:99"),
        ("run cifar10 --optimizer nadam --data cifar.npz", "Give --lr"),
        ("run theory --optimizer adaptive --allow-pickle", "reads no pickles"),
        ("run multi30k --optimizer sgd --data .", "has no train.de"),
        ("run shakespeare --optimizer adamw --data .", "cifar.npz is not UTF-8"),
        ("study language --data text.txt --seeds 0 1", "more --seeds"),
        ("study language --data text.txt --trials 2", "Leave --trials"),
        ("study language --data text.txt --optimizers muon-recipe", "baseline Muon is missing"),
        ("run shakespeare --optimizer adamw --data text.txt --preset full", "at least 5140"),
        (
            "run shakespeare --optimizer adamhess --data text.txt --option gama=1",
            "with.*unexpected.*gama",
        ),
        (
            "run shakespeare --optimizer adamhess --data text.txt --option lookahead=true",
            r"correct\(\) and lookahead=True",
        ),
        (
            "run shakespeare --optimizer adamw --data text.txt --results text.txt",
            "cannot be a folder",
        ),
        ("run imagenet --optimizer sgd --data . --warmup 0.1", "has no warm-up"),
        ("run shakespeare --optimizer mars --data text.txt --option gama=1", "no option gama"),
        ("run theory --optimizer sgd", "The theorems cover"),
        ("run theory --optimizer adaptive --lr 1", "Leave --lr"),
        ("study shakespeare --data text.txt --optimizers storm", "has no storm"),
        ("report", "no finished study"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, cause, tmp_path, monkeypatch):
    sample_data.cifar_arrays(tmp_path)
    sample_data.text_file(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=cause):
        main(arguments.split())
    assert not Path("results").exists()


def table_rows(markdown):
    """Each row of each table, as a set of (column, cell)."""
    rows = []
    for table in re.findall(r"(?:^\|.*\n)+", markdown, flags=re.MULTILINE):
        head, _, *body = [[c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines()]
        rows += [set(zip(head, cells, strict=True)) for cells in body]
    return rows


def misquoted(section, source):
    """The optimizers' rows and the "mean ± deviation" figures of `section` that `source` lacks."""
    rows, figure = table_rows(source), re.compile(r"[−+]?\d[\d.]* ± [\d.]*\d")
    quoted = [
        {(column, cell) for column, cell in row if column == "Optimizer" or re.search(r"\d", cell)}
        for row in table_rows(section)
        if "Optimizer" in dict(row)
    ]
    wrong_rows = [row for row in quoted if not any(row <= full for full in rows)]
    return wrong_rows + sorted(set(figure.findall(section)) - set(figure.findall(source)))


def test_the_manual_quotes_the_published_data():
    """Each section of the page is compared with the studies whose plots it shows."""
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    studies, shown = report.read_studies(ROOT / "bench" / "results"), set()
    for section in page.split("\n## "):
        if own := {name: studies[name] for name in re.findall(r"\(plots/(.+)\.png\)", section)}:
            assert misquoted(section, report.page(own)) == []
            shown |= own.keys()
    assert shown == set(studies) == {plot.stem for plot in (ROOT / "docs" / "plots").iterdir()}
