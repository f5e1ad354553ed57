"""The exact term under `fully_shard` (FSDP2).

Each rank takes H·d of its own loss, by the whole weights that FSDP2 shows autograd, and FSDP2
reduces g + c·H·d as it would g. The first backward pass runs down the model, and the second runs up
and then down again. FSDP2 knows only of that last sweep; this package gathers for the other two.
"""

from sgdhess_fused.hessian.fsdp.directions import set_aside
from sgdhess_fused.hessian.fsdp.passes import passes_for
from sgdhess_fused.hessian.fsdp.sweep import note_replay

__all__ = ["note_replay", "passes_for", "set_aside"]
