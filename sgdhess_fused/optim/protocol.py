"""The torch.optim protocol, as the four rules and HessianCorrected share it."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from sgdhess_fused.distributed import wrappers
from sgdhess_fused.distributed.fsdp import drop_gathered_copies
from sgdhess_fused.optim import checkpoints, options
from sgdhess_fused.optim.checkpoint_names import by_name
from sgdhess_fused.optim.correction_inputs import InStep, RuleInputs
from sgdhess_fused.optim.corrector import Corrector, StepTerm
from sgdhess_fused.optim.hvp_source import HvpSource
from sgdhess_fused.torch_private.autograd import version
from sgdhess_fused.torch_private.optim import GradScalerSupport, Scaler, disable_dynamo
from sgdhess_fused.update import atomic, backends, checks, cuda_graphs, lookahead
from sgdhess_fused.update.displacement import displacements
from sgdhess_fused.update.fused_update import FusedUpdate
from sgdhess_fused.update.rule import GroupOptions, ParamState, Rule

Groups = list[dict[str, Any]]
Grads = list[Tensor | None]
PROGRESS = ("skips", "dropped_terms", "is_in_eval_mode")


class CorrectedOptimizer(GradScalerSupport, torch.optim.Optimizer):
    """An optimizer whose `rule` and state give it d and c. A subclass takes the step."""

    rule: Rule

    def _read_groups(self, groups: Groups) -> list[GroupOptions]:
        """Check the groups' options, and put them in the terms that all rules share."""
        raise NotImplementedError

    def _step(self, hvps: Iterable[Tensor | None] | None) -> None:
        raise NotImplementedError

    def _load(self, checkpoint: dict[str, Any]) -> tuple[Groups, dict[Tensor, ParamState]]:
        """The groups and the rule's state to install. If it raises, nothing has changed."""
        raise NotImplementedError

    def _pack(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """What torch's state_dict made, as it is to be saved."""
        return checkpoint

    def _rule_state(self) -> dict[Tensor, ParamState]:
        """The state that `rule` describes."""
        return self.state

    def _rule_groups(self, groups: Groups) -> Groups:
        """The groups as the fused update reads them."""
        return groups

    def _start(self, progress: Mapping[str, Any]) -> None:
        """`progress` is what `_progress` returned, or empty."""
        wrappers.check_new_optimizer()
        self._update = FusedUpdate(self.rule, int(progress.get("skips", 0)))
        self._corrector = Corrector(
            measures_gradient_norm=self.rule.needs_gradient_norm,
            dropped=int(progress.get("dropped_terms", 0)),
        )
        self._is_in_eval_mode = bool(progress.get("is_in_eval_mode"))
        self._in_step: InStep = {}
        # The drop-in way spends the gradients' graph, so a step that then fails keeps its product.
        self._kept: tuple[Grads, object, StepTerm] | None = None
        # A trainer's limit for the present gradients, and where it wants their norm.
        self._deferred_clip: tuple[float, Tensor] | None = None

    def _counts(self) -> dict[str, int]:
        dropped = self._corrector.limit_stats.dropped
        return {"skips": self._update.skips} | ({"dropped_terms": dropped} if dropped else {})

    def _progress(self) -> dict[str, Any]:
        """All that must be kept and is in neither the groups nor the state."""
        self._notice_edits(self._params())
        return self._counts() | {"is_in_eval_mode": self._is_in_eval_mode}

    def _steps_taken(self) -> int:
        """By the first parameter that has been stepped. It waits for the device."""
        entries = (self._rule_state().get(param, {}) for param in self._params())
        return next((int(entry["step"]) for entry in entries if "step" in entry), 0)

    def _params(self) -> list[Tensor]:
        return list(chain.from_iterable(group["params"] for group in self.param_groups))

    def _device(self) -> torch.device:
        return next((param.device for param in self._params()), torch.device("cpu"))

    @property
    def _looks_ahead(self) -> bool:
        return bool(self.param_groups[0]["lookahead"])

    def _watch(self, groups: Groups) -> None:
        self._corrector.watch([p for g in groups if not g["lookahead"] for p in g["params"]])

    def _check_new_params(self, groups: Groups, first: int, backend: str) -> None:
        """Those of `groups`, from group number `first` on."""
        name, start = checks.namer(groups), sum(len(group["params"]) for group in groups[:first])
        params = [param for group in groups[first:] for param in group["params"]]
        wrappers.check_new_group(self, params)
        for index, param in enumerate(params, start):
            if param.requires_grad or param.is_complex() or param.layout != torch.strided:
                checks.check_layout_and_dtype(param, name(index))
        if backend != "auto":
            for device in {p.device for p in params if p.requires_grad and not p.is_meta}:
                backends.choose(backend, device)

    @property
    def _backend_option(self) -> str:
        return self._rule_groups(self.param_groups[:1])[0]["backend"]

    @property
    def backend(self) -> str:
        """The backend in use; several, joined by "+", if the parameters' devices differ in it.

        Example:
            >>> SGDHess([torch.ones(1, requires_grad=True)], backend="reference").backend
            'reference'
        """
        in_use = {param.device: None for param in self._params()}
        return "+".join({backends.choose(self._backend_option, device): None for device in in_use})

    @disable_dynamo
    def correct(self, loss: Tensor, weight: float = 1.0) -> Tensor:
        """Return `loss` with the same value, such that its gradient is g + weight·c·H·d.

        Use `optimizer.correct(loss).backward()` in place of `loss.backward()`. Under no_grad it
        returns `loss` itself.

        Args:
            loss: a tensor of one element.
            weight: multiplies this call's term. Correcting one micro-batch in four with weight=4
                keeps it unbiased.

        Raises:
            ValueError: `loss` is not a scalar, or `weight` is negative or not finite.
            RuntimeError: the exact term cannot be had for this loss or these options. The message
                names the cause and the remedy.

        Example:
            >>> x = torch.ones(1, requires_grad=True)
            >>> optimizer = SGDHess([x], lr=0.25, momentum=0.5)
            >>> for _ in range(2):
            ...     optimizer.zero_grad()
            ...     optimizer.correct(x.square().sum() / 2).backward()
            ...     optimizer.step()
            >>> x.grad  # g = 0.75, c = 0.5, H = 1 and d = −0.25
            tensor([0.6250])
        """
        return self._corrector.correct(loss, weight, self._inputs_to_correct())

    def _correction_inputs(self, groups: list[GroupOptions]) -> RuleInputs:
        params = self._params()
        is_planned = self._notice_edits(params)
        return RuleInputs(
            self.rule,
            self.param_groups,
            groups,
            self._rule_state(),
            self._in_step,
            params,
            self._update.edits,
            is_planned,
            self._backend_option,
        )

    def _notice_edits(self, params: list[Tensor]) -> bool:
        edits, groups = self._update.edits, self._rule_groups(self.param_groups)
        is_planned = self._update.notice_edits(groups, params, self._rule_state())
        if self._update.edits != edits:
            self._in_step.clear()
        return is_planned

    def _inputs_to_correct(self) -> RuleInputs:
        groups = self._read_groups(self.param_groups)
        if any(group.nesterov for group in groups):
            raise RuntimeError(
                "correct() cannot serve nesterov=True, which needs the gradient without the "
                "Hessian term. Use nesterov=False, or on one rank loss.backward(create_graph=True)."
            )
        if self.param_groups[0]["lookahead"]:
            raise RuntimeError(
                "Both correct() and lookahead=True supply the Hessian term. Keep one: "
                "lookahead=True needs only a plain loss.backward()."
            )
        return self._correction_inputs(groups)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, and forget the calls of `correct()` since the last step.

        Args:
            set_to_none: False fills the gradients with zeros instead.

        Example:
            >>> x = torch.ones(1, requires_grad=True)
            >>> optimizer = SGDHess([x])
            >>> dropped = optimizer.correct(x.square().sum())
            >>> optimizer.zero_grad()  # step() would refuse without this
            >>> optimizer.step()
        """
        super().zero_grad(set_to_none)
        self._corrector.zero_grad()
        self._kept = self._deferred_clip = None

    @disable_dynamo
    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        hvps: Iterable[Tensor | None] | None = None,
    ) -> Any:
        """Take a step, and return what `closure` returned.

        Args:
            closure: computes the loss and its gradients.
            hvps: H·d for `displacements()`, in that order, with no loss scale; None for zero.

        Raises:
            RuntimeError: the step needs h and got none, got it in two ways, or cannot have it
                exactly. `NonfiniteTermError` if the h that the package computed is not finite.
            ValueError, TypeError: an option, a gradient or `hvps` does not fit. Like the others,
                it comes before any weight or state changes.

        Example:
            >>> x = torch.ones(1, requires_grad=True)
            >>> optimizer = SGDHess([x], lr=0.25, momentum=0.5)
            >>> for _ in range(2):
            ...     x.grad = x.detach().clone()  # of x²/2, whose Hessian is 1
            ...     optimizer.step(hvps=optimizer.displacements())
            >>> x.item()
            0.46875
        """
        try:
            loss = None
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            with torch.no_grad():
                self._step(hvps)
        except BaseException:
            self._forget_scaler()
            raise
        return loss

    def _step_term(
        self,
        inputs: RuleInputs,
        hvps: Iterable[Tensor | None] | None,
        scaler: Scaler | None,
        *,
        may_be_state_init: bool,
        skip_nonfinite: bool = False,
    ) -> tuple[Grads, StepTerm]:
        """The gradients and the Hessian term for a step, or an error that says why not."""
        if self._is_in_eval_mode and not may_be_state_init:
            raise RuntimeError(
                "The optimizer is in eval mode, so these gradients are from the iterate and not "
                "from the point ahead. Call optimizer.train() before the forward pass."
            )
        params = inputs.params
        wrappers.check_step(params)
        grads = [param.grad for param in params]
        given = None if hvps is None else checks.listed_hvps(hvps, len(params))
        has_graph = True in [grad.requires_grad for grad in grads if grad is not None]
        if has_graph or (given and not self._checks_operands_later(inputs)):
            products = given or [None] * len(params)
            checks.check_operands(params, grads, products, checks.namer(self.param_groups))

        marks = has_graph and hvps is None and (self._update.edits, _marks(grads))
        kept = self._kept[2] if self._kept and self._kept[1] == marks else None
        term = kept or self._corrector.step_term(
            inputs,
            grads,
            has_graph=has_graph,
            given=given,
            lookahead=self._looks_ahead,
            skip_nonfinite=skip_nonfinite,
            scaler=scaler,
        )
        self._kept = (grads, marks, term) if term.source is HvpSource.DROP_IN else None
        return grads, term._replace(has_graph=has_graph)

    def _checks_operands_later(self, inputs: RuleInputs) -> bool:
        """Whether given products are first read by the fused update, which has a faster check."""
        return False

    def _end_step(self, inputs: RuleInputs, term: StepTerm) -> None:
        """An interrupt may make this start again, so it must be harmless to repeat."""
        self._corrector.end_step()
        inputs.end_step()
        self._kept = self._deferred_clip = None
        if term.has_graph:  # the graph holds the parameter, which holds the graph
            for param in inputs.params:
                if param.grad is not None and param.grad.requires_grad:
                    param.grad = param.grad.detach()

    @disable_dynamo
    def eval(self) -> None:
        """Under look-ahead, move the weights to the iterate, to evaluate or save them.

        Otherwise, or if they are there already, it does nothing. Call it on every rank.

        Example:
            >>> x = torch.ones(1, requires_grad=True)
            >>> optimizer = SGDHess([x], lr=0.25, momentum=0.5, lookahead=True)
            >>> x.grad = torch.ones(1)
            >>> optimizer.step()  # d = −0.25 and c = 0.5
            >>> x.item(), optimizer.eval(), x.item()
            (0.625, None, 0.75)
        """
        if self._looks_ahead and not self._is_in_eval_mode:
            self._move(to_iterate=True)

    @disable_dynamo
    def train(self) -> None:
        """Undo `eval()`. A look-ahead step needs it first; a new optimizer is in this mode.

        Example:
            >>> x = torch.ones(1, requires_grad=True)
            >>> optimizer = SGDHess([x], lr=0.25, momentum=0.5, lookahead=True)
            >>> x.grad = torch.ones(1)
            >>> optimizer.step()
            >>> optimizer.eval(), optimizer.train(), x.item()
            (None, None, 0.625)
        """
        if self._is_in_eval_mode:
            self._move(to_iterate=False)

    def _move(self, *, to_iterate: bool) -> None:
        params = self._params()
        self._notice_edits(params)
        drop_gathered_copies(params)
        with atomic.signals_held():
            lookahead.add_offsets(self.rule, self._rule_state(), params, -1 if to_iterate else 1)
            self._is_in_eval_mode = to_iterate

    @disable_dynamo
    def set_lookahead(self, on: bool) -> None:
        """Change between look-ahead and the exact term. The iterate and d stay as they are.

        Call it between steps, with the weights loaded. A change ends in train mode.

        Args:
            on: the new value of `lookahead`.

        Raises:
            ValueError: the rule or `max_correction` does not allow look-ahead.
            RuntimeError: a captured CUDA graph would not see the change.

        Example:
            >>> x = torch.ones(1, requires_grad=True)
            >>> optimizer = SGDHess([x], lr=0.25, momentum=0.5, lookahead=True)
            >>> x.grad = torch.ones(1)
            >>> optimizer.step()
            >>> optimizer.set_lookahead(False)
            >>> x.item(), optimizer.displacements()
            (0.75, [tensor([-0.2500])])
        """
        if (on := options.flag("lookahead", on)) == self._looks_ahead:
            return
        groups = self.param_groups
        read = self._read_groups([group | {"lookahead": on} for group in groups])
        self._refuse_if_captured("the change of lookahead")
        with atomic.signals_held():
            if not self._is_in_eval_mode:
                self._move(to_iterate=True)
            for group, each in zip(groups, read, strict=True):
                coef = float(self.rule.correction_coef(each, {})) if on else 0.0
                lookahead.set_offsets(self.rule, self._rule_state(), group["params"], coef)
                group["lookahead"] = on
            self._watch(groups)
            self._move(to_iterate=False)

    def _refuse_if_captured(self, action: str) -> None:
        if self._update.captured:
            raise RuntimeError(
                f"A captured CUDA graph would not see {action}. {cuda_graphs.RELEASE}"
            )

    @torch.no_grad()
    def displacements(self) -> list[Tensor]:
        """The last step d, a new tensor like each parameter, in group order; at first zeros.

        Raises:
            ValueError: a parameter's data was replaced by some that its state does not fit.

        Example:
            >>> x = torch.ones(2, requires_grad=True)
            >>> optimizer = SGDHess([x], lr=0.25)
            >>> x.grad = torch.tensor([1.0, 2.0])
            >>> optimizer.step()
            >>> optimizer.displacements()
            [tensor([-0.2500, -0.5000])]
        """
        params = self._params()
        self._notice_edits(params)
        steps = displacements(self.rule, self._rule_state(), params, self._backend_option)
        return [
            torch.zeros_like(p.data if is_lazy(p) else p) if d is None else d.to(p.dtype)
            for p, d in zip(params, steps, strict=True)
        ]

    def stats(self) -> dict[str, Tensor]:
        """Device scalars to log. Each subclass lists its own."""
        raise NotImplementedError

    def _limit_stats(self) -> dict[str, Tensor]:
        is_set = self.param_groups[0].get("max_correction") is not None
        return self._corrector.limit_stats.stats(self._device()) if is_set else {}

    def state_dict(self) -> dict[str, Any]:
        """The options and the state, as in torch, with the mode and the count of skipped steps.

        Example:
            >>> sorted(SGDHess([torch.ones(1, requires_grad=True)]).state_dict())
            ['param_groups', 'skips', 'state']
        """

        def notice_edits(_: object) -> None:
            self._notice_edits(self._params())

        def complete(_: object, checkpoint: dict[str, Any]) -> dict[str, Any]:
            checkpoint = self._pack(checkpoint) | self._counts()
            if self._is_in_eval_mode:
                checkpoints.mark_eval_mode(checkpoint["param_groups"])
            return checkpoint

        with (
            self.register_state_dict_pre_hook(notice_edits),
            self.register_state_dict_post_hook(complete, prepend=True),
        ):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this class, or of the optimizer that it corrects.

        That is torch's SGD or the authors' class, for AdamHess AdamW, and for HessianCorrected the
        one that it wraps. As in torch, the checkpoint's options replace the optimizer's; `backend`,
        `state_dtype` and those that it lacks stay, and a change of `lookahead` warns. If both have
        parameter names, the state goes by name. The weights are not touched: load those that were
        saved with it.

        Args:
            state_dict: what `state_dict()` returned.

        Raises:
            ValueError: it is of another model, grouping or rule, or of a newer format.
            TypeError: it is not a mapping.
            RuntimeError: a captured CUDA graph would not see the loaded state.

        Example:
            >>> params = [torch.ones(1, requires_grad=True)]
            >>> optimizer = AdamHess(params)
            >>> optimizer.load_state_dict(torch.optim.AdamW(params, lr=0.5).state_dict())
            >>> optimizer.param_groups[0]["lr"]
            0.5
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"Expected the result of state_dict(), not a {type(state_dict).__name__}."
            )
        self._refuse_if_captured("the loaded state")
        self._notice_edits(self._params())  # state_dict() shares its tensors with the state
        loaded: dict[str, Any] = {}

        # As the innermost hooks, these follow the user's pre-hooks and precede their post-hooks.
        def read(_: object, checkpoint: dict[str, Any]) -> dict[str, Any]:
            checkpoints.check_keys(checkpoint)
            checkpoint, is_in_eval_mode = checkpoints.without_mode(checkpoint)
            checkpoint = by_name(checkpoint, self.param_groups)
            loaded["progress"] = checkpoint | {"is_in_eval_mode": is_in_eval_mode}
            groups, loaded["state"] = self._load(checkpoint)
            return {"state": {}, "param_groups": groups}

        def install(_: object) -> None:
            self._rule_state().clear()
            self._rule_state().update(loaded["state"])
            self._restart(loaded["progress"])

        looked_ahead = self._looks_ahead
        with (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)
        if self._looks_ahead != looked_ahead:
            warnings.warn(
                f"The checkpoint's lookahead={not looked_ahead} has replaced the optimizer's. To "
                f"change back, load the weights and call optimizer.set_lookahead({looked_ahead}).",
                stacklevel=2,
            )

    def _restart(self, progress: Mapping[str, Any]) -> None:
        if hasattr(self, "_corrector"):
            self._corrector.end_step()
        self._start(progress)
        self._watch(self.param_groups)
        self._notice_edits(self._params())

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        progress = {name: state.pop(name) for name in PROGRESS if name in state}
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # torch has just added it; it is no option here
        for group in (self.defaults, *self.param_groups):
            group["format_version"] = checkpoints.FORMAT_VERSION
        self._restart(progress)


def _marks(grads: Grads) -> list[object]:
    """A value that stays equal for as long as the gradients are left alone."""
    return [grad is not None and (id(grad), version(grad)) for grad in grads]
