"""Runs a rule's own plain PyTorch maths, on any device. The fused backends must match it.

Scalars stay on the device here too, so a choice that depends on one is a `where`, not an `if`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.update.atomic import Write
from sgdhess_fused.update.plan import DeviceInputs, Plan, PlannedParam, Step
from sgdhess_fused.update.rounding import moved
from sgdhess_fused.update.rule import Moments, ParamValues, squared_norm
from sgdhess_fused.update.scalars import GlobalScalar, ParamScalar


def why_unavailable(device: torch.device) -> str | None:
    return None


class Runner:
    def __init__(self, plan: Plan, step: Step) -> None:
        self.plan = plan
        self.global_scalars = plan.scalars.global_scalars
        self.param_scalars = plan.scalars.param_scalars

    def prepare(self, step: Step, inputs: Tensor) -> None:
        given: Any = DeviceInputs(*inputs)
        sums = self.plan.scalars.sums
        moments: dict[int, Moments] = {}
        sums.zero_()
        for planned in self.plan.params:
            if (grad := step.grads[planned.position]) is not None:
                new = moments[planned.row] = self.new_moments(step, given, planned, grad)
                sums += (
                    torch.stack([squared_norm(new.momentum), new.gradient_sum]) / planned.replicas
                )
        self.moments = moments

    def writes(self, step: Step, inputs: Tensor) -> list[Write]:
        given: Any = DeviceInputs(*inputs)
        old, sums, moments = self.global_scalars, self.plan.scalars.sums, self.moments
        overflow = given.found_inf != 0
        if step.skip_nonfinite:
            overflow = overflow | ~sums.sum().isfinite()
        skip = overflow | ((given.may_be_state_init != 0) & (old[GlobalScalar.GRADIENT_SUM] == 0))
        norm = old[GlobalScalar.MOMENTUM_SUM].sqrt()
        clip = torch.where(norm > step.max_norm, step.max_norm / norm, 1)

        results = []
        for planned in self.plan.params:
            scalars = self.param_scalars[planned.row].clone()
            scalars[ParamScalar.ETA], scalars[ParamScalar.ALPHA] = self.rates(step, planned)
            scalars[ParamScalar.STEP_SCALE] = 0
            writes = [(self.param_scalars[planned.row], scalars)]
            if planned.row in moments:
                new = moments.pop(planned.row)
                new = new._replace(momentum=new.momentum * clip)
                writes += self.move(step, planned, new, scalars, norm)
            results += [(target, torch.where(skip, target, value)) for target, value in writes]

        updated = old.clone()
        updated[GlobalScalar.MOMENTUM_NORM], updated[GlobalScalar.CLIP_FACTOR] = norm, clip
        if step.rule.needs_gradient_norm:
            updated[GlobalScalar.PAST_SQUARED_NORMS] += old[GlobalScalar.LAST_SQUARED_NORM]
            updated[GlobalScalar.LAST_SQUARED_NORM] = (
                given.squared_norm if step.grad_is_corrected else old[GlobalScalar.GRADIENT_SUM]
            )
        updated = torch.where(skip, old, updated)
        updated[GlobalScalar.SKIPS] += overflow
        results.append((old, updated))
        # Through .data, as the kernels write: a new version would pass for a user's edit.
        return [partial(target.data.copy_, value) for target, value in results]

    def rates(self, step: Step, planned: PlannedParam) -> tuple[Tensor, Tensor]:
        group, scalars = step.groups[planned.group], self.param_scalars[planned.row]
        return step.rule.rates(group, scalars, self.global_scalars)

    def new_moments(self, step: Step, given: Any, planned: PlannedParam, grad: Tensor) -> Moments:
        group, m, hvp = step.groups[planned.group], planned.momentum, step.hvps[planned.position]
        g = grad.to(m.dtype) * (group.sign / given.grad_scale)
        h = torch.zeros_like(m) if hvp is None else hvp.to(m.dtype)
        h = h * (group.sign / given.hvp_scale)
        x, scalars = planned.weight.to(m.dtype), self.param_scalars[planned.row]
        return step.rule.new_moments(
            ParamValues(x, g, h, m, planned.second, scalars),
            group._replace(correction=0.0) if step.lookahead else group,
            self.rates(step, planned)[1],
            grad_is_corrected=step.grad_is_corrected,
        )

    def move(
        self, step: Step, planned: PlannedParam, new: Moments, scalars: Tensor, norm: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        """Complete `scalars`, and return each buffer with its new value."""
        group, weight = step.groups[planned.group], planned.weight
        x = weight.to(new.momentum.dtype)
        scalars[ParamScalar.STEP] += 1
        move = step.rule.move(x, new, group, scalars, norm)

        # lr/‖m‖ leaves the dtype's range once m has decayed into the subnormals.
        least = -1 / torch.finfo(x.dtype).tiny
        c = group.correction * group.momentum_coef / group.grad_coef if step.lookahead else 0.0
        scalars[ParamScalar.STEP_SCALE] = move.scale.clamp(min=least)
        scalars[ParamScalar.LOOKAHEAD_SCALE] = (c * move.scale).clamp(min=least) if c else 0
        step_size = scalars[ParamScalar.STEP_SCALE] + scalars[ParamScalar.LOOKAHEAD_SCALE]
        shift = move.shift + step_size * move.direction

        writes = [*moved(weight, planned.compensation, shift), (planned.momentum, new.momentum)]
        if planned.second is not None:
            writes.append((planned.second, move.second))
        return writes
