"""Rounds in plain PyTorch as the kernels do: to nearest, with compensation, or stochastically."""

import math
from enum import Enum

import torch
from torch import Tensor

Results = list[tuple[Tensor, Tensor]]  # buffers, each with its new value


def moved(weight: Tensor, compensation: Tensor | None, shift: Tensor) -> Results:
    """Pair the weight and any Kahan compensation with their values after adding `shift`."""
    x = weight.to(shift.dtype)
    if compensation is None:
        return [(weight, (x + shift).to(weight.dtype))]
    # A compensation that would round the weight to another value was left by an overwritten weight.
    # The factor keeps one that was itself rounded up to half a unit in the last place.
    rounded = (x + (1 - 2**-11) * compensation.to(x.dtype)).to(weight.dtype)
    shift = shift + torch.where(rounded == weight, compensation, 0)
    new = (x + shift).to(weight.dtype)
    return [(weight, new), (compensation, shift - (new - x))]


def back_to_zero(weight: Tensor, compensation: Tensor | None, shift: Tensor) -> Tensor:
    """Round `shift` where the weight is what the opposite shift made of a zero, as in a mask."""
    if weight.dtype == shift.dtype:
        return shift
    x, rounded = weight.to(shift.dtype), shift.to(weight.dtype).to(shift.dtype)
    if compensation is not None:
        x, rounded = x + compensation, rounded + (shift - rounded).to(weight.dtype)
    return torch.where(x + rounded == 0, rounded, shift)


def nearest_sqrt_(values: Tensor) -> Tensor:
    """Take correctly rounded square roots. On the CPU, torch's own may be off in the last bit."""
    if not values.is_cpu:
        return values.sqrt_()
    if values.dtype != torch.float64:
        return values.copy_(values.double().sqrt_())
    # This is one Newton step. Splitting the root into halves makes the products exact.
    root = values.sqrt()
    high = (root.view(torch.int64) & -(2**27)).view(torch.float64)
    low = root - high
    values.sub_(high * high).sub_(2 * high * low).sub_(low * low)
    return values.div_(2 * root).nan_to_num_(0, 0, 0).add_(root)


class Draw(Enum):
    """Selects separate random bits for each buffer, since sharing them would bias the rounding."""

    MOMENTUM, SECOND, WEIGHT, TREND = range(4)


MOMENT_DRAWS = Draw.MOMENTUM, Draw.SECOND, Draw.TREND  # in the order of `Rule.moment_keys`
_FACTORS = {Draw.SECOND: 0xC2B2AE35, Draw.TREND: 0xA7D4EB2F}


def seeds_of(steps: Tensor, positions: Tensor | int) -> Tensor:
    """Return the random seeds for parameters at `positions` in their `steps`, counted from 1."""
    words = steps.long().int()
    spare = torch.empty_like(words)
    return _scramble_(_scramble_(words, spare).add_(positions), spare)


class Rounder:
    """Rounds flat tensors stochastically with the bits of csrc/rounding.h, without allocating.

    `memory` is int32 with ROWS rows. The first must hold each element's index plus its seed.
    """

    ROWS = 4

    def __init__(self, memory: Tensor) -> None:
        self._words, self._noise, *spares = memory
        self._single, self._lift = (spare.view(torch.float32) for spare in spares)
        _scramble_(self._words, self._noise)

    def round_(self, values: Tensor, dtype: torch.dtype, draw: Draw) -> Tensor:
        """Replace each value with one of its two neighbours in the 16-bit `dtype`."""
        single = values if values.dtype == torch.float32 else self._single.copy_(values)
        words, noise, lift = self._words, self._noise, self._lift
        if draw in _FACTORS:
            words = torch.mul(words, _FACTORS[draw] - 2**32, out=noise)
        if draw is not Draw.MOMENTUM:
            words = torch.bitwise_right_shift(words, 16, out=noise)
        torch.bitwise_and(words, 0xFFFF, out=noise)
        # Use the standard NaN, because the noise could carry another NaN's payload into a zero.
        single.nan_to_num_(math.nan, math.inf, -math.inf)
        if dtype == torch.bfloat16:
            single.view(torch.int32).add_(noise).bitwise_and_(-(2**16))
        else:
            # Subnormal fp16 values are spaced like those just above 2⁻¹⁴, so round them there.
            torch.abs(single, out=lift).lt_(2**-14).mul_(2**-14).copysign_(single)
            bits = single.add_(lift).view(torch.int32)
            bits.add_(noise.bitwise_right_shift_(3)).bitwise_and_(-(2**13))
            single.sub_(lift)
        return values.copy_(single)

    def noise_for_codes(self) -> Tensor:
        """Return the random bits with which the values that were just rounded to bf16 are coded."""
        return self._noise.bitwise_and_(31)


def _scramble_(words: Tensor, spare: Tensor) -> Tensor:
    """Hash uint32 values held as int32. Products wrap, and the mask undoes sign extension."""
    for factor, shift in ((0x9E3779B1, 16), (0x85EBCA6B, 15)):
        torch.bitwise_right_shift(words.mul_(factor - 2**32), shift, out=spare)
        words.bitwise_xor_(spare.bitwise_and_(2 ** (32 - shift) - 1))
    return words
