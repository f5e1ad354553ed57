"""Works out which of the four ways supplied h for a step, and refuses none or more than one."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sgdhess_fused.distributed import wrappers as parallel
from sgdhess_fused.hessian.hidden_nodes import DropInAudit
from sgdhess_fused.hessian.product import drop_in_product
from sgdhess_fused.optim.corrector import Corrections, fold_key
from sgdhess_fused.torch_private.optim import profiled
from sgdhess_fused.update.displacement import any_moved, displacements
from sgdhess_fused.update.plan import Rule, Signal, Step
from sgdhess_fused.update.scalars import scalar_dtype
from sgdhess_fused.update.state import SCHEMAS, Entry

NO_HESSIAN_TERM = """\
This step needs the Hessian term H·d and got none. Supply it in one of these ways:
  optimizer.correct(loss).backward()    then step()
  loss.backward(create_graph=True)      then step()
  optimizer.step(hvps=[...])            H·d for displacements(); None where it is zero
  lookahead=True                        a first-order stand-in, with a plain backward()
For Hugging Face's Trainer, Accelerate and Lightning, see sgdhess_fused.integrations.
correction=0 turns the term off. A loss that is linear in the weights has no graph for
create_graph=True to keep: use one of the other ways. Reentrant checkpointing drops that graph:
use sgdhess_fused.checkpoint."""


def supply(
    step: Step,
    signals: dict[Signal, Tensor],
    params: Sequence[Tensor],
    state: Mapping[Tensor, Entry],
    corrections: Corrections,
    audit: DropInAudit,
    *,
    given: bool,
    has_graph: bool,
) -> None:
    """Complete `step` and `signals` with the Hessian term. Nothing else changes."""
    corrected = bool(corrections.keys or corrections.outstanding)
    if corrected or step.lookahead:
        _refuse_second_way("correct()" if corrected else "lookahead=True", given, has_graph)
    if corrected:
        _take_corrected(step, signals, params, corrections)
    elif not (given or step.lookahead) and any(g.correction and g.keep for g in step.groups):
        if not step.may_be_blank:
            parallel.check_term_from_backward(params)
        if has_graph:
            audit.check(params)
            _take_drop_in(step, signals, params, state)
        elif any_moved(
            state, [p for p, g in zip(params, step.grads, strict=True) if g is not None]
        ):
            parallel.check_drop_in(params)  # DDP's buckets may have dropped the graph
            raise RuntimeError(NO_HESSIAN_TERM)
    # GradScaler has looked at .grad alone.
    if Signal.FOUND_INF in signals and any(h is not None for h in step.hvps):
        step.skip_nonfinite = True


def _refuse_second_way(first: str, given: bool, has_graph: bool) -> None:
    if given or has_graph:
        second = "step(hvps=...)" if given else "backward(create_graph=True)"
        raise RuntimeError(
            f"Both {first} and {second} were used in one step, and each supplies the Hessian term. "
            f"Keep one: {first} needs only a plain backward() and step()."
        )


def _take_corrected(
    step: Step, signals: dict[Signal, Tensor], params: Sequence[Tensor], corrections: Corrections
) -> None:
    if corrections.outstanding:
        raise RuntimeError(
            "A loss that correct() returned was never backpropagated, so .grad lacks its Hessian "
            "term. Call backward() on the result: optimizer.correct(loss).backward(). To drop a "
            "batch call optimizer.zero_grad(), and evaluate under torch.no_grad()."
        )
    keys = [fold_key(step.rule, group) for group in step.groups]
    if (
        step.lookahead
        or any(g.nesterov for g in step.groups)
        or any(k != keys for k in corrections.keys)
    ):
        raise RuntimeError(
            "The groups or their options changed between correct() and step(), and .grad holds the "
            "Hessian term for the old ones. Step schedulers after optimizer.step(), or set options "
            "before correct()."
        )
    step.folded = True
    if step.rule is Rule.ADAPTIVE:
        device = params[0].device
        nothing = torch.full((), torch.nan, dtype=scalar_dtype(device), device=device)
        norms = torch.stack([nothing, *(norm.to(nothing) for norm in corrections.squared_norms)])
        # A call that was not finite spoils .grad too. If the step goes on, the user has dropped or
        # mended that gradient, and its norm must not stay in the sum for good.
        finite = norms.isfinite()
        total = torch.where(finite, norms, 0).sum()
        signals[Signal.SQUARED_NORM] = parallel.mean_over_ranks(total, finite.sum(), params)


def _take_drop_in(
    step: Step,
    signals: dict[Signal, Tensor],
    params: Sequence[Tensor],
    state: Mapping[Tensor, Entry],
) -> None:
    parallel.check_drop_in(params)
    if Signal.FOUND_INF in signals and Signal.GRAD_SCALE not in signals:
        raise RuntimeError(
            "After scaler.unscale_(), the graph of backward(create_graph=True) still holds the "
            "loss scale but the optimizer is no longer told it. Leave unscale_() out, or use "
            "scaler.scale(optimizer.correct(loss)).backward()."
        )
    directions = displacements(SCHEMAS[step.rule], state, params)
    with profiled("product"):
        loss_scale = signals.get(Signal.GRAD_SCALE)
        step.hvps, scale = drop_in_product(step.grads, params, directions, loss_scale)
    if scale is not None:
        signals[Signal.HVP_SCALE] = scale
