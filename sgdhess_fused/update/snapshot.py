"""What each step reads of every tensor. The extension does it where it can: csrc/tensors.h."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from sgdhess_fused.distributed.dtensor import local
from sgdhess_fused.update.backends import extension
from sgdhess_fused.update.rule import ParamState


def snapshot(
    params: list[Tensor], state: Mapping[Tensor, ParamState], keys: frozenset[str], is_plain: bool
) -> object:
    """A value that stays equal while the parameters and their state under `keys` stay in place.

    It holds no tensor, so clearing the state frees it. `is_plain` rules out tensor subclasses.
    """
    module = extension.load().module
    can_ask = module and is_plain and isinstance(state, dict)
    if can_ask and (taken := module.snapshot(Tensor, params, state, keys)) is not None:
        return taken
    places: list[object] = list(map(id, params))
    for param, entry in state.items():
        if isinstance(param, Tensor) and (held := [key for key in entry if key in keys]):
            places += [_place(param), held, *(_place(entry[key]) for key in held)]
    return places


def _place(value: Any) -> object:
    if not isinstance(value, Tensor) or value.is_sparse:
        return id(value)
    part = local(value)
    return id(value), part.data_ptr(), part.dtype, part.device, part.shape, part.stride()


def addresses(tensors: Sequence[Tensor | None]) -> Sequence[int]:
    """With 0 for None."""
    module = extension.load().module
    if module and (packed := module.addresses(Tensor, list(tensors))) is not None:
        return array("q", packed)
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
