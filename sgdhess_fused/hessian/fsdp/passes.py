"""The two backward passes of a Hessian-vector product, through modules that FSDP2 manages."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress, filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from sgdhess_fused.distributed.dtensor import Ranks, is_sharded
from sgdhess_fused.hessian import passes
from sgdhess_fused.hessian.derivatives.graph import Graph
from sgdhess_fused.hessian.fsdp.agreement import Agreement
from sgdhess_fused.hessian.fsdp.reduction import Reduction
from sgdhess_fused.hessian.fsdp.sweeps import GroupDirections, SweepUp, sweep_down
from sgdhess_fused.hessian.nonfinite import is_finite
from sgdhess_fused.hessian.passes import Directions, FirstPass, Passes, Share, Tensors
from sgdhess_fused.runtime.devices import scalar_dtype
from sgdhess_fused.torch_private import fsdp, node_types
from sgdhess_fused.torch_private.autograd import runs_every_node


def passes_for(loss: Tensor, params: Sequence[Tensor], directions: Directions) -> Passes:
    """Return `ShardedPasses` if `loss` or `params` involve an FSDP2 model, or else `Passes`."""
    plain = Passes(loss, params, directions)
    states = fsdp.live_states() and _states_involved(plain.graph, params)
    return ShardedPasses(plain, states) if states else plain


@contextlib.contextmanager
def raising_on_all_ranks(loss: object, params: Callable[[], Sequence[Tensor]]) -> Iterator[None]:
    """Context for a whole call of `correct()` or `hvp`, the checks of its arguments included.

    Under FSDP2, a rank that leaves the call early must tell the others, which are waiting for it.
    """

    def agreement() -> Agreement:
        graph = Graph([loss] if isinstance(loss, Tensor) else [])
        return _agreement_of(_states_involved(graph, params()))

    try:
        yield
    except Exception as error:
        if torch.is_grad_enabled() or getattr(loss, "requires_grad", False):
            agreement().announce(error)
        raise
    if torch.is_grad_enabled() and not getattr(loss, "requires_grad", True):
        with agreement().together("a loss without a graph"):
            pass


def _states_involved(graph: Graph, params: Sequence[Tensor]) -> list[fsdp.State]:
    """Return the states of each FSDP2 model that has a part in `graph` or holds any of `params`."""
    states = fsdp.live_states()
    reached = set(map(fsdp.group_of_node, graph.of_type(node_types.FSDP2)))
    reached.update(fsdp.groups_holding([*params, *graph.leaves]))
    models = {fsdp.model_of(s) for s in states if not reached.isdisjoint(fsdp.groups_of([s]))}
    return [state for state in states if fsdp.model_of(state) in models]


def _agreement_of(states: Sequence[fsdp.State]) -> Agreement:
    return Agreement(Ranks(fsdp.parameters(g)[0][0] for g in fsdp.groups_of(states)).groups)


class ShardedPasses(Passes):
    """Of each unsharded gradient or product, it keeps only the graph or the reduced shard."""

    reduces = True

    def __init__(self, plain: Passes, states: list[fsdp.State]) -> None:
        params, directions = plain.params, plain._directions
        super().__init__(plain.loss, params, directions)
        self.graph, self._states = plain.graph, states
        groups, ours = fsdp.groups_of(states), set(map(id, params))
        for group in groups:  # a reference model's forward pass may have run with frozen weights
            fsdp.refresh_requires_grad(group)
        self._leaves = fsdp.leaves(groups)
        self._managed = set(map(id, self._leaves.values())) - ours  # the ids of unsharded weights
        self._groups = {g: GroupDirections(i, g, ours, directions) for i, g in enumerate(groups)}
        self._agreement = _agreement_of(states)

    def _leaf(self, param: Tensor) -> Tensor:
        return self._leaves.get(id(param), param)

    @functools.cached_property
    def used(self) -> list[Tensor]:
        """These are the same on all ranks: FSDP2 may reduce a weight that only some ranks use."""
        groups = [each for group, each in self._groups.items() if fsdp.reduces_unused(group)]
        shared = [param for each in groups for param in each.params if param.requires_grad]
        ids = set(map(id, super().used)) | (set(map(id, shared)) & self._leaves.keys())
        return [param for param in self.params if id(param) in ids]

    @contextlib.contextmanager
    def together(self, plan: Callable[[], object], *, is_last: bool = False) -> Iterator[None]:
        """Context for both backward passes. Checks that all ranks agree.

        Collectives are matched by their order, which is the order in which autograd runs nodes:
        the newest first. Autograd numbers nodes per thread, and a GPU has a thread of its own, so
        the passes in this context run on one thread.
        """
        in_graph = set(map(id, self.graph.leaves))
        uses = [
            [id(leaf) in in_graph for _, leaf in fsdp.parameters(group)]
            for group in self._groups
            if not fsdp.reduces_unused(group)
        ]
        were_gathered = list(map(fsdp.is_gathered, self._groups))
        with torch.autograd.set_multithreading_enabled(False), contextlib.ExitStack() as releases:
            # With no backward pass to release them, FSDP2 would use stale weights after the step.
            for group in filterfalse(fsdp.is_gathered, reversed(self._groups)):
                releases.callback(fsdp.release, group)
            with self._agreement.together((plan(), uses, were_gathered)):
                yield
            if not is_last:
                releases.pop_all()

    def on_any_rank(self, flag: bool) -> bool:
        """Return whether any rank must compute the product in a separate pass, in `together`.

        Otherwise the user's `backward()` is the second pass. Autograd runs it on one thread for
        each device, so its order is fixed only if the whole graph is on one device.
        """
        devices = {self.loss.device, *(leaf.device for leaf in self.graph.leaves)}
        devices |= fsdp.devices_copied_to(self.graph.by_type)
        return self._agreement.check("separate pass", flag or len(devices) > 1)

    def can_hide_graph(self, flag: bool) -> bool:
        """Only FSDP2's own backward pass runs a parameter's hooks, and reduces what has waited."""
        has_hooks = any(map(fsdp.has_accumulation_hooks, [*self.used, *self.leaves]))
        is_needed = has_hooks or fsdp.has_unreduced_gradients(self.params)
        return not self._agreement.check("hidden graph", is_needed or not flag)

    def prepare(self) -> None:
        self._refuse_unsupported()
        with sweep_down(self._states, self._agreement):
            super().prepare()

    def first(
        self,
        seed: Tensor | None = None,
        *,
        values: bool,
        share: Share = 1.0,
        keeps_grads: bool = False,
    ) -> FirstPass:
        self._refuse_unsupported()
        up = SweepUp(self.loss, self._groups, self._agreement)
        reduction = self._reduction(share) if keeps_grads else None
        norms: dict[int, Tensor | None] = {}

        def drop_value(leaf: Tensor, grad: Tensor | None) -> Tensor | None:
            norms[id(leaf)] = None
            if reduction:
                reduction.take(leaf, grad)
            if grad is not None and values:
                dtype = scalar_dtype(grad.device)
                norms[id(leaf)] = torch.linalg.vector_norm(grad.detach(), dtype=dtype)
            if grad is not None and (grad := _WithoutValue.apply(grad)).requires_grad:
                up.grads[id(leaf)] = grad
            return grad

        managed = self._managed
        hooks = {t: functools.partial(drop_value, t) for t in self.leaves if id(t) in managed}
        with sweep_down(self._states, self._agreement, up, reduction.leave if reduction else None):
            grads = passes.differentiable_gradients(
                self.graph, self.leaves, seed, values=values or keeps_grads, hooks=hooks
            )
        reduced = self._finished(reduction, grads, share) if reduction else ()
        up.finish()
        # Parameters outside FSDP2 get their d directly, and not through the chain of links.
        plain, roots, directions = [], [up.end], self._directions
        for param, leaf, grad in zip(self.used, self.leaves, grads, strict=True):
            if id(leaf) not in managed and grad is not None and grad.requires_grad:
                plain.append(param)
                roots.append(grad)
        found = [norms.get(id(leaf), grad) for leaf, grad in zip(self.leaves, grads, strict=True)]

        def tangents(factor: Tensor) -> Tensors:
            return [factor, *directions(plain, factor)]

        return FirstPass(found, roots, tangents, reduced, share)

    def second(
        self,
        first: FirstPass,
        has_float16: bool,
        steps: Tensors | None = None,
        *,
        retain_graph: bool = True,
        loss_scale: Tensor | None = None,
    ) -> tuple[Tensors, Tensor | None]:
        """The products are reduced over the ranks, into DTensors like the parameters."""

        def product(factor: Tensor) -> Tensors:
            reduction = self._reduction(first.share)

            def drop_value(leaf: Tensor, hvp: Tensor | None) -> Tensor | None:
                reduction.take(leaf, hvp)
                return hvp if hvp is None else _WithoutValue.apply(hvp)

            with contextlib.ExitStack() as stack:
                stack.enter_context(
                    sweep_down(self._states, self._agreement, None, reduction.leave)
                )
                stack.enter_context(passes.inner_pass(self.leaves, self.graph))
                for leaf in (leaf for leaf in self.leaves if id(leaf) in self._managed):
                    stack.enter_context(leaf.register_hook(functools.partial(drop_value, leaf)))
                roots, tangents = passes.with_loss(self.loss, first.roots, first.tangents(factor))
                hvps = passes.vjp(roots, self.leaves, tangents, retain_graph=retain_graph)
            return self._finished(reduction, hvps, first.share)

        def must_retry(hvps: Tensors) -> bool:
            spoilt = self._agreement.check("gradient", not is_finite(first.values))
            return not spoilt and self._agreement.check("retry", not is_finite(hvps))

        if not has_float16:
            return product(torch.ones((), device=self.loss.device)), None
        self._agreement.check("scale")
        steps = self._directions(self.params, None) if steps is None else steps
        scale = passes.float16_scale(steps, loss_scale)
        return passes.retried(product, scale.to(self.loss.device), must_retry)

    def directions(self) -> Iterator[tuple[Sequence[Tensor], Tensors]]:
        batches = [group.params for group in self._groups.values()]
        managed = set(map(id, chain(*batches)))
        for some in filter(None, [*batches, [p for p in self.params if id(p) not in managed]]):
            yield some, self._directions(some, None)

    def mean_factor(self, factor: Tensor) -> Tensor:
        """Factors of opposite signs must not cancel, so the mean is that of their sizes."""
        ranks, sums = (
            Ranks(fsdp.parameters(group)[0][0] for group in self._groups),
            torch.stack([factor.abs(), factor]),
        )
        self._agreement.check("mean")
        ranks.sum_(sums)
        return sums[0].copysign(sums[1]) / ranks.size

    def averaged(self, found: Tensors) -> Tensors:
        """Average the results of unsharded parameters. Those of shards are averaged already."""
        ranks = Ranks(fsdp.parameters(group)[0][0] for group in self._groups)
        self._agreement.check("average")
        means = list(found)
        for index, (param, own) in enumerate(zip(self.params, found, strict=True)):
            if param.requires_grad and not is_sharded(param):
                means[index] = mean = torch.zeros(
                    param.shape, device=param.device, dtype=param.dtype
                )
                ranks.sum_(mean if own is None else mean.add_(own, alpha=1 / ranks.size))
        return means

    def deliver(self, grads: Tensors, *, is_graph_hidden: bool) -> Tensors:
        """Autograd's leaves are the unsharded weights, so each shard goes straight into `.grad`."""
        are_managed = [id(leaf) in self._managed for leaf in self.leaves]
        hooks = (
            h for leaf in compress(self.leaves, are_managed) for h in fsdp.gradient_hooks(leaf)
        )
        if any(not getattr(hook, "__module__", "").startswith("sgdhess_fused.") for hook in hooks):
            raise RuntimeError(
                "A hook on one of FSDP2's unsharded weights would miss the Hessian correction, "
                "which is added after the gradients are reduced. Edit the sharded .grad after "
                "backward() instead, or use lookahead=True."
            )
        self._agreement.check("deliver")
        is_wanted = runs_every_node()  # A pass that was given `inputs` fills no sharded `.grad`.
        for param, grad in compress(zip(self.used, grads, strict=True), are_managed):
            if is_wanted and grad is not None and param.requires_grad:
                param.grad = grad if param.grad is None else param.grad.add_(grad)
        if is_graph_hidden:
            fsdp.end_with_this_backward(self._states)
        return [None if is_managed else g for is_managed, g in zip(are_managed, grads, strict=True)]

    def _reduction(self, share: Share) -> Reduction:
        expected = set(map(id, self.graph.leaves))
        return Reduction(self._groups, expected, self._agreement, share)

    def _finished(self, reduction: Reduction, found: Tensors, share: Share) -> Tensors:
        """Put the reduced shards in place of those of `found` that FSDP2 manages."""
        pairs = zip(self.leaves, found, strict=True)
        plain = [None if id(leaf) in self._managed else each for leaf, each in pairs]
        with torch.no_grad():
            return reduction.finish(self.used, passes.scaled(plain, share))

    def _refuse_unsupported(self) -> None:
        trained = [leaf for leaf in self._leaves.values() if leaf.requires_grad]
        if any(map(fsdp.offloads, self._groups)):
            problem = "FSDP2's CPU offloading. Leave CPUOffloadPolicy out"
        elif any(map(is_sharded, self._leaves.values())):
            problem = "FSDP2 around tensor parallelism. Use only one of the two"
        elif any(type(leaf) is not nn.Parameter for leaf in trained):
            problem = (
                "weights gathered as a tensor subclass, as for float8. Turn that all-gather off"
            )
        elif any(map(is_sharded, self.graph.leaves)):
            problem = (
                "a loss that reads a sharded parameter (a DTensor) of an FSDP2 model. Read each "
                "weight in its module's forward pass, and express a penalty as weight_decay"
            )
        else:
            return
        raise RuntimeError(f"The exact modes do not support {problem}. Or use lookahead=True.")


class _WithoutValue(torch.autograd.Function):
    """Keeps a gradient's graph, but frees its memory."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return grad.new_full((), torch.nan).expand_as(grad)

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> Tensor | None:
        return tangent
