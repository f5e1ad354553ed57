"""A plan as the records that kernels read: the structs of csrc/layout.h."""

import struct
from array import array
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.update.plan import Group, Operands, Plan, Slot, Step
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


WIDTH = len(Field)
# The fields of `Group`, then the address and size of a device scalar that stands in for lr.
GROUP_RECORD = struct.Struct(f"{len(Group._fields)}d2q")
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


def _operand_dtype(slot: Slot, step: Step) -> torch.dtype:
    """Operands are never narrowed to 16 bits, where they could underflow."""
    dtype = slot.weight.dtype
    operands = (step.grads[slot.index], step.hvps[slot.index])
    return dtype if all(t is None or t.dtype == dtype for t in operands) else slot.momentum.dtype


def _staged(tensor: Tensor, slot: Slot, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(slot.momentum, dtype=dtype).copy_(tensor)


class Table:
    """The records of one plan, sorted by format.

    Kernels walk every operand of a tensor in the momentum's element order. One that has another
    order or dtype is copied for the length of the step.
    """

    def __init__(self, plan: Plan, step: Step) -> None:
        self.device = plan.device
        typed = [(slot, _operand_dtype(slot, step)) for slot in plan.slots]
        typed.sort(key=lambda entry: FORMATS[entry[0].weight.dtype, entry[1]])
        self.records = array("q")
        self.groups = b""
        self._typed = typed
        fields = Field.WEIGHT, Field.GRAD, Field.HVP
        # From the position of each record that has this operand, to its `Slot.index`.
        self._sources: dict[Field, dict[int, int]] = {field: {} for field in fields}
        self._misfits: dict[Field, set[int]] = {field: set() for field in fields}
        self._addresses: dict[Field, list[int]] = {}
        self._temporaries: list[Tensor] = []
        self._staged_weights: list[tuple[Tensor, Tensor]] = []

        for position, (slot, dtype) in enumerate(typed):
            weight, momentum = slot.weight, slot.momentum
            grad, hvp = step.grads[slot.index], step.hvps[slot.index]
            numel = 0 if grad is None else weight.numel()
            buffers = (weight, None, None, momentum, slot.second, slot.compensation)
            self.records.extend(map(_address, buffers))
            self.records.extend((numel, slot.row, slot.group, FORMATS[weight.dtype, dtype]))
            self.records.extend((grad is not None, slot.replicas))
            operands = {
                Field.WEIGHT: (weight, weight.dtype),
                Field.GRAD: (grad, dtype),
                Field.HVP: (hvp, dtype),
            }
            for field, (tensor, wanted) in operands.items():
                if numel and tensor is not None:
                    self._sources[field][position] = slot.index
                    if not _fits(tensor, momentum, wanted):
                        self._misfits[field].add(position)

    def bind(self, step: Step) -> None:
        """Point `records` and `groups` at this step's operands, until `release`."""
        self._temporaries, self._staged_weights = [], []
        self._bind_operands(Field.GRAD, step.grads)
        self._bind_operands(Field.HVP, step.hvps)
        for position in self._misfits[Field.WEIGHT]:
            slot = self._typed[position][0]
            copy = _staged(slot.weight, slot, slot.weight.dtype)
            self._staged_weights.append((slot.weight, copy))
            self.records[position * WIDTH + Field.WEIGHT] = copy.data_ptr()
        self.groups = b"".join(map(self._group_record, step.groups))

    def release(self) -> None:
        for weight, copy in self._staged_weights:
            weight.copy_(copy)
        self._temporaries, self._staged_weights = [], []

    def _bind_operands(self, field: Field, operands: Operands) -> None:
        if not (sources := self._sources[field]):
            return
        tensors: list[Any] = list(map(operands.__getitem__, sources.values()))
        addresses = list(map(Tensor.data_ptr, tensors))
        misfits = self._misfits[field]
        # A tensor with no memory, such as autograd's efficient zero, has the address 0.
        if misfits or not all(addresses):
            for i, position in enumerate(sources):
                if position in misfits or not addresses[i]:
                    self._temporaries.append(_staged(tensors[i], *self._typed[position]))
                    addresses[i] = self._temporaries[-1].data_ptr()
        if addresses != self._addresses.get(field):
            self._addresses[field] = addresses
            for position, address in zip(sources, addresses, strict=True):
                self.records[position * WIDTH + field] = address

    def _group_record(self, group: Group) -> bytes:
        lr = group.lr
        if not isinstance(lr, Tensor):
            return GROUP_RECORD.pack(*group, 0, 0)
        if lr.device != self.device or lr.dtype not in (torch.float32, torch.float64):
            lr = lr.to(self.device, torch.float64)
            self._temporaries.append(lr)
        return GROUP_RECORD.pack(0.0, *group[1:], lr.data_ptr(), lr.element_size())


def _fits(tensor: Tensor, momentum: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype and same_order(tensor, momentum) and not tensor.is_neg()
