"""Supplies an optimizer's Hessian term. It knows parameters, d and c, and not how a step is taken.

An optimizer keeps one `Corrector`, and describes itself to each call as `CorrectionInputs`. It
calls `correct` for each loss, `step_term` before it steps, and `end_step` after.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sgdhess_fused.devices import scalar_dtype
from sgdhess_fused.distributed import wrappers
from sgdhess_fused.hessian.corrected_loss import HessianTerm, check_loss, corrected_loss
from sgdhess_fused.hessian.hidden_nodes import HiddenNodeSearch
from sgdhess_fused.hessian.product import Tensors, drop_in_product
from sgdhess_fused.optim import hvp_source
from sgdhess_fused.optim.hvp_source import HvpSource
from sgdhess_fused.optim.options import number
from sgdhess_fused.torch_private.optim import profiler_range


class CorrectionInputs(Protocol):
    """An optimizer as it stands before its next step, which is to take g + c·H·d in place of g."""

    @property
    def params(self) -> Sequence[Tensor]: ...

    @property
    def needs_hvp(self) -> bool:
        """False if every c is zero."""

    def options(self) -> object:
        """A value that stays equal for as long as the options that c depends on do."""

    def displacements(self, params: Sequence[Tensor], factor: Tensor | None = None) -> Tensors:
        """factor × d as new tensors, or None where there has been no step."""

    def any_moved(self, params: Sequence[Tensor]) -> bool:
        """Whether any d is not zero. It may wait for the device."""

    def coefs(self, params: Sequence[Tensor]) -> Sequence[Tensor | float]:
        """Each parameter's c."""

    def common_coef(self, params: Sequence[Tensor]) -> Tensor | float | None:
        """The c of them all, or None if they may differ."""


class StepTerm(NamedTuple):
    """What the corrector has for a step."""

    source: HvpSource
    hvps: Tensors | None = None  # H·d, in the drop-in way
    hvp_scale: Tensor | None = None  # they are this many times too large
    squared_norm: Tensor | None = None  # the mean ‖∇loss‖² of the calls of correct(), if measured


class Corrector:
    def __init__(self, *, measures_gradient_norm: bool = False) -> None:
        self.measures_gradient_norm = measures_gradient_norm
        self.steps = 0
        self.pending: set[object] = set()  # calls whose loss is not yet backpropagated
        self.arrived: list[tuple[object, Tensor | None]] = []  # each call's options and ‖∇loss‖²
        self._hidden_nodes = HiddenNodeSearch()

    def correct(self, loss: Tensor, weight: float, inputs: CorrectionInputs) -> Tensor:
        """`loss`, with weight·c·H·d added to its gradient."""
        check_loss(loss)
        if not (torch.is_grad_enabled() and loss.requires_grad):
            number("weight", weight)
            return loss
        with profiler_range("correct"):
            return self.correct_by(lambda term: corrected_loss(loss, term), weight, inputs)

    def correct_by(
        self, build: Callable[[HessianTerm], Tensor], weight: float, inputs: CorrectionInputs
    ) -> Tensor:
        """As `correct`, for a corrected loss that `build` makes in its own way."""
        call = _Call(self, number("weight", weight), inputs)
        wrappers.check_correct(inputs.params)
        if self.arrived and all(param.grad is None for param in inputs.params):
            self.arrived = []  # model.zero_grad() threw them away
        loss = build(call)
        self.pending.add(call.token)
        return loss

    def step_term(
        self,
        inputs: CorrectionInputs,
        grads: Tensors,
        *,
        has_graph: bool,
        given: bool = False,
        lookahead: bool = False,
        may_be_state_init: bool = False,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> StepTerm:
        """Find this step's Hessian term, or raise. Nothing changes but the gradients' graph.

        Args:
            has_graph: some of `grads` require a gradient.
            given: the user supplied H·d.
            may_be_state_init: this may be torch.distributed.checkpoint's step to make state.
            grad_scale, found_inf: as GradScaler hands them to `step`.
        """
        corrected = bool(self.arrived or self.pending)
        source = hvp_source.identify(corrected, lookahead, given, has_graph)
        if source is HvpSource.CORRECTED_LOSS:
            return self._term_in_grads(inputs)
        if source in (HvpSource.GIVEN, HvpSource.LOOKAHEAD) or not inputs.needs_hvp:
            return StepTerm(source)
        params = inputs.params
        if not may_be_state_init:
            wrappers.check_term_from_backward(params)
        if source is HvpSource.DROP_IN:
            return self._drop_in_term(inputs, grads, grad_scale, found_inf)
        if inputs.any_moved([p for p, g in zip(params, grads, strict=True) if g is not None]):
            wrappers.check_drop_in(params)  # DDP's buckets may have dropped the graph
            raise RuntimeError(hvp_source.NO_HESSIAN_TERM)
        return StepTerm(source)

    def zero_grad(self) -> None:
        self.pending.clear()
        self.arrived = []

    def end_step(self) -> None:
        """d has changed, so any corrected loss that is still to be backpropagated is stale."""
        self.zero_grad()
        self.steps += 1

    def _term_in_grads(self, inputs: CorrectionInputs) -> StepTerm:
        if self.pending:
            raise RuntimeError(
                "A loss that correct() returned was never backpropagated, so .grad lacks its "
                "Hessian term. Call backward() on the result: optimizer.correct(loss).backward(). "
                "To drop a batch call optimizer.zero_grad(), and evaluate under torch.no_grad()."
            )
        options = inputs.options()
        if any(then != options for then, _ in self.arrived):
            raise RuntimeError(
                "The groups, their options or the state changed between correct() and step(), and "
                ".grad holds the Hessian term for the old ones. Step schedulers after "
                "optimizer.step(), and set options or edit optimizer.state before correct()."
            )
        if not (self.measures_gradient_norm and inputs.params):
            return StepTerm(HvpSource.CORRECTED_LOSS)
        device = inputs.params[0].device
        nothing = torch.full((), torch.nan, dtype=scalar_dtype(device), device=device)
        norms = torch.stack([nothing, *(n.to(nothing) for _, n in self.arrived if n is not None)])
        # A call that was not finite spoils .grad too. If the step goes on, the user has dropped or
        # mended that gradient, and its norm must not stay in the sum for good.
        finite = norms.isfinite()
        total = torch.where(finite, norms, 0).sum()
        mean = wrappers.mean_over_ranks(total, finite.sum(), inputs.params)
        return StepTerm(HvpSource.CORRECTED_LOSS, squared_norm=mean)

    def _drop_in_term(
        self,
        inputs: CorrectionInputs,
        grads: Tensors,
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> StepTerm:
        params = inputs.params
        self._hidden_nodes.check(params)
        wrappers.check_drop_in(params)
        if found_inf is not None and grad_scale is None:
            raise RuntimeError(
                "After scaler.unscale_(), the graph of backward(create_graph=True) still holds the "
                "loss scale but the optimizer is no longer told it. Leave unscale_() out, or use "
                "scaler.scale(optimizer.correct(loss)).backward()."
            )
        displacements = inputs.displacements(params)
        with profiler_range("product"):
            hvps, scale = drop_in_product(grads, params, displacements, grad_scale)
        return StepTerm(HvpSource.DROP_IN, hvps, scale)


class _Call:
    """The `HessianTerm` of one call of `correct`."""

    def __init__(self, corrector: Corrector, weight: float, inputs: CorrectionInputs) -> None:
        self.owner = self._corrector = corrector
        self.params, self.weight = inputs.params, weight
        self.needs_hvp = weight > 0 and inputs.needs_hvp
        self.needs_squared_norm = corrector.measures_gradient_norm
        self.token = object()  # the corrector must not hold the call, which holds the corrector
        self._inputs, self._options, self._step = inputs, inputs.options(), corrector.steps

    def displacements(self, params: Sequence[Tensor], factor: Tensor) -> Tensors:
        with profiler_range("directions"):
            return self._inputs.displacements(params, factor)

    def coefs(self, params: Sequence[Tensor]) -> list[Tensor | float]:
        return [self.weight * coef for coef in self._inputs.coefs(params)]

    def common_coef(self, params: Sequence[Tensor]) -> Tensor | float | None:
        coef = self._inputs.common_coef(params)
        return None if coef is None else self.weight * coef

    def begin_backward(self) -> None:
        if self._step != self._corrector.steps:
            raise RuntimeError(
                "This corrected loss is from before the last step() or load_state_dict(), so its "
                "Hessian term is stale. Call backward() before step()."
            )

    def record(self, squared_norm: Tensor | None) -> None:
        self._corrector.pending.discard(self.token)
        self._corrector.arrived.append((self._options, squared_norm))
