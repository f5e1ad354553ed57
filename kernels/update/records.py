"""The records that the kernels read and write, which match the structs of csrc/layout.h.

Each record lists its fields in memory order. A field is a scalar, or a vector if the record was
loaded with a vector of indices. The options are loaded from memory as fp64, because Triton would
compile a Python float argument to fp32.
"""

from typing import NamedTuple

import triton.language as tl

from sgdhess_fused.kernels.device_function import device_function

NORMALIZED = tl.constexpr(1)
ADAPTIVE = tl.constexpr(2)
ADAM = tl.constexpr(3)

# The values of `Sweep` in sgdhess_fused/update/plan.py. HessianCorrected's two sweeps come last.
SINGLE = tl.constexpr(0)
ACCUMULATE = tl.constexpr(1)
APPLY = tl.constexpr(2)
MEASURE = tl.constexpr(3)
UPDATE = tl.constexpr(4)
GRADIENT = tl.constexpr(5)
TO_ITERATE = tl.constexpr(6)
RECORD_STEP = tl.constexpr(7)

# The values of `Role` in the same file.
IDLE = tl.constexpr(0)
STEPS = tl.constexpr(1)


class Step(NamedTuple):
    grad_is_corrected: tl.tensor  # the gradients already hold g + c·h
    lookahead: tl.tensor
    skip_nonfinite: tl.tensor
    max_norm: tl.tensor  # infinity turns this clip off
    max_grad_norm: tl.tensor  # zero turns this clip off


class Group(NamedTuple):
    lr: tl.tensor
    momentum_coef: tl.tensor  # the weight of the old momentum in the new one
    grad_coef: tl.tensor  # the weight of g in the new momentum
    weight_decay: tl.tensor
    correction: tl.tensor
    sign: tl.tensor
    nesterov: tl.tensor
    K: tl.tensor
    w: tl.tensor
    beta2: tl.tensor
    eps: tl.tensor
    extrapolation: tl.tensor
    extrapolation_beta: tl.tensor
    extrapolation_start: tl.tensor


class Tensor(NamedTuple):
    """One parameter. An address of 0 means that it has no such buffer, or that h is zero."""

    grad: tl.tensor
    hvp: tl.tensor
    weight: tl.tensor
    momentum: tl.tensor
    second: tl.tensor  # Nesterov's direction, or Adam's v
    compensation: tl.tensor
    trend: tl.tensor
    block_scales: tl.tensor
    numel: tl.tensor  # 0 if idle
    row: tl.tensor  # the index of the parameter's ParamScalars
    group: tl.tensor
    role: tl.tensor
    replicas: tl.tensor  # how many ranks add this same shard to the sums
    position: tl.tensor  # the index among all parameters; it seeds the rounding
    first_chunk: tl.tensor  # the index of the tensor's first chunk within its launch


class DeviceInputs(NamedTuple):
    grad_scale: tl.tensor
    hvp_scale: tl.tensor
    found_inf: tl.tensor
    may_be_state_init: tl.tensor
    squared_norm: tl.tensor


class GlobalScalars(NamedTuple):
    momentum_sum: tl.tensor
    gradient_sum: tl.tensor
    corrected_sum: tl.tensor
    unclipped_sum: tl.tensor
    past_squared_norms: tl.tensor
    last_squared_norm: tl.tensor
    skips: tl.tensor
    momentum_norm: tl.tensor
    clip_factor: tl.tensor
    grad_norm: tl.tensor


class ParamScalars(NamedTuple):
    step: tl.tensor
    step_scale: tl.tensor
    lookahead_scale: tl.tensor
    step_eps: tl.tensor
    eta: tl.tensor
    alpha: tl.tensor
    push_scale: tl.tensor
    largest_lr: tl.tensor
    checksum: tl.tensor


# The table consists of int64 words: the ticket counter (see sweep.py), one Step, one Group for each
# parameter group, a column for each field of Tensor, and a column in which the programs add up each
# tensor's checksum. That column is zero between launches.
STEP_AT = tl.constexpr(1)
GROUPS_AT = tl.constexpr(STEP_AT.value + len(Step._fields))
GROUP_OPTIONS = tl.constexpr(len(Group._fields))
GROUP_WORDS = tl.constexpr(GROUP_OPTIONS.value + 2)  # with a tensor lr's address and size
TENSOR_COLUMNS = tl.constexpr(len(Tensor._fields))
FIRST_CHUNK_COLUMN = tl.constexpr(Tensor._fields.index("first_chunk"))
CHECKSUM_COLUMN = TENSOR_COLUMNS
INPUT_WORDS = tl.constexpr(len(DeviceInputs._fields))
# The device scalars are fp64 words: one GlobalScalars, then one ParamScalars for each parameter.
GLOBAL_WORDS = tl.constexpr(len(GlobalScalars._fields))
PARAM_WORDS = tl.constexpr(len(ParamScalars._fields))


@device_function
def load_step(table: tl.tensor) -> Step:
    at = table + STEP_AT
    return Step(
        tl.load(at) != 0,
        tl.load(at + 1) != 0,
        tl.load(at + 2) != 0,
        tl.load(at + 3).to(tl.float64, bitcast=True),
        tl.load(at + 4).to(tl.float64, bitcast=True),
    )


@device_function
def load_fields(at: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, ...]:
    fields = ()
    for index in tl.static_range(COUNT):
        fields += (tl.load(at + stride * index),)  # type: ignore[assignment]
    return fields


@device_function
def load_group(table: tl.tensor, group: tl.tensor) -> Group:
    words = table + GROUPS_AT + group * GROUP_WORDS
    at = words.to(tl.pointer_type(tl.float64))
    # If lr is a tensor on the device, the record holds its address and size.
    address, size = tl.load(words + GROUP_OPTIONS), tl.load(words + GROUP_OPTIONS + 1)
    lr_32 = tl.load(address.to(tl.pointer_type(tl.float32)), mask=size == 4)
    lr_64 = tl.load(address.to(tl.pointer_type(tl.float64)), mask=size == 8)
    lr = tl.where(size == 0, tl.load(at), tl.where(size == 4, lr_32.to(tl.float64), lr_64))
    return Group(lr, *load_fields(at + 1, 1, GROUP_OPTIONS - 1))


@device_function
def load_tensor(columns: tl.tensor, height: tl.tensor, position: tl.tensor) -> Tensor:
    return Tensor(*load_fields(columns + position, height, TENSOR_COLUMNS))


@device_function
def load_inputs(at: tl.tensor) -> DeviceInputs:
    return DeviceInputs(*load_fields(at, 1, INPUT_WORDS))


@device_function
def load_global_scalars(scalars: tl.tensor) -> GlobalScalars:
    return GlobalScalars(*load_fields(scalars, 1, GLOBAL_WORDS))


@device_function
def store_global_scalars(scalars: tl.tensor, values: GlobalScalars) -> None:
    for field in tl.static_range(GLOBAL_WORDS):
        tl.store(scalars + field, values[field])


@device_function
def load_param_scalars(scalars: tl.tensor, row: tl.tensor) -> ParamScalars:
    return ParamScalars(*load_fields(scalars + GLOBAL_WORDS + row * PARAM_WORDS, 1, PARAM_WORDS))


@device_function
def store_param_scalars(
    scalars: tl.tensor, row: tl.tensor, values: ParamScalars, mask: tl.tensor
) -> None:
    at = scalars + GLOBAL_WORDS + row * PARAM_WORDS
    for field in tl.static_range(PARAM_WORDS):
        tl.store(at + field, values[field], mask=mask)
