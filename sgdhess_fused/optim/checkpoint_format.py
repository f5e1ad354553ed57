"""Checkpoint format 4, and the migration from the older formats. docs/saving.md lists the keys.

torch.distributed.checkpoint keeps only "state" and "param_groups". When it loads, it reads the keys
that the new optimizer's `state_dict()` has and silently ignores all others. So format 4 stores
everything in those two places, under the same keys whatever the options. A buffer that is not in
use is saved as an empty placeholder, whose shape torch then compares with the saved one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgdhess_fused.optim import saved_codes
from sgdhess_fused.optim.options import WHOLE_OPTIMIZER
from sgdhess_fused.update.rule import ParamState, Rule
from sgdhess_fused.update.scalars import state_key
from sgdhess_fused.update.state import making_state

Checkpoint = dict[str, Any]
Group = dict[str, Any]

VERSION = 4
WRAPPER_RULE = "corrected"  # the `rule` in HessianCorrected's groups
WRAPPER_PREFIX = "corrected_"  # of HessianCorrected's own keys in a parameter's state
# This is the first key that torch misses in an older checkpoint, so its error quotes the remedy.
MARKER = "use_LoadPlanner_for_older_formats"
ADDED_SCALARS = ("checksum", "push_scale", "largest_lr")  # which formats 1 to 3 lack
STATE_DTYPES = (None, "float32", "bfloat16", "int8")
# Keys that only `state_dict()` fills in. An optimizer's own groups have them too, because from a
# flattened checkpoint torch loads only the keys of those.
UNFILLED = dict.fromkeys(("skips", "dropped_terms", "param_counts"))
# Keys whose saved values never go into an optimizer's groups.
SAVED_ONLY = {*UNFILLED, "state_dtype", "wrapped_optimizer"}
SHARED_BY_GROUPS = {
    *(*WHOLE_OPTIMIZER, *UNFILLED),
    *("state_dtype", "rule", "format_version", "eval_mode"),
}


class ParamCounts(NamedTuple):
    """Numbers of parameters, which a saved group holds as a plain tuple under "param_counts"."""

    in_group: int
    total: int  # this and the rest count over the whole optimizer
    with_state: int
    of_16_bits: int
    empty_groups: int


def with_counts(checkpoint: Checkpoint, params: Sequence[Tensor]) -> list[Group]:
    """Return the checkpoint's groups with their "param_counts"."""
    groups, state = checkpoint["param_groups"], checkpoint["state"]
    with_state = sum(bool(state.get(key)) for group in groups for key in group["params"])
    narrow = sum(param.element_size() == 2 for param in params)
    totals = len(params), with_state, narrow, sum(not group["params"] for group in groups)
    return [group | {"param_counts": (len(group["params"]), *totals)} for group in groups]


def placeholder(device: torch.device | str = "cpu") -> Tensor:
    """Stands for an absent value. No real state has its dtype, so it is never mistaken for one."""
    return torch.empty(0, dtype=torch.bool, device=device)


def is_placeholder(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bool and value.shape == (0,)


def added_scalars(rule: Rule) -> ParamState:
    """Return the scalars of the rule's state that formats 1 to 3 lack, as zeros."""
    keys = (key for key in map(state_key, rule.param_scalars) if key in ADDED_SCALARS)
    return {key: torch.zeros((), dtype=torch.float64, device="cpu") for key in keys}


def saved_entry(entry: ParamState, param: Tensor, group: Group, rule: Rule) -> ParamState:
    """Return a parameter's state with every key of the format."""
    if "step_scale" not in entry:  # it is empty, or the user built it with torch's keys only
        return entry
    entry = saved_codes.to_save(rule, entry, param)
    optional = ["compensation", "block_scales", *["direction"] * ("nesterov" in group)]
    optional += ["trend"] * rule.offers_extrapolation
    unused = {key: placeholder(param.device) for key in optional if key not in entry}
    with making_state():  # templates.py reads its version counter
        marker = torch.ones((), dtype=torch.bool, device=param.device)
    return {MARKER: marker} | added_scalars(rule) | entry | unused


def with_checksums(checkpoint: Checkpoint, checksums: list[float | None]) -> Checkpoint:
    """Replace the checksums of the weights. `checksums` has one, or None, for each parameter."""
    state, groups = dict(checkpoint["state"]), checkpoint["param_groups"]
    name = WRAPPER_PREFIX * (groups[0].get("rule") == WRAPPER_RULE) + "checksum"
    for key, value in zip((k for group in groups for k in group["params"]), checksums, strict=True):
        if value is not None:
            state[key] = state[key] | {name: torch.tensor(value, dtype=torch.float64, device="cpu")}
    return checkpoint | {"state": state}


def check_is_checkpoint(checkpoint: Checkpoint) -> None:
    if not {"state", "param_groups"} <= checkpoint.keys():
        raise ValueError(
            f"This is not an optimizer's checkpoint: it has the keys {list(checkpoint)[:4]}, not "
            "'state' and 'param_groups'. Pass what optimizer.state_dict() returned."
        )


def read(checkpoint: Checkpoint, current: Sequence[Group]) -> Checkpoint:
    """Return the checkpoint in the current format, without placeholders and unused keys."""
    groups = _with_empty_groups(list(map(_read_group, checkpoint["param_groups"])), current)
    state = {
        key: _read_entry(entry) if isinstance(entry, dict) else entry
        for key, entry in checkpoint["state"].items()
    }
    return migrate(checkpoint | {"state": state, "param_groups": groups})


def migrate(checkpoint: Checkpoint) -> Checkpoint:
    """Convert formats 1 to 3 to format 4. Any other checkpoint is returned as it is.

    The older formats left out the limits and `lead_scale` where they were not in use, kept the
    counts at the top level, and wrote `lookahead="eval"` in eval mode.
    """
    groups = checkpoint["param_groups"]
    if not any(group.get("format_version") in (1, 2, 3) for group in groups):
        return checkpoint
    rest = dict(checkpoint)
    # LoadPlanner moves the counts into a group. A group with `eval_mode` has those of a template.
    counts = {} if "eval_mode" in groups[0] else groups[0]
    added = {name: rest.pop(name, counts.get(name, 0)) for name in ("skips", "dropped_terms")}
    added["format_version"] = VERSION
    # Pickled optimizers kept the mode at the top level.
    added["eval_mode"] = rest.pop("is_in_eval_mode", groups[0]["lookahead"] == "eval")
    groups = [with_limits(g) | added | {"lookahead": bool(g["lookahead"])} for g in groups]
    state = dict(checkpoint["state"])
    for key, entry in state.items():
        if isinstance(entry, dict) and "step_scale" in entry and groups[0]["rule"] != WRAPPER_RULE:
            state[key] = {"lead_scale": torch.zeros_like(torch.as_tensor(entry["step"]))} | entry
    return rest | {"state": state, "param_groups": groups}


def _with_empty_groups(saved: list[Group], current: Sequence[Group]) -> list[Group]:
    """Complete the groups without parameters, whose options torch's `set_state_dict` may lose."""
    full = next((group for group in saved if group["params"]), None)
    if full is None or len(saved) != len(current):
        return saved
    shared = {name: full[name] for name in SHARED_BY_GROUPS if name in full}
    return [
        {k: v for k, v in (now | old).items() if k not in SHARED_BY_GROUPS} | shared
        if not (old["params"] or now["params"])
        else old
        for old, now in zip(saved, current, strict=True)
    ]


def unsupported(what: str) -> ValueError:
    return ValueError(
        f"The checkpoint uses {what}, which this version of sgdhess_fused does not support. "
        "To load it, upgrade sgdhess_fused."
    )


def with_limits(group: Group) -> Group:
    names = ["max_correction", *["max_grad_norm"] * (group.get("rule") != WRAPPER_RULE)]
    return group | {name: group.get(name) for name in names}


def _read_group(saved: Group) -> Group:
    group = {name: value for name, value in saved.items() if not is_placeholder(value)}
    if isinstance(group.get("rule"), dict):  # LoadPlanner put the keys that we lack there
        group.update(group.pop("rule"))
    group = {k: v for k, v in group.items() if v is not None or k not in UNFILLED}
    if "format_version" in group:
        if group["format_version"] not in range(1, VERSION + 1):
            raise unsupported(f"format version {group['format_version']!r}")
        if group.get("state_dtype") not in STATE_DTYPES:
            raise unsupported(f"state_dtype={group['state_dtype']}")
    return group


def _read_entry(saved: ParamState) -> ParamState:
    markers = MARKER, WRAPPER_PREFIX + MARKER
    return {k: v for k, v in saved.items() if not (is_placeholder(v) or k in markers)}
