"""Tells whether a tensor's successor has its values, without keeping its memory alive."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import local
from sgdhess_fused.torch_private.optim import version_counter, versions

CHUNK = 2**20
ODD = 0x2545F4914F6CDD1D  # any large number will do


def fingerprint(tensor: Tensor) -> Tensor:
    """A checksum of the values in fp32, in their places. It is the same on every device."""
    values = local(tensor).detach().flatten()
    weights = torch.arange(1, min(len(values), CHUNK) + 1, device=values.device).mul_(ODD)
    weights = weights.bitwise_xor_(weights >> 29).mul_(ODD).bitwise_or_(1)
    total = weights.new_zeros(())
    for chunk in values.split(CHUNK):
        bits = chunk.float().view(torch.int32)
        total = total * ODD + (weights[: len(bits)] * bits).sum()
    return total


class Remembered:
    """A tensor that is not held. If it is dropped, its fingerprint is taken just before."""

    def __init__(self, tensor: Tensor, dropped: list[None]) -> None:
        """`dropped` gains an item when the tensor goes."""
        values = local(tensor)
        self._shapes = tensor.shape, values.shape
        # Writes to a DTensor and to its shard are counted apart.
        parts = [tensor] if values is tensor else [tensor, values]
        self.counters = [version_counter(part) for part in parts if not part.is_inference()]
        self._versions = versions(self.counters)
        last: list[Tensor] = []
        read = _weak_reader(values)

        def on_drop(_: object) -> None:  # it does not hold `self`, so it goes when that does
            dropped.append(None)
            if (values := read()) is not None:
                last.append(fingerprint(values))

        self._last = last
        self.tensor = weakref.ref(tensor, on_drop)

    def was_written(self) -> bool:
        return versions(self.counters) != self._versions

    def differs_from(self, successor: object) -> bool:
        """Whether other values took its place, in the same shape. This waits for the device."""
        if not isinstance(successor, Tensor):
            return True
        tensor = self.tensor()
        if successor is tensor or (successor.shape, local(successor).shape) != self._shapes:
            return False
        old = self._last if tensor is None else [fingerprint(tensor)]
        return any(int(checksum) != int(fingerprint(successor)) for checksum in old)


def _weak_reader(tensor: Tensor) -> Callable[[], Tensor | None]:
    """Gives the values for as long as something else keeps their memory."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return lambda: None
    memory, size = weakref.ref(tensor.untyped_storage()), tensor.untyped_storage().nbytes()
    dtype, layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def read() -> Tensor | None:
        if (storage := memory()) is None or not size or storage.nbytes() != size:
            return None
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)

    return read
