"""The scalar half of the rules, as in csrc/scalars.h: from options and the ledger to the
coefficients of a sweep, and from a finished step back to the ledger.

All of it is in fp64. Every literal is exact in fp32 too, so no promotion can round one.
"""

from typing import NamedTuple

import triton.language as tl

from sgdhess_fused.kernels.device_function import helper
from sgdhess_fused.kernels.update.records import (
    ADAM,
    ADAPTIVE,
    APPLY,
    NORMALIZED,
    UPDATE,
    Group,
    Row,
    Signals,
    Step,
    Totals,
)

LEAST_TAKE = tl.constexpr(2.0**-50)  # the twin of plan.py's
INFINITY = tl.constexpr(float("inf"))


class Verdict(NamedTuple):
    """What the sums decide for the whole step. Before they are known, only the signals count."""

    overflow: tl.tensor
    skip: tl.tensor
    norm: tl.tensor  # ‖m‖ before the clip
    clip: tl.tensor


class Coefficients(NamedTuple):
    """The numbers that element.py multiplies by."""

    unscale: tl.tensor  # from .grad to g
    keep: tl.tensor  # weight of m
    take: tl.tensor  # weight of g
    hessian: tl.tensor  # weight of h: in m, or under Adam in u
    decay: tl.tensor  # λ; under Adam lr·λ
    pull: tl.tensor  # weight of x in m
    drift: tl.tensor  # weight of the last direction in m: the decay's own Hessian term
    clip: tl.tensor
    ahead_g: tl.tensor  # a stored direction is ahead_g·g + ahead_m·m
    ahead_m: tl.tensor
    stride: tl.tensor  # x += stride × direction
    retreat: tl.tensor  # x −= retreat × last direction
    keep_v: tl.tensor
    take_v: tl.tensor
    eps: tl.tensor
    last_eps: tl.tensor


@helper
def judge(step: Step, signals: Signals, totals: Totals, SWEEP: tl.constexpr) -> Verdict:
    overflow = signals.found_inf != 0
    skip = overflow
    norm = tl.full((), 0, tl.float64)
    clip = tl.full((), 1, tl.float64)
    if SWEEP == APPLY or SWEEP == UPDATE:  # noqa: SIM109 (Triton has no `in`)
        finite = totals.momentum_sum + totals.gradient_sum < INFINITY
        overflow = overflow | (step.skip_nonfinite & (finite == 0))
        skip = overflow | ((signals.may_be_blank != 0) & (totals.gradient_sum == 0))
        norm = tl.sqrt(totals.momentum_sum)
        clip = tl.where(norm > step.max_norm, step.max_norm / norm, clip)
    return Verdict(overflow, skip, norm, clip)


@helper
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    # libdevice has pow and cbrt, but the interpreter, which checks this file, has no libdevice.
    return tl.exp(tl.log(base) * exponent)


@helper
def within_range(scale: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """lr/‖m‖ leaves the range of REAL once m has decayed into the subnormals."""
    least = tl.full((), -(2.0**1022) if REAL.is_fp64() else -(2.0**126), tl.float64)
    return tl.where(scale < least, least, scale)


@helper
def advance(
    step: Step,
    totals: Totals,
    verdict: Verdict,
    group: Group,
    row: Row,
    RULE: tl.constexpr,
    REAL: tl.constexpr,
) -> Row:
    """A parameter's row as this step will leave it."""
    count = row.step + 1
    eta, alpha = group.lr, group.take
    step_eps = tl.full(count.shape, 0, tl.float64)
    lead_scale = step_eps
    if RULE == ADAM:
        root = tl.sqrt(1 - power(group.beta2, count))
        scale = -eta * (root / (1 - power(group.keep, count)))
        step_eps = group.eps * root
    else:
        if RULE == ADAPTIVE:
            eta = eta / power(group.w + totals.past_squared_norms, tl.full((), 1, tl.float64) / 3)
            alpha = 2 * group.K * row.eta * eta
            alpha = tl.where(alpha < 1, alpha, 1)
        scale = -eta
        if RULE == NORMALIZED:
            scale = tl.where(verdict.norm == 0, 0, scale / verdict.norm)
    if step.lookahead:
        lead_scale = within_range(group.correction * group.keep / group.take * scale, REAL)
    return Row(count, within_range(scale, REAL), lead_scale, step_eps, eta, alpha)


@helper
def resolve(
    step: Step,
    signals: Signals,
    totals: Totals,
    verdict: Verdict,
    group: Group,
    row: Row,
    RULE: tl.constexpr,
    REAL: tl.constexpr,
) -> Coefficients:
    new = advance(step, totals, verdict, group, row, RULE, REAL)
    keep, take = group.keep, new.alpha
    if RULE != ADAM:
        starts = row.step == 0
        keep = tl.where(starts, 0, 1 - take if RULE == ADAPTIVE else keep)
        take = tl.where(starts, 1, take)
    carry = tl.where(step.lookahead, 0, group.correction * keep)
    hessian = carry / take if RULE == ADAM else carry
    return Coefficients(
        unscale=(group.sign / signals.grad_scale).to(REAL),
        keep=keep.to(REAL),
        take=tl.where(step.folded & (take < LEAST_TAKE), LEAST_TAKE, take).to(REAL),
        hessian=(group.sign / signals.hvp_scale * hessian).to(REAL),
        decay=(new.eta * group.decay if RULE == ADAM else group.decay).to(REAL),
        pull=(take * group.decay).to(REAL),
        drift=(carry * group.decay * row.step_scale).to(REAL),
        clip=verdict.clip.to(REAL),
        ahead_g=group.nesterov.to(REAL),
        ahead_m=tl.where(group.nesterov != 0, group.keep, 1).to(REAL),
        stride=(new.step_scale + new.lead_scale).to(REAL),
        retreat=row.lead_scale.to(REAL),
        keep_v=group.beta2.to(REAL),
        take_v=(1 - group.beta2).to(REAL),
        eps=new.step_eps.to(REAL),
        last_eps=row.step_eps.to(REAL),
    )


@helper
def committed_row(row: Row, new: Row, active: tl.tensor) -> Row:
    """A parameter that was passed over made no step, but its group's η went on."""
    return Row(
        step=tl.where(active, new.step, row.step),
        step_scale=tl.where(active, new.step_scale, 0),
        lead_scale=tl.where(active, new.lead_scale, row.lead_scale),
        step_eps=tl.where(active, new.step_eps, row.step_eps),
        eta=new.eta,
        alpha=new.alpha,
    )


@helper
def committed_totals(
    step: Step, signals: Signals, totals: Totals, verdict: Verdict, RULE: tl.constexpr
) -> Totals:
    past, last = totals.past_squared_norms, totals.last_squared_norm
    norm, clip = totals.momentum_norm, totals.clip_factor
    if verdict.skip == 0:
        norm, clip = tl.sqrt(totals.momentum_sum), verdict.clip
        if RULE == ADAPTIVE:
            past += last
            last = tl.where(step.folded, signals.squared_norm, totals.gradient_sum)
    skips = tl.where(verdict.overflow, totals.skips + 1, totals.skips)
    return Totals(totals.momentum_sum, totals.gradient_sum, past, last, skips, norm, clip)
