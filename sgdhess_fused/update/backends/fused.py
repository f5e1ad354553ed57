"""What the C++/CUDA and Triton backends share: the kernels' records, and the run of sweeps."""

import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from enum import Enum, IntEnum
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.update.atomic import Write
from sgdhess_fused.update.backends import extension
from sgdhess_fused.update.plan import Operands, Plan, PlannedParam, Step, Sweep
from sgdhess_fused.update.rule import GroupOptions, real_dtype
from sgdhess_fused.update.strides import same_order

CHUNK = 16384  # the number of elements that one thread or block sweeps at a time
READ_ONLY = (Sweep.GRADIENT, Sweep.MEASURE)


class Format(Enum):
    """The dtype of the weights and the dtype of g and h, in the order of csrc/layout.h."""

    F32 = torch.float32, torch.float32
    F64 = torch.float64, torch.float64
    BF16 = torch.bfloat16, torch.bfloat16
    F16 = torch.float16, torch.float16
    BF16_F32 = torch.bfloat16, torch.float32
    F16_F32 = torch.float16, torch.float32


class Field(IntEnum):
    """The int64 words of one parameter's record, which is `Tensor` in csrc/layout.h."""

    WEIGHT, GRAD, HVP, MOMENTUM, SECOND, COMPENSATION, TREND, BLOCK_SCALES = range(8)  # addresses
    NUMEL, ROW, GROUP, FORMAT, ROLE, REPLICAS, POSITION = range(8, 15)


WIDTH = len(Field)
FORMAT_CODES = {format.value: code for code, format in enumerate(Format)}
# A group's record has the fields of `GroupOptions`, and then the address and size of a tensor lr.
GROUP_RECORD = struct.Struct(f"{len(GroupOptions._fields)}d2q")


class FusedRunner(ABC):
    """A `Runner` whose kernels read `records`, which are sorted by format, and `groups`.

    The kernels walk all of a parameter's tensors in the element order of its momentum. A weight or
    operand with another order or dtype is copied for the length of the step.
    """

    def __init__(self, plan: Plan, step: Step) -> None:
        self.plan, self.device = plan, plan.device
        self.records, self.groups = array("q"), b""
        self.launched: dict[object, None] = {}  # the launches of this step, for `call_once`
        self._params = [(planned, _operand_dtype(planned, step)) for planned in plan.params]
        self._params.sort(key=lambda entry: FORMAT_CODES[entry[0].weight.dtype, entry[1]])
        # The extra index makes this return a tuple even if there is only one record.
        self._in_record_order = itemgetter(*(planned.position for planned, _ in self._params), 0)
        # For each field, the indices of the records that have such a tensor, and that must copy it.
        fields = Field.WEIGHT, Field.GRAD, Field.HVP
        self._present: dict[Field, list[int]] = {field: [] for field in fields}
        self._needs_copy: dict[Field, set[int]] = {field: set() for field in fields}
        self._addresses: dict[Field, Sequence[int]] = dict.fromkeys(fields, ())
        self._temporaries: list[Tensor] = []
        self._copied_weights: list[tuple[Tensor, Tensor]] = []

        for record, (planned, dtype) in enumerate(self._params):
            weight, momentum = planned.weight, planned.momentum
            if weight.numel() and not weight.data_ptr():
                raise RuntimeError(
                    f"Parameter {planned.position} ({type(weight).__name__}) has no memory that a "
                    'kernel can address. For a tensor subclass, pass backend="reference".'
                )
            grad, hvp = step.grads[planned.position], step.hvps[planned.position]
            numel, code = 0 if grad is None else weight.numel(), FORMAT_CODES[weight.dtype, dtype]
            optional = (
                planned.second,
                planned.compensation,
                step.trend(planned),
                planned.block_scales,
            )
            buffers = weight, None, None, momentum, *optional
            self.records.extend([0 if buffer is None else buffer.data_ptr() for buffer in buffers])
            self.records.extend((numel, planned.row, planned.group, code, step.role(planned)))
            self.records.extend((planned.replicas, planned.position))
            for field, tensor in zip(fields, (weight, grad, hvp), strict=True):
                if numel and tensor is not None:
                    self._present[field].append(record)
                    has_dtype = field is Field.WEIGHT or tensor.dtype == dtype
                    if not has_dtype or not same_order(tensor, momentum) or tensor.is_neg():
                        self._needs_copy[field].add(record)
        self.needs_copies = any(self._needs_copy.values())

    def run(
        self, step: Step, sweeps: list[Sweep], inputs: Tensor, writes: list[Write]
    ) -> Iterator[Tensor]:
        self.bind(step, sweeps)
        scalars = self.plan.scalars
        for sweep in sweeps:
            if sweep in READ_ONLY:
                self.sweep(sweep, step, inputs)
                yield scalars.gradient_sums if sweep is Sweep.GRADIENT else scalars.sums
            else:
                writes.append(partial(self.sweep, sweep, step, inputs))
        writes.append(self._release)

    def bind(self, step: Step, sweeps: list[Sweep]) -> None:
        """Point the records at this step's operands, and do all else that can fail."""
        self.launched, self._temporaries, self._copied_weights = {}, [], []
        for field, operands in ((Field.GRAD, step.grads), (Field.HVP, step.hvps)):
            found = addresses(operands) if self._present[field] else ()
            if found != self._addresses[field]:
                self._bind_operands(field, operands, found)
        for record in self._needs_copy[Field.WEIGHT]:
            planned = self._params[record][0]
            weight = planned.weight
            copy = torch.empty_like(planned.momentum, dtype=weight.dtype).copy_(weight)
            self._copied_weights.append((weight, copy))
            self.records[record * WIDTH + Field.WEIGHT] = copy.data_ptr()
        self.bind_groups(step)

    def bind_groups(self, step: Step) -> None:
        self.groups = b"".join(map(self._group_record, step.groups))

    @abstractmethod
    def sweep(self, sweep: Sweep, step: Step, inputs: Tensor) -> None:
        """Launch the sweep unless this step already has, and never wait for the device."""

    def _release(self) -> None:
        for weight, copy in self._copied_weights:
            weight.copy_(copy)
        self._temporaries, self._copied_weights = [], []

    def _bind_operands(self, field: Field, operands: Sequence[Any], found: Sequence[int]) -> None:
        column = array("q", self._in_record_order(found)[:-1])
        copied = self._needs_copy[field]
        if 0 in column:  # A tensor can lack memory, as autograd's efficient zero tensor does.
            copied = copied.union(record for record in self._present[field] if not column[record])
        for record in copied:
            planned, dtype = self._params[record]
            copy = torch.empty_like(planned.momentum, dtype=dtype).copy_(operands[planned.position])
            self._temporaries.append(copy)
            column[record] = copy.data_ptr()
        self._addresses[field] = ()  # An interrupt here must not leave the old addresses cached.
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


def _operand_dtype(planned: PlannedParam, step: Step) -> torch.dtype:
    """Return the dtype in which to read g and h. Narrowing them to 16 bits could underflow."""
    dtype = planned.weight.dtype
    if step.wrapper_sweep is not None:  # Its operand is a copy of the weights.
        return dtype
    operands = (step.grads[planned.position], step.hvps[planned.position])
    return dtype if all(t is None or t.dtype == dtype for t in operands) else real_dtype(dtype)


def addresses(tensors: Operands) -> Sequence[int]:
    """Return each tensor's address, or 0 for None. The extension does this faster if it can."""
    module = extension.load().module
    if module and (packed := module.addresses(Tensor, list(tensors))) is not None:
        return array("q", packed)
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
