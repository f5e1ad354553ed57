"""Trains one model, compares optimizers, or reports the results. See docs/experiments.md."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from experiments.files import write_json
from experiments.loop import train
from experiments.methods import METHODS
from experiments.presets import PRESETS, Preset
from experiments.run import InputError, Run, digest
from experiments.tasks.task import Task, steps_per_epoch
from experiments.time_to_loss import TimeToLoss

NARROWING = ["model", "batch", "steps", "epochs", "optimizers", "seeds", "trials"]
MODELS = {
    "cifar10": ["resnet20", "resnet32"],
    "smoothness": ["resnet20", "resnet32"],
    "imagenet": ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"],
}


def _bounded(kind: type, least: float, wanted: str, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not (least <= value <= most and math.isfinite(value)):
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text}")
        return value

    return number


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        raise argparse.ArgumentTypeError(f"write {text} as NAME=JSON: correction=0.3") from None


def _parser() -> argparse.ArgumentParser:
    count, seed = _bounded(int, 1, "at least 1"), _bounded(int, 0, "at least 0")
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="train one model with one optimizer")
    study = commands.add_parser("study", help="tune every optimizer, then train it with each seed")
    report = commands.add_parser("report", help="write the tables and plots of finished studies")
    for command in (run, study):
        command.add_argument("experiment", choices=PRESETS)
        command.add_argument(
            "--preset",
            choices=dict.fromkeys(name for presets in PRESETS.values() for name in presets),
            help="the model size and settings (default: small, or small-batch for language)",
        )
        command.add_argument(
            "--data", type=Path, help="the data set's file or folder (theory needs none)"
        )
        command.add_argument(
            "--allow-pickle",
            action="store_true",
            help="load CIFAR-10's python version; its files are pickles, which can run any code",
        )
        command.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
        command.add_argument("--threads", type=count, help="the number of CPU threads for torch")
        command.add_argument("--model", help="the ResNet for an image task, such as resnet32")
        command.add_argument("--batch", type=count, help="the batch size")
        length = command.add_mutually_exclusive_group()
        length.add_argument("--steps", type=count, help="the length of a run in steps")
        length.add_argument("--epochs", type=count, help="the length of a run in epochs")
    run.add_argument("--optimizer", choices=METHODS, required=True)
    run.add_argument(
        "--lr",
        type=_bounded(float, 1e-12, "above 0"),
        help="the learning rate (default: the preset's)",
    )
    run.add_argument(
        "--warmup",
        type=_bounded(float, 0, "a fraction from 0 to 1", most=1),
        help="the fraction of the steps that warm the learning rate up",
    )
    run.add_argument(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=JSON",
        help="an argument for the optimizer, such as correction=0.3; may be repeated",
    )
    run.add_argument("--seed", type=seed, default=0)
    study.add_argument(
        "--optimizers", choices=METHODS, nargs="+", help="compare only these optimizers"
    )
    study.add_argument("--seeds", type=seed, nargs="+", help="the seeds; tuning uses the first")
    study.add_argument("--trials", type=count, help="how many learning rates each optimizer tries")
    for command in (run, study, report):
        command.add_argument(
            "--results",
            type=Path,
            default=Path("results"),
            help="the folder of results (default: results)",
        )
    report.add_argument("--to", type=Path, help="the folder for the report (default: --results)")
    return parser


def _device(name: str) -> torch.device:
    usable = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if (resolved := "cuda:0" if name == "cuda" else name) not in usable:
        raise InputError(f"torch finds no device {name}. Choose from: {', '.join(usable)}.")
    return torch.device(resolved)


def _task(args: argparse.Namespace, preset: Preset) -> Task:
    if args.model and args.model not in (models := MODELS.get(args.experiment, [])):
        remedy = f"Choose from: {', '.join(models)}." if models else "Leave --model out."
        raise InputError(f"{args.experiment} has no model {args.model}. {remedy}")
    if args.experiment != "theory" and not (args.data and args.data.exists()):
        cause = f"{args.data} does not exist" if args.data else "--data is missing"
        raise InputError(f"{cause}. docs/experiments.md says what data {args.experiment} needs.")
    if any(path.is_file() for path in (args.results, *args.results.parents)):
        raise InputError(f"{args.results} cannot be a folder. Give --results another path.")
    torch.backends.cudnn.allow_tf32 = False  # Its rounding would swamp differences of gradients.
    if args.threads:
        torch.set_num_threads(args.threads)
    if args.allow_pickle:
        if args.experiment not in ("cifar10", "smoothness"):
            raise InputError(f"{args.experiment} reads no pickles. Leave --allow-pickle out.")
        preset = replace(preset, task_options=preset.task_options | {"allow_pickle": True})
    return preset.load(args.data, _device(args.device))


def _base_run(args: argparse.Namespace, preset: Preset, task: Task) -> Run:
    run = replace(preset.run, batch=args.batch or preset.run.batch)
    if args.model:
        run = replace(run, model={"name": args.model})
    if epochs := args.epochs or preset.epochs:
        epoch = steps_per_epoch(task.examples, run.batch)
        run = replace(run, steps=epochs * epoch, evaluate_every=epoch)
    return replace(run, steps=args.steps or run.steps)


def _preset(args: argparse.Namespace) -> Preset:
    presets = PRESETS[args.experiment]
    args.preset = args.preset or next(name for name in presets if name.startswith("small"))
    if args.preset not in presets:
        raise InputError(
            f"{args.experiment} has no preset {args.preset}. Choose from: {', '.join(presets)}."
        )
    return presets[args.preset]


def _run(args: argparse.Namespace) -> None:
    preset = _preset(args)
    if args.warmup and preset.run.schedule == "plateau":
        raise InputError(f"The schedule of {args.experiment} has no warm-up. Leave --warmup out.")
    dictated = args.experiment == "theory"
    if dictated and (args.lr or args.warmup):
        raise InputError("The theorems set the learning rates. Leave --lr and --warmup out.")
    lr = args.lr or next((e.lr for e in preset.entries if e.optimizer == args.optimizer), 0.0)
    if not (lr or dictated):
        raise InputError(f"This preset has no learning rate for {args.optimizer}. Give --lr.")
    task = _task(args, preset)
    run = replace(_base_run(args, preset, task), optimizer=args.optimizer, lr=lr, seed=args.seed)
    run = replace(run, options=run.options | dict(args.option))
    if args.warmup is not None:
        run = replace(run, warmup=args.warmup)
    folder = args.results / "runs" / args.experiment
    result = train(task, run, folder)
    scores = ", ".join(f"{name} {value:.4g}" for name, value in result.get("test", {}).items())
    print("The run diverged. Lower --lr." if result["diverged"] else f"Test {scores}.")
    print(f"Result: {folder / run.name(task.fingerprint, task.device.type)}.json")


def _study(args: argparse.Namespace) -> None:
    preset = _preset(args)
    offered = list(dict.fromkeys(entry.optimizer for entry in preset.entries))
    if absent := set(args.optimizers or []) - set(offered):
        raise InputError(f"This study has no {min(absent)}. Choose from: {', '.join(offered)}.")
    if args.experiment == "theory" and (args.steps or args.epochs):
        raise InputError("The theory study sets each run's steps. Leave --steps and --epochs out.")
    if args.experiment == "cifar10" and args.model:
        raise InputError("The cifar10 study chooses its own ResNets. Leave --model out.")
    if preset.study is TimeToLoss and args.trials:
        raise InputError("This study tunes until no neighbour is better. Leave --trials out.")
    entries = [entry for entry in preset.entries if entry.optimizer in (args.optimizers or offered)]
    protocol = replace(
        preset.protocol,
        seeds=tuple(dict.fromkeys(args.seeds or preset.protocol.seeds)),
        trials=args.trials or preset.protocol.trials,
    )
    task = _task(args, preset)
    folder = args.results / "runs" / args.experiment
    results = preset.study(task, _base_run(args, preset, task), entries, protocol, folder).results()
    # A study with changed options gets its own file, so that the preset's results are kept.
    changes = {name: getattr(args, name) for name in NARROWING if getattr(args, name)}
    suffix = f"-{digest(str(changes).encode())}" if changes else ""
    path = args.results / f"{args.experiment}-{args.preset}{suffix}.json"
    about = {"experiment": args.experiment, "preset": args.preset}
    write_json(path, about | results | ({"changes": changes} if changes else {}))
    print(f"Results: {path}")


def _report(args: argparse.Namespace) -> None:
    from experiments.report import write_report  # matplotlib is slow to import

    print(f"Report: {write_report(args.results, args.to or args.results)}")


def main(arguments: list[str] | None = None) -> None:
    args = _parser().parse_args(arguments)
    try:
        {"run": _run, "study": _study, "report": _report}[args.command](args)
    except InputError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command again to resume.")
