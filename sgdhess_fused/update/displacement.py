"""The last step d, which is not stored but is a scalar times a buffer."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES
from sgdhess_fused.torch_private.optim import foreach_mul
from sgdhess_fused.update.rule import ParamState, Rule
from sgdhess_fused.update.state import buffer_mismatch, read_scalar


def displacements(
    rule: Rule,
    state: Mapping[Tensor, ParamState],
    params: Sequence[Tensor],
    factor: Tensor | None = None,
) -> list[Tensor | None]:
    """factor × d in the momentum's dtype, or None for a parameter that has not been stepped."""
    found: list[Tensor | None] = [None] * len(params)
    by_device: dict[torch.device, list[tuple[int, ParamState]]] = {}
    for index, param in stepped(rule, state, params):
        by_device.setdefault(param.device, []).append((index, state[param]))

    for device, members in by_device.items():
        scales = torch.stack(
            [read_scalar(e["step_scale"], "step_scale", device) for _, e in members]
        )
        if factor is not None:
            scales = scales * factor.to(device)
        directions = [rule.direction(entry).to(device) for _, entry in members]
        if PLAIN_TYPES.issuperset(map(type, directions)):
            # In the directions' own dtype, a GPU multiplies them all in one launch.
            if len({d.dtype for d in directions}) == 1:
                scales = scales.to(directions[0].dtype)
            steps = foreach_mul(directions, list(scales.unbind()))
        else:
            steps = [d * scale for d, scale in zip(directions, scales, strict=True)]
        for (index, _), step, direction in zip(members, steps, directions, strict=True):
            found[index] = step.to(direction.dtype)
    return found


def stepped(
    rule: Rule, state: Mapping[Tensor, ParamState], params: Sequence[Tensor]
) -> Iterator[tuple[int, Tensor]]:
    """Those of `params` whose state records a step, with their places."""
    for index, param in enumerate(params):
        if _records_a_step(rule, entry := state.get(param, {})):
            for key in (rule.momentum_key, rule.second_key):
                if key in entry and (mismatch := buffer_mismatch(entry[key], param)):
                    raise ValueError(
                        f"A parameter's {key} {mismatch}. After replacing its data, "
                        "start it afresh with `del optimizer.state[parameter]`."
                    )
            yield index, param


def any_moved(rule: Rule, state: Mapping[Tensor, ParamState], params: Sequence[Tensor]) -> bool:
    """Whether the last step moved one of `params`. This waits for the device."""
    entries = (state.get(param, {}) for param in params)
    return any(_records_a_step(rule, entry) and bool(entry["step_scale"]) for entry in entries)


def _records_a_step(rule: Rule, entry: ParamState) -> bool:
    has_moments = rule.has_momentum(entry) and (
        rule.second_key in entry or not rule.always_has_second
    )
    return has_moments and "step_scale" in entry
