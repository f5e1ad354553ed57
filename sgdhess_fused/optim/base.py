"""The torch.optim protocol, for every rule."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from sgdhess_fused import devices
from sgdhess_fused.distributed import wrappers
from sgdhess_fused.optim import checkpoints, options
from sgdhess_fused.optim.checkpoint_names import by_name
from sgdhess_fused.optim.correction_inputs import InStep, RuleInputs
from sgdhess_fused.optim.corrector import Corrector, StepTerm
from sgdhess_fused.optim.hvp_source import HvpSource
from sgdhess_fused.torch_private.autograd import version
from sgdhess_fused.torch_private.optim import GradScalerSupport, disable_dynamo
from sgdhess_fused.update import backends, checks, cuda_graphs
from sgdhess_fused.update.displacement import displacements
from sgdhess_fused.update.fused_update import FusedUpdate
from sgdhess_fused.update.plan import DeviceInputs, Step
from sgdhess_fused.update.rule import GroupOptions, Rule
from sgdhess_fused.update.state import making_state


class HessianOptimizer(GradScalerSupport, torch.optim.Optimizer):
    """The base of SGDHess, NormalizedSGDHess, AdaptiveSGDHess and AdamHess.

    Each corrects its momentum with h = H·d, the Hessian times the last step, and needs only
    u = g + c·h, where c = correction × (weight of m)/(weight of g). Supply h in one of four ways::

        optimizer.correct(loss).backward(); optimizer.step()    exact; .grad holds u
        loss.backward(create_graph=True); optimizer.step()      exact; step() takes the product
        optimizer.step(hvps=[...])                              H·d for displacements(), as given
        lookahead=True and a plain backward()                   to first order, at no cost

    `max_norm`, `backend`, `skip_nonfinite`, `kahan` and `lookahead` hold for the whole optimizer.
    The other options can differ by group, and are checked again at each step.

    Args:
        params: tensors, (name, tensor) pairs, or dicts that define parameter groups.
        defaults: the subclass's options, for groups that do not set their own.

    Raises:
        ValueError: an option is out of range, or a parameter is listed twice or is not real.
        RuntimeError: the named backend cannot run, or the parameters are sparse or hidden shards.

    Example:
        >>> optimizer = AdamHess(torch.nn.Linear(2, 1).parameters())
        >>> isinstance(optimizer, HessianOptimizer)
        True
    """

    rule: ClassVar[Rule]

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        # These two live in the groups because torch.distributed.checkpoint saves nothing else.
        defaults = defaults | {"rule": self.rule.name, "format_version": checkpoints.FORMAT_VERSION}
        self.defaults = defaults
        self._read_groups([defaults])
        self._start(skips=0)
        super().__init__(params, defaults)

    def _start(self, skips: int) -> None:
        wrappers.check_new_optimizer()
        self._update = FusedUpdate(self.rule, skips)
        self._corrector = Corrector(measures_gradient_norm=self.rule.needs_gradient_norm)
        self._in_step: InStep = {}
        # The drop-in way spends the gradients' graph, so a step that then fails keeps its product.
        self._kept: tuple[list[Tensor | None], object, StepTerm] | None = None

    def _read_groups(self, groups: list[dict[str, Any]]) -> list[GroupOptions]:
        backends.check_name(groups[0]["backend"])
        read = []
        for group in groups:
            options.check_whole_optimizer(group, groups[0])
            options.refuse_lacking(
                group,
                self.defaults,
                type(self).__name__,
                decouples=self.rule.decouples_weight_decay,
            )
            read.append(self.rule.read_group(group))
            if group["lookahead"] and not read[-1].grad_coef:
                raise ValueError(
                    "lookahead=True needs the gradient to have some weight in the momentum: "
                    "set dampening, or NormalizedSGDHess's momentum, below 1."
                )
        return read

    def _params(self) -> list[Tensor]:
        return list(chain.from_iterable(group["params"] for group in self.param_groups))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, as in torch. It takes the options of the whole optimizer from the first.

        Args:
            param_group: its "params", and any options of its own.

        Raises:
            ValueError, RuntimeError: as the constructor does. The group is then not added.

        Example:
            >>> optimizer = SGDHess([torch.ones(1, requires_grad=True)])
            >>> optimizer.add_param_group({"params": [torch.ones(2)], "correction": 0.5})
            >>> [group["correction"] for group in optimizer.param_groups]
            [1.0, 0.5]
        """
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
        self._watch(self.param_groups[-1:])

    def _watch(self, groups: list[dict[str, Any]]) -> None:
        self._corrector.watch([p for g in groups if not g["lookahead"] for p in g["params"]])

    def _check_new_group(self, first: dict[str, Any]) -> None:
        group, name = self.param_groups[-1], checks.namer(self.param_groups)
        self._read_groups([first, group])
        options.number("lr", group["lr"])  # the one time that a device's lr is worth a wait
        wrappers.check_new_group(self, group["params"])
        start = len(self._params()) - len(group["params"])
        for index, param in enumerate(group["params"], start):
            if param.requires_grad or param.is_complex() or param.layout != torch.strided:
                checks.check_layout_and_dtype(param, name(index))
        if group["backend"] != "auto":
            for device in {p.device for p in group["params"] if p.requires_grad and not p.is_meta}:
                backends.choose(group["backend"], device)

    @property
    def backend(self) -> str:
        """The backend in use; several, joined by "+", if the parameters' devices differ in it.

        Example:
            >>> SGDHess([torch.ones(1, requires_grad=True)], backend="reference").backend
            'reference'
        """
        in_use = {param.device: None for param in self._params()}
        requested = self.param_groups[0]["backend"]
        return "+".join({backends.choose(requested, device): None for device in in_use})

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
            self.state,
            self._in_step,
            params,
            self._update.edits,
            is_planned,
        )

    def _notice_edits(self, params: list[Tensor]) -> bool:
        edits = self._update.edits
        is_planned = self._update.notice_edits(self.param_groups, params, self.state)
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
        self._kept = None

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

    def _step(self, hvps: Iterable[Tensor | None] | None) -> None:
        first = self.param_groups[0]
        if capturing := devices.is_capturing():
            cuda_graphs.check_capturable(self.param_groups, self.defaults)
        groups = self._read_groups(self.param_groups)
        inputs = self._correction_inputs(groups)
        params = inputs.params
        wrappers.check_step(params)
        grads = [param.grad for param in params]
        given = [None] * len(params) if hvps is None else checks.listed_hvps(hvps, len(params))
        has_graph = True in [grad.requires_grad for grad in grads if grad is not None]
        if has_graph:
            checks.check_operands(params, grads, given, checks.namer(self.param_groups))

        scaler = self._calling_scaler()
        may_be_state_init = self._may_be_state_init(groups)
        marks = has_graph and hvps is None and (self._update.edits, _marks(grads))
        kept = self._kept[2] if self._kept and self._kept[1] == marks else None
        term = kept or self._corrector.step_term(
            inputs,
            grads,
            has_graph=has_graph,
            given=hvps is not None,
            lookahead=bool(first["lookahead"]),
            may_be_state_init=may_be_state_init is not None,
            skip_nonfinite=bool(first["skip_nonfinite"]),
            scaler=scaler,
        )
        grad_scale, found_inf = scaler or (None, term.must_skip)
        self._kept = (grads, marks, term) if term.source is HvpSource.DROP_IN else None
        products = given if term.hvps is None else term.hvps
        # GradScaler has looked at .grad alone.
        has_unchecked_hvps = scaler is not None and any(h is not None for h in products)
        step = Step(
            self.rule,
            groups,
            grads,
            products,
            DeviceInputs(
                grad_scale, term.hvp_scale, found_inf, may_be_state_init, term.squared_norm
            ),
            options.max_norm(first),
            grad_is_corrected=term.source is HvpSource.CORRECTED_LOSS,
            lookahead=bool(first["lookahead"]),
            skip_nonfinite=bool(first["skip_nonfinite"]) or has_unchecked_hvps,
        )

        def end_step() -> None:
            """An interrupt makes this start again, so it must be harmless to repeat."""
            self._corrector.end_step()
            inputs.end_step()
            self._kept = None
            if capturing:
                self.param_groups[:] = [
                    cuda_graphs.CapturedGroup(group, self.defaults) for group in self.param_groups
                ]
            if has_graph:  # the graph holds the parameter, which holds the graph
                for param, grad in zip(params, grads, strict=True):
                    if grad is not None and grad.requires_grad:
                        param.grad = grad.detach()

        self._update.run(step, self.param_groups, params, self.state, inputs.is_planned, end_step)

    def _may_be_state_init(self, groups: list[GroupOptions]) -> Tensor | None:
        """To make a fresh optimizer's state, torch.distributed.checkpoint steps with lr = g = 0."""
        if any(self.state.values()):
            return None
        if any(group.lr for group in groups if not isinstance(group.lr, Tensor)):
            return None
        on_device = [group.lr for group in groups if isinstance(group.lr, Tensor)]
        zeros = [(lr == 0).reshape(()).to(on_device[0].device) for lr in on_device]
        return torch.stack(zeros).all() if zeros else torch.ones((), device="cpu")

    def release_graphs(self) -> None:
        """Declare that no CUDA graph captured so far will be replayed.

        After a step is captured, the optimizer refuses changes that the graph would not see: to an
        option other than an lr on the GPU, to the groups, or to the state. This allows them again.

        Example:
            >>> optimizer = SGDHess([torch.ones(1, requires_grad=True)])
            >>> optimizer.release_graphs()
            >>> optimizer.param_groups[0]["momentum"] = 0.5
        """
        self._update.captured.clear()
        self.param_groups[:] = map(dict, self.param_groups)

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
        steps = displacements(self.rule, self.state, params)
        return [
            torch.zeros_like(p.data if is_lazy(p) else p) if d is None else d.to(p.dtype)
            for p, d in zip(params, steps, strict=True)
        ]

    def stats(self) -> dict[str, Tensor]:
        """Device scalars of the last step that was not skipped; reading them is the only wait.

        `momentum_norm` (before the clip), `clip_factor`, `eta`, `alpha` (the weight of g in m) and
        `skips`. Groups after the first add `eta_1`, `alpha_1` and so on. Sharded parameters
        have a `momentum_norm` only if the step needed one.

        Example:
            >>> x = torch.ones(2, requires_grad=True)
            >>> optimizer = SGDHess([x], max_norm=2.5)
            >>> x.grad = torch.tensor([3.0, 4.0])
            >>> optimizer.step()
            >>> optimizer.stats()["clip_factor"].item()
            0.5
        """
        device = next((param.device for param in self._params()), torch.device("cpu"))
        return self._update.stats(len(self.param_groups), device, self.state)

    def state_dict(self) -> dict[str, Any]:
        """The options and the state, as in torch, and the count of skipped steps.

        Example:
            >>> sorted(SGDHess([torch.ones(1, requires_grad=True)]).state_dict())
            ['param_groups', 'skips', 'state']
        """

        def notice_edits(_: object) -> None:
            self._notice_edits(self._params())

        def add_skips(_: object, checkpoint: dict[str, Any]) -> None:
            checkpoint["skips"] = self._update.skips

        with (
            self.register_state_dict_pre_hook(notice_edits),
            self.register_state_dict_post_hook(add_skips, prepend=True),
        ):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this class, torch's SGD (AdamHess: AdamW) or the authors' class.

        As in torch, the checkpoint's options replace the optimizer's; `backend` alone stays. If
        both have parameter names, the state goes by name.

        Args:
            state_dict: what `state_dict()` returned. It is copied, not kept.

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
            checkpoint = by_name(checkpoint, self.param_groups)
            groups = checkpoints.read_groups(checkpoint, self.param_groups, self.rule)
            self._read_groups(groups)
            with making_state():
                loaded["state"] = checkpoints.read_state(
                    checkpoint, groups, self.param_groups, self.rule
                )
            loaded["skips"] = int(checkpoint.get("skips", 0))
            return {"state": {}, "param_groups": groups}

        def install(_: object) -> None:
            self.state.update(loaded["state"])
            self._start(loaded["skips"])
            self._notice_edits(self._params())

        with (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._notice_edits(self._params())
        return super().__getstate__() | {"skips": self._update.skips}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if hasattr(self, "_corrector"):
            self._corrector.end_step()
        self._start(state.pop("skips", 0))
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # torch has just added it; it is no option here
        self._watch(self.param_groups)
        self._notice_edits(self._params())


def _marks(grads: list[Tensor | None]) -> list[object]:
    """A value that stays equal for as long as the gradients are left alone."""
    return [grad is not None and (id(grad), version(grad)) for grad in grads]
