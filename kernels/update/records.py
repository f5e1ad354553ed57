"""The plain data that the kernels read and write: the structs of csrc/layout.h.

Each record's fields are in memory order. A field is a scalar, or a vector if the index is one.
Options come from memory as fp64, because Triton would compile a Python float to fp32.
"""

from typing import NamedTuple

import triton.language as tl

from sgdhess_fused.kernels.device_function import helper

NORMALIZED = tl.constexpr(1)
ADAPTIVE = tl.constexpr(2)
ADAM = tl.constexpr(3)

SINGLE = tl.constexpr(0)
ACCUMULATE = tl.constexpr(1)
APPLY = tl.constexpr(2)
MEASURE = tl.constexpr(3)
UPDATE = tl.constexpr(4)

# The table is int64 words: the ticket, a Step, a Group each, then a column for each Tensor field.
STEP_AT = tl.constexpr(1)
GROUPS_AT = tl.constexpr(5)
GROUP_WORDS = tl.constexpr(13)
FIRST_CHUNK_COLUMN = tl.constexpr(11)
# The ledger is fp64 words: the Totals, then a Row each.
ROWS_AT = tl.constexpr(7)
ROW_WORDS = tl.constexpr(6)


class Step(NamedTuple):
    folded: tl.tensor  # g already holds g + c·h
    lookahead: tl.tensor
    skip_nonfinite: tl.tensor
    max_norm: tl.tensor  # infinite for none


class Group(NamedTuple):
    lr: tl.tensor
    keep: tl.tensor  # the weight of m
    take: tl.tensor  # the weight of g
    decay: tl.tensor
    correction: tl.tensor
    sign: tl.tensor
    nesterov: tl.tensor
    K: tl.tensor
    w: tl.tensor
    beta2: tl.tensor
    eps: tl.tensor


class Tensor(NamedTuple):
    """The address 0 stands for an absent buffer, or for h = 0."""

    grad: tl.tensor
    hvp: tl.tensor
    weight: tl.tensor
    momentum: tl.tensor
    second: tl.tensor  # Nesterov's direction, or Adam's v
    compensation: tl.tensor
    numel: tl.tensor  # 0 if not active
    row: tl.tensor
    group: tl.tensor
    active: tl.tensor  # it has a gradient
    replicas: tl.tensor  # ranks that add this same shard to the sums
    first_chunk: tl.tensor  # counted within its launch


class Signals(NamedTuple):
    grad_scale: tl.tensor
    hvp_scale: tl.tensor
    found_inf: tl.tensor
    may_be_blank: tl.tensor
    squared_norm: tl.tensor


class Totals(NamedTuple):
    momentum_sum: tl.tensor
    gradient_sum: tl.tensor
    past_squared_norms: tl.tensor
    last_squared_norm: tl.tensor
    skips: tl.tensor
    momentum_norm: tl.tensor
    clip_factor: tl.tensor


class Row(NamedTuple):
    step: tl.tensor
    step_scale: tl.tensor
    lead_scale: tl.tensor
    step_eps: tl.tensor
    eta: tl.tensor
    alpha: tl.tensor


@helper
def load_step(table: tl.tensor) -> Step:
    at = table + STEP_AT
    return Step(
        tl.load(at) != 0,
        tl.load(at + 1) != 0,
        tl.load(at + 2) != 0,
        tl.load(at + 3).to(tl.float64, bitcast=True),
    )


@helper
def load_group(table: tl.tensor, group: tl.tensor) -> Group:
    words = table + GROUPS_AT + group * GROUP_WORDS
    at = words.to(tl.pointer_type(tl.float64))
    # A device scalar may stand in for lr.
    address, size = tl.load(words + 11), tl.load(words + 12)
    lr_32 = tl.load(address.to(tl.pointer_type(tl.float32)), mask=size == 4)
    lr_64 = tl.load(address.to(tl.pointer_type(tl.float64)), mask=size == 8)
    return Group(
        tl.where(size == 0, tl.load(at), tl.where(size == 4, lr_32.to(tl.float64), lr_64)),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6),
        tl.load(at + 7),
        tl.load(at + 8),
        tl.load(at + 9),
        tl.load(at + 10),
    )


@helper
def load_tensor(columns: tl.tensor, height: tl.tensor, position: tl.tensor) -> Tensor:
    at = columns + position
    return Tensor(
        tl.load(at),
        tl.load(at + height),
        tl.load(at + height * 2),
        tl.load(at + height * 3),
        tl.load(at + height * 4),
        tl.load(at + height * 5),
        tl.load(at + height * 6),
        tl.load(at + height * 7),
        tl.load(at + height * 8),
        tl.load(at + height * 9),
        tl.load(at + height * 10),
        tl.load(at + height * FIRST_CHUNK_COLUMN),
    )


@helper
def load_signals(at: tl.tensor) -> Signals:
    return Signals(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4))


@helper
def load_totals(ledger: tl.tensor) -> Totals:
    return Totals(
        tl.load(ledger),
        tl.load(ledger + 1),
        tl.load(ledger + 2),
        tl.load(ledger + 3),
        tl.load(ledger + 4),
        tl.load(ledger + 5),
        tl.load(ledger + 6),
    )


@helper
def store_totals(ledger: tl.tensor, totals: Totals) -> None:
    for field in tl.static_range(ROWS_AT):
        tl.store(ledger + field, totals[field])


@helper
def load_row(ledger: tl.tensor, row: tl.tensor) -> Row:
    at = ledger + ROWS_AT + row * ROW_WORDS
    return Row(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
    )


@helper
def store_row(ledger: tl.tensor, row: tl.tensor, values: Row, mask: tl.tensor) -> None:
    at = ledger + ROWS_AT + row * ROW_WORDS
    for field in tl.static_range(ROW_WORDS):
        tl.store(at + field, values[field], mask=mask)
