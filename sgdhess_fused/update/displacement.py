"""The last step d, which is not stored but is a scalar times a buffer."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES
from sgdhess_fused.torch_private.optim import foreach_mul
from sgdhess_fused.update.rule import ParamState, Rule
from sgdhess_fused.update.state import buffer_mismatch


def displacements(
    rule: Rule,
    state: Mapping[Tensor, ParamState],
    params: Sequence[Tensor],
    factor: Tensor | None = None,
) -> list[Tensor | None]:
    """factor × d in the momentum's dtype, or None for a parameter that has not been stepped."""
    found: list[Tensor | None] = [None] * len(params)
    by_device: dict[torch.device, list[tuple[int, ParamState]]] = {}
    for index, param in enumerate(params):
        if "step_scale" in (entry := state.get(param, {})) and rule.momentum_key in entry:
            if mismatch := buffer_mismatch(entry[rule.momentum_key], param):
                raise ValueError(
                    f"A parameter's {rule.momentum_key} {mismatch}. After replacing its data, "
                    "start it afresh with `del optimizer.state[parameter]`."
                )
            by_device.setdefault(param.device, []).append((index, entry))

    for device, members in by_device.items():
        scales = torch.stack([entry["step_scale"].to(device) for _, entry in members])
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


def any_moved(state: Mapping[Tensor, ParamState], params: Sequence[Tensor]) -> bool:
    """Whether the last step moved one of `params`. This waits for the device."""
    return any(bool(state.get(p, {}).get("step_scale", 0)) for p in params)
