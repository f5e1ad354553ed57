"""The kernel of eval() and train(), as in csrc/offset.h. Each program processes one chunk."""

from typing import NamedTuple

import triton
import triton.language as tl

from sgdhess_fused.kernels.device_function import device_function
from sgdhess_fused.kernels.update.checksum import add_checksum
from sgdhess_fused.kernels.update.chunk import CHUNK, pointers
from sgdhess_fused.kernels.update.element import load_weights, move
from sgdhess_fused.kernels.update.moment import load_moment, scale_pointers, value_of
from sgdhess_fused.kernels.update.records import PARAM_WORDS, ParamScalars, load_fields
from sgdhess_fused.kernels.update.rounding import MOMENTUM, SECOND
from sgdhess_fused.kernels.update.sweep import position_of
from sgdhess_fused.kernels.update.tile import Tile, divide_by_root, narrow, widen


class Offset(NamedTuple):
    """One parameter. The table holds the index of each one's first chunk, and then these."""

    weight: tl.tensor
    compensation: tl.tensor
    direction: tl.tensor
    variance: tl.tensor
    block_scales: tl.tensor
    scalars: tl.tensor
    numel: tl.tensor


RECORD_WORDS = tl.constexpr(len(Offset._fields))
INFINITY = tl.constexpr(float("inf"))


@device_function
def offset_tile(
    o: Offset,
    coefficients: tl.tuple,
    sums: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    WEIGHT: tl.constexpr,
    STATE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    sign, scale, eps = coefficients
    offsets = tl.arange(0, 4 * sums.shape[0])
    m_at = pointers(o.direction, start, offsets, STATE, WHOLE)
    v_at = pointers(o.variance, start, offsets, STATE, WHOLE)
    weight_at = pointers(o.weight, start, offsets, WEIGHT, WHOLE)
    compensation_at = pointers(o.compensation, start, offsets, WEIGHT, WHOLE)
    indices = start.to(tl.uint32) + offsets.to(tl.uint32)
    inside = tl.full((), 1, tl.int1) if WHOLE else offsets < (stop - start).to(tl.int32)
    # This sweep reads no g, h or trend, and draws no random words.
    buffers = weight_at, m_at, m_at, m_at, v_at, compensation_at, m_at
    tile = Tile(*buffers, scale_pointers(o.block_scales, start, offsets), indices, indices, inside)

    weights = load_weights(tile, o, True, sign != 0)
    x = widen(weights.weight)
    if sign != 0:
        m_bits = load_moment(tile, m_at, True, MOMENTUM)
        v_bits = load_moment(tile, v_at, o.variance != 0, SECOND)
        direction, v = value_of(m_bits, scale.dtype), value_of(v_bits, scale.dtype, False)
        if o.variance != 0:
            direction = divide_by_root(direction, tl.where(v == 0, INFINITY, v), eps)
        offset = scale * direction
        offset = tl.where(tl.abs(offset) < INFINITY, offset, 0)
        if WEIGHT.primitive_bitwidth == 16:  # A weight that was zero becomes zero again.
            rounded = widen(narrow(offset, WEIGHT))
            if o.compensation != 0:
                rounded += widen(narrow(offset - rounded, WEIGHT))
            offset = tl.where(x + widen(weights.compensation) + rounded == 0, rounded, offset)
        x = move(tile, o, weights, offset, True)
    if sign >= 0:
        sums = add_checksum(sums, tile, x)
    return sums


@triton.jit
def offset_kernel(  # type: ignore[no-untyped-def]
    table, height, checksums, sign,
    WEIGHT: tl.constexpr, REAL: tl.constexpr, STATE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    chunk, height = tl.program_id(0).to(tl.int64), height.to(tl.int64)
    position = position_of(chunk, table, height * 0, height)
    o = Offset(*load_fields(table + height + position * RECORD_WORDS, 1, RECORD_WORDS))
    scalars = ParamScalars(*load_fields(o.scalars.to(tl.pointer_type(tl.float64)), 1, PARAM_WORDS))
    coefficients = sign, (sign * scalars.lookahead_scale).to(REAL), scalars.step_eps.to(REAL)

    start = (chunk - tl.load(table + position)) * CHUNK
    stop = tl.minimum(start + CHUNK, o.numel)
    aligned = (o.weight | o.compensation | o.direction | o.variance) & 15 == 0
    sums = tl.full((TILE // 4,), 0, tl.float64)
    while aligned & (start + TILE <= stop):
        sums = offset_tile(o, coefficients, sums, start, stop, WEIGHT, STATE, True)
        start += TILE
    while start < stop:
        sums = offset_tile(o, coefficients, sums, start, stop, WEIGHT, STATE, False)
        start += TILE
    if sign >= 0:
        total = tl.sum(sums).to(tl.int64).to(tl.int32)
        tl.atomic_add(checksums + position, total, sem="relaxed", scope="gpu")
