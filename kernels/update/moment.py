"""Reads and writes one tile of a buffer of the state, as in csrc/moment.h."""

from typing import NamedTuple

import triton.language as tl

from sgdhess_fused.kernels.device_function import device_function
from sgdhess_fused.kernels.update.codes import BLOCK, SCALES_PER_BLOCK, decode, encode
from sgdhess_fused.kernels.update.rounding import TREND, round_stochastically
from sgdhess_fused.kernels.update.tile import Tile, load, store, widen


class Stored(NamedTuple):
    bits: tl.tensor
    scales: tl.tensor  # with int8 state, the scale of each element's block


@device_function
def scale_pointers(address: tl.tensor, start: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """Point at the first scale of each element's block. `start` must begin a block."""
    first = address.to(tl.pointer_type(tl.uint8)) + start // BLOCK * SCALES_PER_BLOCK
    return first + offsets // BLOCK * SCALES_PER_BLOCK


@device_function
def load_moment(tile: Tile, pointers: tl.tensor, wanted: tl.tensor, DRAW: tl.constexpr) -> Stored:
    """Load the buffer that is rounded with the random bits of DRAW."""
    bits = load(tile, pointers, wanted)
    scales = bits
    if bits.dtype.is_int8():
        scales = load(tile, tile.block_scales + (2 if DRAW == TREND else DRAW), wanted)
    return Stored(bits, scales)


@device_function
def value_of(stored: Stored, REAL: tl.constexpr, SIGNED: tl.constexpr = True) -> tl.tensor:
    if stored.bits.dtype.is_int8():
        value = decode(stored.bits, stored.scales, SIGNED)
    else:
        value = widen(stored.bits)
    return value.to(REAL)


@device_function
def store_moment(
    tile: Tile,
    pointers: tl.tensor,
    value: tl.tensor,
    wanted: tl.tensor,
    DRAW: tl.constexpr,
    SIGNED: tl.constexpr = True,
) -> tl.tensor:
    """Store a moment and return it as stored: d and the offset are rebuilt from that value."""
    bits, scales = value, value
    if pointers.dtype.element_ty.is_uint16():
        bits = round_stochastically(value, tile.random, tl.uint16, DRAW)
    if pointers.dtype.element_ty.is_int8():
        # An element past the end must not decide its block's scale: with eps = 0 it may be NaN.
        bits, scales = encode(tl.where(tile.inside, value, 0), tile.random, DRAW, SIGNED)
        tl.debug_barrier()  # Every thread reads its block's old scale, and only one writes it.
        is_first = tl.where(wanted, tile.indices % BLOCK == 0, False)
        store(tile, tile.block_scales + (2 if DRAW == TREND else DRAW), scales, is_first)
    store(tile, pointers, bits, wanted)
    return value_of(Stored(bits, scales), value.dtype, SIGNED)
