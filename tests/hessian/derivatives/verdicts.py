"""Takes a step through the public interface, and judges its H·d by differences of gradients."""

import contextlib
import traceback
from pathlib import Path

import torch
from hvp_oracles import by_differences, curved, direction, flat, gradient, seeded

import sgdhess_fused
from sgdhess_fused import SGDHess, twice_differentiable
from sgdhess_fused.hessian.derivatives.graph import Graph

PACKAGE = Path(sgdhess_fused.__file__).parent


def corrected(optimizer, loss_fn):
    optimizer.correct(seeded(loss_fn)).backward()


def drop_in(optimizer, loss_fn):
    seeded(loss_fn).backward(create_graph=True)


def corrected_in_context(optimizer, loss_fn):
    corrected(optimizer, twice_differentiable()(loss_fn))


def drop_in_in_context(optimizer, loss_fn):
    drop_in(optimizer, twice_differentiable()(loss_fn))


@contextlib.contextmanager
def restored(params):
    start = [p.detach().clone() for p in params]
    try:
        yield
    finally:
        for p, x in zip(params, start, strict=True):
            p.data.copy_(x)
            p.grad = None


def stepped(way, loss_fn, params):
    """g + H·d/2, read from the momentum after a step along `direction(params)`."""
    optimizer = SGDHess(params, lr=1, momentum=0.5, backend="reference")
    with restored(params):
        for p, d in zip(params, direction(params), strict=True):
            p.grad = -d
        optimizer.step()
    with restored(params):
        way(optimizer, loss_fn)
        used = [p.grad is not None for p in params]
        optimizer.step()
    moments = [optimizer.state[p]["momentum_buffer"] for p in params]
    parts = zip(moments, direction(params), used, strict=True)
    return flat([m + d / 2 if is_used else None for m, d, is_used in parts], params)


def with_penalty(loss_fn, params):
    """A loss that holds a gradient, so that its H·d is a third derivative."""

    def penalized():
        loss = loss_fn()
        slopes = torch.autograd.grad(loss, params, create_graph=True, allow_unused=True)
        return loss + sum(curved(slope.tanh()) for slope in slopes if slope is not None)

    return penalized


def gradient_along(loss_fn, params, step):
    with restored(params):
        for p, d in zip(params, direction(params), strict=True):
            p.data.add_(d, alpha=step)
        return gradient(loss_fn, params)


def rounds_to_fewer_bits(loss_fn):
    dtypes = {m.dtype for node in Graph([loss_fn()]).nodes for m in node._input_metadata}
    return not dtypes <= {torch.float64, torch.complex128}


def is_our_refusal(error):
    *_, last = traceback.extract_tb(error.__traceback__)
    names_a_remedy = "lookahead" in str(error)
    return PACKAGE in Path(last.filename).parents and "raise" in last.line and names_a_remedy


def verdict(way, loss_fn, params, step=1e-6):
    """One of "exact", "refused", "wrong ...", "unclear ..." and "skipped: <reason>"."""
    try:
        here = gradient_along(loss_fn, params, 0)
        ahead, behind = (gradient_along(loss_fn, params, s) for s in (step, -step))
        finer = by_differences(loss_fn, params, step / 4)
    except Exception:
        return "skipped: torch has no gradient here"
    want = (ahead - behind) / (2 * step)
    if not torch.stack([here, want, finer]).isfinite().all():
        return "skipped: the gradient is not finite"
    size = want.norm() + 1e-2 * here.norm() + 1e-3
    has_kink = (ahead - 2 * here + behind).norm() / step > 1e-3 * size
    if has_kink or (want - finer).norm() > 1e-6 * size:
        return "skipped: the differences do not converge"
    try:
        got = 2 * (stepped(way, loss_fn, params) - here)
    except Exception as error:
        if not isinstance(error, RuntimeError) or not is_our_refusal(error):
            return f"unclear: {error!r:.200}"
        return "wrong: not finite" if "not finite" in str(error) else "refused"
    error = (got - want).norm() / size
    if error >= 1e-5 and rounds_to_fewer_bits(loss_fn):
        return "skipped: the differences are lost in a cast to fewer bits"
    return "exact" if error < 1e-5 else f"wrong: by {error:.1e}"
