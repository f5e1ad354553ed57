"""Writes factor × d (d is the last step) for many tensors in one launch."""

import triton
import triton.language as tl

from sgdhess_fused.kernels.device_function import device_function
from sgdhess_fused.kernels.update.chunk import CHUNK, pointers
from sgdhess_fused.kernels.update.moment import Stored, scale_pointers, value_of
from sgdhess_fused.kernels.update.sweep import position_of
from sgdhess_fused.kernels.update.tile import divide_by_root

# The table holds the index of each tensor's first chunk, followed by one record per tensor. A
# record has the layout of `Displacement` in csrc/displacement.h.
RECORD_WORDS = tl.constexpr(7)


@device_function
def load_stored(at: tl.tensor, scales_at: tl.tensor, inside: tl.tensor) -> Stored:
    bits = tl.load(at, inside, 0)
    scales = bits
    if bits.dtype.is_int8():
        scales = tl.load(scales_at, inside, 0)
    return Stored(bits, scales)


@device_function
def write_tile(
    addresses: tl.tuple,
    scale: tl.tensor,
    eps: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    STATE: tl.constexpr,
    TILE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """WHOLE means that the tile is full and aligned to 16 bytes, so it needs no mask."""
    offsets = tl.arange(0, TILE)
    inside = tl.full((), 1, tl.int1) if WHOLE else offsets < (stop - start).to(tl.int32)
    scales_at = scale_pointers(addresses[3], start, offsets)
    m = load_stored(pointers(addresses[1], start, offsets, STATE, WHOLE), scales_at, inside)
    direction = value_of(m, scale.dtype)
    if addresses[2] != 0:
        v_at = pointers(addresses[2], start, offsets, STATE, WHOLE)
        v = value_of(load_stored(v_at, scales_at + 1, inside), scale.dtype, False)
        direction = tl.where(v == 0, 0, divide_by_root(direction, v, eps))
    tl.store(pointers(addresses[0], start, offsets, scale.dtype, WHOLE), scale * direction, inside)


@triton.jit
def displacement_kernel(  # type: ignore[no-untyped-def]
    table, height, factor_at, REAL: tl.constexpr, STATE: tl.constexpr, TILE: tl.constexpr
):
    chunk, height = tl.program_id(0).to(tl.int64), height.to(tl.int64)
    position = position_of(chunk, table, height * 0, height)
    record = table + height + position * RECORD_WORDS
    addresses = tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)
    scale_at = tl.load(record + 4).to(tl.pointer_type(tl.float64))
    eps_at = tl.load(record + 5).to(tl.pointer_type(tl.float64))
    scale = (tl.load(scale_at) * tl.load(factor_at)).to(REAL)
    eps = tl.load(eps_at, addresses[2] != 0, 0).to(REAL)

    start = (chunk - tl.load(table + position)) * CHUNK
    stop = tl.minimum(start + CHUNK, tl.load(record + 6))
    aligned = (addresses[0] | addresses[1] | addresses[2]) & 15 == 0
    while aligned & (start + TILE <= stop):
        write_tile(addresses, scale, eps, start, stop, STATE, TILE, True)
        start += TILE
    while start < stop:
        write_tile(addresses, scale, eps, start, stop, STATE, TILE, False)
        start += TILE
