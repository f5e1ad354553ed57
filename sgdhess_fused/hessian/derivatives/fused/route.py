"""Chooses between a kernel and its formula."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused import first_use, triton_support
from sgdhess_fused.hessian.derivatives.formula import is_ordinary

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64)


@dataclass(frozen=True, eq=False)
class Kernel:
    """Called as its `formula` is. All four functions take those arguments, the first a tensor."""

    name: str
    run: Callable[..., Sequence[Tensor | None]]
    formula: Callable[..., Sequence[Tensor | None]]
    # What, besides dtypes and flags, chooses the compiled code. None if the call is not covered.
    variant: Callable[..., Hashable | None]
    # Takes a `Draw` first, and returns small arguments of the same variant.
    sample: Callable[..., Sequence[Any]]

    def __call__(self, *args: Any) -> Any:
        return (self.run if self.serves(*args) else self.formula)(*args)

    def serves(self, *args: Any) -> bool:
        device = next(_tensors(args)).device
        if not takes_kernels(device) or not all(_is_covered(t, device) for t in _tensors(args)):
            return False
        if (variant := self.variant(*args)) is None:
            return False
        return first_use.agrees(
            self.name,
            (variant, _pattern(args)),
            device,
            self.run,
            self.formula,
            lambda draw: self.sample(draw, *args),
        )


def takes_kernels(device: torch.device) -> bool:
    setting = first_use.setting()
    if setting == "0" or device.type == "meta":
        return setting != "0"
    if device.type == "cpu" and setting == "interpret":
        if problem := triton_support.why_unavailable(device):
            raise RuntimeError(f"{first_use.SWITCH}=interpret cannot be served: {problem}.")
        return True
    return device.type == "cuda" and _has_triton(device)


@functools.cache
def _has_triton(device: torch.device) -> bool:
    if problem := triton_support.why_unavailable(device):
        first_use.warn(f"The Hessian term's kernels are not used on {device}: {problem}.")
    return problem is None


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _is_covered(tensor: Tensor, device: torch.device) -> bool:
    return (
        tensor.dtype in DTYPES and tensor.device == device and is_ordinary(tensor, or_indices=True)
    )


def _pattern(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(_pattern, value))
    return value if isinstance(value, bool | str) else type(value)
