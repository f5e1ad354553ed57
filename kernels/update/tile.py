"""Loads, stores, casts and IEEE arithmetic on one tile of elements.

bfloat16 is held as uint16 and cast with integer operations. Triton's interpreter casts bfloat16
wrongly, and with our own casts a GPU runs the same code that the interpreter tests.
"""

from typing import NamedTuple

import triton.language as tl

from sgdhess_fused.kernels.device_function import device_function


class Tile(NamedTuple):
    """Pointers to the same elements of each buffer."""

    weight: tl.tensor
    grad: tl.tensor
    hvp: tl.tensor
    momentum: tl.tensor
    second: tl.tensor
    compensation: tl.tensor
    trend: tl.tensor
    block_scales: tl.tensor  # with int8 state, the first scale of each element's block
    indices: tl.tensor  # the lower 32 bits of each element's index
    random: tl.tensor  # a random word for each element, for stochastic rounding
    inside: tl.tensor  # the mask; a scalar for a full tile, which keeps accesses 128 bits wide


class Squares(NamedTuple):
    """Partial sums of squares, one for every four elements of a tile.

    A sweep that moves the weights needs no ‖m‖², so there `momentum` sums the weights' checksum.
    """

    momentum: tl.tensor
    gradient: tl.tensor


@device_function
def load(tile: Tile, pointers: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Load the stored bits, or give zeros without a read where unwanted or past the end."""
    return tl.load(pointers, mask=tl.where(wanted, tile.inside, False), other=0)


@device_function
def store(tile: Tile, pointers: tl.tensor, bits: tl.tensor, wanted: tl.tensor) -> None:
    tl.store(pointers, bits, mask=tl.where(wanted, tile.inside, False))


@device_function
def widen(bits: tl.tensor) -> tl.tensor:
    value = bits
    if bits.dtype.is_uint16():
        value = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif bits.dtype.is_fp16():
        value = bits.to(tl.float32)
    return value


@device_function
def narrow(value: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Round to nearest, ties to even."""
    if STORED.is_uint16():
        word = value.to(tl.uint32, bitcast=True)
        rounded = (word + 0x7FFF + ((word >> 16) & 1)) >> 16
        bits = tl.where(value != value, 0x7FC0, rounded).to(tl.uint16)
    else:
        bits = value.to(STORED)
    return bits


@device_function
def divide_by_root(numerator: tl.tensor, square: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """Compute numerator / (√square + eps), avoiding Triton's approximate fp32 `/` and `sqrt`."""
    if square.dtype.is_fp64():
        quotient = numerator / (tl.sqrt(square) + eps)
    else:
        quotient = tl.div_rn(numerator, tl.sqrt_rn(square) + eps)
    return quotient


@device_function
def add_squares(sums: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Add the squares of four neighbouring elements to each sum, in fp64 so that none overflows.

    One sum for each element would use up the registers that the loads need, and the order of
    `tl.sum` would depend on the memory layout.
    """
    even, odd = tl.split(tl.reshape(value.to(tl.float64), (sums.shape[0], 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return tl.fma(d, d, tl.fma(c, c, tl.fma(b, b, tl.fma(a, a, sums))))
