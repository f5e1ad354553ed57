"""`HessianCorrected`'s checkpoint: its optimizers' end to end, with its own state among theirs.

It has the form of one optimizer's, because torch.distributed.checkpoint keeps nothing else.
"""

from collections.abc import Mapping, Sequence
from itertools import count, islice
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sgdhess_fused.optim import joined_state
from sgdhess_fused.update.rule import ParamState

Checkpoint = dict[str, Any]


def join(optimizers: Sequence[Optimizer], ours: Mapping[Tensor, ParamState]) -> Checkpoint:
    groups, state, extras, numbers = [], {}, [], count()
    for optimizer in optimizers:
        rest = dict(optimizer.state_dict())
        if not {"state", "param_groups"} <= rest.keys():  # it has a form of its own
            rest = {"state": {}, "param_groups": optimizer.param_groups, "whole": rest}
        theirs = rest["state"] = dict(rest["state"])
        for saved, live in zip(rest.pop("param_groups"), optimizer.param_groups, strict=True):
            keys = list(islice(numbers, len(live["params"])))
            groups.append(saved | {"params": keys})
            for old, new, param in zip(saved["params"], keys, live["params"], strict=True):
                if entry := joined_state.joined(theirs.pop(old, {}), ours.get(param, {})):
                    state[new] = entry
        extras.append({key: value for key, value in rest.items() if key != "state" or value})
    return {"state": state, "param_groups": groups} | ({"extras": extras} if any(extras) else {})


def split(
    checkpoint: Checkpoint, groups: Sequence[dict[str, Any]], optimizers: Sequence[Optimizer]
) -> tuple[list[Checkpoint], Checkpoint]:
    """Each optimizer's checkpoint, with `groups` for the saved ones, and the wrapper's state."""
    parts, ours, remaining = [], {}, iter(groups)
    listed = {key for group in groups for key in group["params"]}
    # What is left over belongs to the only optimizer, if this is its own checkpoint.
    alone = {k: v for k, v in checkpoint.items() if k not in ("skips", "dropped_terms")}
    alone["state"] = {key: value for key, value in alone["state"].items() if key not in listed}
    extras = checkpoint.get("extras") or [alone if len(optimizers) == 1 else {}] * len(optimizers)
    for optimizer, extra in zip(optimizers, extras, strict=True):
        state, own_groups, numbers = dict(extra.get("state", {})), [], count()
        for group in islice(remaining, len(optimizer.param_groups)):
            own_groups.append(group | {"params": list(islice(numbers, len(group["params"])))})
            for old, new in zip(group["params"], own_groups[-1]["params"], strict=True):
                theirs, ours[old] = joined_state.split(checkpoint["state"].get(old, {}))
                if theirs:
                    state[new] = theirs
        parts.append(extra.get("whole") or extra | {"state": state, "param_groups": own_groups})
    return parts, {"state": ours, "param_groups": groups}


def load_all(optimizers: Sequence[Optimizer], parts: Sequence[Checkpoint]) -> None:
    """If one refuses its part, those before it get back what they had."""
    before = [(each, each.state, each.param_groups) for each in optimizers]
    try:
        for optimizer, part in zip(optimizers, parts, strict=True):
            optimizer.load_state_dict(part)
    except BaseException:
        for optimizer, state, groups in before:
            if optimizer.state is not state:
                optimizer.state, optimizer.param_groups = state, groups
        raise
