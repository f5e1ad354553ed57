"""The element half of the rules, as in csrc/element.h, on the flat tensors of one batch.

It writes only to the workspace, so it is harmless to repeat until the results are stored.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sgdhess_fused.update.backends.foreach.batches import Batch, Workspace
from sgdhess_fused.update.backends.foreach.scalars import Coefficients
from sgdhess_fused.update.rounding import Draw, Rounder

Results = dict[str, Tensor]  # by the names of `Buffers`


class Element(ABC):
    def __init__(self, batch: Batch, c: Coefficients, workspace: Workspace) -> None:
        self.batch, self.c, self.workspace = batch, c, workspace
        self.spare, self.has = workspace.spares(batch), batch.first.buffers
        self.rounder: Rounder | None = None

    @abstractmethod
    def measure(self) -> tuple[Tensor, Tensor]:
        """The tensors whose squares make `GlobalScalar.MOMENTUM_SUM` and `GRADIENT_SUM`."""

    @abstractmethod
    def update(self) -> Results:
        """The new values of the weights and the state."""

    def gradients(self) -> tuple[Tensor, Tensor]:
        """u and g."""
        g, c = self.grad(), self.c
        if self.has.hvp is None or not c.hvp_coef_in_u:
            return g, g
        return torch.add(g, self.read("hvp"), alpha=c.hvp_coef_in_u, out=self.spare.hvp), g

    def read(self, name: str) -> Tensor:
        return self.batch.read(name, getattr(self.spare, name))

    def grad(self) -> Tensor:
        g, scale = self.read("grad"), self.c.inv_scale
        return g if scale == 1 else torch.mul(g, scale, out=self.spare.grad)

    def as_stored(self, values: Tensor, draw: Draw) -> Tensor:
        return self.rounder.round_(values, torch.bfloat16, draw) if self.rounder else values

    def moved(self, x: Tensor, delta: Tensor) -> Results:
        """It overwrites `delta`, and the spare for h."""
        if self.has.compensation is None:
            weight = torch.add(x, delta, out=delta)
            if self.rounder and self.has.weight.element_size() == 2:
                self.rounder.round_(weight, self.has.weight.dtype, Draw.WEIGHT)
            return {"weight": weight}
        halves, new = self.workspace.halves(self.batch), self.spare.hvp
        remainder = self.read("compensation").nan_to_num_(0, 0, 0)
        # A remainder that would round the weight to another value is not this weight's.
        new.copy_(halves.copy_(torch.add(x, remainder, alpha=1 - 2**-11, out=new)))
        delta.addcmul_(remainder, new.eq_(x))
        new.copy_(halves.copy_(torch.add(x, delta, out=new)))
        return {"weight": new, "compensation": delta.sub_(torch.sub(new, x, out=remainder))}


class MomentumElement(Element):
    def _momentum(self, g: Tensor, last_m: Tensor, x: Tensor | None, last: Tensor) -> Tensor:
        """In the spare for the compensation, since `last_m` may lie in its own."""
        c = self.c
        m = torch.mul(last_m, c.momentum_coef, out=self.spare.compensation)
        m.add_(g, alpha=c.grad_coef)
        if self.has.hvp is not None and c.hvp_coef:
            m.add_(self.read("hvp"), alpha=c.hvp_coef)
        if c.weight_decay and x is not None:
            m.add_(x, alpha=c.weight_coef).add_(last, alpha=c.decay_hvp_coef)
        return m

    def _last_moments(self) -> tuple[Tensor, Tensor]:
        """m and the direction."""
        m = self.read("momentum")
        return m, m if self.has.second is None else self.read("second")

    def measure(self) -> tuple[Tensor, Tensor]:
        g, (last_m, last) = self.grad(), self._last_moments()
        x = self.read("weight") if self.c.weight_decay else None
        return self._momentum(g, last_m, x, last), g

    def update(self) -> Results:
        c, spare = self.c, self.spare
        x, g, (last_m, last) = self.read("weight"), self.grad(), self._last_moments()
        m = self._momentum(g, last_m, x, last)
        if c.last_lookahead_scale:
            back = torch.mul(last, -c.last_lookahead_scale, out=spare.hvp)
        direction = self.as_stored(torch.mul(m, c.clip, out=spare.momentum), Draw.MOMENTUM)
        results = {"momentum": direction}
        if self.has.second is not None:
            direction = torch.mul(direction, c.direction_momentum_coef, out=spare.second)
            if c.nesterov:
                direction.add_(g).add_(x, alpha=c.weight_decay)
            results["second"] = self.as_stored(direction, Draw.SECOND)
        delta = torch.mul(direction, c.step_size, out=spare.grad)
        if c.last_lookahead_scale:
            delta.add_(back)
        return results | self.moved(x, delta)


class AdamElement(Element):
    def _moments(self, last_m: Tensor, last_v: Tensor) -> tuple[Tensor, Tensor]:
        c, u = self.c, self.gradients()[0]
        m = torch.mul(last_m, c.momentum_coef, out=self.spare.momentum).add_(u, alpha=c.grad_coef)
        v = torch.mul(last_v, c.beta2, out=self.spare.second)
        return m, v.addcmul_(u, u, value=c.one_minus_beta2)

    def measure(self) -> tuple[Tensor, Tensor]:
        return self._moments(self.read("momentum"), self.read("second"))

    def update(self) -> Results:
        c, spare = self.c, self.spare
        x, last_m, last_v = self.read("weight"), self.read("momentum"), self.read("second")
        if c.last_lookahead_scale:
            last = torch.sqrt(last_v, out=spare.compensation)
            # Where v was pruned unseen, m/eps would be a huge step that was never taken.
            torch.div(last_m, torch.threshold_(last, 0, math.inf).add_(c.last_eps), out=last)
        m, v = self._moments(last_m, last_v)
        m, v = self.as_stored(m, Draw.MOMENTUM), self.as_stored(v, Draw.SECOND)

        delta = torch.mul(x, -c.weight_decay, out=spare.grad)
        if c.last_lookahead_scale:  # the decay is of the iterate
            delta.add_(last, alpha=(c.weight_decay - 1) * c.last_lookahead_scale)
        delta.addcdiv_(m, torch.sqrt(v, out=spare.hvp).add_(c.eps), value=c.step_size)
        return {"momentum": m, "second": v} | self.moved(x, delta)
