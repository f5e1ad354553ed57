"""Checks that a checkpoint fits an optimizer, and builds the groups and state to install.

The checkpoint may be this package's, torch's SGD's or AdamW's, or that of the paper's authors'
class. `Optimizer.load_state_dict` would round fp32 state to the dtype of a 16-bit parameter, so the
state is rebuilt here instead. Nothing in this module changes the optimizer or the checkpoint.
"""

import copy
import warnings
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import is_sharded
from sgdhess_fused.optim import saved_codes
from sgdhess_fused.optim.checkpoint_format import (
    SAVED_ONLY,
    SHARED_BY_GROUPS,
    WRAPPER_RULE,
    Checkpoint,
    Group,
    ParamCounts,
    added_scalars,
)
from sgdhess_fused.optim.options import LIMITS, plain, plain_options
from sgdhess_fused.runtime.devices import scalar_dtype
from sgdhess_fused.update.checks import namer
from sgdhess_fused.update.rule import ParamState, Rule
from sgdhess_fused.update.scalars import state_key
from sgdhess_fused.update.state import (
    buffer_mismatch,
    convert_buffers,
    making_state,
    shared_scalars,
)

# Options of torch's optimizers that choose an implementation, or that a rule may have no use for.
FOREIGN_OPTIONS = {
    *("foreach", "fused", "differentiable", "capturable", "amsgrad", "decoupled_weight_decay"),
    *("momentum", "dampening", "nesterov"),
}
# The parts that DDP, torch.compile, FSDP and activation checkpointing insert into names.
WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def by_name(checkpoint: Checkpoint, current: Sequence[Group]) -> Checkpoint:
    """Return the checkpoint in the order of `current`, if the parameters of both have names."""
    saved = checkpoint["param_groups"]
    for side in (saved, current):
        is_named = all(len(g.get("param_names", ())) == len(g["params"]) for g in side)
        if not (is_named and any(g["params"] for g in side)):
            return checkpoint
    # String keys mean that torch.distributed.checkpoint has matched the parameters already.
    is_matched = any(isinstance(key, str) for group in saved for key in group["params"])
    unnamed = [{k: v for k, v in group.items() if k != "param_names"} for group in saved]
    if is_matched or (matched := _match(saved, current)) is None:
        return checkpoint | {"param_groups": unnamed}

    groups = []
    spare = (group for group in unnamed if not group["params"])
    for now, places in zip(current, matched, strict=True):
        sources = [unnamed[number] for number in dict.fromkeys(number for number, _ in places)]
        if not sources:
            shared = {k: saved[0][k] for k in SHARED_BY_GROUPS if k in saved[0]}
            sources = [next(spare, now | shared)]
        members = {
            "params": [key for _, key in places],
            "param_counts": saved[0].get("param_counts"),
        }
        options = [source | members for source in sources]
        if any(not _equal(other, options[0]) for other in options[1:]):
            raise ValueError(
                f"The group of {now['param_names'][0]!r} contains parameters that were saved in "
                "separate groups with different options. Group them as they were saved."
            )
        groups.append(options[0])
    return checkpoint | {"param_groups": groups}


def _match(saved: Sequence[Group], current: Sequence[Group]) -> list[list[tuple[int, Any]]] | None:
    """Return each parameter's saved group and key, by group, or None to load by position."""
    places = [(number, key) for number, group in enumerate(saved) for key in group["params"]]
    same_sizes = [len(g["params"]) for g in saved] == [len(g["params"]) for g in current]
    has_moved, spellings = False, list(zip(_spellings(saved), _spellings(current), strict=True))
    for old, new in spellings:
        if old == new and same_sizes:
            return None
        if set(old) == set(new) and len(old) == len(new) == len(set(new)):
            found = map(dict(zip(old, places, strict=True)).__getitem__, new)
            return [[next(found) for _ in group["params"]] for group in current]
        common = set(old) & set(new)
        has_moved |= any(a != b and common & {a, b} for a, b in zip(old, new, strict=False))

    theirs, ours = spellings[0]
    if same_sizes and not has_moved:
        then, now = next(pair for pair in zip(theirs, ours, strict=True) if pair[0] != pair[1])
        warnings.warn(
            f"The checkpoint names some parameters differently ({then!r} and {now!r}), so it "
            "is loaded by position.",
            stacklevel=6,
        )
        return None
    missing, extra = sorted({*ours} - {*theirs}), sorted({*theirs} - {*ours})
    cause = (
        f"the checkpoint lacks {missing[:3]}, and the optimizer lacks {extra[:3]}"
        if missing or extra
        else f"{max(ours, key=[*ours, *theirs].count)!r} names several parameters"
    )
    raise ValueError(
        f"The checkpoint's parameter names do not match the optimizer's: {cause}. Load the "
        'checkpoint of this model. To load by position, delete "param_names" from its groups.'
    )


def _spellings(groups: Sequence[Group]) -> list[Sequence[Any]]:
    """Return the names as given, without wrappers, without a common prefix, and by group."""
    names = [name for group in groups for name in group.get("param_names", ())]
    bare = [tuple(part for part in str(name).split(".") if part not in WRAPPERS) for name in names]
    columns = zip(*(parts[:-1] for parts in bare), strict=False)
    prefix = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    numbers = [number for number, group in enumerate(groups) for _ in group["params"]]
    return [names, bare, [parts[prefix:] for parts in bare], list(zip(numbers, bare, strict=True))]


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    return bool(torch.all(a == b) if isinstance(a, Tensor) or isinstance(b, Tensor) else a == b)


def read_groups(checkpoint: Checkpoint, current: Sequence[Group], rule: Rule) -> list[Group]:
    """Return the checkpoint's groups, with the options that they lack taken from `current`."""
    saved = checkpoint["param_groups"]
    sizes, wanted = ([len(group["params"]) for group in groups] for groups in (saved, current))
    if sizes != wanted:
        raise ValueError(
            f"The checkpoint's parameter groups have sizes {sizes} and the optimizer's {wanted}, "
            "so it belongs to another model or grouping. Build the optimizer as it was when saved."
        )
    merged = []
    for old, now in zip(saved, current, strict=True):
        if "format_version" in old and old.get("rule") != now["rule"]:
            raise ValueError(
                f"The checkpoint was saved by an optimizer of the kind {old.get('rule')!r}, but "
                f"this one is of the kind {now['rule']!r}. Load it into the class that saved it."
            )
        ignored = set(SAVED_ONLY)
        if now["rule"] != WRAPPER_RULE:
            ignored.add("backend")  # it belongs to the machine, not to the run
            # In a full state dict, torch's options arrive merged with the optimizer's own.
            if "format_version" not in old or ("foreach" in old and "foreach" not in now):
                _check_foreign(old, rule)
                ignored |= FOREIGN_OPTIONS - now.keys()
        # A limit stays in force unless the checkpoint has its own.
        ignored |= {name for name in LIMITS if old.get(name) is None}
        # A DictConfig, say, was saved as a dict, and the user's code expects the DictConfig.
        retyped = (k for k in old.keys() & now.keys() if type(old[k]) is not type(now[k]))
        ignored |= {name for name in retyped if _equal(plain(now[name]), old[name])} - {"params"}
        loaded = {name: value for name, value in old.items() if name not in ignored}
        merged.append(now | {"eval_mode": False} | plain_options(loaded))
    return merged


def _check_foreign(old: Group, rule: Rule) -> None:
    origin, option, _ = rule.torch_checkpoint
    if option not in old and "format_version" not in old and old["params"]:
        raise ValueError(
            f"The checkpoint was saved by another optimizer: its groups have no {option!r}. This "
            f"optimizer loads its own checkpoints and those of torch.optim.{origin}."
        )
    is_coupled = old.get("weight_decay") and not old.get("decoupled_weight_decay", True)
    if rule.decouples_weight_decay and (old.get("amsgrad") or is_coupled):
        raise ValueError(
            "The checkpoint uses amsgrad or Adam's coupled weight_decay, and AdamHess has neither. "
            "Load a checkpoint of plain AdamW, or start with fresh optimizer state."
        )


def keep_small_updates(
    checkpoint: Checkpoint, groups: list[Group], rule: Rule, has_kahan: bool
) -> None:
    """Turn `kahan` on in `groups` if 16-bit weights would otherwise stop training.

    With kahan=False, only rounded state makes the weights round stochastically. A checkpoint brings
    its `kahan` along, but neither its `state_dtype` nor the dtype of its weights.
    """
    first = checkpoint["param_groups"][0]
    if rule.rounds_state or first.get("kahan", True):
        return
    entries = (entry for entry in checkpoint["state"].values() if isinstance(entry, dict))
    had_rounded_state = first.get("state_dtype") in ("bfloat16", "int8") or any(
        getattr(entry.get(rule.momentum_key), "dtype", None) == torch.bfloat16 for entry in entries
    )
    had_wide_weights = (counts := first.get("param_counts")) and not ParamCounts(*counts).of_16_bits
    if had_rounded_state:
        warnings.warn(
            "The saved run rounded its 16-bit weights stochastically, but this optimizer does not. "
            "kahan=True has been set so that small updates are not lost. To continue with the "
            "saved settings, build the optimizer with the saved run's state_dtype.",
            stacklevel=2,
        )
    if had_rounded_state or (had_wide_weights and has_kahan):
        for group in groups:
            group["kahan"] = True


@making_state()
def read_state(
    checkpoint: Checkpoint, groups: Sequence[Group], current: Sequence[Group], rule: Rule
) -> dict[Tensor, ParamState]:
    """Return a copy of the checkpoint's state, on the parameters' devices and in their layouts."""
    name, saved = namer(current), checkpoint["state"]
    members = [
        (key, param, group, "format_version" in old)
        for old, group, now in zip(checkpoint["param_groups"], groups, current, strict=True)
        for key, param in zip(old["params"], now["params"], strict=True)
    ]
    others = saved.keys() - {member[0] for member in members}
    if strays := [key for key in others if not isinstance(key, str) or key.isdigit()]:
        raise ValueError(
            f"The checkpoint has state for {sorted(map(repr, strays))[:3]}, which its groups do "
            "not list. Save it again with torch.save; JSON, for one, turns the keys into strings."
        )

    state = {key: copy.deepcopy(saved[key]) for key in others}  # what a subclass keeps there
    shared = shared_scalars(rule, (saved.get(key, {}) for key, *_ in members))
    for index, (key, param, group, is_ours) in enumerate(members):
        entry = {k: v for k, v in saved.get(key, {}).items() if v is not None}
        for buffer in entry.keys() & {*rule.moment_keys, "compensation", "displacement"}:
            may_be_coded = buffer in rule.moment_keys
            if mismatch := buffer_mismatch(entry[buffer], param, may_be_coded=may_be_coded):
                raise ValueError(
                    f"The checkpoint's {buffer} for {name(index)} {mismatch}. It belongs to "
                    "another model or sharding: load the checkpoint that was saved with these "
                    "weights. To change the number of ranks, use torch.distributed.checkpoint."
                )
        entry = saved_codes.from_saved(rule, entry, param, name(index))
        # A user may have rebuilt an entry with only torch's keys, and saved before the next step.
        if not is_ours or entry.keys() <= rule.torch_checkpoint.state_keys:
            entry = _translated(entry, group, rule)
            entry |= shared if entry else {}
        if entry:
            state[param] = _copied(entry, param, rule, group, name(index))
    return state


def _translated(entry: ParamState, group: Group, rule: Rule) -> ParamState:
    """Convert another optimizer's state for one parameter to this rule's."""
    if unknown := entry.keys() - rule.torch_checkpoint.state_keys:
        raise ValueError(
            f"The checkpoint was saved by another optimizer: its state has {sorted(unknown)}. Load "
            "it into the class that saved it."
        )
    if rule.momentum_key not in entry:
        return {}
    kept = {key: value for key, value in entry.items() if key not in ("displacement", "max_grad")}
    translated = rule.scalars_for_torch_state(group) | kept
    if "displacement" in entry and group.get("nesterov"):
        translated |= {rule.second_key: entry["displacement"], "step_scale": 1.0}
    elif "displacement" in entry:
        # The group's lr may have changed since the last step, so d itself gives the scale.
        d, m = (entry[k].detach().cpu().double() for k in ("displacement", rule.momentum_key))
        squares = float((m * m).sum())
        translated["step_scale"] = float((d * m).sum()) / squares if squares else 0.0
    return translated


def _copied(entry: ParamState, param: Tensor, rule: Rule, group: Group, name: str) -> ParamState:
    if "trend" not in entry:  # otherwise it is not of an older format
        entry = added_scalars(rule) | entry
    scalars = [state_key(scalar) for scalar in (*rule.param_scalars, *rule.global_scalars)]
    required = [
        rule.momentum_key,
        *scalars,
        *([rule.second_key] if rule.second_is_variance else []),
    ]
    if missing := [key for key in required if key not in entry]:
        raise ValueError(f"The checkpoint is damaged: {name} has no {missing}. Load an intact one.")

    dtypes = rule.buffer_dtypes(param, group | {"extrapolation": "trend" in entry}, entry)
    copied = {k: v for k, v in entry.items() if k != "compensation" or k in dtypes}
    convert_buffers(rule, copied, param, {k: v for k, v in dtypes.items() if k in entry}, set())
    for key in scalars:
        value = torch.as_tensor(entry[key], dtype=scalar_dtype(param.device), device=param.device)
        if value.numel() != 1:
            raise ValueError(
                f"The checkpoint is damaged: the {key} of {name} is not a scalar. Load an "
                "unchanged copy of what state_dict() returned."
            )
        copied[key] = value.detach().reshape(()).clone()
    # With allow_partial_load=True, SGD's momentum arrives beside a fresh optimizer's step count.
    momentum = copied[rule.momentum_key]
    if copied["step"] == 0 and (momentum.full_tensor() if is_sharded(momentum) else momentum).any():
        copied["step"] += 1
    return copied
