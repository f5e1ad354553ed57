"""A plan as the records that kernels read: the structs of csrc/layout.h."""

import struct
from array import array
from collections.abc import Sequence
from enum import IntEnum
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.update.plan import Operands, Plan, PlannedParam, Step
from sgdhess_fused.update.rule import GroupOptions, real_dtype
from sgdhess_fused.update.snapshot import addresses
from sgdhess_fused.update.strides import same_order

CHUNK = 16384


class Format(IntEnum):
    """The dtype of the weights, and of g and h where that is wider."""

    F32 = 0
    F64 = 1
    BF16 = 2
    F16 = 3
    BF16_F32 = 4
    F16_F32 = 5


class Field(IntEnum):
    """The int64 words of a tensor's record."""

    WEIGHT = 0
    GRAD = 1
    HVP = 2
    MOMENTUM = 3
    SECOND = 4
    COMPENSATION = 5
    NUMEL = 6  # 0 if not active
    ROW = 7
    GROUP = 8
    FORMAT = 9
    ACTIVE = 10  # it has a gradient
    REPLICAS = 11
    POSITION = 12


WIDTH = len(Field)
# The fields of `GroupOptions`, then the address and size of a device scalar that stands in for lr.
GROUP_RECORD = struct.Struct(f"{len(GroupOptions._fields)}d2q")
FORMATS = {
    (torch.float32, torch.float32): Format.F32,
    (torch.float64, torch.float64): Format.F64,
    (torch.bfloat16, torch.bfloat16): Format.BF16,
    (torch.float16, torch.float16): Format.F16,
    (torch.bfloat16, torch.float32): Format.BF16_F32,
    (torch.float16, torch.float32): Format.F16_F32,
}


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _operand_dtype(planned: PlannedParam, step: Step) -> torch.dtype:
    """Operands are never narrowed to 16 bits, where they could underflow."""
    dtype = planned.weight.dtype
    operands = (step.grads[planned.position], step.hvps[planned.position])
    return dtype if all(t is None or t.dtype == dtype for t in operands) else real_dtype(dtype)


def _copy_in_order(tensor: Tensor, planned: PlannedParam, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(planned.momentum, dtype=dtype).copy_(tensor)


class Table:
    """The records of one plan, sorted by format.

    Kernels walk every operand of a tensor in the momentum's element order. One that has another
    order or dtype is copied for the length of the step.
    """

    def __init__(self, plan: Plan, step: Step) -> None:
        self.device = plan.device
        params = [(planned, _operand_dtype(planned, step)) for planned in plan.params]
        params.sort(key=lambda entry: FORMATS[entry[0].weight.dtype, entry[1]])
        self.records = array("q")
        self.groups = b""
        self._params = params
        fields = Field.WEIGHT, Field.GRAD, Field.HVP
        # The numbers of the records that have this operand.
        self._present: dict[Field, list[int]] = {field: [] for field in fields}
        # With an index to spare, it returns a tuple even for one record.
        self._in_order = itemgetter(*(planned.position for planned, _ in params), 0)
        self._needs_copy: dict[Field, set[int]] = {field: set() for field in fields}
        self._addresses: dict[Field, Sequence[int]] = {}
        self._temporaries: list[Tensor] = []
        self._copied_weights: list[tuple[Tensor, Tensor]] = []

        for record, (planned, dtype) in enumerate(params):
            weight, momentum = planned.weight, planned.momentum
            grad, hvp = step.grads[planned.position], step.hvps[planned.position]
            numel = 0 if grad is None else weight.numel()
            buffers = (weight, None, None, momentum, planned.second, planned.compensation)
            self.records.extend(map(_address, buffers))
            self.records.extend((numel, planned.row, planned.group, FORMATS[weight.dtype, dtype]))
            self.records.extend((grad is not None, planned.replicas, planned.position))
            operands = {
                Field.WEIGHT: (weight, weight.dtype),
                Field.GRAD: (grad, dtype),
                Field.HVP: (hvp, dtype),
            }
            for field, (tensor, wanted) in operands.items():
                if numel and tensor is not None:
                    self._present[field].append(record)
                    if not _fits(tensor, momentum, wanted):
                        self._needs_copy[field].add(record)

    def bind(self, step: Step) -> None:
        """Point `records` and `groups` at this step's operands, until `release`."""
        self._temporaries, self._copied_weights = [], []
        self._bind_operands(Field.GRAD, step.grads)
        self._bind_operands(Field.HVP, step.hvps)
        for record in self._needs_copy[Field.WEIGHT]:
            planned = self._params[record][0]
            copy = _copy_in_order(planned.weight, planned, planned.weight.dtype)
            self._copied_weights.append((planned.weight, copy))
            self.records[record * WIDTH + Field.WEIGHT] = copy.data_ptr()
        self.groups = b"".join(map(self._group_record, step.groups))

    def release(self) -> None:
        for weight, copy in self._copied_weights:
            weight.copy_(copy)
        self._temporaries, self._copied_weights = [], []

    def _bind_operands(self, field: Field, operands: Operands) -> None:
        if not self._present[field]:
            return
        found = addresses(operands)
        if found == self._addresses.get(field):
            return
        column = array("q", self._in_order(found)[:-1])
        copied = self._needs_copy[field]
        if 0 in column:  # as has a tensor with no memory, such as autograd's efficient zero
            copied = copied.union(record for record in self._present[field] if not column[record])
        for record in copied:
            planned, dtype = self._params[record]
            operand: Any = operands[planned.position]
            self._temporaries.append(_copy_in_order(operand, planned, dtype))
            column[record] = self._temporaries[-1].data_ptr()
        self._addresses[field] = ()  # in case of an interrupt
        self.records[field::WIDTH] = column
        self._addresses[field] = () if copied else found

    def _group_record(self, group: GroupOptions) -> bytes:
        lr = group.lr
        if not isinstance(lr, Tensor):
            return GROUP_RECORD.pack(*group, 0, 0)
        if lr.device != self.device or lr.dtype not in (torch.float32, torch.float64):
            lr = lr.to(self.device, torch.float64)
            self._temporaries.append(lr)
        return GROUP_RECORD.pack(0.0, *group[1:], lr.data_ptr(), lr.element_size())


def _fits(tensor: Tensor, momentum: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype and same_order(tensor, momentum) and not tensor.is_neg()
