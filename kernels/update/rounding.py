"""Stochastic rounding to 16 bits, with the same random bits as csrc/rounding.h."""

import triton.language as tl

from sgdhess_fused.kernels.device_function import device_function

# Each buffer uses different random bits. The step depends on how the moments were rounded, so
# sharing bits would bias the rounding of the weights.
MOMENTUM, SECOND, WEIGHT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
TREND = tl.constexpr(3)
LEAST_NORMAL_HALF = tl.constexpr(2.0**-14)


@device_function
def scramble(word: tl.tensor) -> tl.tensor:
    word *= 0x9E3779B1
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    return word ^ (word >> 15)


@device_function
def seed_of(step: tl.tensor, position: tl.tensor) -> tl.tensor:
    return scramble(scramble(step.to(tl.int64).to(tl.uint32)) + position.to(tl.uint32))


@device_function
def add_noise(value: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """Add noise to all values but NaNs, which a carry out of the payload could turn into zeros."""
    word = value.to(tl.uint32, bitcast=True)
    return tl.where(value == value, word + noise, word)


@device_function
def noise_of(random: tl.tensor, DRAW: tl.constexpr) -> tl.tensor:
    if DRAW == MOMENTUM:
        noise = random & 0xFFFF
    elif DRAW == SECOND:
        noise = (random * 0xC2B2AE35) >> 16
    elif DRAW == TREND:
        noise = (random * 0xA7D4EB2F) >> 16
    else:
        noise = random >> 16
    return noise


@device_function
def round_stochastically(
    value: tl.tensor, random: tl.tensor, STORED: tl.constexpr, DRAW: tl.constexpr
) -> tl.tensor:
    single, noise = value.to(tl.float32), noise_of(random, DRAW)
    if STORED.is_uint16():
        bits = (add_noise(single, noise) >> 16).to(tl.uint16)
    else:
        # Subnormal fp16 values have the same spacing as the values just above 2⁻¹⁴, so they are
        # shifted into that range, rounded there, and shifted back.
        lift = tl.where(single < 0, -LEAST_NORMAL_HALF, LEAST_NORMAL_HALF)
        lift = tl.where(tl.abs(single) < LEAST_NORMAL_HALF, lift, 0.0)
        word = add_noise(single + lift, noise >> 3) >> 13 << 13
        bits = (word.to(tl.float32, bitcast=True) - lift).to(STORED)
    return bits
