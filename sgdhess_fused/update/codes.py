"""The format of int8 state in plain PyTorch. csrc/codes.h describes it.

A buffer of codes is dense, and its blocks follow the memory order of the local shard. The scales
of a parameter's buffers are the columns of one tensor, with a row for each block.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import local
from sgdhess_fused.update.strides import is_dense

BLOCK, SCALES_PER_BLOCK = 32, 3
PIECE = 2**18  # so many elements are converted at a time, which bounds the temporary memory
INFINITY = 0x7F80
HALFWAY = 16  # the noise that rounds to the nearest code


def block_count(numel: int) -> int:
    return -(-numel // BLOCK)


def new_scales(param: Tensor) -> Tensor:
    shape = block_count(local(param).numel()), SCALES_PER_BLOCK
    return torch.zeros(shape, dtype=torch.uint8, device=local(param).device)


def fit(codes: Tensor, scales: object) -> bool:
    """Whether these can be the scales of these codes."""
    shape = block_count(local(codes).numel()), SCALES_PER_BLOCK
    is_like = isinstance(scales, Tensor) and (scales.dtype, scales.shape) == (torch.uint8, shape)
    return is_like and is_dense(local(codes))


def _limits(is_signed: bool) -> tuple[int, int]:
    """Return the last of the coarse codes, and the height of the last code."""
    return (63, 2528) if is_signed else (127, 5088)


class Coder:
    """Converts between flat tensors of up to `size` values and their codes, without allocating."""

    def __init__(self, size: int, device: torch.device) -> None:
        blocks = block_count(size)
        self._words = torch.empty(3, blocks, BLOCK, dtype=torch.int32, device=device)
        self._scales = self._words.new_empty(blocks, 1)

    def _memory(self, count: int) -> tuple[Tensor, ...]:
        return *self._words[:, : block_count(count)], self._scales[: block_count(count)]

    def decode(self, codes: Tensor, scales: Tensor, is_signed: bool, values: Tensor) -> Tensor:
        """Write what the codes stand for into `values`."""
        words, size, other, scale = self._memory(count := len(codes))
        coarse, top = _limits(is_signed)
        words.view(-1)[:count].copy_(codes if is_signed else codes.view(torch.uint8))
        scale[:, 0].copy_(scales)
        torch.clamp(torch.abs(words, out=size), max=coarse, out=other)
        size.mul_(8).add_(other, alpha=24).add_(scale.mul_(128).sub_(top))
        size.mul_(other.clamp_(max=1)).bitwise_left_shift_(16)
        words.bitwise_and_(-(2**31)).bitwise_or_(size)
        return values.copy_(words.view(torch.float32).view(-1)[:count])

    def encode(
        self, values: Tensor, noise: Tensor | int, is_signed: bool, codes: Tensor, scales: Tensor
    ) -> None:
        """Write the codes and scales of `values`, which bf16 holds. `noise` is from 0 to 31."""
        words, size, other, scale = self._memory(count := len(values))
        coarse, top = _limits(is_signed)
        words[-1:].zero_()
        words.view(torch.float32).view(-1)[:count].copy_(values)
        torch.bitwise_right_shift(words, 16, out=size).bitwise_and_(0x7FFF).clamp_(max=INFINITY)
        torch.amax(size, 1, keepdim=True, out=scale).add_(127).bitwise_right_shift_(7)
        scales.copy_(scale.clamp_(min=top // 128 + 2)[:, 0])
        # A v that is not zero must never become zero, or the step m/√v would be huge.
        lowest = other.zero_() if is_signed else torch.clamp(size, max=1, out=other).mul_(32)
        torch.maximum(size.sub_(scale.mul_(128).sub_(top)), lowest, out=size)
        size.add_(torch.sub(size, 32 * coarse, out=other).clamp_(min=0), alpha=3)
        size.view(-1)[:count].add_(noise).bitwise_right_shift_(5)
        if is_signed:
            size.mul_(words.bitwise_right_shift_(31).bitwise_or_(1))
        codes.copy_(size.view(-1)[:count])


def in_memory_order(tensor: Tensor) -> Tensor:
    """Return a flat view of a dense tensor's local shard."""
    return local(tensor).as_strided((local(tensor).numel(),), (1,))


def _pieces(codes: Tensor, scales: Tensor, values: Tensor) -> Iterator[tuple[Tensor, ...]]:
    flat = in_memory_order(codes).split(PIECE), in_memory_order(values).split(PIECE)
    return zip(*flat, scales.to(local(codes).device).split(PIECE // BLOCK), strict=True)


def decoded(codes: Tensor, scales: Tensor, is_signed: bool) -> Tensor:
    """Return the values in bf16, which holds them exactly. `scales` is the buffer's own column."""
    values = torch.empty_like(codes, dtype=torch.bfloat16)
    coder = Coder(min(local(codes).numel(), PIECE), local(codes).device)
    for some_codes, some_values, some_scales in _pieces(codes, scales, values):
        coder.decode(some_codes, some_scales, is_signed, some_values)
    return values


def encode(values: Tensor, is_signed: bool, codes: Tensor, scales: Tensor) -> None:
    """Write the nearest codes. Values that `decoded` has returned are kept exactly."""
    narrow = torch.empty_like(codes, dtype=torch.bfloat16).copy_(values.detach())
    coder = Coder(min(local(codes).numel(), PIECE), local(codes).device)
    for some_codes, some_values, some_scales in _pieces(codes, scales, narrow):
        coder.encode(some_values, HALFWAY, is_signed, some_codes, some_scales)
