"""Notices ranks that used different parameters.

Collectives are matched by order alone. Two ranks that each picked their own expert would gather
half of one and half of the other, and if the shapes agree nothing else would ever complain.
"""

import zlib
from typing import Any

import torch
from torch.autograd.graph import Node

from sgdhess_fused.distributed.dtensor import Ranks
from sgdhess_fused.torch_private.engine import after_this_backward

_HOOKED = "sgdhess_fused.lockstep"
# For each mesh, a checksum of the collectives since the last check.
_checksums: dict[Any, int] = {}


def record(mesh: Any, collective: str) -> None:
    _checksums[mesh] = zlib.crc32(collective.encode(), _checksums.get(mesh, 0))


def check() -> None:
    """Compare this rank's collectives with the others'. This waits for the device."""
    while _checksums:
        mesh, checksum = _checksums.popitem()
        if Ranks(meshes=[mesh]).disagree_on(torch.tensor(checksum, device=mesh.device_type)):
            raise RuntimeError(
                "The ranks used different parameters of a sharded model, or used them in a "
                "different order, so this pass mixed up their shards. Run every module on every "
                "rank and mask its output where it is not wanted, or use "
                "DistributedDataParallel(find_unused_parameters=True)."
            )


def check_after_backward(leaf: Node) -> None:
    """Check at the end of any pass that fills `leaf`'s `.grad`, which the inner passes do not."""
    if _HOOKED not in leaf.metadata:  # type: ignore[operator]
        leaf.metadata[_HOOKED] = True  # type: ignore[index]
        leaf.register_hook(lambda *_: after_this_backward(check))
