"""Lets torch.distributed.checkpoint load AdamW's checkpoint into AdamHess's state, which has more.

Keys are flat, as PREFIX + "param_groups.GROUP.OPTION" and PREFIX + "state.PARAMETER.NAME".
"""

import re
from collections.abc import Collection
from typing import Any

from sgdhess_fused.optim.checkpoints import check_adam_options
from sgdhess_fused.torch_private.load_planner import Inspection

_RULE = re.compile(r"((?:.*\.)?)(param_groups\..+\.)rule")
ADAMW_STATE = frozenset({"step", "exp_avg", "exp_avg_sq"})
_CHECKED_OPTIONS = ("amsgrad", "weight_decay", "decoupled_weight_decay")


def leave_out_own_keys(wanted: dict[str, Any], saved: Collection[str]) -> Inspection | None:
    """Options that AdamW lacks stay as they are, and state that it lacks becomes zero, as d is."""
    found = [
        match
        for key, value in wanted.items()
        if isinstance(value, str) and value == "adam" and key not in saved
        if (match := _RULE.fullmatch(key)) and f"{match[1]}{match[2]}amsgrad" in saved
    ]
    if not found:
        return None
    groups = {match[1] + match[2] for match in found}
    states = tuple({f"{match[1]}state." for match in found})
    for key in [key for key in wanted if key not in saved]:
        owner, _, name = key.rpartition(".")
        if f"{owner}." in groups:
            del wanted[key]
        elif key.startswith(states) and f"{owner}.exp_avg" in saved and name not in ADAMW_STATE:
            wanted.pop(key).zero_()
    options = {group + name: group for group in groups for name in _CHECKED_OPTIONS}

    def check(values: dict[str, Any]) -> None:
        group = options[next(reversed(values))]
        check_adam_options({n: values[group + n] for n in _CHECKED_OPTIONS if group + n in values})

    return {key for key in options if key in saved}, check
