"""Supplies an optimizer's Hessian correction, in whichever mode the user's loop has chosen.

An optimizer keeps one `CorrectionSupplier`, and describes itself to it as `RuleInputs`. It calls
`correct_by` for each loss, `supply` before it updates the weights, and `clear` afterwards.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed import wrappers
from sgdhess_fused.distributed.dtensor import Ranks, local
from sgdhess_fused.hessian import gradient_norm, limit, recorded_gradients
from sgdhess_fused.hessian.corrected_loss import Correction, Report
from sgdhess_fused.hessian.derivatives.graph import Graph
from sgdhess_fused.hessian.derivatives.registry import singular_operators
from sgdhess_fused.hessian.nonfinite import NonfiniteGuard, is_finite
from sgdhess_fused.hessian.passes import Tensors, prepared_graph, product_through
from sgdhess_fused.hessian.reruns import RerunGuard
from sgdhess_fused.hessian.torch_version import check_torch
from sgdhess_fused.optim import options
from sgdhess_fused.optim.call_log import CallLog
from sgdhess_fused.runtime import devices
from sgdhess_fused.torch_private.autograd import version
from sgdhess_fused.torch_private.optim import Scaler, profiler_range
from sgdhess_fused.update import displacement
from sgdhess_fused.update.rule import GroupOptions, ParamState, Rule
from sgdhess_fused.update.state import completed, read_scalar, shared_scalars

Build = Callable[[Correction], Tensor]
_NO_CORRECTION = """\
This step needs the Hessian-vector product H·d, and got none. H is the Hessian of the loss, and d is
the last step. Supply the product in one of these modes:
  lookahead=True                        which approximates it, with an ordinary backward()
  optimizer.correct(loss).backward()    and then step()
  loss.backward(create_graph=True)      and then step()
  optimizer.step(hvps=[...])            with H·d for each of displacements(), or None for zero
For Hugging Face's Trainer, Accelerate and Lightning, see sgdhess_fused.integrations. To train
without the correction, set correction=0.
If you did pass create_graph=True, the gradients have no graph. That happens under reentrant
checkpointing, in which case use sgdhess_fused.checkpoint. It also happens if .grad was replaced
under torch.no_grad(), or if the loss is linear in the weights, in which cases use correct()."""


@dataclass(eq=False)
class RuleInputs:
    """The `CorrectionInputs` of one call of `correct()` or `step()`."""

    rule: Rule
    param_groups: Sequence[Mapping[str, Any]]
    groups: list[GroupOptions]  # the checked options of `param_groups`
    params: list[Tensor]
    state: dict[Tensor, ParamState]
    is_planned: bool  # if False, the user may have built or changed entries of `state`
    edits: int  # how often the user has edited d or c
    backend: str
    # The ids of parameters that are past their first step and whose state gives them the same c.
    # Each maps to its `step` tensor, which is another object once the state is reset or replaced.
    # Finding them waits for the device, so the optimizer keeps the result for as long as it holds.
    in_step: dict[int, Tensor]
    # If False, `is_planned` and `edits` are only assumed, and the update checks them as it starts.
    is_checked: bool

    def __post_init__(self) -> None:
        first = self.param_groups[0]
        self.lookahead = bool(first["lookahead"])
        limit = options.limit("max_correction", first.get("max_correction"))
        self.max_correction = None if self.lookahead else limit

    @property
    def needs_hvp(self) -> bool:
        return any(group.correction and group.momentum_coef for group in self.groups)

    def options(self) -> object:
        nesterov = [group.nesterov for group in self.groups]
        edits = self.needs_hvp and self.edits
        return self.lookahead, self.max_correction, nesterov, self._coef_options(), edits

    def displacements(self, params: Sequence[Tensor], factor: Tensor | None = None) -> Tensors:
        return displacement.displacements(self.rule, self.state, params, self.backend, factor)

    def stepped(self, params: Sequence[Tensor]) -> list[int]:
        return [place for place, _ in displacement.stepped(self.rule, self.state, params)]

    def any_moved(self, params: Sequence[Tensor]) -> bool:
        return displacement.any_moved(self.rule, self.state, params)

    def coefs(self, params: Sequence[Tensor]) -> list[Tensor | float]:
        coef = self._coef_from_first_step if self.rule.starts_from_gradient else self._coef
        return list(map(coef, params))

    def common_coef(self, params: Sequence[Tensor]) -> Tensor | float | None:
        by_group = self._coef_options()
        if len({by_group[self._group_of[id(param)]] for param in params}) > 1:
            return None
        if self.rule.starts_from_gradient:
            entries = list(map(self._entry, params))
            if not any("step" in entry for entry in entries):
                return 0.0
            if not self._are_in_step(params, entries):
                return None
        return self._coef(params[0])

    def may_be_state_init(self) -> Tensor | None:
        """A flag that is set if there is no state yet and every lr is 0, or None if it is not.

        torch.distributed.checkpoint takes such a step, on zero gradients, to create the state.
        """
        if any(self.state.values()):
            return None
        rates = [group.get("lr") for group in self.param_groups]
        on_device = [lr for lr in rates if isinstance(lr, Tensor) and not lr.is_cpu]
        if any(lr for lr in rates if not isinstance(lr, Tensor) or lr.is_cpu):
            return None
        zeros = [(lr == 0).reshape(()).to(on_device[0].device) for lr in on_device]
        return torch.stack(zeros).all() if zeros else torch.ones((), device="cpu")

    def end_step(self) -> None:
        """Forget which parameters share c, if the step gave each group a different state."""
        if self.in_step and self.rule.coef_state_key and len(set(self._coef_options())) > 1:
            self.in_step.clear()

    @cached_property
    def _group_of(self) -> dict[int, int]:
        return {id(p): i for i, group in enumerate(self.param_groups) for p in group["params"]}

    def _coef_options(self) -> list[object]:
        return list(map(self.rule.correction_options, self.groups))

    def _entry(self, param: Tensor) -> ParamState:
        """Return the state that c depends on. Before a parameter's first step it is empty."""
        entry = self.state.get(param, {})
        if not self.rule.has_momentum(entry):
            return {}
        if self.is_planned:
            return entry
        group = self.param_groups[self._group_of[id(param)]]
        entry = completed(self.rule, group, entry) | self._shared_scalars
        keys = filter(None, ("step", self.rule.coef_state_key, *self._shared_scalars))
        return {key: read_scalar(entry[key], key, param.device) for key in keys}

    @cached_property
    def _shared_scalars(self) -> ParamState:
        return shared_scalars(self.rule, (self.state.get(param, {}) for param in self.params))

    def _coef(self, param: Tensor) -> Tensor | float:
        group = self.groups[self._group_of[id(param)]]
        return self.rule.correction_coef(group, self._entry(param))

    def _coef_from_first_step(self, param: Tensor) -> Tensor | float:
        entry = self._entry(param)
        coef = self._coef(param) if "step" in entry else 0.0
        # If the device skipped the first step, the count is still 0, and so is c.
        return entry["step"].clamp(max=1) * coef if isinstance(coef, Tensor) or coef else 0.0

    def _are_in_step(self, params: Sequence[Tensor], entries: Sequence[ParamState]) -> bool:
        if not all("step" in entry for entry in entries):
            return False
        if all(self.in_step.get(id(p)) is e["step"] for p, e in zip(params, entries, strict=True)):
            return True
        if devices.is_capturing():
            return False
        started = {id(p): entry for p in self.params if "step" in (entry := self._entry(p))}
        key = self.rule.coef_state_key
        pairs = [[e["step"], e[key] if key else e["step"] * 0] for e in started.values()]
        read = torch.stack([torch.stack(pair).to(params[0].device) for pair in pairs]).tolist()
        wanted = read[list(started).index(id(params[0]))][1]
        self.in_step.clear()
        for (identity, entry), (step, value) in zip(started.items(), read, strict=True):
            if step > 0 and value == wanted:
                self.in_step[identity] = entry["step"]
        return all(id(p) in self.in_step for p in params)


@dataclass(eq=False)
class PreparedStep:
    """A step whose options and gradients have been checked. `supply` adds its correction."""

    inputs: RuleInputs
    grads: list[Tensor | None]
    has_graph: bool  # whether any of `grads` has a graph
    scaler: Scaler | None
    may_be_state_init: Tensor | None  # see `RuleInputs.may_be_state_init`
    hvps: Tensors | None  # hvp_scale × H·d; before `supply`, the user's own products
    hvp_scale: Tensor | None = None
    grad_is_corrected: bool = False  # whether the correction is in `.grad` already
    squared_norm: Tensor | None = None  # the mean ‖∇loss‖² of the calls of correct(), if measured
    must_skip: Tensor | None = None  # on a GPU, whether the step is refused
    limits: Sequence[limit.Limit] = ()  # what max_correction measured


class CorrectionSupplier:
    def __init__(self, measures_gradient_norm: bool, dropped: int) -> None:
        self._meter = gradient_norm.NormMeter() if measures_gradient_norm else None
        self.log = CallLog(self._meter.note_gradients if self._meter else None)
        self._guard, self._reruns, self.steps = NonfiniteGuard(), RerunGuard(), 0
        self.limit_stats = limit.LimitStats(dropped)
        # Taking H·d frees the graph of backward(create_graph=True), so a step that fails later is
        # kept for a retry, with a value that stays equal while d and the gradients are unchanged.
        self._kept: tuple[object, PreparedStep] | None = None

    def correct_by(
        self, build: Build, weight: float, inputs: RuleInputs, loss: Tensor | None = None
    ) -> Tensor:
        """Return the corrected loss that `build` makes, and follow it into `.grad`."""
        weight, params = options.number("weight", weight), inputs.params
        wrappers.check_correct(params)
        ticket, step, then = self.log.open(params, loss), self.steps, inputs.options()

        def on_backward() -> None:
            if step != self.steps:
                raise RuntimeError(
                    "This corrected loss is from before the last step() or load_state_dict(), so "
                    "its Hessian correction is stale. Call backward() before step()."
                )
            self.log.begin_backward(ticket, params)

        def record(report: Report) -> None:
            if report.norm:
                report = report._replace(norm=report.norm._replace(weight=weight, share=share[0]))
            self.log.arrived.append((then, report))

        correction = Correction(inputs, weight, bool(self._meter), self, on_backward, record)
        if correction.needs_hvp or correction.needs_norm:
            wrappers.refuse_per_sample_gradients(params)
        if correction.needs_hvp:
            check_torch()
        corrected = build(correction)
        share = gradient_norm.follow_upstream(corrected) if self._meter else []
        self.log.pending.add(ticket)
        return corrected

    def reads_state(self, inputs: RuleInputs, given: Tensors | None) -> bool:
        """Whether `supply` needs the last step for gradients that have no graph."""
        if inputs.lookahead or self.log.has_calls or not inputs.needs_hvp:
            return False
        return given is None or inputs.max_correction is not None

    def supply(self, step: PreparedStep, skip_nonfinite: bool) -> PreparedStep:
        """Return `step` with its correction, or raise. Nothing changes but the gradients' graph."""
        inputs, grads, scaler = step.inputs, step.grads, step.scaler
        # Gradients may have a graph beside given products, which the user may have taken from it.
        is_given, marks, kept = step.hvps is not None, None, None
        if step.has_graph and not is_given:
            marks = inputs.edits, [g is not None and (id(g), version(g)) for g in grads]
            if self._kept and self._kept[0] == marks:
                flag = step.may_be_state_init
                step = replace(self._kept[1], inputs=inputs, scaler=scaler, may_be_state_init=flag)
                _skip_if(step, step.must_skip)
                return step
        self._guard.raise_if_one_was_skipped()
        if (is_given or step.has_graph) and (self.log.has_calls or inputs.lookahead):
            first = "correct()" if self.log.has_calls else "lookahead=True"
            second = "step(hvps=...)" if is_given else "backward(create_graph=True)"
            raise RuntimeError(
                f"Both {first} and {second} were used in one step, and each supplies the Hessian "
                f"correction. Use only one. With {first}, leave out create_graph=True and hvps."
            )
        # Each of these three deals with a correction that is not finite in its own way.
        is_guarded = not skip_nonfinite and scaler is None and inputs.max_correction is None
        if self.log.has_calls and self.log.check_gradients(inputs.params):
            self._after_correct(step, is_guarded)
        elif not inputs.lookahead and inputs.needs_hvp:
            wrappers.refuse_per_sample_gradients(inputs.params)
            directions = None
            if marks:
                directions = self._after_create_graph(step, is_guarded)
                kept = marks, step
            elif not is_given and inputs.any_moved(
                [p for p, g in zip(inputs.params, grads, strict=True) if g is not None]
            ):
                wrappers.check_create_graph(inputs.params)  # DDP may have dropped the graph.
                raise RuntimeError(_NO_CORRECTION)
            if step.hvps and inputs.max_correction is not None:
                _limit_products(step, inputs.max_correction, directions)
        _skip_if(step, self._reruns.must_skip(grads, None))
        self._kept = kept
        return step

    def check_unchanged(self, inputs: RuleInputs) -> None:
        now = inputs.options()
        if any(then != now for then, _ in self.log.arrived):
            raise RuntimeError(
                "The parameter groups, their options or the state changed between correct() and "
                "step(), and .grad holds the Hessian correction for the old ones. Step schedulers "
                "after optimizer.step(), and set options or edit optimizer.state before correct()."
            )

    def _after_correct(self, step: PreparedStep, is_guarded: bool) -> None:
        self.check_unchanged(step.inputs)
        reports = [report for _, report in self.log.arrived]
        flags = [report.grad_is_finite for report in reports if report.grad_is_finite is not None]
        if flags and is_guarded:
            operators = {name for report in reports for name in report.singular_operators}
            step.must_skip = self._guard.check(step.grads, flags, operators)
        if self._meter and step.inputs.params:
            norms = [report.norm for report in reports if report.norm]
            step.squared_norm, refusals = self._meter.mean(norms, step.inputs.params, step.scaler)
            for flag, error in refusals:
                _skip_if(step, self._guard.refuse_if(flag, error))
        step.grad_is_corrected, step.limits = True, [r.limit for r in reports if r.limit]

    def _after_create_graph(self, step: PreparedStep, is_guarded: bool) -> Tensors | None:
        """Give `step` its products, and return d if they needed it."""
        params, grads = step.inputs.params, step.grads
        check_torch()
        wrappers.check_create_graph(params)
        originals = recorded_gradients.Originals(params, grads)
        graph = prepared_graph([*grads, *originals.detached()])
        if not step.inputs.stepped(params):
            step.hvps = [None] * len(params)
            return None
        with profiler_range("product"):
            factor, is_other_edit = originals.compare()
            _skip_if(step, self._guard.refuse_if(is_other_edit, recorded_gradients.edit_error))
            roots, directions = originals.release(), step.inputs.displacements(params)
            hvps, step.hvp_scale = _product(graph, roots, directions, factor, step)
        step.hvps = [None if g is None else h for g, h in zip(grads, hvps, strict=True)]
        if is_guarded and any(hvp is not None for hvp in step.hvps):
            flags = [is_finite([None if grad is None else local(grad) for grad in grads])]
            _skip_if(step, self._guard.check(step.hvps, flags, singular_operators(graph)))
        return directions

    def clear(self, *, d_has_changed: bool) -> None:
        """Forget this step's calls. A new d also makes any corrected loss that is waiting stale."""
        self.log.clear()
        self._kept = None
        self.steps += d_has_changed


def _skip_if(step: PreparedStep, flag: Tensor | None) -> None:
    """Have a GPU skip `step` if `flag` is set. A GradScaler's flag takes the place of ours."""
    if flag is None:
        return
    if step.scaler is not None:
        step.scaler = step.scaler._replace(found_inf=step.scaler.found_inf.to(flag.device) + flag)
    step.must_skip = flag if step.must_skip is None else step.must_skip.to(flag.device) | flag


def _product(
    graph: Graph, roots: Tensors, directions: Tensors, factor: Tensor, step: PreparedStep
) -> tuple[Tensors, Tensor]:
    """Return the products and their scale, given that `.grad` holds `factor` times `roots`."""
    scale, loss_scale = 1 / factor, None
    if step.scaler is not None:
        if step.scaler.grad_scale is not None:  # otherwise `factor` includes unscale_()
            scale = scale * step.scaler.grad_scale.to(scale).reshape(())
        loss_scale = scale.where(scale.isfinite(), 1)
        scale = scale / loss_scale
    hvps, multiple = product_through(graph, roots, step.inputs.params, directions, loss_scale)
    return hvps, scale if multiple is None else scale * multiple.to(scale)


def _limit_products(step: PreparedStep, max_correction: float, steps: Tensors | None) -> None:
    """Apply max_correction to products that are not yet in `.grad`, by raising their scale."""
    params, grad_scale = step.inputs.params, step.scaler.grad_scale if step.scaler else None
    hvps = [None if g is None else h for g, h in zip(step.grads, step.hvps or (), strict=True)]
    common = step.inputs.common_coef(params)
    coefs = step.inputs.coefs(params) if common is None else [common] * len(params)
    steps = steps or step.inputs.displacements(params)
    sums = limit.measure(Ranks(params), params, coefs, steps, step.grads, hvps)
    cap = limit.limit_for(max_correction, sums, grad_scale, step.hvp_scale)
    step.hvp_scale = (1 if step.hvp_scale is None else step.hvp_scale.to(cap.factor)) / cap.factor
    step.hvps, step.limits = limit.without_nonfinite(hvps, cap), [cap]
