"""The reference backend, which runs a rule's plain PyTorch maths. The others must match it.

It keeps scalars on the device, so it branches with `torch.where` and a CUDA graph can capture it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import local
from sgdhess_fused.update import codes
from sgdhess_fused.update.atomic import Write
from sgdhess_fused.update.checksum import checksum
from sgdhess_fused.update.plan import CLIP_EPS, DeviceInputs, Plan, PlannedParam, Role, Step, Sweep
from sgdhess_fused.update.rounding import MOMENT_DRAWS, Draw, Results, Rounder, moved, seeds_of
from sgdhess_fused.update.rule import (
    GroupOptions,
    Moments,
    ParamValues,
    real_dtype,
    squared_norm,
    times,
)
from sgdhess_fused.update.scalars import GlobalScalar, ParamScalar, state_key


def why_unavailable(device: torch.device) -> str | None:
    return None


class Runner:
    def __init__(self, plan: Plan, step: Step) -> None:
        self.plan = plan
        self.global_scalars = plan.scalars.global_scalars
        self.param_scalars = plan.scalars.param_scalars

    def run(
        self, step: Step, sweeps: list[Sweep], inputs: Tensor, writes: list[Write]
    ) -> Iterator[Tensor]:
        given: Any = DeviceInputs(*inputs)
        active = [p for p in self.plan.params if step.grads[p.position] is not None]
        if step.wrapper_sweep is not None:
            results = [pair for each in self.plan.params for pair in self.wrapper_sweep(step, each)]
        else:
            sums = self.plan.scalars.gradient_sums.zero_()
            if step.max_grad_norm:
                for planned in active:
                    g, h = _operands(step, given, planned)
                    u = g + times(self.correction_coef(step, planned), h)
                    sums += torch.stack([squared_norm(u), squared_norm(g)]) / planned.replicas
                yield sums
                clip = (step.max_grad_norm / (sums[0].sqrt() + CLIP_EPS)).clamp(max=1)
                given = DeviceInputs(given.grad_scale / clip, given.hvp_scale / clip, *given[2:])

            sums, moments = self.plan.scalars.sums.zero_(), {}
            for planned in active:
                new = moments[planned.row] = self.new_moments(step, given, planned)
                parts = torch.stack([squared_norm(new.momentum), new.gradient_sum])
                sums += parts / planned.replicas
            if Sweep.MEASURE in sweeps:
                yield sums
            results = self.results(step, given, moments)
        # Writing through .data leaves the version counters alone, so it does not look like an edit.
        writes += [partial(target.data.copy_, value) for target, value in results]

    def results(self, step: Step, given: Any, moments: dict[int, Moments]) -> Results:
        """Finish the step from the global sums. A skipped step returns the old values."""
        old, sums = self.global_scalars, self.plan.scalars.gradient_sums
        if step.checks_moments:
            sums = sums + self.plan.scalars.sums
        overflow = given.found_inf != 0
        if step.skip_nonfinite:
            overflow = overflow | ~sums.sum().isfinite()
        skip = overflow | ((given.may_be_state_init != 0) & (sums[1] == 0))
        norm = old[GlobalScalar.MOMENTUM_SUM].sqrt()
        clip = torch.where(norm > step.max_norm, step.max_norm / norm, 1)

        results = []
        for planned in self.plan.params:
            scalars = self.idle_scalars(step, planned)
            writes = [(self.param_scalars[planned.row], scalars)]
            if planned.row in moments:
                new = moments.pop(planned.row)
                new = new._replace(momentum=new.momentum * clip, norm=norm)
                writes += self.move(step, planned, new, scalars)
            results += [(target, torch.where(skip, target, value)) for target, value in writes]

        updated = old.clone()
        record_norms(step, given, updated, norm, clip, torch.sqrt)
        updated = torch.where(skip, old, updated)
        updated[GlobalScalar.SKIPS] += overflow
        return [*results, (old, updated)]

    def idle_scalars(self, step: Step, planned: PlannedParam) -> Tensor:
        """Return the parameter's new scalars if it takes no step but follows its group's rates."""
        scalars = self.param_scalars[planned.row].clone()
        eta, alpha = step.rule.rates(step.groups[planned.group], scalars, self.global_scalars)
        scalars[ParamScalar.ETA], scalars[ParamScalar.ALPHA] = eta, alpha
        scalars[ParamScalar.LARGEST_LR] = scalars[ParamScalar.LARGEST_LR].fmax(eta)
        scalars[ParamScalar.STEP_SCALE] = 0
        return scalars

    def wrapper_sweep(self, step: Step, planned: PlannedParam) -> Results:
        """Run TO_ITERATE or RECORD_STEP on one parameter, whose momentum buffer holds d."""
        weight, scalars = planned.weight, self.param_scalars[planned.row]
        group, role = step.groups[planned.group], step.role(planned)
        d = _values(planned, Draw.MOMENTUM)
        if step.wrapper_sweep is Sweep.TO_ITERATE:
            scale = -scalars[ParamScalar.LOOKAHEAD_SCALE]
            return [] if role is Role.IDLE else _moved_if(scale != 0, planned, scale.to(d) * d)

        new = self.idle_scalars(step, planned)
        if role is Role.IDLE:
            return [(scalars, new)]
        earlier: Any = step.grads[planned.position]
        change = weight.to(d.dtype) - earlier.to(d.dtype)
        stored = _Stored(planned, scalars[ParamScalar.STEP] + 1)
        new[ParamScalar.STEP] += role is Role.STEPS
        new[ParamScalar.STEP_SCALE], new[ParamScalar.LOOKAHEAD_SCALE] = 1, group.correction
        shift = group.correction * stored.moment(change, Draw.MOMENTUM)
        moves = new[ParamScalar.LOOKAHEAD_SCALE] != 0
        if role is Role.STEPS:
            shift = shift + _push(group, stored, new, change)
            moves = moves | (new[ParamScalar.PUSH_SCALE] != 0)
        pairs = _moved_if(moves, planned, shift)
        _record_checksum(new, planned, pairs[0][1], group.correction)
        return [*stored.results, (scalars, new), *pairs]

    def correction_coef(self, step: Step, planned: PlannedParam) -> Tensor:
        """Return the c of u = g + c·h for this step."""
        rule, scalars = step.rule, self.param_scalars[planned.row]
        state = {state_key(each): scalars[each] for each in rule.param_scalars}
        state |= {state_key(each): self.global_scalars[each] for each in rule.global_scalars}
        coef = 0.0 if step.lookahead else rule.correction_coef(step.groups[planned.group], state)
        is_first_step = (scalars[ParamScalar.STEP] == 0) & rule.starts_from_gradient
        return torch.where(is_first_step, 0, scalars.new_zeros(()) + coef)

    def new_moments(self, step: Step, given: Any, planned: PlannedParam) -> Moments:
        group, (g, h) = step.groups[planned.group], _operands(step, given, planned)
        x, m = planned.weight.to(g.dtype), _values(planned, Draw.MOMENTUM)
        second = None if planned.second is None else _values(planned, Draw.SECOND)
        old = ParamValues(x, g, h, m, second, self.param_scalars[planned.row])
        _, alpha = step.rule.rates(group, old.scalars, self.global_scalars)
        group = group._replace(correction=0.0) if step.lookahead else group
        return step.rule.new_moments(old, group, alpha, grad_is_corrected=step.grad_is_corrected)

    def move(self, step: Step, planned: PlannedParam, new: Moments, scalars: Tensor) -> Results:
        """Complete the new `scalars` in place, and return the new weights and moments."""
        group, weight = step.groups[planned.group], planned.weight
        x = weight.to(new.momentum.dtype)
        scalars[ParamScalar.STEP] += 1
        stored = _Stored(planned, scalars[ParamScalar.STEP])
        new = new._replace(momentum=stored.moment(new.momentum, Draw.MOMENTUM))
        move = step.rule.move(x, new, group, scalars, partial(stored.moment, draw=Draw.SECOND))

        # lr/‖m‖ overflows the dtype once m has decayed to subnormal values.
        least = -1 / torch.finfo(x.dtype).tiny
        c = group.correction * group.momentum_coef / group.grad_coef if step.lookahead else 0.0
        scalars[ParamScalar.STEP_SCALE] = move.scale.clamp(min=least)
        scalars[ParamScalar.LOOKAHEAD_SCALE] = (c * move.scale).clamp(min=least) if c else 0
        step_size = scalars[ParamScalar.STEP_SCALE] + scalars[ParamScalar.LOOKAHEAD_SCALE]
        shift = move.shift + step_size * move.direction
        if step.rule.offers_extrapolation:
            change = move.shift + new.lookahead_offset + move.scale * move.direction
            shift = shift + _push(group, stored, scalars, change)

        if step.rule.rounds_state and planned.compensation is None and weight.element_size() == 2:
            writes = [(weight, stored.rounded(x + shift, weight.dtype, Draw.WEIGHT))]
        else:
            writes = moved(weight, planned.compensation, shift)
        _record_checksum(scalars, planned, writes[0][1], c)
        return writes + stored.results


def _key(planned: PlannedParam, draw: Draw) -> str:
    return planned.rule.moment_keys[MOMENT_DRAWS.index(draw)]


def _values(planned: PlannedParam, draw: Draw) -> Tensor:
    """Return the values of the buffer that `draw` names, in the dtype of the arithmetic."""
    values = planned.rule.moment(planned.states[planned.param], _key(planned, draw))
    return local(values).to(real_dtype(planned.param.dtype))


class _Stored:
    """Rounds a parameter's new buffers as the rule stores them, and collects them in `results`."""

    def __init__(self, planned: PlannedParam, step_number: Tensor) -> None:
        self.planned = planned
        self.results: Results = []
        if planned.rule.rounds_state:
            indices = torch.arange(planned.momentum.numel(), device=planned.momentum.device)
            words = (indices + seeds_of(step_number, planned.position)).int()
            self._rounder = Rounder(words.repeat(Rounder.ROWS, 1))

    def rounded(self, values: Tensor, dtype: torch.dtype, draw: Draw) -> Tensor:
        # The random bits follow the element order of the momentum.
        values = torch.empty_like(self.planned.momentum, dtype=values.dtype).copy_(values)
        self._rounder.round_(codes.in_memory_order(values), dtype, draw)
        return values

    def moment(self, values: Tensor, draw: Draw) -> Tensor:
        """Return the values as they will be stored, or as they are if there is no such buffer."""
        rule, entry = self.planned.rule, self.planned.states[self.planned.param]
        if (key := _key(self.planned, draw)) not in entry:
            return values
        buffer = local(entry[key])
        new = values = self.rounded(values, torch.bfloat16, draw) if rule.rounds_state else values
        if buffer.dtype is torch.int8:
            old_scales, is_signed = rule.scales(entry, key), rule.is_signed(key)
            new, scales = torch.empty_like(buffer), torch.empty_like(old_scales)
            flat, flat_codes = codes.in_memory_order(values), codes.in_memory_order(new)
            coder = codes.Coder(len(flat), flat.device)
            coder.encode(flat, self._rounder.noise_for_codes(), is_signed, flat_codes, scales)
            coder.decode(flat_codes, scales, is_signed, flat)
            self.results.append((old_scales, scales))
        self.results.append((buffer, new))
        return values


def _push(group: GroupOptions, stored: _Stored, scalars: Tensor, change: Tensor) -> Tensor | float:
    """Store the new trend, set the push's scale in `scalars`, and return the push.

    `change` is what the rule itself adds to the iterate in this step.
    """
    last_scale, count = scalars[ParamScalar.PUSH_SCALE].clone(), scalars[ParamScalar.STEP]
    lr, largest = scalars[ParamScalar.ETA], scalars[ParamScalar.LARGEST_LR]
    has_started = (count > group.extrapolation_start) & (largest > 0)
    scale = torch.where(has_started, group.extrapolation * lr / largest, 0)
    scalars[ParamScalar.PUSH_SCALE] = scale
    if stored.planned.trend is None:
        return 0.0
    beta, trend = group.extrapolation_beta, _values(stored.planned, Draw.TREND)
    trend = beta * trend + (1 - beta) * (change + last_scale * trend)
    return scale * stored.moment(trend, Draw.TREND)


def _moved_if(condition: Tensor, planned: PlannedParam, shift: Tensor) -> Results:
    pairs = moved(planned.weight, planned.compensation, shift)
    return [(old, torch.where(condition, value, old)) for old, value in pairs]


def record_norms(step: Step, given: Any, scalars: Any, norm: Any, clip: Any, sqrt: Any) -> None:
    """Record a step in the global `scalars`. The arguments are all tensors or all floats."""
    scalars[GlobalScalar.MOMENTUM_NORM], scalars[GlobalScalar.CLIP_FACTOR] = norm, clip
    measured = scalars[GlobalScalar.GRADIENT_SUM]
    if step.max_grad_norm:
        scalars[GlobalScalar.GRAD_NORM] = sqrt(scalars[GlobalScalar.CORRECTED_SUM])
        measured = scalars[GlobalScalar.UNCLIPPED_SUM]
    if step.rule.needs_gradient_norm:
        scalars[GlobalScalar.PAST_SQUARED_NORMS] += scalars[GlobalScalar.LAST_SQUARED_NORM]
        latest = given.squared_norm if step.grad_is_corrected else measured
        scalars[GlobalScalar.LAST_SQUARED_NORM] = latest


def _record_checksum(scalars: Tensor, planned: PlannedParam, weights: Tensor, coef: float) -> None:
    """Put the checksum of the new `weights` into `scalars`, if they include an offset coef × d."""
    total = checksum(weights.to(planned.param.dtype), planned.momentum) if coef else 0
    scalars[ParamScalar.CHECKSUM] = total * (scalars[ParamScalar.LOOKAHEAD_SCALE] != 0)


def _operands(step: Step, given: Any, planned: PlannedParam) -> tuple[Tensor, Tensor]:
    """Return g and h without their loss scales."""
    sign, dtype = step.groups[planned.group].sign, real_dtype(planned.param.dtype)
    grad: Any = step.grads[planned.position]
    g, hvp = grad.to(dtype) * (sign / given.grad_scale), step.hvps[planned.position]
    return g, torch.zeros_like(g) if hvp is None else hvp.to(dtype) * (sign / given.hvp_scale)
