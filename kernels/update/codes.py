"""The format of int8 state, with the same arithmetic as csrc/codes.h, which describes it."""

import triton.language as tl

from sgdhess_fused.kernels.device_function import device_function
from sgdhess_fused.kernels.update.rounding import add_noise, noise_of

BLOCK, SCALES_PER_BLOCK = tl.constexpr(32), tl.constexpr(3)
INFINITY = tl.constexpr(0x7F80)


@device_function
def decode(codes: tl.tensor, scales: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    """Return the fp32 values of a tile's codes, given the scale of each element's block."""
    COARSE: tl.constexpr = 63 if SIGNED else 127
    TOP: tl.constexpr = 2528 if SIGNED else 5088
    signed = codes.to(tl.int32)
    code = tl.abs(signed) if SIGNED else signed & 0xFF
    height = 8 * code + 24 * tl.minimum(code, COARSE)
    bits = tl.where(code == 0, 0, height + (scales.to(tl.int32) * 128 - TOP)) << 16
    if SIGNED:
        bits |= signed >> 31 << 31
    return bits.to(tl.float32, bitcast=True)


@device_function
def encode(
    value: tl.tensor, random: tl.tensor, DRAW: tl.constexpr, SIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Round a tile stochastically. Return its codes, and the scale of each element's block."""
    COARSE: tl.constexpr = 63 if SIGNED else 127
    TOP: tl.constexpr = 2528 if SIGNED else 5088
    noise = noise_of(random, DRAW)
    bits = add_noise(value.to(tl.float32), noise).to(tl.int32, bitcast=True) >> 16
    size = tl.minimum(bits & 0x7FFF, INFINITY)

    blocks = tl.reshape(size, (size.shape[0] // BLOCK, BLOCK))
    scale = tl.maximum((tl.max(blocks, 1, keep_dims=True) + 127) >> 7, TOP // 128 + 2)
    scales = tl.reshape(tl.broadcast_to(scale, blocks.shape), size.shape)

    # A v that is not zero must never become zero, or the step m/√v would be huge.
    lowest = tl.minimum(size, 1) * (0 if SIGNED else 32)
    height = tl.maximum(size - (scales * 128 - TOP), lowest)
    code = (height + 3 * tl.maximum(height - 32 * COARSE, 0) + (noise & 31).to(tl.int32)) >> 5
    if SIGNED:
        code = tl.where(bits < 0, -code, code)
    return code.to(tl.int8), scales.to(tl.uint8)
