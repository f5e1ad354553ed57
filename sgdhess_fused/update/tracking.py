"""Keeps d, and rests the weights ahead, around a step that another optimizer takes.

SGD's kernel serves both passes, as it computes m = μ·m + α·(g + λx) and moves x along m, less the
last offset. With μ = 1 and α = 0 it only takes that offset off. With μ = 0, λ = 1 and for g the
negated copy of the iterate, m becomes d.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES
from sgdhess_fused.torch_private.optim import foreach_copies
from sgdhess_fused.update import atomic, lookahead
from sgdhess_fused.update.fused_update import FusedUpdate
from sgdhess_fused.update.plan import DeviceInputs, Operands, Step
from sgdhess_fused.update.plan_cache import PlanCache
from sgdhess_fused.update.rule import GroupOptions, ParamState
from sgdhess_fused.update.scalars import ParamScalar

TO_ITERATE = GroupOptions(0.0, momentum_coef=1, grad_coef=0, weight_decay=0, correction=0, sign=1)
MEASURE = TO_ITERATE._replace(momentum_coef=0, grad_coef=1, weight_decay=1, sign=-1)


class TrackedUpdate(FusedUpdate):
    _may_be_ahead = True
    _scalars_before: Sequence[tuple[Tensor, Tensor]] = ()

    def around(
        self,
        take_step: Callable[[], None],
        groups: Sequence[Mapping[str, Any]],
        state: dict[Tensor, ParamState],
        is_planned: bool,
        coefs: Sequence[float],
    ) -> None:
        """Call `take_step` at the iterate, and rest each group coef × d ahead of the new one.

        If it raises, the weights and d are put back.
        """
        params = [param for group in groups for param in group["params"]]
        is_new = [p.grad is not None and not state.get(p) for p in params]
        weights = [
            p.detach() if new or state.get(p) else None
            for p, new in zip(params, is_new, strict=True)
        ]

        def sweep(options: list[GroupOptions], operands: Operands, is_planned: bool) -> None:
            hvps, inputs = [None] * len(params), DeviceInputs()
            step = Step(self._rule, options, operands, hvps, inputs, float("inf"), *[False] * 3)
            self.run(step, groups, params, state, is_planned, lambda: None)

        self._scalars_before = []
        # It also makes the state, so that what may fail does so before the other's step.
        if self._may_be_ahead or not is_planned or any(is_new):
            sweep([TO_ITERATE] * len(groups), weights, is_planned)
        iterate = None
        try:
            iterate = _copies(weights)
            take_step()
            is_planned = self.notice_edits(groups, params, state)  # it may have swapped `.data`
            sweep([MEASURE._replace(lr=-coef) for coef in coefs], iterate, is_planned)
        except BaseException:
            for param, old in zip(params, iterate or (), strict=False):
                if old is not None:
                    param.copy_(old)
            for scalars, old in self._scalars_before:
                scalars.copy_(old)
            lookahead.add_offsets(self._rule, state, params if self._scalars_before else [], 1)
            raise
        self._may_be_ahead = any(coefs)

    def _writes(self, step: Step, cache: PlanCache) -> list[atomic.Write]:
        writes = super()._writes(step, cache)
        tables = [plan.scalars.param_scalars for plan in cache.plans]
        if step.groups[0] is TO_ITERATE:
            self._scalars_before = [(table, table.clone()) for table in tables]
            for table, before in self._scalars_before:  # this is no step
                writes += [partial(table[:, ParamScalar.STEP].copy_, before[:, ParamScalar.STEP])]
            return writes
        for table in tables:  # what the kernel took for a step is the offset
            scale = table[:, ParamScalar.STEP_SCALE]
            writes += [partial(table[:, ParamScalar.LOOKAHEAD_SCALE].copy_, scale)]
            writes += [partial(scale.fill_, 1)]
        return writes


def _copies(tensors: Operands) -> Operands:
    present = [tensor for tensor in tensors if tensor is not None]
    is_plain = present and PLAIN_TYPES.issuperset(map(type, present))
    copies = iter(foreach_copies(present) if is_plain else [tensor.clone() for tensor in present])
    return [None if tensor is None else next(copies) for tensor in tensors]
