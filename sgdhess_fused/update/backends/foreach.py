"""The foreach backend, which uses torch's multi-tensor operators and needs no compiler.

It computes the scalars on the host. So the device needs no float64, but each step waits for it.
"""

import math
from array import array
from collections import namedtuple
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.runtime import devices
from sgdhess_fused.update.atomic import Write
from sgdhess_fused.update.backends import foreach_batches, reference
from sgdhess_fused.update.backends.foreach_batches import Element, Workspace, batches_of
from sgdhess_fused.update.backends.foreach_checksums import Checksums
from sgdhess_fused.update.plan import CLIP_EPS, DeviceInputs, Plan, PlannedParam, Role, Step, Sweep
from sgdhess_fused.update.rounding import seeds_of
from sgdhess_fused.update.rule import MIN_GRAD_COEF, RuleKernel, real_dtype
from sgdhess_fused.update.scalars import GlobalScalar, ParamScalar

ParamScalars = namedtuple(
    "ParamScalars",
    "step step_scale lookahead_scale step_eps eta alpha push_scale largest_lr checksum",
)
why_unavailable = reference.why_unavailable


class Runner(reference.Runner):
    def run(
        self, step: Step, sweeps: list[Sweep], inputs: Tensor, writes: list[Write]
    ) -> Iterator[Tensor]:
        if devices.is_capturing():  # A CUDA graph cannot wait for the host.
            yield from super().run(step, sweeps, inputs, writes)
            return
        plan, scalars = self.plan, Scalars(self.plan, step, inputs)
        batches = batches_of(plan, step, scalars.kind)
        workspace = Workspace(batches, plan.device, step.rule.rounds_state)

        def elements() -> Iterator[Element]:
            known: dict[Hashable, SimpleNamespace] = {}
            for batch in batches:
                if (key := (scalars.kind(batch.planned), batch.dtype)) not in known:
                    known[key] = scalars.coefficients(batch.planned)
                yield foreach_batches.element_type(step)(batch, known[key], workspace)

        plan.scalars.sums.zero_()
        if step.max_grad_norm:
            yield _sum_squares(elements(), Element.gradients, plan.scalars.gradient_sums)
            scalars.decide()
        if step.sums_gradient or sweeps[-1] in (Sweep.APPLY, Sweep.UPDATE):
            _sum_squares(elements(), lambda element: element.measure(), plan.scalars.sums)
        if Sweep.MEASURE in sweeps:
            yield plan.scalars.sums
        scalars.decide()

        rows = list(scalars.last)  # The plan of a part of the parameters leaves some rows alone.
        needs, positions = [False] * len(rows), [0] * len(rows)
        for planned in plan.params:
            row = rows[planned.row] = scalars.committed(planned)
            needs[planned.row] = scalars.takes_checksum(planned, row)
            positions[planned.row] = planned.position
        seeds = None
        if step.rule.rounds_state:
            steps = torch.tensor([int(row.step) + 1 for row in scalars.last], device="cpu")
            seeds = seeds_of(steps, torch.tensor(positions, device="cpu").int()).tolist()
        checksums = Checksums(batches, needs, plan.scalars.values) if any(needs) else None
        for element in () if scalars.skip else elements():
            # Computing and storing are separate writes, so that each is safe to repeat.
            writes += [partial(element.compute, seeds), element.store]
            if checksums and needs[element.batch.planned.row]:
                writes += [partial(checksums.add, element), checksums.keep]
        values = plan.scalars.values
        new = values.new_tensor([*scalars.committed_globals(), *(x for row in rows for x in row)])
        writes.append(partial(values.data.copy_, new))
        if checksums:
            column = plan.scalars.param_scalars.data[:, ParamScalar.CHECKSUM]
            writes.append(partial(checksums.store, column))


def _sum_squares(elements: Iterator[Element], operands: Callable[..., Any], sums: Tensor) -> Tensor:
    def squares(values: Tensor) -> Tensor:
        values = values.to(sums.dtype)
        return torch.dot(values, values)

    sums.zero_()
    for element in elements:
        first, second = operands(element)
        pair = [squares(first)] * 2 if first is second else [squares(first), squares(second)]
        sums.add_(torch.stack(pair), alpha=1 / element.batch.planned.replicas)
    return sums


class Scalars:
    """The scalar part of one step, on Python floats. csrc/scalars.h explains each value."""

    def __init__(self, plan: Plan, step: Step, inputs: Tensor) -> None:
        self._plan, self._step = plan, step
        self._inputs: Any = DeviceInputs(*inputs.tolist())
        self._groups = [group._replace(lr=float(group.lr)) for group in step.groups]
        self.last = list(map(ParamScalars._make, plan.scalars.param_scalars.tolist()))
        self._globals = plan.scalars.global_scalars.tolist()
        self.overflow = self.skip = False
        self.norm, self.clip, self.grad_clip = 0.0, 1.0, 1.0

    def kind(self, planned: PlannedParam) -> Hashable:
        """Return a key that is equal for parameters with the same coefficients, given the dtype."""
        last = self.last[planned.row][: ParamScalar.CHECKSUM]
        return self._groups[planned.group], last, planned.replicas

    def decide(self) -> None:
        """Read the sums taken so far, and decide whether the step is skipped or clipped."""
        step = self._step
        known = self._globals = self._plan.scalars.global_scalars.tolist()
        u, g = known[GlobalScalar.CORRECTED_SUM], known[GlobalScalar.UNCLIPPED_SUM]
        m, second = known[GlobalScalar.MOMENTUM_SUM], known[GlobalScalar.GRADIENT_SUM]
        checked = [(u, g)] * bool(step.max_grad_norm) + [(m, second)] * step.checks_moments
        is_finite = math.isfinite(sum(map(sum, checked)))
        self.overflow = self._inputs.found_inf != 0 or (step.skip_nonfinite and not is_finite)
        self.skip = self.overflow or (self._inputs.may_be_state_init != 0 and checked[0][1] == 0)
        if step.max_grad_norm:
            self.grad_clip = min(step.max_grad_norm / (math.sqrt(u) + CLIP_EPS), 1.0)
        self.norm = math.sqrt(m)
        self.clip = step.max_norm / self.norm if self.norm > step.max_norm else 1.0

    def _next(self, planned: PlannedParam) -> ParamScalars:
        """Return the parameter's scalars as they will be if it takes this step."""
        step, group, last = self._step, self._groups[planned.group], self.last[planned.row]
        rule, count = step.rule.kernel, last.step + 1
        eta, alpha, eps = float(group.lr), group.grad_coef, 0.0
        if rule is RuleKernel.ADAPTIVE:
            eta /= (group.w + self._globals[GlobalScalar.PAST_SQUARED_NORMS]) ** (1 / 3)
            alpha = min(1.0, 2 * group.K * last.eta * eta)
        scale = 1.0 if step.wrapper_sweep is Sweep.RECORD_STEP else -eta
        if rule is RuleKernel.NORMALIZED:
            scale = scale / self.norm if self.norm else 0.0
        if rule is RuleKernel.ADAM:
            root = math.sqrt(1 - group.beta2**count)
            scale *= root / (1 - group.momentum_coef**count)
            eps = group.eps * root
        ahead = 0.0
        if step.lookahead:
            ahead = group.correction * group.momentum_coef / group.grad_coef * scale
        # lr/‖m‖ overflows the dtype once m has decayed to subnormal values.
        least = -1 / torch.finfo(real_dtype(planned.param.dtype)).tiny
        largest, push = max(last.largest_lr, eta), 0.0
        if count > group.extrapolation_start and largest > 0:
            push = group.extrapolation * eta / largest
        scales = max(scale, least), max(ahead, least)
        return ParamScalars(count, *scales, eps, eta, alpha, push, largest, 0.0)

    def coefficients(self, planned: PlannedParam) -> SimpleNamespace:
        step, group, last = self._step, self._groups[planned.group], self.last[planned.row]
        new = self._next(planned)
        momentum_coef, grad_coef = group.momentum_coef, new.alpha
        if step.rule.starts_from_gradient and last.step == 0:
            momentum_coef, grad_coef = 0.0, 1.0
        elif step.rule.kernel is RuleKernel.ADAPTIVE:
            momentum_coef = 1 - grad_coef
        hvp_coef = 0.0 if step.lookahead else group.correction * momentum_coef
        factor = group.sign * self.grad_clip
        hvp_factor = _unscaled(factor, self._inputs.hvp_scale) * hvp_coef
        trend_step_coef = 1 - group.extrapolation_beta
        values = dict(
            inv_scale=_unscaled(factor, self._inputs.grad_scale),
            momentum_coef=momentum_coef,
            grad_coef=max(grad_coef, MIN_GRAD_COEF) if step.grad_is_corrected else grad_coef,
            hvp_coef=hvp_factor,
            hvp_coef_in_u=hvp_factor / max(grad_coef, MIN_GRAD_COEF),
            weight_decay=group.weight_decay * (new.eta if step.rule.decouples_weight_decay else 1),
            weight_coef=grad_coef * group.weight_decay,
            decay_hvp_coef=hvp_coef * group.weight_decay * last.step_scale,
            clip=self.clip,
            nesterov=group.nesterov,
            direction_momentum_coef=group.momentum_coef if group.nesterov else 1.0,
            step_size=new.step_scale + new.lookahead_scale,
            lookahead_scale=new.lookahead_scale,
            last_lookahead_scale=last.lookahead_scale,
            beta2=group.beta2,
            one_minus_beta2=1 - group.beta2,
            eps=new.step_eps,
            last_eps=last.step_eps,
            step_scale=new.step_scale,
            trend_coef=group.extrapolation_beta + trend_step_coef * last.push_scale,
            trend_step_coef=trend_step_coef,
            push_scale=new.push_scale,
        )
        # Round them now, or torch would refuse a factor too large for fp32 halfway through a step.
        rounded = array("d" if planned.param.dtype == torch.float64 else "f", values.values())
        return SimpleNamespace(**dict(zip(values, rounded, strict=True)))

    def committed(self, planned: PlannedParam) -> ParamScalars:
        """Return the parameter's scalars as they will be after this step."""
        last = self.last[planned.row]
        if self.skip or self._step.wrapper_sweep is Sweep.TO_ITERATE:
            return last
        new, role = self._next(planned), self._step.role(planned)
        if role is Role.STEPS:
            return new
        if role is Role.WATCHED:
            return new._replace(step=last.step, push_scale=last.push_scale)
        # A parameter without a gradient took no step, but it still follows its group's rates.
        return last._replace(
            step_scale=0.0, eta=new.eta, alpha=new.alpha, largest_lr=new.largest_lr
        )

    def takes_checksum(self, planned: PlannedParam, committed: ParamScalars) -> bool:
        """Whether this step gives the parameter a new look-ahead offset."""
        writes_scalars = committed is not self.last[planned.row]
        takes_part = self._step.role(planned) is not Role.IDLE
        return writes_scalars and takes_part and committed.lookahead_scale != 0

    def committed_globals(self) -> list[float]:
        new = list(self._globals)
        new[GlobalScalar.SKIPS] += self.overflow
        if not self.skip:
            reference.record_norms(self._step, self._inputs, new, self.norm, self.clip, math.sqrt)
        return new


def _unscaled(value: float, scale: float) -> float:
    """Divide by a loss scale, which can decay to zero."""
    return value / scale if scale else value * math.inf
