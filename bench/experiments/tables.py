"""A study's results as Markdown tables."""

from collections.abc import Iterable, Sequence

import numpy as np

from experiments.loop import Result
from experiments.summary import Row, by_horizon, curves, finished, fitted_rates, grouped, settings

# Each score's label, in which {} takes a qualifier, and its number of decimals.
SCORES = {"accuracy": ("accuracy{}, %", 1), "bleu": ("BLEU{}", 1), "loss": ("loss{}", 3)}
BASELINES = {"sgd", "adamw", "fused-adamw", "adamw-recipe"}


def _label(score: str, qualifier: str = "") -> str:
    return SCORES[score][0].format(qualifier)


def markdown_table(title: str, head: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *body]
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def spread(values: Sequence[float] | np.ndarray, digits: int, sign: str = "") -> str:
    mean = f"{np.mean(values):{sign}.{digits}f}".replace("-", "−")
    return f"{mean} ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else mean


def score_cell(results: list[Result], name: str, less: list[Result] | None = None) -> str:
    """Formats a test score, or with `less` its difference from that one, seed by seed.

    If a seed diverged there is no figure, since the mean of the others would look too good.
    """
    if diverged := sum(result["diverged"] for result in results):
        return "" if less else f"{diverged} of {len(results)} diverged"
    values = np.array([result["test"][name] for result in results])
    if less is None:
        return spread(values, SCORES[name][1])
    if less is results or not finished(less):
        return ""
    return spread(values - [result["test"][name] for result in less], SCORES[name][1], "+")


def _rate(row: Row) -> str:
    lr, tried = settings(row)["lr"], [trial["run"]["lr"] for trial in row.get("trials", [])]
    return f"{lr:g}†" if tried and lr in (min(tried), max(tried)) else f"{lr:g}"


def _comparison(title: str, rows: list[Row], scores: list[str]) -> str:
    main, first = scores[0], rows[0]
    columns = {"Optimizer": [row["label"] for row in rows], "lr": list(map(_rate, rows))}
    for name in scores:
        columns[f"Test {_label(name)}"] = [score_cell(row["equal_steps"], name) for row in rows]
        if name == main and settings(first)["optimizer"] in BASELINES:
            columns[f"Difference from {first['label'].removeprefix('Fused ')}"] = [
                score_cell(row["equal_steps"], main, less=first["equal_steps"]) for row in rows
            ]
    if "cost" in first:
        columns["Cost of a step"] = [f"{row['cost']:.1f}×" for row in rows]
        columns[f"Test {_label(main, ' at equal time')}"] = [
            score_cell(row["equal_time"], main) for row in rows
        ]
    return markdown_table(title, list(columns), zip(*columns.values(), strict=True))


def _tuning(title: str, rows: list[Row], name: str) -> str:
    def cell(row: Row, trial: Result) -> str:
        lr = trial["run"]["lr"]
        score = (
            "diverged" if trial["diverged"] else spread([trial["curve"][-1][name]], SCORES[name][1])
        )
        return f"**{lr:g}: {score}**" if lr == settings(row)["lr"] else f"{lr:g}: {score}"

    head = ["Optimizer", *(f"Rate {i + 1}" for i in range(max(len(r["trials"]) for r in rows)))]
    body = [[row["label"], *(cell(row, trial) for trial in row["trials"])] for row in rows]
    body = [line + [""] * (len(head) - len(line)) for line in body]
    return markdown_table(f"{title}: validation {_label(name)} at each learning rate", head, body)


def comparison_tables(rows: list[Row], scores: list[str], tuned_on: str) -> list[str]:
    tables = grouped(rows, "table")
    return [_comparison(title, group, scores) for title, group in tables.items()] + [
        _tuning(title, [row for row in group if "trials" in row], tuned_on)
        for title, group in tables.items()
        if "trials" in group[0]
    ]


def theory_tables(rows: list[Row]) -> list[str]:
    groups = grouped(rows, "table")
    horizon = settings(groups["Rate"][-1])["steps"]
    head = ["Optimizer", "p, all steps", "p, second half", "Gradient norm", "Momentum's error"]
    body = [
        [
            label,
            *(spread(fitted_rates(group, "gradient_norm", skip), 2) for skip in (0, 0.5)),
            *(
                spread(by_horizon(group, n, 0.5)[-1], 3)
                for n in ("gradient_norm", "momentum_error")
            ),
        ]
        for label, group in grouped(groups["Rate"], "label").items()
    ]
    title = f"Mean gradient norm ∝ T^p, and the means over the second half of {horizon} steps"
    tables = [markdown_table(title, head, body)]
    if noisy := grouped(groups.get("Noise", []), "label"):
        levels = [settings(row) for row in next(iter(noisy.values()))]
        head = ["Optimizer", *(f"σ = {level['model']['noise']:g}" for level in levels)]
        body = [
            [label, *(spread(seeds, 4) for seeds in by_horizon(group, "gradient_norm"))]
            for label, group in noisy.items()
        ]
        title = f"Mean gradient norm over {levels[0]['steps']} steps, as the noise falls"
        tables.append(markdown_table(title, head, body))
    return tables


def smoothness_tables(rows: list[Row]) -> list[str]:
    (row,) = rows
    lengths = curves(row["equal_steps"], "step_length").mean(0)
    columns = {"Epoch": [str(i + 1) for i in range(len(lengths))]}
    columns["Mean step"] = [f"{length:.2g}" for length in lengths]
    for mode in ("train", "eval"):
        one, large = (curves(row["equal_steps"], f"max_ratio_{mode}_{n}") for n in ("one", "batch"))
        for name, values in {"1": one, settings(row)["batch"]: large}.items():
            columns[f"Batch {name}, {mode}"] = [spread(seeds, 1) for seeds in values.T]
        columns[f"Quotient, {mode}"] = [spread(seeds, 1) for seeds in (one / large).T]
    title = "The largest change in gradient per unit of step, in each of BatchNorm's modes"
    return [markdown_table(title, list(columns), zip(*columns.values(), strict=True))]
