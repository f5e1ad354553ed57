"""The torch.optim protocol, for every rule."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from sgdhess_fused.distributed import wrappers as parallel
from sgdhess_fused.hessian.corrected_loss import corrected_loss
from sgdhess_fused.hessian.hidden_nodes import DropInAudit
from sgdhess_fused.optim import checkpoints as loading
from sgdhess_fused.optim import hvp_source as ways
from sgdhess_fused.optim import options
from sgdhess_fused.optim.corrector import Corrections, Term
from sgdhess_fused.torch_private.optim import UnscalesItself, profiled, uncompiled
from sgdhess_fused.update import backends, checks
from sgdhess_fused.update import cuda_graphs as capture
from sgdhess_fused.update.displacement import displacements
from sgdhess_fused.update.fused_update import Engine
from sgdhess_fused.update.plan import Group, Rule, Signal, Step
from sgdhess_fused.update.state import SCHEMAS, making_state


class HessianOptimizer(UnscalesItself, torch.optim.Optimizer):
    """The base of SGDHess, NormalizedSGDHess, AdaptiveSGDHess and AdamHess.

    All of them take these keywords:

    Args:
        correction: γ, the strength of the Hessian term. 0 turns it off.
        maximize: ascend the loss.
        backend: "auto", "native", "triton" or "reference".
        skip_nonfinite: skip a step whose gradient or Hessian term holds inf or NaN.
        kahan: carry the rounding error of 16-bit weights into the next step.
        lookahead: approximate H·d by letting the weights rest ahead of the iterate.
    """

    rule: ClassVar[Rule]

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        # These two live in the groups because torch.distributed.checkpoint saves nothing else.
        defaults = defaults | {
            "rule": self.rule.name.lower(),
            "format_version": loading.FORMAT_VERSION,
        }
        self._read_groups([defaults])
        self._start(skips=0)
        super().__init__(params, defaults)

    def _start(self, skips: int) -> None:
        parallel.check_new_optimizer()
        self._engine = Engine(SCHEMAS[self.rule], skips)
        self._corrections = Corrections()
        self._audit = DropInAudit()

    def _read_group(self, group: Mapping[str, Any]) -> Group:
        """Check one group's options and put them in the terms that all rules share."""
        raise NotImplementedError

    def _read_groups(self, groups: list[dict[str, Any]]) -> list[Group]:
        read = []
        for group in groups:
            options.check_whole_optimizer(group, groups[0])
            read.append(self._read_group(group))
            if group["lookahead"] and not read[-1].take:
                raise ValueError(
                    "lookahead=True needs the gradient to have some weight in the momentum: "
                    "set dampening, or NormalizedSGDHess's momentum, below 1."
                )
        return read

    def _params(self) -> list[Tensor]:
        return list(chain.from_iterable(group["params"] for group in self.param_groups))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._refuse_if_captured("a new parameter group")
        first = self.param_groups[0] if self.param_groups else self.defaults
        if isinstance(param_group, dict):
            for name in first.keys() & options.WHOLE_OPTIMIZER:
                param_group.setdefault(name, first[name])
            checks.refuse_duplicates_in(param_group)
        super().add_param_group(param_group)
        try:
            self._check_new_group(first)
        except (ValueError, RuntimeError):
            self.param_groups.pop()
            raise

    def _check_new_group(self, first: dict[str, Any]) -> None:
        group, name = self.param_groups[-1], checks.namer(self.param_groups)
        options.refuse_options_of_other_rules(group, self.defaults, type(self).__name__)
        self._read_groups([first, group])
        options.number("lr", group["lr"])  # the one time that a device's lr is worth a wait
        parallel.check_new_group(self, group["params"])
        start = len(self._params()) - len(group["params"])
        for index, param in enumerate(group["params"], start):
            if param.requires_grad or param.is_complex() or param.layout != torch.strided:
                checks.check_kind(param, name(index))
        if group["backend"] != "auto":
            for device in {p.device for p in group["params"] if p.requires_grad and not p.is_meta}:
                backends.choose(group["backend"], device)

    @property
    def backend(self) -> str:
        """The backend in use; several, joined by "+", if the parameters' devices differ in it."""
        devices = {param.device: None for param in self._params()}
        requested = self.param_groups[0]["backend"]
        return "+".join({backends.choose(requested, device): None for device in devices})

    @uncompiled
    def correct(self, loss: Tensor, weight: float = 1.0) -> Tensor:
        """Return `loss` with the same value, such that its gradient carries the Hessian term.

        Use `optimizer.correct(loss).backward()` in place of `loss.backward()`. `weight` multiplies
        this call's term: correcting one micro-batch in four with weight=4 keeps it unbiased.
        """
        checks.check_loss(loss)
        weight, groups = self._read_for_correct(weight)
        if not (torch.is_grad_enabled() and loss.requires_grad):
            return loss
        params = self._params()
        term = self._new_term(params, weight, groups)
        with profiled("correct"):
            corrected = corrected_loss(loss, params, term)
        self._corrections.outstanding.add(term.number)
        return corrected

    def _read_for_correct(self, weight: float) -> tuple[float, list[Group]]:
        weight = options.number("weight", weight)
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
        return weight, groups

    def _new_term(self, params: list[Tensor], weight: float, groups: list[Group]) -> Term:
        corrections = self._corrections
        parallel.check_correct(params)
        if corrections.keys and all(param.grad is None for param in params):
            corrections.forget_arrivals()  # model.zero_grad() threw them away
        members = [group["params"] for group in self.param_groups]
        return Term(corrections, self.rule, groups, members, self.state, weight)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._corrections.forget()

    @uncompiled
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

    def _step(self, hvps: Iterable[Tensor | None] | None) -> None:
        first, params = self.param_groups[0], self._params()
        parallel.check_step(params)
        if capturing := capture.is_capturing():
            capture.check_capturable(self.param_groups, self.defaults)
        if "max_norm" in first and "max_norm" not in self.defaults:
            options.refuse_options_of_other_rules(first, self.defaults, type(self).__name__)
        grads = [param.grad for param in params]
        step = Step(
            self.rule,
            self._read_groups(self.param_groups),
            grads,
            [None] * len(params) if hvps is None else checks.listed_hvps(hvps, len(params)),
            options.max_norm(first),
            lookahead=bool(first["lookahead"]),
            skip_nonfinite=bool(first["skip_nonfinite"]),
        )
        named = zip((Signal.GRAD_SCALE, Signal.FOUND_INF), self._scaler_signals(), strict=True)
        signals = {signal: value for signal, value in named if value is not None}
        self._allow_blank_step(step, signals)

        has_graph = True in [grad.requires_grad for grad in grads if grad is not None]
        if has_graph:
            checks.check_operands(params, grads, step.hvps, checks.namer(self.param_groups))
        given = hvps is not None
        ways.supply(
            step,
            signals,
            params,
            self.state,
            self._corrections,
            self._audit,
            given=given,
            has_graph=has_graph,
        )
        self._engine.run(step, signals, self.param_groups, params, self.state)

        self._corrections.end_step(self.rule, step.groups)
        if capturing:
            self.param_groups[:] = [
                capture.CapturedGroup(g, self.defaults) for g in self.param_groups
            ]
        if has_graph:  # the graph holds the parameter, which holds the graph
            for param, grad in zip(params, grads, strict=True):
                if grad is not None and grad.requires_grad:
                    param.grad = grad.detach()

    def release_graphs(self) -> None:
        """Declare that no CUDA graph captured so far will be replayed, which frees the options."""
        self._engine.captured.clear()
        self.param_groups[:] = map(dict, self.param_groups)

    def _refuse_if_captured(self, action: str) -> None:
        if self._engine.captured:
            raise RuntimeError(f"A captured CUDA graph would not see {action}. {capture.RELEASE}")

    def _allow_blank_step(self, step: Step, signals: dict[Signal, Tensor]) -> None:
        """To make a fresh optimizer's state, torch.distributed.checkpoint steps with lr = g = 0."""
        if any(self.state.values()):
            return
        on_device = [group.lr for group in step.groups if isinstance(group.lr, Tensor)]
        if not any(group.lr for group in step.groups if not isinstance(group.lr, Tensor)):
            step.may_be_blank = True
            zeros = [(lr == 0).reshape(()).to(on_device[0].device) for lr in on_device]
            signals[Signal.MAY_BE_BLANK] = (
                torch.stack(zeros).all() if zeros else torch.ones((), device="cpu")
            )

    @torch.no_grad()
    def displacements(self) -> list[Tensor]:
        """The last step d, a new tensor like each parameter, in group order; at first zeros."""
        params = self._params()
        steps = displacements(SCHEMAS[self.rule], self.state, params)
        return [
            torch.zeros_like(p.data if is_lazy(p) else p) if d is None else d.to(p.dtype)
            for p, d in zip(params, steps, strict=True)
        ]

    def stats(self) -> dict[str, Tensor]:
        """Device scalars of the last step that was not skipped; reading them is the only wait.

        `momentum_norm` (before the clip), `clip_factor`, `eta`, `alpha` (the weight of g in m) and
        `skips`. Groups after the first add `eta_1`, `alpha_1` and so on. Sharded parameters
        have a `momentum_norm` only if the step needed one.
        """
        return self._engine.stats(len(self.param_groups), self._params()[0].device)

    def state_dict(self) -> dict[str, Any]:
        def add_skips(_: object, checkpoint: dict[str, Any]) -> None:
            checkpoint["skips"] = self._engine.skips

        with self.register_state_dict_post_hook(add_skips, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this class, torch's SGD (AdamHess: AdamW) or the authors' class.

        As in torch, the checkpoint's options replace the optimizer's; `backend` alone stays.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"Expected the result of state_dict(), not a {type(state_dict).__name__}."
            )
        self._refuse_if_captured("the loaded state")
        loaded: dict[str, Any] = {}

        # As the innermost hooks, these follow the user's pre-hooks and precede their post-hooks.
        def read(_: object, checkpoint: dict[str, Any]) -> dict[str, Any]:
            groups = loading.read_groups(checkpoint, self.param_groups, self.rule)
            self._read_groups(groups)
            with making_state():
                loaded["state"] = loading.read_state(
                    checkpoint, groups, self.param_groups, self.rule
                )
            loaded["skips"] = int(checkpoint.get("skips", 0))
            return {"state": {}, "param_groups": groups}

        def install(_: object) -> None:
            self.state.update(loaded["state"])
            self._start(loaded["skips"])

        with (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"skips": self._engine.skips}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if hasattr(self, "_corrections"):
            self._corrections.steps += 1  # makes any corrected loss in flight stale
        self._start(state.pop("skips", 0))
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # torch has just added it; it is no option here
