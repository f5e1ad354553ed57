"""A node worth `loss` whose backward leaves g + c·H·d in `.grad`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import Ranks, is_sharded, local_operand, shard_count
from sgdhess_fused.hessian.derivatives.graph import nodes_behind
from sgdhess_fused.hessian.gradients import differentiable_gradients
from sgdhess_fused.hessian.product import Tensors, all_finite, float16_product, product
from sgdhess_fused.torch_private import autograd as private
from sgdhess_fused.torch_private.distributed import FSDP2_NODE, SYNC_BATCH_NORM_NODE
from sgdhess_fused.torch_private.optim import norm_of_each
from sgdhess_fused.update.scalars import scalar_dtype

_HIDDEN_COLLECTIVES = {
    SYNC_BATCH_NORM_NODE: (
        "SyncBatchNorm's backward sums across ranks outside autograd, so the Hessian term would "
        "miss it. Use BatchNorm or GroupNorm, or lookahead=True with a plain backward()."
    ),
    FSDP2_NODE: (
        "The loss passes through a fully_shard (FSDP2) module, which frees its weights before the "
        "Hessian term is done with them. Use sgdhess_fused.shard(model), or lookahead=True."
    ),
}
NO_PARAMETER_USED = (
    "The loss depends on none of this optimizer's parameters as far as autograd can see. "
    "Build the optimizer after wrapping, moving or replacing the model's parameters. "
    "Reentrant checkpointing hides them too: use sgdhess_fused.checkpoint."
)


class Term(Protocol):
    """The optimizer's side of one call of `correct`."""

    owner: object
    weight: float
    wants_product: bool
    wants_squared_norm: bool

    def directions(self, params: Sequence[Tensor], factor: Tensor) -> Tensors:
        """factor × d, or None where d is zero."""

    def ratios(self, params: Sequence[Tensor]) -> Sequence[Tensor | float]:
        """Each parameter's c."""

    def common_ratio(self, params: Sequence[Tensor]) -> Tensor | float | None:
        """The c of them all, or None if they may differ."""

    def begin_backward(self) -> None:
        """Raise if the term is no longer valid."""

    def record(self, squared_norm: Tensor | None) -> None:
        """The term is on its way into `.grad`; ‖∇loss‖² comes with it if wanted."""


# From the upstream gradient and the loss to the gradients of the node's other inputs.
Backward = Callable[[Tensor, Tensor], Tensors]


class CorrectedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Term, backward: Backward, loss: Tensor, *others: Tensor) -> Tensor:
        ctx.term, ctx.extra_gradients, ctx.count = term, backward, len(others)
        ctx.save_for_backward(loss)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Under create_graph=True this is just the loss: another optimizer may be asking.
        if torch.is_grad_enabled():
            return None, None, upstream, *[None] * ctx.count
        ctx.term.begin_backward()
        return None, None, upstream, *ctx.extra_gradients(upstream, *ctx.saved_tensors)


@dataclass
class Survey:
    params: list[Tensor]  # those of the optimizer that the loss depends on
    has_other_leaves: bool
    has_float16: bool


def _survey(loss: Tensor, params: Sequence[Tensor], term: Term) -> Survey:
    leaves = set()
    has_float16 = torch.is_autocast_enabled(loss.device.type) and (
        torch.get_autocast_dtype(loss.device.type) == torch.float16
    )
    for node in nodes_behind([loss]):
        if private.kind(node) == private.LEAF_NODE:
            leaves.add(id(private.leaf_of(node)))
        elif reason := _HIDDEN_COLLECTIVES.get(private.kind(node)):
            raise RuntimeError(reason)
        elif getattr(getattr(node, "term", None), "owner", None) is term.owner:
            raise RuntimeError(
                "This loss already went through correct(), so its Hessian term would count twice. "
                "Call correct() once, on the total loss."
            )
        has_float16 = has_float16 or private.receives_float16(node)
    used = [p for p in params if id(p) in leaves or p is loss]
    return Survey(used, len(leaves) > len(used), has_float16)


def gradient_squared_norm(grads: Tensors, params: Sequence[Tensor], like: Tensor) -> Tensor:
    """‖g‖², or for sharded parameters a number whose mean over the ranks is ‖g‖²."""
    present = [(g.detach(), p) for g, p in zip(grads, params, strict=True) if g is not None]
    dtype = scalar_dtype(like.device)
    if not present:
        return torch.zeros((), dtype=dtype, device=like.device)
    norms = norm_of_each([local_operand(g, p) for g, p in present], 2, dtype)
    counts = [shard_count(p) for _, p in present]
    norms = [n if k == 1 else n * k**0.5 for n, k in zip(norms, counts, strict=True)]
    return torch.stack([norm.to(like.device) for norm in norms]).square().sum()


def _refuse_unequal_factors(upstream: Tensor, params: Sequence[Tensor], term: Term) -> None:
    """They multiply this rank's shard of d or of h, where they should multiply its own loss."""
    if term.wants_product and (ranks := Ranks(params)).size > 1:
        factor = _plain(upstream).double()
        if ranks.disagree_on(torch.stack([factor, torch.full_like(factor, term.weight)])):
            raise RuntimeError(
                "With sharded parameters, every rank must give correct() the same weight and "
                "multiply its result by the same factor. Put a factor that differs between ranks "
                "inside the call: optimizer.correct(loss * factor).backward()."
            )


def _plain(scalar: Any) -> Tensor:
    return (scalar.full_tensor() if is_sharded(scalar) else scalar).reshape(())


def corrected_loss(loss: Tensor, params: Sequence[Tensor], term: Term) -> Tensor:
    frozen = not any(param.requires_grad for param in params)
    if frozen or not (term.wants_product or term.wants_squared_norm):

        def only_record(upstream: Tensor, loss: Tensor) -> Tensors:
            term.record(None)
            return ()

        return CorrectedLoss.apply(term, only_record, loss)

    survey = _survey(loss, params, term)
    if not survey.params:
        raise RuntimeError(NO_PARAMETER_USED)
    # Sending c·d through the gradients' graph costs no extra pass, but it has one c for all, gives
    # other optimizers' parameters a Hessian term too, and cannot be scaled apart from g.
    if not (survey.has_other_leaves or survey.has_float16):
        ratio = term.common_ratio(survey.params)
        if ratio is not None:
            return _folded(loss, survey.params, term, ratio)
    return _outright(loss, survey, term)


def _folded(loss: Tensor, params: list[Tensor], term: Term, ratio: Tensor | float) -> Tensor:
    grads = differentiable_gradients(loss, params, values=term.wants_squared_norm)
    squared_norm = gradient_squared_norm(grads, params, loss) if term.wants_squared_norm else None
    curved = [
        i for i, g in enumerate(grads) if term.wants_product and g is not None and g.requires_grad
    ]

    def backward(upstream: Tensor, loss: Tensor) -> Tensors:
        _refuse_unequal_factors(upstream, params, term)
        term.record(squared_norm)
        factor = _plain(upstream).to(scalar_dtype(upstream.device))
        return term.directions([params[i] for i in curved], factor * _on(ratio, factor))

    return CorrectedLoss.apply(term, backward, loss, *(grads[i] for i in curved))


def _outright(loss: Tensor, survey: Survey, term: Term) -> Tensor:
    params = survey.params

    # All of it waits for the backward pass, because only then is the loss scale known.
    def backward(upstream: Tensor, loss: Tensor) -> Tensors:
        _refuse_unequal_factors(upstream, params, term)
        seed = torch.where(upstream == 0, 1, upstream)
        with torch.enable_grad():
            values = term.wants_squared_norm or survey.has_float16
            grads = differentiable_gradients(loss, params, seed, values=values)
        squared_norm = None
        if term.wants_squared_norm:
            squared_norm = gradient_squared_norm(grads, params, loss)
            squared_norm = squared_norm / _plain(seed).to(squared_norm).square()

        hvps: Tensors = [None] * len(params)
        unscale = (_plain(upstream) != 0).float()
        if term.wants_product:
            directions = term.directions(params, torch.ones_like(unscale))
            with private.gradient_hooks_muted(params):  # they will see the sum
                if survey.has_float16 and any(d is not None for d in directions):
                    hvps, scale = float16_product(grads, params, directions)
                    unscale = unscale / scale.to(unscale.device)
                else:
                    hvps = product(grads, params, directions, retain_graph=True)
        terms = [
            weighted_product(h, ratio, unscale)
            for h, ratio in zip(hvps, term.ratios(params), strict=True)
        ]
        _refuse_float16_overflow(terms, hvps, upstream)
        term.record(squared_norm)
        return terms

    return CorrectedLoss.apply(term, backward, loss, *params)


def _refuse_float16_overflow(terms: Tensors, hvps: Tensors, upstream: Tensor) -> None:
    narrow = [t for t in terms if t is not None and t.dtype == torch.float16]
    if not narrow or (upstream.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    # While there is a loss scale to lower, GradScaler will see the overflow and lower it.
    if not all_finite(narrow) and all_finite(hvps) and _plain(upstream).abs() <= 1:
        raise RuntimeError(
            "c·H·d is too large for an fp16 .grad. c grows as the gradient's weight in m "
            "falls, as it does in AdaptiveSGDHess when lr nears 0. Use bf16 or fp32 weights, or "
            "on one rank loss.backward(create_graph=True)."
        )


def _on(ratio: Tensor | float, like: Tensor) -> Tensor | float:
    return ratio.to(like.device) if isinstance(ratio, Tensor) else ratio


def weighted_product(hvp: Tensor | None, ratio: Tensor | float, unscale: Tensor) -> Tensor | None:
    if hvp is None or (not isinstance(ratio, Tensor) and ratio == 0):
        return None
    wide = hvp.to(torch.promote_types(hvp.dtype, torch.float32))
    return (wide * (unscale.to(wide.device, wide.dtype) * _on(ratio, wide))).to(hvp.dtype)
