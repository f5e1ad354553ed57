"""max_unpool. Of values with one index it keeps one, but torch gives a gradient to them all."""

from torch.autograd.graph import Node

from sgdhess_fused.torch_private.autograd import saved
from sgdhess_fused.torch_private.compile import is_fake


def repeated_indices(node: Node, spatial_dims: int) -> str | None:
    (indices,) = saved(node, "indices")
    if is_fake(indices) or indices.flatten(-spatial_dims).sort().values.diff().all():
        return None
    return (
        "max_unpool was given an index twice, and then torch's gradient is not its derivative, so "
        "there is no Hessian. Pool with windows that do not overlap, or use `lookahead=True`."
    )
