"""The tensor part of the foreach backend: what the update rules do to batches of elements.

Large tensors are cut and small ones joined, so the maths runs on flat tensors of bounded size.
"""

import functools
import math
from collections import namedtuple
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import repeat
from types import SimpleNamespace

import torch
from torch import Tensor

from sgdhess_fused.torch_private.optim import foreach_copy_
from sgdhess_fused.update.codes import BLOCK, Coder, block_count
from sgdhess_fused.update.plan import Plan, PlannedParam, Step, Sweep
from sgdhess_fused.update.rounding import MOMENT_DRAWS, Draw, Rounder
from sgdhess_fused.update.rule import RuleKernel, real_dtype

# The same elements of each of a parameter's tensors, or None where it has no such tensor.
Buffers = namedtuple(
    "Buffers", "weight grad hvp momentum second compensation trend", defaults=[None]
)
MOMENTS = ("momentum", "second", "trend")  # in the order of `Rule.moment_keys`
PADDING = -1  # the row of a piece of zeros that completes a block of codes, and is never written
Results = dict[str, Tensor]  # keyed by the field names of `Buffers`


class Batch:
    """Pieces of parameters that have the same buffers, dtypes and coefficients as `planned`."""

    def __init__(self, planned: PlannedParam) -> None:
        self.planned, self.dtype = planned, real_dtype(planned.param.dtype)
        self.pieces: list[Buffers] = []
        self.starts: list[tuple[int, int]] = []  # each piece's `PlannedParam.row` and first element
        self.sizes: list[int] = []
        self.size = 0
        self.scales: list[Tensor] = []  # with int8 state, those of each piece that is no padding

    def add(self, piece: Buffers, row: int, start: int) -> None:
        self.pieces.append(piece)
        self.starts.append((row, start))
        self.sizes.append(piece.weight.numel())
        self.size += self.sizes[-1]


def batch_size(device: torch.device) -> int:
    """Return how many elements fit in a CPU's cache, or keep another kind of device busy."""
    return 2**18 if device.type == "cpu" else 2**22


def batches_of(plan: Plan, step: Step, kind: Callable[[PlannedParam], Hashable]) -> list[Batch]:
    """Batch the parameters that have a gradient. Only those of the same `kind` share a batch."""
    batches: list[Batch] = []
    filling: dict[Hashable, Batch] = {}
    limit = batch_size(plan.device)
    zeros = functools.cache(lambda dtype: torch.zeros(BLOCK, dtype=dtype, device=plan.device))
    for planned in plan.params:
        momentum, grad = planned.momentum, step.grads[planned.position]
        if grad is None or not momentum.numel():
            continue
        optional = planned.second, planned.compensation, step.trend(planned)
        whole = planned.weight, grad, step.hvps[planned.position], momentum, *optional
        # Writing through .data leaves the version counters alone, so it does not look like an edit.
        tensors = [None if tensor is None else tensor.data for tensor in whole]
        if not momentum.is_contiguous():
            order = sorted(range(momentum.ndim), key=momentum.stride, reverse=True)
            tensors = [None if tensor is None else tensor.permute(order) for tensor in tensors]
        key, start = (kind(planned), *(None if t is None else t.dtype for t in tensors)), 0
        scales = planned.block_scales
        for piece in (_cut if scales is None else _cut_at_blocks)(Buffers(*tensors), limit):
            size, batch = piece.weight.numel(), filling.get(key)
            if batch is None or batch.size + size > limit:
                batch = filling[key] = Batch(planned)
                batches.append(batch)
            batch.add(piece, planned.row, start)
            if scales is not None:
                batch.scales.append(scales.data[start // BLOCK : block_count(start + size)])
                if missing := -size % BLOCK:
                    padding = (None if t is None else zeros(t.dtype)[:missing] for t in piece)
                    batch.add(Buffers(*padding), PADDING, 0)
            start += size
    return batches


def _cut(buffers: Buffers, limit: int) -> Iterator[Buffers]:
    """Split along the outer axes, which needs no copy whatever the strides are."""
    weight = buffers.weight
    if weight.numel() <= limit:
        yield buffers
        return
    rows = limit // (weight.numel() // len(weight))
    parts = [repeat(None) if t is None else t.split(rows) if rows else t.unbind() for t in buffers]
    for part in map(Buffers, *parts):
        yield from _cut(part, limit)


def _cut_at_blocks(buffers: Buffers, limit: int) -> Iterator[Buffers]:
    """Like `_cut`, but every piece starts a block of codes, even if that makes it too large."""
    if all(tensor is None or tensor.is_contiguous() for tensor in buffers):
        buffers = Buffers(*(None if tensor is None else tensor.view(-1) for tensor in buffers))
    rows = max(1, limit * len(buffers.weight) // buffers.weight.numel() // BLOCK) * BLOCK
    return map(Buffers, *(repeat(None) if t is None else t.split(rows) for t in buffers))


class Workspace:
    """All the temporary memory of a step, allocated before anything is written."""

    def __init__(self, batches: Sequence[Batch], device: torch.device, rounds_state: bool) -> None:
        size = max((batch.size for batch in batches), default=0)
        rows = len(Buffers._fields) - all(batch.pieces[0].trend is None for batch in batches)
        self.spares = {
            dtype: torch.empty(rows, size, dtype=dtype, device=device)
            for dtype in {batch.dtype for batch in batches}
        }
        self.halves = torch.empty(size, dtype=torch.int16, device=device)  # for 16-bit values
        self.indices = torch.arange(size * rounds_state, dtype=torch.int32, device=device)
        self.words = self.indices.new_empty(Rounder.ROWS, size * rounds_state)
        if any(batch.scales for batch in batches):
            self.coder = Coder(size, device)
            # The first of each pair is for what is read, and the second for what will be stored.
            self.codes = torch.empty(2, len(MOMENTS), size, dtype=torch.int8, device=device)
            self.scales = self.codes.new_empty(2, size // BLOCK, len(MOMENTS), dtype=torch.uint8)


class Element:
    """The rules with a plain momentum, as in csrc/element.h. Subclasses run the other rules.

    It writes only to its `spare` tensors, so it is safe to repeat until its results are stored.
    `c` holds the values that `Scalars.coefficients` in foreach.py lists.
    """

    def __init__(self, batch: Batch, c: SimpleNamespace, workspace: Workspace) -> None:
        self.batch, self.c, self.workspace = batch, c, workspace
        self.spare = Buffers(*workspace.spares[batch.dtype][:, : batch.size].unbind())
        self.has = batch.pieces[0]
        self.rounder: Rounder | None = None

    def compute(self, seeds: list[int] | None) -> None:
        """Compute the results that `store` writes. `seeds` is indexed by `PlannedParam.row`."""
        if seeds is not None:
            batch, memory = self.batch, self.workspace.words[:, : self.batch.size]
            for (row, start), words in zip(batch.starts, memory[0].split(batch.sizes), strict=True):
                first = (seeds[row] + start + 2**31) % 2**32 - 2**31
                torch.add(self.workspace.indices[: len(words)], first, out=words)
            self.rounder = Rounder(memory)
        if self.batch.scales:  # The scales of buffers that this step leaves alone are stored again.
            self._read_scales(self.workspace.scales[1])
        self._results = self.update()

    def store(self) -> None:
        for name, values in self._results.items():
            tensors = [getattr(piece, name) for piece in self.batch.pieces]
            if tensors[0].dtype is torch.int8:
                values = self.workspace.codes[1, MOMENTS.index(name), : self.batch.size]
            pairs = zip(tensors, self._split(values, tensors), self.batch.starts, strict=True)
            written = [(tensor, part) for tensor, part, (row, _) in pairs if row != PADDING]
            foreach_copy_(*zip(*written, strict=True))
        if self.batch.scales:
            foreach_copy_(self.batch.scales, self._split_scales(self.workspace.scales[1]))

    def read(self, name: str) -> Tensor:
        """Return that buffer of all pieces as one flat tensor, copied into `spare` if need be."""
        tensors = [getattr(piece, name) for piece in self.batch.pieces]
        spare = getattr(self.spare, name)
        if tensors[0].dtype is torch.int8:
            slot = MOMENTS.index(name)
            codes = self.workspace.codes[0, slot, : self.batch.size]
            foreach_copy_(self._split(codes, tensors), tensors)
            scales = self._read_scales(self.workspace.scales[0])[:, slot]
            return self.workspace.coder.decode(codes, scales, self._is_signed(slot), spare)
        if len(tensors) == 1 and tensors[0].dtype == spare.dtype and tensors[0].is_contiguous():
            return tensors[0].view(-1)
        foreach_copy_(self._split(spare, tensors), tensors)
        return spare

    def _split(self, flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
        return list(map(Tensor.view_as, flat.split_with_sizes(self.batch.sizes), like))

    def _split_scales(self, scales: Tensor) -> tuple[Tensor, ...]:
        return scales[: self.batch.size // BLOCK].split(list(map(len, self.batch.scales)))

    def _read_scales(self, into: Tensor) -> Tensor:
        foreach_copy_(self._split_scales(into), self.batch.scales)
        return into[: self.batch.size // BLOCK]

    def _is_signed(self, slot: int) -> bool:
        rule = self.batch.planned.rule
        return rule.is_signed(rule.moment_keys[slot])

    def gradients(self) -> tuple[Tensor, Tensor]:
        """Return u and g."""
        g, c = self.grad(), self.c
        if self.has.hvp is None or not c.hvp_coef_in_u:
            return g, g
        return torch.add(g, self.read("hvp"), alpha=c.hvp_coef_in_u, out=self.spare.hvp), g

    def grad(self) -> Tensor:
        g, scale = self.read("grad"), self.c.inv_scale
        return g if scale == 1 else torch.mul(g, scale, out=self.spare.grad)

    def as_stored(self, values: Tensor, draw: Draw) -> Tensor:
        """Round a moment in place. With int8 state, this also leaves its codes for `store`."""
        if self.rounder is None:
            return values
        self.rounder.round_(values, torch.bfloat16, draw)
        if self.batch.scales:
            slot, coder = MOMENT_DRAWS.index(draw), self.workspace.coder
            codes = self.workspace.codes[1, slot, : len(values)]
            scales = self.workspace.scales[1, : len(values) // BLOCK, slot]
            coder.encode(
                values, self.rounder.noise_for_codes(), self._is_signed(slot), codes, scales
            )
            coder.decode(codes, scales, self._is_signed(slot), values)
        return values

    def moved(self, x: Tensor, delta: Tensor) -> Results:
        """Return the weights plus `delta`. This overwrites `delta` and `spare.hvp`."""
        if self.has.compensation is None:
            weight = torch.add(x, delta, out=delta)
            if self.rounder and self.has.weight.element_size() == 2:
                self.rounder.round_(weight, self.has.weight.dtype, Draw.WEIGHT)
            return {"weight": weight}
        halves = self.workspace.halves[: self.batch.size].view(self.has.weight.dtype)
        remainder, new = self.read("compensation").nan_to_num_(0, 0, 0), self.spare.hvp
        # A compensation that rounds the weight to another value was left by an overwritten weight.
        new.copy_(halves.copy_(torch.add(x, remainder, alpha=1 - 2**-11, out=new)))
        delta.addcmul_(remainder, new.eq_(x))
        new.copy_(halves.copy_(torch.add(x, delta, out=new)))
        return {"weight": new, "compensation": delta.sub_(torch.sub(new, x, out=remainder))}

    def trend(self, change: Tensor) -> Tensor:
        """Return the new trend, given the rule's own `change` of the iterate."""
        trend = torch.mul(self.read("trend"), self.c.trend_coef, out=self.spare.trend)
        trend.add_(change, alpha=self.c.trend_step_coef)
        if self.batch.scales:  # With eps = 0 the padding's change is 0/0, and would set the scale.
            trend.nan_to_num_(0, math.inf, -math.inf)
        return self.as_stored(trend, Draw.TREND)

    def _momentum(self, g: Tensor, last_m: Tensor, x: Tensor | None, last: Tensor) -> Tensor:
        """Compute the new m in `spare.compensation`, since `last_m` may be in `spare.momentum`."""
        c = self.c
        m = torch.mul(last_m, c.momentum_coef, out=self.spare.compensation)
        m.add_(g, alpha=c.grad_coef)
        if self.has.hvp is not None and c.hvp_coef:
            m.add_(self.read("hvp"), alpha=c.hvp_coef)
        if c.weight_decay and x is not None:
            m.add_(x, alpha=c.weight_coef).add_(last, alpha=c.decay_hvp_coef)
        return m

    def measure(self) -> tuple[Tensor, Tensor]:
        """Return the tensors whose squares sum to `MOMENTUM_SUM` and `GRADIENT_SUM`."""
        g, last_m = self.grad(), self.read("momentum")
        last = last_m if self.has.second is None else self.read("second")
        x = self.read("weight") if self.c.weight_decay else None
        return self._momentum(g, last_m, x, last), g

    def update(self) -> Results:
        c, spare = self.c, self.spare
        x, g, last_m = self.read("weight"), self.grad(), self.read("momentum")
        last = last_m if self.has.second is None else self.read("second")  # the old direction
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
            # Where user code has zeroed v, m/eps would be a huge step that was never taken.
            torch.div(last_m, torch.threshold_(last, 0, math.inf).add_(c.last_eps), out=last)
        m, v = self._moments(last_m, last_v)
        m, v = self.as_stored(m, Draw.MOMENTUM), self.as_stored(v, Draw.SECOND)

        results, root = {"momentum": m, "second": v}, torch.sqrt(v, out=spare.hvp).add_(c.eps)
        delta = torch.mul(x, -c.weight_decay, out=spare.grad)
        if self.has.trend is None:
            if c.last_lookahead_scale:  # The weight decay applies to the iterate.
                delta.add_(last, alpha=(c.weight_decay - 1) * c.last_lookahead_scale)
            return results | self.moved(x, delta.addcdiv_(m, root, value=c.step_size))

        # The trend needs the change of the iterate apart from the change of the offset.
        if c.last_lookahead_scale:
            delta.add_(last, alpha=c.weight_decay * c.last_lookahead_scale)
        direction = torch.div(m, root, out=root)
        results["trend"] = self.trend(delta.add_(direction, alpha=c.step_scale))
        delta.add_(results["trend"], alpha=c.push_scale).add_(direction, alpha=c.lookahead_scale)
        if c.last_lookahead_scale:
            delta.add_(last, alpha=-c.last_lookahead_scale)
        return results | self.moved(x, delta)


class ToIterateElement(Element):
    def update(self) -> Results:
        if not (scale := self.c.last_lookahead_scale):
            return {}
        delta = torch.mul(self.read("momentum"), -scale, out=self.spare.grad)
        return self.moved(self.read("weight"), delta)


class RecordStepElement(Element):
    def update(self) -> Results:
        x, scale = self.read("weight"), self.c.lookahead_scale
        d = torch.sub(x, self.read("grad"), out=self.spare.momentum)
        results = {} if self.has.trend is None else {"trend": self.trend(d)}
        results["momentum"] = self.as_stored(d, Draw.MOMENTUM)
        pushes = "trend" in results and self.c.push_scale
        if not (scale or pushes):
            return results
        delta = torch.mul(d, scale, out=self.spare.grad)
        if pushes:
            delta.add_(results["trend"], alpha=self.c.push_scale)
        return results | self.moved(x, delta)


def element_type(step: Step) -> type[Element]:
    if step.wrapper_sweep is not None:
        return ToIterateElement if step.wrapper_sweep is Sweep.TO_ITERATE else RecordStepElement
    return AdamElement if step.rule.kernel is RuleKernel.ADAM else Element
