"""Each experiment's settings and rows: `full` at the paper's scale, the rest for two CPU cores."""

import importlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from experiments.run import Run
from experiments.study import Entry, Protocol, Study
from experiments.tasks.task import Task
from experiments.time_to_loss import Contender, TimeToLoss
from experiments.tuning import Grid


@dataclass(frozen=True)
class Preset:
    task: str  # module.Class, imported on use: each task needs libraries that the others do not
    run: Run
    entries: list[Any]  # of the class that `study` takes
    task_options: dict[str, Any] = field(default_factory=dict)
    protocol: Protocol = field(default_factory=Protocol)
    epochs: int | None = None  # sets the run's steps, with an evaluation after each epoch
    study: type[Study | TimeToLoss] = Study

    def load(self, data: Path | None, device: torch.device) -> Task:
        module, name = self.task.split(".")
        task = getattr(importlib.import_module(f"{__package__}.tasks.{module}"), name)
        return task(data, device, **self.task_options)


def _compared(table: str, starts: dict[str, float], **changes: Any) -> list[Entry]:
    return [
        Entry(table, optimizer, lr, tuned=True, timed=True, changes=changes)
        for optimizer, lr in starts.items()
    ]


def _image_rows(table: str, sgd_lr: float, adam_lr: float) -> list[Entry]:
    starts = dict.fromkeys(["sgd", "nesterov", "sgdhess"], sgd_lr) | {"sgdhess-full": 3 * sgd_lr}
    starts |= dict.fromkeys(["adam", "adamw", "adamhess", "mars"], adam_lr)
    return _compared(table, starts | {"adahessian": 0.05, "storm": 0.1})


def _cifar_rows(sgd_lr: float, adam_lr: float) -> list[Entry]:
    """ResNet-32 takes the rates that were tuned on ResNet-20."""
    rows = _image_rows("ResNet-20", sgd_lr, adam_lr)
    changes = {"model": {"name": "resnet32"}}
    # SGDHess differs from SGD only by the Hessian correction, so both also run at one rate.
    same_rate = [
        Entry("ResNet-20 at SGDHess's rate", n, lr_from=rows[2]) for n in ("sgd", "sgdhess")
    ]
    on_32 = [Entry("ResNet-32", r.optimizer, lr_from=r, changes=changes) for r in rows]
    return rows + same_rate + on_32


def _text_rows(adam_lr: float, others: dict[str, float]) -> list[Entry]:
    ours = ["adamhess", "adamhess-quarter", "adamhess-lookahead"]
    starts = dict.fromkeys(["adamw", "nadam", *ours, "mars"], adam_lr)
    tuned = {row.optimizer: row for row in _compared("Tuned", starts | others)}
    defaults = [Entry("Every option at its default", name, 1e-3) for name in ("adamw", "adamhess")]

    def at_adamws_rate(
        table: str, rows: list[tuple[str, float | None]], **options: float
    ) -> list[Entry]:
        return [
            Entry(
                table,
                optimizer,
                lr_from=tuned["adamw"],
                changes={"options": options | ({"correction": gamma} if gamma else {})},
                note=f"γ = {gamma}" if gamma else "",
            )
            for optimizer, gamma in [("adamw", None), ("nadam", None), ("adamhess", None), *rows]
        ]

    return [
        *tuned.values(),
        *defaults,
        *at_adamws_rate("At AdamW's rate", [(ours[2], 0.3), (ours[2], 1.0)]),
        *at_adamws_rate(
            "At AdamW's rate, with the gradient clipped to norm 1",
            [(ours[0], 0.3), (ours[1], None)],
            clip_grad_norm=1.0,
        ),
    ]


def _translation_rows(
    adam_lr: float, claimed: dict[str, float], others: dict[str, float]
) -> list[Entry]:
    warmed = _compared("With warm-up", {"adamw": adam_lr, "sgd": 0.1, **claimed, **others})
    return warmed + [
        Entry("Without warm-up", optimizer, lr, tuned=True, changes={"warmup": 0.0})
        for optimizer, lr in claimed.items()
    ]


def _theory_rows(horizons: list[int], noises: list[float]) -> list[Entry]:
    def row(table: str, optimizer: str, steps: int, noise: float, correction: float) -> Entry:
        changes = dict(steps=steps, evaluate_every=max(1, steps // 4))
        changes |= dict(model={"noise": noise, "size": 32}, options={"correction": correction})
        return Entry(table, optimizer, changes=changes, note="" if correction else "no correction")

    algorithms = ["sgdhess-full", "normalized", "adaptive"]
    rates = [
        row("Rate", optimizer, steps, 1.0, correction)
        for optimizer in algorithms
        for correction in (1.0, 0.0)
        for steps in horizons
    ]
    return rates + [
        row("Noise", optimizer, horizons[-2], noise, 1.0)
        for optimizer in algorithms[::2]
        for noise in noises
    ]


def _language(batch: int, beta1: float, decay: float, shows_parts: bool) -> Preset:
    """Each optimizer is tuned in all of its listed options. The values are the first to try."""

    def fraction(start: float, factor: float = 2) -> Grid:
        return Grid(start, factor, below_one=True)

    def table(name: str, grids: dict[str, Grid], correction: float) -> list[Contender]:
        ahead = {"correction": Grid(correction, 2), "momentum": fraction(0.9)}
        slow, ours = {"extrapolation": fraction(0.6)}, f"{name.lower()}-recipe"
        return [
            Contender(name, name, f"torch-{name.lower()}", grids),
            Contender(name, "Look-ahead and extrapolation", ours, grids | ahead | slow),
            Contender(name, "Extrapolation alone", ours, grids | slow),
            Contender(name, "Look-ahead alone", ours, grids | ahead),
        ][: 4 if shows_parts else 2]

    adamw = dict(lr=Grid(0.009, 1.5), momentum=fraction(beta1), decay=Grid(decay, 3))
    muon = dict(lr=Grid(0.03375, 1.5), momentum=fraction(0.9), decay=Grid(decay / 3, 3))
    rows = table("AdamW", adamw | {"beta2": fraction(0.99, 4)}, correction=0.4)
    rows += table("Muon", muon | {"adamw_lr": Grid(0.009, 2)}, correction=0.2)
    run = Run(4000, batch, evaluate_every=500, schedule="linear", warmup=0.05)
    run = replace(run, model=dict(layers=2, width=64, heads=4), options={"clip_grad_norm": 1.0})
    protocol = Protocol(seeds=(0, 1, 2, 3, 4), timing_rounds=200)
    options = dict(context=32, held_out=3000)
    return Preset("characters.Characters", run, rows, options, protocol, study=TimeToLoss)


def _int8_state(language: Preset) -> Preset:
    """Trains the language model with the recipe's tuned settings, in three precisions."""
    recipe = dict(momentum=0.9, beta2=0.99, correction=0.4, extrapolation=0.6)
    int8, in_bf16 = recipe | {"state_dtype": "int8"}, language.run.model | {"dtype": "bfloat16"}
    variants = {
        "fp32 state": dict(options=recipe),
        "int8 state": dict(options=int8),
        "int8 state, bf16 weights": dict(options=int8 | {"kahan": False}, model=in_bf16),
    }
    rows = [Entry("Tuned", "adamw-recipe", 0.009, changes=c, note=n) for n, c in variants.items()]
    run, protocol = replace(language.run, decay=0.0333), Protocol(seeds=(1, 2, 3, 4))
    return replace(language, run=run, entries=rows, protocol=protocol, study=Study)


def _state_dtypes() -> Preset:
    """Compares dtypes at the tuned learning rate, and at a twentieth, where bf16 loses updates."""
    model = dict(layers=2, width=64, heads=4)
    run = replace(_TEXT, steps=600, batch=16, evaluate_every=200, model=model)
    ours, lean = {"correction": 0.2, "max_grad_norm": 1.0}, {"state_dtype": "bfloat16"}
    variants = [
        ("adamhess-lookahead", "float32", ours, "fp32 state"),
        ("adamhess-lookahead", "float32", ours | lean, "bf16 state"),
        ("adamhess-lookahead", "bfloat16", ours, "fp32 state"),
        ("adamhess-lookahead", "bfloat16", ours | lean, "bf16 state"),
        ("adamhess-lookahead", "bfloat16", ours | lean | {"kahan": False}, "bf16 state, no kahan"),
        ("adamhess-lookahead", "bfloat16", ours | {"kahan": False}, "fp32 state, no kahan"),
    ]
    rows = [
        Entry(
            f"At a rate of {lr}",
            name,
            lr,
            changes={"model": model | {"dtype": dtype}, "options": options},
            note=f"{dtype} weights, {note}",
        )
        for lr in (0.02, 0.001)
        for name, dtype, options, note in variants
    ]
    return Preset("characters.Characters", run, rows, dict(context=64))


def _fine_tuning(batch: int, steps: int, lr: float, **task_options: Any) -> Preset:
    """Returns a fine-tuning preset, in which only the learning rate is tuned."""
    run = replace(_TEXT, steps=steps, batch=batch, evaluate_every=steps // 3, warmup=0.1)
    run = replace(run, options={"clip_grad_norm": 1.0})
    rows = _compared("Tuned", dict.fromkeys(["fused-adamw", "nadam", "adamhess-lookahead"], lr))
    protocol = Protocol(trials=3, factor=2, timing_rounds=10, widening=3)
    return Preset("pretrained.Pretrained", run, rows, task_options, protocol)


# The baselines that only the full presets of the two text tasks can afford.
_MORE = {"nesterov": 0.1, "adam": 5e-4, "adahessian": 0.01, "storm": 0.3}
_CLAIMED = {"sgdhess": 0.1, "adaptive": 1.0}  # the pair in the paper's claim about warm-up
_CIFAR = Run(batch=256, schedule="steps", l2=5e-4, decay=0.05, model={"name": "resnet20"})
_IMAGENET = Run(batch=256, schedule="plateau", l2=1e-4, decay=0.05, model={"name": "resnet18"})
_TEXT = Run(schedule="cosine", warmup=0.05, decay=0.01)
_TRANSLATION = Run(schedule="cosine", warmup=0.2, l2=1e-4, decay=0.01)
_WAVES = Run(batch=1, model={"noise": 1.0, "size": 32})
_LANGUAGE = _language(batch=16, beta1=0.5, decay=0.1 / 3, shows_parts=True)
_FIGURE_4 = [Entry("Smoothness", "sgd", 0.1)]

PRESETS = {
    "cifar10": {
        "full": Preset("cifar.Cifar", _CIFAR, _cifar_rows(0.03, 1e-3), epochs=160),
        "small": Preset(
            "cifar.Cifar",
            _CIFAR,
            [Entry("ResNet-20", name, lr=0.1) for name in ("sgd", "nesterov", "sgdhess")],
            protocol=Protocol(seeds=(0,)),
            epochs=16,
        ),
    },
    "imagenet": {
        "full": Preset(
            "imagenet.ImageNet", _IMAGENET, _image_rows("ImageNet", 0.03, 1e-3), epochs=90
        ),
        "small": Preset(
            "imagenet.ImageNet",
            replace(_IMAGENET, batch=16),
            _image_rows("ImageNet", 0.003, 3e-4),
            dict(side=64, workers=0),
            epochs=5,
        ),
    },
    "multi30k": {
        "full": Preset(
            "translation.Translation",
            replace(_TRANSLATION, batch=256, model=dict(layers=6, width=512, heads=4, dropout=0.3)),
            _translation_rows(3e-4, _CLAIMED | {"adaptive-scaled": 3.0}, _MORE | {"mars": 5e-4}),
            dict(vocabulary=10_000),
            epochs=60,
        ),
        "small": Preset(
            "translation.Translation",
            replace(
                _TRANSLATION,
                **dict(steps=600, batch=32, evaluate_every=200),
                model=dict(layers=1, width=64, heads=4, dropout=0.0),
            ),
            _translation_rows(3e-3, _CLAIMED, {}),
            dict(vocabulary=2000, longest=28),
        ),
    },
    "shakespeare": {
        "full": Preset(
            "characters.Characters",
            replace(
                _TEXT,
                **dict(steps=1500, batch=64, evaluate_every=100),
                model=dict(layers=4, width=256, heads=4),
            ),
            _text_rows(1e-3, {"sgd": 0.1} | _MORE),
            dict(context=256),
            Protocol(trials=6, factor=2),
        ),
        "small": Preset(
            "characters.Characters",
            replace(
                _TEXT,
                **dict(steps=500, batch=32, evaluate_every=100),
                model=dict(layers=2, width=64, heads=4),
            ),
            _text_rows(1e-2, {"adahessian": 0.05}),
            dict(context=64),
            Protocol(factor=2),
        ),
        "state-dtypes": _state_dtypes(),
    },
    "language": {
        "small-batch": _LANGUAGE,
        "large-batch": _language(batch=32, beta1=2 / 3, decay=0.1 / 3, shows_parts=False),
    },
    "int8": {"small": _int8_state(_LANGUAGE)},
    "finetune": {
        "full": _fine_tuning(batch=16, steps=300, lr=1e-4, context=256),
        "small": _fine_tuning(
            batch=4, steps=30, lr=8e-4, context=32, trained_blocks=3, held_out=48
        ),
    },
    "theory": {
        "full": Preset(
            "synthetic.Synthetic",
            replace(_WAVES, steps=100_000, evaluate_every=25_000),
            _theory_rows([1000, 10_000, 100_000, 1_000_000], [1.0, 0.1, 0.01, 0.001, 0.0]),
        ),
        "small": Preset(
            "synthetic.Synthetic",
            replace(_WAVES, steps=2048, evaluate_every=512),
            _theory_rows([128, 512, 2048, 8192], [1.0, 0.1, 0.01, 0.0]),
        ),
    },
    "smoothness": {
        "full": Preset("smoothness.Smoothness", _CIFAR, _FIGURE_4, epochs=160),
        "small": Preset(
            "smoothness.Smoothness",
            replace(_CIFAR, batch=128),
            _FIGURE_4,
            dict(side=16, validation=200, train=1536),
            epochs=8,
        ),
    },
}
