"""The rules of docs/rules.md in plain PyTorch, for any device. The fused backends must match it.

Scalars stay on the device here too, so a choice that depends on one is a `where`, not an `if`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sgdhess_fused.update.plan import LEAST_TAKE, Group, Plan, Rule, Signal, Slot, Step
from sgdhess_fused.update.scalars import Column, Total


@dataclass
class Mixed:
    """A parameter's new momentum, before the clip and before anything is written."""

    x: Tensor
    g: Tensor  # with the decay, outside Adam
    m: Tensor
    v: Tensor | None
    lead: Tensor  # how far the weights rest ahead of the iterate
    gradient_sum: Tensor


def why_unavailable(device: torch.device) -> str | None:
    return None


def times(weight: Tensor, value: Tensor) -> Tensor:
    """weight × value, where a zero weight ignores even an infinite value."""
    return torch.where(weight == 0, 0, weight * value)


class Runner:
    def __init__(self, plan: Plan, step: Step) -> None:
        self.plan = plan
        self.totals = plan.ledger.totals
        self.rows = plan.ledger.rows

    def run(self, step: Step, signals: Tensor) -> Iterator[None]:
        totals, sums = self.totals, self.plan.ledger.sums
        mixed = {}
        sums.zero_()
        for slot in self.plan.slots:
            if (grad := step.grads[slot.index]) is not None:
                new = mixed[slot.row] = self.mix(step, signals, slot, grad)
                sums += torch.stack([self.squares(new.m), new.gradient_sum]) / slot.replicas

        yield

        overflow = signals[Signal.FOUND_INF] != 0
        if step.skip_nonfinite:
            overflow = overflow | ~sums.sum().isfinite()
        skip = overflow | ((signals[Signal.MAY_BE_BLANK] != 0) & (totals[Total.GRADIENT_SUM] == 0))
        norm = totals[Total.MOMENTUM_SUM].sqrt()
        clip = torch.where(norm > step.max_norm, step.max_norm / norm, 1)

        writes = []
        for slot in self.plan.slots:
            row = self.rows[slot.row].clone()
            row[Column.ETA], row[Column.ALPHA] = self.rates(step, slot)
            row[Column.STEP_SCALE] = 0
            if slot.row in mixed:
                writes += self.move(step, slot, mixed.pop(slot.row), row, norm, clip)
            for target, value in [*writes, (self.rows[slot.row], row)]:
                target.copy_(torch.where(skip, target, value))
            writes.clear()

        new_totals = totals.clone()
        new_totals[Total.MOMENTUM_NORM], new_totals[Total.CLIP_FACTOR] = norm, clip
        if step.rule is Rule.ADAPTIVE:
            new_totals[Total.PAST_SQUARED_NORMS] += totals[Total.LAST_SQUARED_NORM]
            new_totals[Total.LAST_SQUARED_NORM] = (
                signals[Signal.SQUARED_NORM] if step.folded else totals[Total.GRADIENT_SUM]
            )
        totals.copy_(torch.where(skip, totals, new_totals))
        totals[Total.SKIPS] += overflow

    def squares(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.totals.dtype).square().sum()

    def rates(self, step: Step, slot: Slot) -> tuple[Tensor, Tensor]:
        """η, and the weight α of g."""
        group, last_eta = step.groups[slot.group], self.rows[slot.row, Column.ETA]
        if step.rule is Rule.ADAPTIVE:
            return group.adaptive_rates(last_eta, self.totals[Total.PAST_SQUARED_NORMS])
        zero = torch.zeros_like(last_eta)
        lr = group.lr.to(zero).reshape(()) if isinstance(group.lr, Tensor) else zero + group.lr
        return lr, zero + group.take

    def mix(self, step: Step, signals: Tensor, slot: Slot, grad: Tensor) -> Mixed:
        group, row = step.groups[slot.group], self.rows[slot.row]
        m, second, hvp = slot.momentum, slot.second, step.hvps[slot.index]
        x = slot.weight.to(m.dtype)
        g = grad.to(m.dtype) * (group.sign / signals[Signal.GRAD_SCALE])
        h = torch.zeros_like(m) if hvp is None else hvp.to(m.dtype)
        h = h * (group.sign / signals[Signal.HVP_SCALE])
        gamma = 0.0 if step.lookahead else group.correction
        take = self.rates(step, slot)[1]

        if step.rule is Rule.ADAM:
            assert second is not None
            lead = times(row[Column.LEAD_SCALE], m / (second.sqrt() + row[Column.STEP_EPS]))
            u = g + times(gamma * group.keep / take, h)
            v = group.beta2 * second + (1 - group.beta2) * u * u
            return Mixed(x, g, group.keep * m + take * u, v, lead, self.squares(v))

        first = row[Column.STEP] == 0
        keep = 1 - take if step.rule is Rule.ADAPTIVE else torch.full_like(take, group.keep)
        keep, take = torch.where(first, 0, keep), torch.where(first, 1, take)
        direction = m if second is None else second
        h = h + group.decay * (row[Column.STEP_SCALE] * direction)
        take_grad = take.clamp(min=LEAST_TAKE) if step.folded else take
        m = keep * m + times(keep * gamma, h) + take_grad * g + take * group.decay * x
        lead = row[Column.LEAD_SCALE] * direction
        return Mixed(x, g + group.decay * x, m, None, lead, self.squares(g))

    def move(
        self, step: Step, slot: Slot, new: Mixed, row: Tensor, norm: Tensor, clip: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        """Fill in `row`, and return each buffer with its new value."""
        group: Group = step.groups[slot.group]
        m, scale, shift = new.m * clip, -row[Column.ETA], -new.lead
        row[Column.STEP] += 1

        if new.v is not None:
            root = (1 - group.beta2 ** row[Column.STEP]).sqrt()
            row[Column.STEP_EPS] = group.eps * root
            direction = m / (new.v.sqrt() + row[Column.STEP_EPS])
            shift = shift + scale * group.decay * (new.x - new.lead)
            scale = scale * root / (1 - group.keep ** row[Column.STEP])
        else:
            direction = new.g + group.keep * m if group.nesterov else m
        if step.rule is Rule.NORMALIZED:
            scale = torch.where(norm == 0, 0, scale / norm)

        # lr/‖m‖ leaves the dtype's range once m has decayed into the subnormals.
        least = -1 / torch.finfo(m.dtype).tiny
        ahead = group.correction * group.keep / group.take if step.lookahead else 0.0
        row[Column.STEP_SCALE] = scale.clamp(min=least)
        row[Column.LEAD_SCALE] = (ahead * scale).clamp(min=least) if ahead else 0
        shift = shift + (row[Column.STEP_SCALE] + row[Column.LEAD_SCALE]) * direction

        weight, second, compensation = slot.weight, slot.second, slot.compensation
        if compensation is not None:
            shift = shift + compensation
        x = (new.x + shift).to(weight.dtype)
        writes = [(weight, x), (slot.momentum, m)]
        if second is not None:
            writes.append((second, direction if new.v is None else new.v))
        if compensation is not None:
            writes.append((compensation, shift - (x - new.x)))
        return writes
