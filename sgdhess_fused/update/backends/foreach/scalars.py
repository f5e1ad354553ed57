"""The scalar half of the rules, as in csrc/scalars.h, on Python's floats."""

import math
from array import array
from typing import Any, NamedTuple

import torch

from sgdhess_fused.update.plan import CLIP_EPS, Step
from sgdhess_fused.update.rule import MIN_GRAD_COEF, GroupOptions, RuleKernel
from sgdhess_fused.update.scalars import GlobalScalar


class Decision(NamedTuple):
    overflow: bool = False
    skip: bool = False
    norm: float = 0.0  # ‖m‖ before the clip
    clip: float = 1.0
    grad_clip: float = 1.0


class ParamScalars(NamedTuple):
    step: float
    step_scale: float
    lookahead_scale: float
    step_eps: float
    eta: float
    alpha: float


class Coefficients(NamedTuple):
    """As in csrc/scalars.h, with the weight of h in u apart from that in m."""

    inv_scale: float
    momentum_coef: float
    grad_coef: float
    hvp_coef: float
    hvp_coef_in_u: float
    weight_decay: float
    weight_coef: float
    decay_hvp_coef: float
    clip: float
    nesterov: float
    direction_momentum_coef: float
    step_size: float
    last_lookahead_scale: float
    beta2: float
    one_minus_beta2: float
    eps: float
    last_eps: float


class Scalars:
    """One step's, given the `DeviceInputs` and the global scalars as numbers."""

    def __init__(self, step: Step, inputs: Any, known: list[float], *, has_sums: bool) -> None:
        self._step, self._inputs, self._known = step, inputs, known
        self.decision = Decision()
        if has_sums:
            self.decision = self._decide()

    def _decide(self) -> Decision:
        step, known = self._step, self._known
        u, g = known[GlobalScalar.CORRECTED_SUM], known[GlobalScalar.UNCLIPPED_SUM]
        m, second = known[GlobalScalar.MOMENTUM_SUM], known[GlobalScalar.GRADIENT_SUM]
        checked = [(u, g)] * bool(step.max_grad_norm) + [(m, second)] * step.checks_moments
        overflow = self._inputs.found_inf != 0 or (
            step.skip_nonfinite and not math.isfinite(sum(map(sum, checked)))
        )
        is_state_init = self._inputs.may_be_state_init != 0 and checked[0][1] == 0
        factor = step.max_grad_norm / (math.sqrt(u) + CLIP_EPS) if step.max_grad_norm else 1.0
        norm = math.sqrt(m)
        clip = step.max_norm / norm if norm > step.max_norm else 1.0
        return Decision(overflow, overflow or is_state_init, norm, clip, min(factor, 1.0))

    def next(self, group: GroupOptions, last: ParamScalars, dtype: torch.dtype) -> ParamScalars:
        """A parameter's scalars as this step will leave them."""
        rule, count = self._step.rule.kernel, last.step + 1
        eta, alpha, eps = float(group.lr), group.grad_coef, 0.0
        if rule is RuleKernel.ADAPTIVE:
            eta /= (group.w + self._known[GlobalScalar.PAST_SQUARED_NORMS]) ** (1 / 3)
            alpha = min(1.0, 2 * group.K * last.eta * eta)
        scale = -eta
        if rule is RuleKernel.NORMALIZED:
            scale = scale / self.decision.norm if self.decision.norm else 0.0
        if rule is RuleKernel.ADAM:
            root = math.sqrt(1 - group.beta2**count)
            scale *= root / (1 - group.momentum_coef**count)
            eps = group.eps * root
        ahead = 0.0
        if self._step.lookahead:
            ahead = group.correction * group.momentum_coef / group.grad_coef * scale
        # lr/‖m‖ leaves the dtype's range once m has decayed into the subnormals.
        least = -1 / torch.finfo(dtype).tiny
        return ParamScalars(count, max(scale, least), max(ahead, least), eps, eta, alpha)

    def coefficients(
        self, group: GroupOptions, last: ParamScalars, dtype: torch.dtype
    ) -> Coefficients:
        step, new = self._step, self.next(group, last, dtype)
        momentum_coef, grad_coef = group.momentum_coef, new.alpha
        if step.rule.starts_from_gradient and last.step == 0:
            momentum_coef, grad_coef = 0.0, 1.0
        elif step.rule.kernel is RuleKernel.ADAPTIVE:
            momentum_coef = 1 - grad_coef
        hvp_coef = 0.0 if step.lookahead else group.correction * momentum_coef
        factor = group.sign * self.decision.grad_clip
        hvp_factor = _over(factor, self._inputs.hvp_scale) * hvp_coef
        coefficients = Coefficients(
            inv_scale=_over(factor, self._inputs.grad_scale),
            momentum_coef=momentum_coef,
            grad_coef=max(grad_coef, MIN_GRAD_COEF) if step.grad_is_corrected else grad_coef,
            hvp_coef=hvp_factor,
            hvp_coef_in_u=hvp_factor / max(grad_coef, MIN_GRAD_COEF),
            weight_decay=group.weight_decay * (new.eta if step.rule.decouples_weight_decay else 1),
            weight_coef=grad_coef * group.weight_decay,
            decay_hvp_coef=hvp_coef * group.weight_decay * last.step_scale,
            clip=self.decision.clip,
            nesterov=group.nesterov,
            direction_momentum_coef=group.momentum_coef if group.nesterov else 1.0,
            step_size=new.step_scale + new.lookahead_scale,
            last_lookahead_scale=last.lookahead_scale,
            beta2=group.beta2,
            one_minus_beta2=1 - group.beta2,
            eps=new.step_eps,
            last_eps=last.step_eps,
        )
        # torch would refuse a finite factor that fp32 cannot hold, halfway through the step.
        return Coefficients(*array("d" if dtype == torch.float64 else "f", coefficients))

    def committed_globals(self) -> list[float]:
        step, old, new = self._step, self._known, list(self._known)
        new[GlobalScalar.SKIPS] += self.decision.overflow
        if self.decision.skip:
            return new
        new[GlobalScalar.MOMENTUM_NORM] = self.decision.norm
        new[GlobalScalar.CLIP_FACTOR] = self.decision.clip
        measured = old[GlobalScalar.GRADIENT_SUM]
        if step.max_grad_norm:
            new[GlobalScalar.GRAD_NORM] = math.sqrt(old[GlobalScalar.CORRECTED_SUM])
            measured = old[GlobalScalar.UNCLIPPED_SUM]
        if step.rule.needs_gradient_norm:
            new[GlobalScalar.PAST_SQUARED_NORMS] += old[GlobalScalar.LAST_SQUARED_NORM]
            new[GlobalScalar.LAST_SQUARED_NORM] = (
                self._inputs.squared_norm if step.grad_is_corrected else measured
            )
        return new


def _over(numerator: float, scale: float) -> float:
    """A loss scale can decay to zero."""
    return numerator / scale if scale else numerator * math.inf
