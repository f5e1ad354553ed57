"""This package's options in Hugging Face's `optim_args`, and the arguments that go unheeded."""

import ast
import contextlib
import inspect
import warnings
from typing import Any

import torch
from transformers import TrainingArguments

from sgdhess_fused.optim.adam import AdamHess
from sgdhess_fused.optim.corrected import HessianCorrected
from sgdhess_fused.optim.options import ONLY_IF_SET
from sgdhess_fused.optim.protocol import CorrectedOptimizer

_WORDS: dict[str, Any] = {"true": True, "false": False, "none": None, "inf": float("inf")}
_WORDS |= {
    f"{prefix}{name}": getattr(torch, name)
    for prefix in ("", "torch.")
    for name in ("bfloat16", "float32")
}
_NOT_SAVED = ("backend", "state_dtype", "foreach", "fused", "capturable")


def asks_for_adamw(args: TrainingArguments) -> bool:
    return args.optim in ("adamw_torch", "adamw_torch_fused")


def split(args: TrainingArguments) -> tuple[dict[str, Any], str]:
    """The options for AdamHess or HessianCorrected, and what is left for the wrapped optimizer."""
    kind = AdamHess if asks_for_adamw(args) else HessianCorrected
    parameters = inspect.signature(kind).parameters.values()
    offered = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    ours, rest = {}, []
    for item in filter(None, "".join((args.optim_args or "").split()).split(",")):
        name, _, text = item.partition("=")
        if name in offered and text:
            ours[name] = _value(text)
        elif kind is HessianCorrected and text:
            rest.append(item)
        else:
            raise ValueError(
                f'optim_args has "{item}". Write NAME=VALUE, with NAME one of {offered}. The rate, '
                "betas and decay come from the other arguments."
            )
    return ours, ",".join(rest)


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    return text  # such as a backend's name


def choices(args: TrainingArguments) -> dict[str, Any]:
    """What `optim_args` sets in the groups, or implies, since a limit needs the exact term."""
    ours = {name: value for name, value in split(args)[0].items() if name not in _NOT_SAVED}
    if ours.get("max_correction") is not None:
        ours.setdefault("lookahead", False)
    return ours | ({"max_correction": None} if ours.get("lookahead") else {})


def impose(optimizer: CorrectedOptimizer, options: dict[str, Any]) -> None:
    """Put back `choices` that a checkpoint has replaced. The weights must be loaded."""
    for group in optimizer.param_groups:
        group.update({name: value for name, value in options.items() if name != "lookahead"})
        for name in ONLY_IF_SET:
            if group.get(name) is None:
                group.pop(name, None)
    if "lookahead" in options:
        optimizer.set_lookahead(options["lookahead"])


def warn_of_ignored(args: TrainingArguments, given: dict[str, Any], group: dict[str, Any]) -> None:
    """`given` are the keywords of `optimizer_cls_and_kwargs`, and `group` the first it made."""
    settings = {
        "lr": {"learning_rate": args.learning_rate},
        "betas": {"adam_beta1": args.adam_beta1, "adam_beta2": args.adam_beta2},
        "eps": {"adam_epsilon": args.adam_epsilon},
    }
    ignored = ["optim_args"] if args.optim_args else []
    for option, arguments in settings.items():
        in_use = group.get(option, ())
        values = in_use if isinstance(in_use, tuple | list) else [in_use]
        for (name, asked), value in zip(arguments.items(), values, strict=False):
            # Whoever leaves an argument alone and gives the keyword knows which counts.
            was_chosen = option not in given or asked != getattr(TrainingArguments, name)
            if was_chosen and value != asked:
                ignored.append(f"{name}={asked} (it has {value})")
    if given.get("weight_decay", args.weight_decay) != args.weight_decay:
        ignored.append(f"its own weight_decay (the arguments' {args.weight_decay} counts)")
    if ignored:
        warnings.warn(
            f"With optimizer_cls_and_kwargs the optimizer ignores {', '.join(ignored)}. Make them "
            'agree, or leave it out and write optim_args="lookahead=True,correction=0.2".',
            stacklevel=3,
        )
