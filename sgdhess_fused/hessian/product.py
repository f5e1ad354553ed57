"""H·d from gradients that kept their graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..sharding import Ranks, local
from ..tensor_parallel import refuse_unrepaired
from ..torch_private.nodes import receives_float16
from .graph import autocast_disabled, check_gradient_graph
from .walk import nodes_behind

Tensors = Sequence[Tensor | None]

# A step of 1e-6 vanishes in fp16. So d is scaled until its largest element is about this: large
# enough for the small ones to keep their bits, small enough not to overflow activations.
FLOAT16_PEAK = 2.0**-4
# A loss scale beyond this is taken out of d, or it would overflow h before the scaler saw it in g.
LARGEST_LOSS_SCALE = 2.0**24
RETRIES, RETRY_FACTOR = 4, 2.0**-5


def product(
    grads: Tensors, params: Sequence[Tensor], directions: Tensors, *, retain_graph: bool
) -> list[Tensor | None]:
    """Σ_j ∂grads[j]/∂params[i] · directions[j] for each i, or None where that is zero."""
    hvps: list[Tensor | None] = [None] * len(params)
    pairs = [
        (g, d.to(g.dtype))
        for g, d in zip(grads, directions, strict=True)
        if g is not None and d is not None and g.requires_grad
    ]
    wanted = [i for i, g in enumerate(grads) if g is not None and params[i].requires_grad]
    if pairs and wanted:
        outputs, tangents = zip(*pairs, strict=True)
        with autocast_disabled(outputs):
            found = torch.autograd.grad(
                outputs, [params[i] for i in wanted], tangents, retain_graph, allow_unused=True
            )
        for i, hvp in zip(wanted, found, strict=True):
            hvps[i] = hvp
    return hvps


def largest_magnitude(tensors: Tensors) -> Tensor:
    present = [t.detach() for t in tensors if t is not None]
    peak = torch.nn.utils.get_total_norm([t for t in map(local, present) if t.numel()], torch.inf)
    if (ranks := Ranks(present)).size > 1:
        # A maximum across ranks may pass over NaN, and a rank may hold only empty shards.
        peak = peak.to(present[0].device, torch.float32).nan_to_num(torch.inf, torch.inf)
        ranks.max_(peak)
    return peak


def float16_scale(directions: Tensors) -> Tensor:
    """A power of two, so that scaling by it rounds nothing."""
    exponent = (FLOAT16_PEAK / largest_magnitude(directions).float()).log2().floor()
    return exponent.clamp(-60, 60).exp2()


def scaled(tensors: Tensors, factor: Tensor) -> list[Tensor | None]:
    return [t if t is None else t * factor.to(t.device) for t in tensors]


def drop_in_product(
    grads: Tensors, params: Sequence[Tensor], directions: Tensors, loss_scale: Tensor | None
) -> tuple[list[Tensor | None], Tensor | None]:
    """H·d after `backward(create_graph=True)`, and how many times too large it is."""
    nodes = list(nodes_behind(grads))
    refuse_unrepaired(grads, nodes)
    check_gradient_graph(grads)
    if all(d is None for d in directions):
        return [None] * len(params), None
    if not any(map(receives_float16, nodes)):
        if loss_scale is None:
            return product(grads, params, directions, retain_graph=False), None
        factor = (LARGEST_LOSS_SCALE / loss_scale).clamp(max=1)
        hvps = product(grads, params, scaled(directions, factor), retain_graph=False)
        return hvps, factor * loss_scale

    # GradScaler sees only g. If h alone overflowed it would not back off, and every step from then
    # on would be skipped; so wait for the result here, and try again with a smaller d.
    factor = float16_scale(directions)
    for retries_left in reversed(range(RETRIES + 1)):
        hvps = product(grads, params, scaled(directions, factor), retain_graph=True)
        if (
            not retries_left
            or largest_magnitude(hvps).isfinite()
            or not largest_magnitude(grads).isfinite()
        ):
            break
        factor = factor * RETRY_FACTOR
    return hvps, factor if loss_scale is None else factor * loss_scale.to(factor.device)
