"""What an H100 should reach. Each target bounds a ratio of two timings from the same run."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

MODELS, DTYPES, BACKENDS = ["gpt2", "gpt-1b"], ["float32", "bfloat16"], ["native", "triton"]
ADAM_CASES = {"float32": "clipped-adam", "bfloat16": "lean-adam"}
PEERS = ["apex", "torchao", "bitsandbytes", "flashoptim"]  # Each is timed if it is installed.
LEAST_RATE = 0.9  # a fraction of a rival's bandwidth
# Contenders of bench/test_update.py, and the cases in which we must reach that share of their rate.
RIVALS = {
    "copy": ["plain", "adaptive", "corrected", "lookahead", "clipped", "normalized", "adam"],
    "fused-sgd": ["plain", "adaptive", "corrected", "lookahead"],
    "clip+fused-sgd": ["clipped", "normalized"],
    "fused-adamw": ["adam"],
    "eager-foreach": ["plain", "adaptive", "clipped", "normalized"],
    "compiled-foreach": ["plain", "clipped"],
}


def judge(updates: Sequence[Any], steps: Sequence[Any], attention: Sequence[Any]) -> list[dict]:
    """Returns a verdict for each target, given the rows of the report scripts in bench/."""
    timed = {(row.model, row.dtype, row.case, row.contender): row for row in updates}

    def per_byte(model: str, dtype: str, case: str, backend: str, rival: str) -> float | None:
        ours = timed.get((model, dtype, case, backend))
        theirs = timed.get((model, dtype, case, rival)) or timed.get(
            (model, dtype, "baseline", rival)
        )
        if not (ours and theirs):
            return None
        # A baseline was also timed between our rounds, which cancels drift.
        ratio = ours.ratio if rival == ours.baseline else ours.seconds / theirs.seconds
        return ratio * theirs.bytes_moved / ours.bytes_moved

    headline, others = [], []
    for backend in BACKENDS:
        keys = [(m, d, ADAM_CASES[d], backend) for m in MODELS for d in DTYPES]
        pair = {key: timed[key].ratio if key in timed else None for key in keys}
        copy = {key: per_byte(*key, "copy") for key in keys}
        lean = [(model, "bfloat16", "int8-adam", backend) for model in MODELS]
        int8 = {key: timed[key].ratio if key in timed else None for key in lean}
        host = {k: timed[k].host_seconds / timed[k].seconds if k in timed else None for k in keys}
        headline += [
            (f"clipped Adam, {backend}, against clip_grad_norm_ and fused AdamW", 0.85, pair),
            (f"clipped Adam, {backend}, against a copy of its bytes", 1 / LEAST_RATE, copy),
            (f"int8 Adam, {backend}, against clip_grad_norm_ and fused AdamW", 0.7, int8),
        ]
        others.append((f"the host's part of clipped Adam, {backend}, against its total", 0.5, host))
        for rival, cases in RIVALS.items():
            keys = itertools.product(MODELS, DTYPES, cases, [backend])
            ratios = {key: per_byte(*key, rival) for key in keys}
            others.append(
                (f"a byte of the update, {backend}, against {rival}", 1 / LEAST_RATE, ratios)
            )

    stepped = {(row.task, row.way): row.time_ratio for row in steps}
    modes = [
        ("correct", "an exact step", 3.3),
        ("eighth", "a step that corrects an eighth of the batch", 1.3),
    ]
    for (mode, label, bound), task in itertools.product(modes, ["gpt2", "gpt2-batch16"]):
        ratios = {(task, mode): stepped.get((task, mode))}
        headline.append((f"{label}, {task}, against a plain step", bound, ratios))
    in_bf16 = {row.attention: row.time_ratio for row in attention if "16" in row.dtype}
    for case, ratio in (in_bf16 or {"any shape": None}).items():
        others.append(
            (f"bf16 attention's kernels, {case}, against the formula", 0.2, {(case,): ratio})
        )
    return [_verdict(*target) for target in headline + others]


def _verdict(subject: str, bound: float, ratios: Mapping[tuple[str, ...], float | None]) -> dict:
    """A target is met only if all of its cases were measured and meet it."""
    measured = {" ".join(case): ratio for case, ratio in ratios.items() if ratio is not None}
    worst = max(measured, key=measured.get, default=None)
    outcome = "met" if len(measured) == len(ratios) else "not measured"
    if worst and not measured[worst] <= bound:
        outcome = "missed"
    figures = dict(ratio=measured.get(worst), bound=bound, outcome=outcome, worst_case=worst)
    return dict(time_of=subject, **figures, cases_measured=f"{len(measured)} of {len(ratios)}")
