"""Flat vectors with an element for each weight, of which a rank holds those of its own shards."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import Ranks, is_sharded, local, local_operand, sharded_like
from sgdhess_fused.hessian.passes import Tensors
from sgdhess_fused.torch_private import fsdp

Params = Tensor | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]


class Space:
    """The vectors are in fp32, or fp64 if any parameter is, and on the first parameter's device."""

    def __init__(self, params: Params, seed: int) -> None:
        given: Any = [params] if isinstance(params, Tensor) else params
        listed = list(given.items() if isinstance(given, Mapping) else given)
        self.names = [each[0] for each in listed if isinstance(each, tuple)]
        self.params = [each[1] if isinstance(each, tuple) else each for each in listed]
        check_params(self.params)
        # After a forward pass, the root of an FSDP2 model lists its unsharded weights.
        pairs = (
            pair for group in fsdp.groups_of(fsdp.live_states()) for pair in fsdp.parameters(group)
        )
        shards = {id(whole): shard for shard, whole in pairs}
        self.params = [shards.get(id(param), param) for param in self.params]
        self.ranks, self.device = Ranks(self.params), self.params[0].device
        is_wide = any(param.dtype == torch.float64 for param in self.params)
        self.dtype = torch.float64 if is_wide else torch.float32
        self._sizes = [local(param).numel() for param in self.params]
        self.length, self.dimension = sum(self._sizes), sum(map(Tensor.numel, self.params))
        self._seeds = torch.Generator().manual_seed(seed)

    def zeros(self, *rows: int) -> Tensor:
        return torch.zeros(*rows, self.length, dtype=self.dtype, device=self.device)

    def flatten(self, tensors: Tensors) -> Tensor:
        flat = self.zeros()
        for part, tensor, param in zip(flat.split(self._sizes), tensors, self.params, strict=True):
            if tensor is not None:
                shard = local_operand(tensor.detach(), param)
                part.view(shard.shape).copy_(shard.to_dense())
        return flat

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        parts = zip(flat.split(self._sizes), self.params, strict=True)
        return [sharded_like(p, t.reshape(local(p).shape).to(p.device), p.shape) for t, p in parts]

    def dots(self, rows: Tensor, vector: Tensor) -> Tensor:
        """Return the dot products over all ranks. The result is in fp64, on the CPU."""
        sums = torch.zeros(rows.shape[:-1], dtype=self.dtype, device=self.device)
        # A sum for each parameter is also more accurate than one long sum.
        parts = zip(
            rows.split(self._sizes, -1), vector.split(self._sizes), self.params, strict=True
        )
        for some, part, param in parts:
            sums += some @ part / self.ranks.replicas(param)
        self.ranks.sum_(sums)
        return sums.cpu().double()

    def norm(self, vector: Tensor) -> float:
        return float(self.dots(vector, vector)) ** 0.5

    def random(self) -> Tensor:
        """Return standard normal elements. Ranks that hold the same shard draw the same ones."""
        flat, generator = self.zeros(), torch.Generator(self.device)
        for part, param in zip(flat.split(self._sizes), self.params, strict=True):
            # The CPU's generator uses only 32 bits of a seed.
            seed = int(torch.randint(2**32, (), generator=self._seeds, device="cpu"))
            part.normal_(generator=generator.manual_seed(hash((seed, *_shard_of(param))) % 2**32))
        return flat


def _shard_of(param: Any) -> list[int]:
    if not is_sharded(param):
        return []
    axes = zip(param.device_mesh.get_coordinate(), param.placements, strict=True)
    return [index for index, how in axes if not how.is_replicate()]


def check_params(params: Sequence[Tensor]) -> None:
    if not params:
        raise ValueError(
            "params is empty. A generator such as model.parameters() can be read only once, so "
            "make a list of it."
        )
    seen: dict[int, int] = {}
    for index, param in enumerate(params):
        if not isinstance(param, Tensor) or param.is_complex():
            raise ValueError(f"params[{index}] must be a real tensor, as in model.parameters().")
        if (first := seen.setdefault(id(param), index)) != index:
            raise ValueError(f"params[{first}] is params[{index}] too. List a tied weight once.")
