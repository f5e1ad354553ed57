"""Runs the checksums and moves of offsets.py as fused sweeps over the buffers of a current plan."""

from array import array
from collections.abc import Sequence, Set
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import local
from sgdhess_fused.update import backends
from sgdhess_fused.update.checksum import stored_
from sgdhess_fused.update.plan import Plan, PlannedParam
from sgdhess_fused.update.scalars import ParamScalar
from sgdhess_fused.update.strides import same_order


class OffsetSweep:
    """The parameters of one plan that share a dtype."""

    def __init__(self, plan: Plan, backend: str, params: Sequence[PlannedParam]) -> None:
        self._scalars = plan.scalars.param_scalars
        self._ids = [id(planned.param) for planned in params]
        self._weights = [planned.weight for planned in params]
        self._rows = torch.tensor([planned.row for planned in params], device=plan.device)
        self._records = [_record(planned, self._scalars[planned.row]) for planned in params]
        dtypes = params[0].weight.dtype, params[0].momentum.dtype
        self._sweep = partial(backends.module(backend).sweep_offsets, plan.device, *dtypes)

    def read(self, takes_checksums: bool) -> dict[int, list[float]]:
        """Return each parameter's row of scalars by its id, and wait only once for the device.

        With `takes_checksums`, each row ends with the checksum of the weights as they are.
        """
        table = self._scalars[self._rows]
        if takes_checksums:
            table = torch.column_stack([table, stored_(self._run(self._records, 0))])
        return dict(zip(self._ids, table.tolist(), strict=True))

    def move(self, ids: Set[int], sign: int) -> None:
        """Move the parameters with these ids, and record their checksums if `sign` is positive."""
        is_moved, rows = list(map(ids.__contains__, self._ids)), self._rows
        if not any(is_moved):
            return
        if sign > 0 and not all(is_moved):
            rows = rows[list(compress(range(len(is_moved)), is_moved))]
        checksums = self._scalars.new_empty(len(rows))  # Nothing may fail after the sweep.
        sums = self._run(list(compress(self._records, is_moved)), sign)
        if sign > 0:
            column = self._scalars[:, ParamScalar.CHECKSUM]
            column.index_copy_(0, rows, checksums.copy_(stored_(sums)))
        torch.autograd.graph.increment_version(compress(self._weights, is_moved))

    def _run(self, records: list[bytes], sign: int) -> Tensor:
        """Return the sums of the checksums' terms, which a negative `sign` does not take."""
        sums = self._rows.new_zeros(len(records), dtype=torch.int32)
        self._sweep(array("q", b"".join(records)), sums, sign)
        return sums


def offset_sweeps(plans: Sequence[Plan], names: Sequence[str]) -> list[OffsetSweep]:
    """Return sweeps that cover all of `plans`, given their backends, or none if that cannot be."""
    sweeps = []
    for plan, backend in zip(plans, names, strict=True):
        if backend in backends.UNFUSED or not all(map(_is_addressable, plan.params)):
            return []
        by_dtype: dict[torch.dtype, list[PlannedParam]] = {}
        for planned in plan.params:
            by_dtype.setdefault(planned.weight.dtype, []).append(planned)
        sweeps += [OffsetSweep(plan, backend, params) for params in by_dtype.values()]
    return sweeps


def _is_addressable(planned: PlannedParam) -> bool:
    weight = planned.weight
    return same_order(weight, planned.momentum) and not weight.is_neg()


def _record(planned: PlannedParam, scalars: Tensor) -> bytes:
    """Return the `Offset` struct of csrc/offset.h."""
    parts = map(local, planned.rule.direction_parts(planned.states[planned.param]))
    tensors = planned.weight, planned.compensation, *parts, scalars
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    return array("q", [*addresses, planned.weight.numel()]).tobytes()
