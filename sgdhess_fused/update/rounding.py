"""Moves weights in plain PyTorch as the kernels do: `Weights` in csrc/element.h."""

import torch
from torch import Tensor


def moved(
    weight: Tensor, compensation: Tensor | None, shift: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """The weight and any compensation, each with its value after `shift` is added."""
    x = weight.to(shift.dtype)
    if compensation is None:
        return [(weight, (x + shift).to(weight.dtype))]
    # A remainder that would round the weight to another value is not this weight's.
    # The factor keeps one that was itself rounded up to half of the last place.
    rounded = (x + (1 - 2**-11) * compensation.to(x.dtype)).to(weight.dtype)
    shift = shift + torch.where(rounded == weight, compensation, 0)
    new = (x + shift).to(weight.dtype)
    return [(weight, new), (compensation, shift - (new - x))]
