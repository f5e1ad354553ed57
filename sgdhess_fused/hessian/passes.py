"""The two backward passes of a Hessian-vector product.

The first pass computes the gradients and records a graph for them (`differentiable_gradients`).
The second backpropagates a direction d through that graph, which gives H·d (`vjp`). `Passes` runs
both for one loss. Under FSDP2, its subclass in fsdp/passes.py runs them instead. If the user's
own `backward(create_graph=True)` was the first pass, `product_through` runs the second.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgdhess_fused.hessian.derivatives import dtensor, fast_path, registry
from sgdhess_fused.hessian.derivatives.entries import Gradients, Stage
from sgdhess_fused.hessian.derivatives.graph import Graph
from sgdhess_fused.hessian.nonfinite import is_finite, largest_magnitude
from sgdhess_fused.hessian.watching import tensors_retaining_grad
from sgdhess_fused.runtime import devices
from sgdhess_fused.torch_private.autograd import gradient_hooks_muted

Tensors = Sequence[Tensor | None]  # None stands for zeros.
# Takes some parameters and perhaps a factor, and returns factor × d for each.
Directions = Callable[[Sequence[Tensor], Tensor | None], Tensors]
Share = Tensor | float  # a factor on a rank's gradients; the only number allowed is 1

# A step of 1e-6 vanishes in fp16. So d is scaled until its largest element is about the first size,
# which lets the small elements keep their bits and does not overflow the activations. Without a
# loss scale the gradients are near underflow, and only the second keeps their changes above it.
FLOAT16_PEAK, UNSCALED_FLOAT16_PEAK = 2.0**-4, 2.0**3
RETRIES, RETRY_FACTOR = 5, 2.0**-5
# A loss scale beyond this is divided out of d, or H·d would overflow before the scaler saw g do so.
LARGEST_LOSS_SCALE = 2.0**24

# For each pass of ours that runs, on any thread: the loss's graph, if the pass starts there too.
inner_passes: list[Graph | None] = []


class FirstPass(NamedTuple):
    values: Tensors  # each leaf's gradient, or a tensor that has the same norm
    roots: list[Tensor]  # the tensors from which the second pass starts
    tangents: Callable[[Tensor], Tensors]  # from a factor to what sends factor × d into the roots
    grads: Tensors = ()  # share × g, sharded as `.grad` is, if `keeps_grads` asked for it
    share: Share = 1.0  # It multiplies the products of `Passes.second` too.


class Passes:
    """`used` are the parameters that the loss depends on. `leaves` stand for them in its graph."""

    reduces = False  # whether the passes reduce their results over the ranks, into new DTensors

    def __init__(self, loss: Tensor, params: Sequence[Tensor], directions: Directions) -> None:
        self.loss, self.params, self._directions = loss, params, directions

    @cached_property
    def graph(self) -> Graph:
        return Graph([self.loss])

    @cached_property
    def used(self) -> list[Tensor]:
        seen = set(map(id, [*self.graph.leaves, self.loss]))
        return [p for p in self.params if id(self._leaf(p)) in seen or p.grad_fn is not None]

    @cached_property
    def leaves(self) -> list[Tensor]:
        return list(map(self._leaf, self.used))

    def _leaf(self, param: Tensor) -> Tensor:
        return param

    @property
    def has_float16(self) -> bool:
        return self.graph.has_float16 or devices.autocast_dtype(self.loss.device) == torch.float16

    def together(
        self, plan: Callable[[], object], *, is_last: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Context for both backward passes. Under FSDP2 it checks that all ranks have one `plan()`.

        `is_last` says that the user may not run a backward pass afterwards.
        """
        return contextlib.nullcontext()

    def on_any_rank(self, flag: bool) -> bool:
        """Whether any rank needs a separate second pass, given that `flag` says so for this one."""
        return flag

    def can_hide_graph(self, flag: bool) -> bool:
        """Whether the user's `backward()` can skip the loss's graph, if `flag` says that it may."""
        return flag

    def prepare(self) -> None:
        """Raise now if the loss's graph has a node that `first` is sure to refuse."""
        registry.prepare(self.graph, Stage.LOSS)

    def first(
        self,
        seed: Tensor | None = None,
        *,
        values: bool,
        share: Share = 1.0,
        keeps_grads: bool = False,
    ) -> FirstPass:
        grads = differentiable_gradients(
            self.graph, self.leaves, seed, values=values or keeps_grads
        )
        varying = {i: g for i, g in enumerate(grads) if g is not None and g.requires_grad}
        tangents = partial(self._directions, [self.used[i] for i in varying])
        with torch.no_grad():
            kept = scaled(grads, share) if keeps_grads else ()
        return FirstPass(grads, list(varying.values()), tangents, kept, share)

    def second(
        self,
        first: FirstPass,
        has_float16: bool,
        steps: Tensors | None = None,
        *,
        retain_graph: bool = True,
        loss_scale: Tensor | None = None,
    ) -> tuple[Tensors, Tensor | None]:
        """Return scale × H·d for each of `used`, and the scale, or None unless fp16 needs one.

        `steps` is their d, if the caller has it already. fp16 needs `retain_graph`, to try again.
        """
        steps = self._directions(self.used, None) if steps is None else steps
        grads, leaves, loss, scale = first.values, self.leaves, self.loss, None
        with inner_pass(leaves, self.graph):
            if has_float16 and any(d is not None for d in steps):
                hvps, scale = float16_product(grads, leaves, steps, loss_scale, loss)
            else:
                hvps = product(grads, leaves, steps, retain_graph=retain_graph, loss=loss)
        return scaled(hvps, first.share), scale

    def directions(self) -> Iterator[tuple[Sequence[Tensor], Tensors]]:
        """Yield all of `params` in batches, each with its d."""
        yield self.params, self._directions(self.params, None)

    def mean_factor(self, factor: Tensor) -> Tensor:
        """The factor that the results of `first` and `second` carry, given this rank's seed."""
        return factor

    def averaged(self, found: Tensors) -> Tensors:
        """Return a result for each of `params`, which under FSDP2 is the mean over the ranks."""
        return found

    def deliver(self, grads: Tensors, *, is_graph_hidden: bool) -> Tensors:
        """Turn what is to be added to each `.grad` of `used` into gradients for `leaves`."""
        return grads

    def for_parameters(self, hvps: Tensors) -> Tensors:
        """Turn the products of `second` into one for each of `params`."""
        return reordered(hvps, self.used, self.params)


def reordered(values: Sequence[Any], owners: Sequence[Tensor], wanted: Sequence[Tensor]) -> Any:
    """The value of each of `wanted`, or None if it is not among the `owners` of `values`."""
    return list(map(dict(zip(map(id, owners), values, strict=True)).get, map(id, wanted)))


def differentiable_gradients(
    loss: Tensor | Sequence[Tensor] | Graph,
    params: Iterable[Tensor],
    seed: Tensor | Sequence[Tensor] | None = None,
    *,
    allow_opaque: bool = False,
    values: bool = True,
    hooks: fast_path.Hooks | None = None,
) -> Gradients:
    """`autograd.grad(loss, params, seed, create_graph=True)`, with an exact derivative or an error.

    `allow_opaque` lets custom Functions break their rule, so that `verify_hvp` can measure the
    damage. `values=False` saves work, but some gradients are then good only for differentiating
    (see `has_value`). `hooks` may replace a parameter's gradient as soon as it is complete.
    """
    graph = loss if isinstance(loss, Graph) else Graph([loss] if isinstance(loss, Tensor) else loss)
    params, skip = list(params), registry.OPAQUE if allow_opaque else ()
    registry.prepare(graph, Stage.LOSS, skip=skip)
    with devices.autocast_disabled([*graph.outputs, *params]), inner_pass(params):
        grads = fast_path.gradients(graph, params, seed, values=values, hooks=hooks or {})
    # The gradients' graph leads into the loss's graph, which seldom needs a second walk.
    known = graph.nodes.__contains__ if registry.is_settled(graph) else None
    registry.prepare(Graph(grads, stop_at=known), Stage.GRADIENT, skip=skip)
    return grads


def has_value(grad: Tensor) -> bool:
    """False for the expanded NaN that `values=False` leaves in place of a gradient."""
    return grad.ndim == 0 or grad.layout != torch.strided or any(grad.stride())


@contextlib.contextmanager
def inner_pass(params: Sequence[Tensor], graph: Graph | None = None) -> Iterator[None]:
    """Context for a backward pass of ours, which hooks and retained gradients must not see.

    A parameter that was frozen after the forward pass has still moved, so it takes part.
    """
    retained = [(tensor, tensor.grad) for tensor in tensors_retaining_grad()]
    frozen = [param.requires_grad_() for param in params if not param.requires_grad]
    inner_passes.append(graph)
    try:
        with gradient_hooks_muted(params):
            yield
    finally:
        inner_passes.remove(graph)
        for param in frozen:
            param.requires_grad_(False)
        for tensor, grad in retained:
            tensor.grad = grad


def product(
    grads: Tensors,
    params: Tensors,
    directions: Tensors,
    *,
    retain_graph: bool,
    loss: Tensor | None = None,
) -> Tensors:
    """H·d from gradients that have a graph: Σ_j ∂grads[j]/∂params[i] · directions[j] for each i."""
    wanted = [None if g is None else param for g, param in zip(grads, params, strict=True)]
    roots, tangents = (grads, directions) if loss is None else with_loss(loss, grads, directions)
    return vjp(roots, wanted, tangents, retain_graph=retain_graph)


def with_loss(loss: Tensor, roots: Tensors, tangents: Tensors) -> tuple[Tensors, Tensors]:
    """Make a second pass also send zero into the loss.

    The nodes nearest to the loss have no curvature above them. Without this, some would not run and
    so keep what they saved, and others would call their hooks with None.
    """
    return [*roots, loss], [*tangents, torch.zeros_like(loss)]


def vjp(outputs: Tensors, inputs: Tensors, seeds: Tensors, **options: Any) -> list[Tensor | None]:
    """`autograd.grad`, where any output, input or seed may be None or a constant."""
    pairs = [
        (output, seed.to(output.dtype))
        for output, seed in zip(outputs, seeds, strict=True)
        if output is not None and seed is not None and output.requires_grad
    ]
    wanted = {i: t for i, t in enumerate(inputs) if t is not None and t.requires_grad}
    if not (pairs and wanted):
        return [None] * len(inputs)
    (roots, tangents), wrt = zip(*pairs, strict=True), list(wanted.values())
    with devices.autocast_disabled([*roots, *wrt]):
        found = torch.autograd.grad(roots, wrt, tangents, allow_unused=True, **options)
    return list(map(dict(zip(wanted, found, strict=True)).get, range(len(inputs))))


def scaled(tensors: Tensors, factor: Share) -> list[Tensor | None]:
    if not isinstance(factor, Tensor):
        return list(tensors)
    return [t if t is None else t * factor.to(t.device) for t in tensors]


def float16_product(
    grads: Tensors,
    params: Sequence[Tensor],
    directions: Tensors,
    loss_scale: Tensor | None,
    loss: Tensor | None = None,
) -> tuple[Tensors, Tensor]:
    """Return scale × H·d through a graph that computes in fp16, and the scale."""
    can_wait = devices.can_wait_for(params[0].device)
    return retried(
        lambda by: product(grads, params, scaled(directions, by), retain_graph=True, loss=loss),
        float16_scale(directions, loss_scale),
        lambda hvps: can_wait and not is_finite(hvps) and bool(is_finite(grads)),
    )


def float16_scale(directions: Tensors, loss_scale: Tensor | None) -> Tensor:
    """The scale is a power of two, so that multiplying by it rounds nothing."""
    largest = largest_magnitude(directions).float()
    peak: Tensor | float = UNSCALED_FLOAT16_PEAK
    if devices.is_capturing():  # A capture cannot try again after an overflow.
        peak = FLOAT16_PEAK
    elif loss_scale is not None:
        peak = (peak / loss_scale.to(largest).abs()).clamp(FLOAT16_PEAK, UNSCALED_FLOAT16_PEAK)
    exponent = (peak / largest).log2().floor().reshape(())
    return exponent.clamp(-60, 60).exp2()


def retried(
    product_for: Callable[[Tensor], Tensors], factor: Tensor, must_retry: Callable[[Tensors], bool]
) -> tuple[Tensors, Tensor]:
    """Return the product for `factor`, or for a smaller one if it overflows, and the factor used.

    An activation's change along d can overflow whatever the loss scale is, and a skipped step keeps
    d. GradScaler could therefore never recover, so this waits for the result and tries again.
    """
    for _ in range(RETRIES):
        if not must_retry(hvps := product_for(factor)):
            return hvps, factor
        factor = factor * RETRY_FACTOR
    return product_for(factor), factor


def prepared_graph(grads: Iterable[Tensor | None]) -> Graph:
    """Prepare the graph of `backward(create_graph=True)` for an exact product, or raise."""
    graph = Graph(grads)
    dtensor.refuse_sharded_gradients(graph)
    registry.prepare(graph, Stage.CREATE_GRAPH)
    return graph


def product_through(
    graph: Graph, grads: Tensors, params: Sequence[Tensor], steps: Tensors, scale: Tensor | None
) -> tuple[Tensors, Tensor | None]:
    """Return a multiple of H·d, and that multiple. `scale` is the loss scale that `grads` hold."""
    if all(d is None for d in steps):
        return [None] * len(params), None
    present = [(p, g, d) for p, g, d in zip(params, grads, steps, strict=True) if g is not None]
    # H is symmetric, so if other gradients depend on a parameter, its own cannot be a constant.
    graphless = {id(p) for p, g, d in present if d is not None and not g.requires_grad}
    if graphless and not graphless.isdisjoint(map(id, graph.leaves)):
        raise RuntimeError(
            "A .grad was replaced after backward(create_graph=True) and lost its graph, so its "
            "share of the Hessian correction is gone. Modify .grad in place under torch.no_grad(), "
            "or use optimizer.correct(loss).backward()."
        )
    try:
        with inner_pass([p for p, g, _ in present if g.requires_grad]):
            if graph.has_float16:
                hvps, factor = float16_product(grads, params, steps, scale)
            elif scale is None:
                return product(grads, params, steps, retain_graph=False), None
            else:
                factor = (LARGEST_LOSS_SCALE / scale).clamp(max=1)
                hvps = product(grads, params, scaled(steps, factor), retain_graph=False)
    except RuntimeError as error:
        if "a second time" not in str(error) and "inplace operation" not in str(error):
            raise
        raise RuntimeError(
            "The graph of backward(create_graph=True) was freed, or a tensor in it was changed by "
            "an inplace operation, before step() could compute H·d. This happens if another "
            "optimizer's step() runs first. Use optimizer.correct(loss).backward() instead."
        ) from error
    return hvps, factor if scale is None else factor * scale.to(factor.device)
