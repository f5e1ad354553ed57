"""HessianCorrected, which adds the Hessian correction to any optimizer that has momentum."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sgdhess_fused.optim import corrected_checks, options
from sgdhess_fused.optim.checkpoint_format import UNFILLED, VERSION, WRAPPER_RULE, Group
from sgdhess_fused.optim.core import State
from sgdhess_fused.optim.corrected_saving import UPDATE_OPTIONS, _WrapperSavingMethods
from sgdhess_fused.optim.corrected_step import WrappedSteps, corrected_gradients
from sgdhess_fused.optim.corrected_views import JoinedGroups, JoinedState, divide
from sgdhess_fused.optim.corrector import PreparedStep, RuleInputs
from sgdhess_fused.optim.sgd import MomentumRule
from sgdhess_fused.torch_private.optim import Scaler
from sgdhess_fused.update import atomic, backends, checks
from sgdhess_fused.update.rule import (
    EXTRAPOLATION_SCALARS,
    GroupOptions,
    RuleKernel,
    TorchCheckpoint,
)
from sgdhess_fused.update.tracked_update import TrackedUpdate

# Every group has these keys. `state_dict()` fills in those that are None.
_MARKS: Group = dict(UNFILLED, rule=WRAPPER_RULE, format_version=VERSION, wrapped_optimizer=None)
# The wrapped optimizers hold the first two, and `defaults` has what older pickles kept in the last.
_NOT_STORED = ("state", "param_groups", "_options")
_OLD_NAMES = {"_ours": "own_state", "_requested_backend": "backend"}  # in pickles before format 4
_GROUP_OPTIONS = ("correction", *options.EXTRAPOLATION)  # the wrapper's, which a group may set
_WRAPPED_TWICE = (
    "An optimizer is inside another HessianCorrected already. Go on with that wrapper, or wrap new "
    "optimizers and load its state_dict()."
)
# The wrapper that each optimizer is in, by the optimizer's id.
_wrappers: "weakref.WeakValueDictionary[int, HessianCorrected]" = weakref.WeakValueDictionary()


class DisplacementRule(MomentumRule):
    """The layout of the wrapper's state, which holds the last step d in place of a momentum."""

    kernel = RuleKernel.SGD
    torch_checkpoint = TorchCheckpoint("", "", frozenset())
    momentum_key = "displacement"
    starts_from_gradient = False
    offers_extrapolation = True
    param_scalars = (*MomentumRule.param_scalars, *EXTRAPOLATION_SCALARS)

    def read_group(self, group: Mapping[str, Any]) -> GroupOptions:
        beta = corrected_checks.momentum_of(group)
        correction = options.number("correction", group["correction"])
        extrapolation = options.extrapolation_options(group)
        has_rate = isinstance(group.get("lr"), Real | Tensor)
        if extrapolation["extrapolation"] and not has_rate:
            raise ValueError(
                "extrapolation follows the learning rate, but a group of a wrapped optimizer has "
                f"lr={group.get('lr')!r}. Give it a number, or set extrapolation=0 for that group."
            )
        lr = options.learning_rate(group) if has_rate else 0.0
        return GroupOptions(lr, beta, 1 - beta, 0, correction, sign=1, **extrapolation)


class HessianCorrected(_WrapperSavingMethods):
    """Adds the Hessian correction to optimizers that have momentum, without changing their rules.

    Let g be the gradient, d the whole change of the weights in the last step (without the
    look-ahead offset), and h = H·d over the parameters of all the optimizers. In place of g, each
    optimizer receives::

        u = g + γ·β/(1−β)·h       β is the group's betas[0], or else its momentum

    Call the wrapper's `step()` in place of the optimizers'. Its `param_groups` are theirs, in
    order, and a group may set its own `correction` and extrapolation. An ordinary training loop
    needs `lookahead=True`. Without it, call `optimizer.correct(loss).backward()`, or use another
    mode that `HessianOptimizer` lists. The wrapper stores d, and holds a copy of each optimizer's
    weights while that optimizer steps.

    Args:
        optimizers: instances of torch.optim.Optimizer that have no parameter in common.
        correction: γ, the strength of the Hessian correction. 0 turns it off.
        lookahead, max_correction: as in `HessianOptimizer`.
        extrapolation, extrapolation_beta, extrapolation_start: as in `AdamHess`. The trend averages
            the whole steps of the wrapped optimizers, and the push is not part of d.
        backend: the backend of the wrapper's own passes over the weights.
        state_dtype: the dtype of the wrapper's own d and trend, as in `HessianOptimizer`.

    Raises:
        ValueError: an option is out of range, a parameter is in two optimizers, or an optimizer
            has no momentum, needs a closure, moves the weights outside its step, is in another
            wrapper, or has state that does not fit or that comes from another wrapper.
        RuntimeError: as for `HessianOptimizer`.

    Example:
        >>> layer = torch.nn.Linear(4, 4)
        >>> muon, adamw = torch.optim.Muon([layer.weight]), torch.optim.AdamW([layer.bias])
        >>> optimizer = HessianCorrected(muon, adamw, lookahead=True)
        >>> layer(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.eval()  # before evaluating or exporting the weights
    """

    rule = DisplacementRule()
    _update: TrackedUpdate
    _groups: JoinedGroups
    _first: Group
    _state: JoinedState
    _removers: list[Callable[[], object]]  # Each removes a hook from one of the optimizers.

    def __init__(
        self,
        *optimizers: Optimizer,
        correction: float = 0.1,
        lookahead: bool = False,
        max_correction: float | None = 0.25,
        extrapolation: float = 0.0,
        extrapolation_beta: float = 0.99,
        extrapolation_start: int = 500,
        backend: str = "auto",
        state_dtype: torch.dtype | str | None = None,
    ) -> None:
        corrected_checks.check_wrappable(optimizers)
        earlier = _unused_wrappers(optimizers)
        backends.check_name(backend := options.plain(backend))
        self._set_state_dtype(state_dtype := options.state_dtype_name(state_dtype))
        marks = _MARKS | {"eval_mode": False}
        ours = marks | dict(
            correction=correction,
            lookahead=lookahead,
            max_correction=max_correction,
            extrapolation=extrapolation,
            extrapolation_beta=extrapolation_beta,
            extrapolation_start=extrapolation_start,
        )
        groups = [group for each in optimizers for group in each.param_groups]
        # A group that was in another wrapper holds that wrapper's options, not the user's.
        completed = [g | ours if g.get("rule") == WRAPPER_RULE else ours | g for g in groups]
        self._read_groups([ours | {"lr": 0.0}, *completed])
        self._check_params(completed, backend)
        for each in optimizers:
            corrected_checks.check_own_state(each)
        for wrapper in earlier:
            wrapper._release()
        for group, new in zip(groups, completed, strict=True):
            group.update(_with_plain_values(new) | marks)
        # Schedulers assume that every group has the options in `defaults`.
        first, *others = (each.defaults for each in optimizers)
        common = {k: v for k, v in first.items() if all(k in other for other in others)}
        defaults, state = _with_plain_values(common | ours), self._with_zero_steps({}, optimizers)
        own = dict(backend=backend, state_dtype=state_dtype, own_state=state)
        self.__setstate__(dict(optimizers=optimizers, defaults=defaults, **own))

    def _set_state_dtype(self, name: str | None) -> None:
        self._state_dtype = name
        self.rule = DisplacementRule(None if name is None else getattr(torch, name))

    @property  # type: ignore[override]
    def param_groups(self) -> list[Group]:
        """The parameter groups of the wrapped optimizers, in order. Changes reach them."""
        if not self._groups.is_current():
            self._groups = JoinedGroups(self.optimizers)
        if self._groups.catch_up() and self._groups:
            self._complete([group for group in self._groups if group.get("rule") != WRAPPER_RULE])
            self._state.owners = None
            self._watch()
        return self._groups

    @param_groups.setter
    def param_groups(self, groups: Iterable[Group]) -> None:
        if groups is not self.param_groups:
            parts = divide(groups := list(groups), self.optimizers)
            self._complete(groups)
            for optimizer, part in zip(self.optimizers, parts, strict=True):
                optimizer.param_groups = part

    def _complete(self, groups: list[Group]) -> None:
        """Give new groups the wrapper's marks, and those of its options that they lack."""
        # The options of the whole optimizer come from the first group, even if that has left.
        self._first = next((g for g in self._groups if g.get("rule") == WRAPPER_RULE), self._first)
        ours = {name: self._first.get(name) for name in options.MODE_OPTIONS}
        ours |= {name: self.defaults[name] for name in _GROUP_OPTIONS if name in self.defaults}
        for group in groups:
            group.update(_with_plain_values(ours | group) | _MARKS, eval_mode=self._is_in_eval_mode)

    @property  # type: ignore[override]
    def state(self) -> JoinedState:
        """Each parameter's state in its optimizer, with the wrapper's under "corrected_" keys."""
        if not self._state.is_current(self._own_state):
            self._state = JoinedState(self.optimizers, self._own_state)
        return self._state

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        if state is not self.state:
            self._replace_state(dict(state.items()))  # `self` may be a proxy; see proxies.py

    def _replace_state(self, entries: dict[Any, Any]) -> None:
        self._own_state = {}
        for each in self.optimizers:  # a key that is in no group stays with its optimizer
            each.state = defaultdict(dict, {key: {} for key in each.state if key in entries})
        self.state.update(entries)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "defaults":  # they must go on holding the wrapper's own options
            value.update({k: v for k, v in self.defaults.items() if k not in value})
        super().__setattr__(name, value)

    def _start(self, progress: Mapping[str, Any]) -> None:
        super()._start(progress)
        self._update, self._skips = TrackedUpdate(self.rule), int(progress.get("skips", 0))

    def _progress(self) -> dict[str, Any]:
        return super()._progress() | {"skips": self._skips}

    def _rule_state(self) -> State:
        return self._own_state

    def _rule_option(self, name: str) -> Any:
        return self._update_options[name]

    def _rule_groups(self, groups: list[Group]) -> list[Group]:
        keys = ("params", "param_names", "extrapolation")
        return [self._update_options | {key: g[key] for key in keys if key in g} for g in groups]

    def _notice_edits(self, params: list[Tensor]) -> bool:
        if not self._removers:
            raise RuntimeError("This wrapper's optimizers are in a newer one. Use the newer one.")
        if not (is_planned := super()._notice_edits(params)):
            checks.check_listed_once(params, checks.namer(self.param_groups))
            self.state.settle()
        return is_planned

    def _inputs(self, *, may_put_off_check: bool = False) -> RuleInputs:
        inputs = super()._inputs()
        self.state.check_whole()
        return inputs

    def _read_groups(self, groups: list[Group]) -> list[GroupOptions]:
        if not groups:
            raise ValueError("The optimizer has no parameter groups. Call add_param_group().")
        for group in groups:
            options.check_whole_optimizer(group, groups[0], options.MODE_OPTIONS)
        return list(map(self.rule.read_group, groups))

    def _check_params(self, groups: list[Group], backend: str) -> None:
        params = [param for group in groups for param in group["params"]]
        checks.check_listed_once(params, checks.namer(groups))
        options.check_state_dtype(self._state_dtype, params)
        self._check_new_params(groups, 0, backend)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group to the last optimizer, or raise as the constructor would and add nothing.

        Args:
            param_group: a dict with the group's "params" and any options of its own. To add it to
                another of the optimizers, call that optimizer's method.
        """
        last = self.optimizers[-1]
        # An option that the user has changed in the wrapper's `defaults` holds for new groups.
        for name in last.defaults.keys() & self.defaults.keys():
            if self.defaults[name] is not self._known_defaults.get(name):
                last.defaults[name] = self._known_defaults[name] = self.defaults[name]
        last.add_param_group(param_group)
        try:
            self._read_groups(self.param_groups)
            self._check_params(self.param_groups, self._rule_option("backend"))
        except (ValueError, RuntimeError):
            last.param_groups.pop()
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.optimizers:
            if type(each).zero_grad is not Optimizer.zero_grad:  # it may clear more than `.grad`
                each.zero_grad(**{} if set_to_none else {"set_to_none": False})
        super().zero_grad(set_to_none)

    def _calling_scaler(self) -> Scaler | None:
        if (scaler := super()._calling_scaler()) is None:
            return None
        if (scaler := scaler.after_unscaling(self.optimizers)) is None:
            raise RuntimeError(
                "scaler.unscale_() was called on the HessianCorrected and on an optimizer inside "
                "it, so the gradients were unscaled twice. Call it on only one of them."
            )
        return scaler

    def _check_capturable(self) -> None:
        raise RuntimeError(
            "A CUDA graph cannot capture HessianCorrected's step, which makes decisions on the "
            "host. Leave step() outside the capture, or use AdamHess or SGDHess."
        )

    def _apply_step(self, step: PreparedStep) -> None:
        inputs = step.inputs
        record = self._corrector.limit_stats.recorder(step.limits) if step.limits else None
        with (
            atomic.signals_held(),
            self._steps.attempt(step),
            corrected_gradients(step, self.optimizers) as is_skipped,
        ):
            if not is_skipped:
                parts, groups = self._steps.parts(), self._rule_groups(self.param_groups)
                rest = inputs.is_planned, inputs.groups, inputs.lookahead
                self._update.around(parts, groups, self._own_state, *rest)
            self._skips += is_skipped
            if record:
                record(torch.full((), is_skipped, device=inputs.params[0].device))
            self._end_step(step)

    def stats(self) -> dict[str, Tensor]:
        """Return scalar tensors to log: `skips`, and unless sharded `displacement_norm` (‖d‖).

        `max_correction` adds `correction_ratio`, `curvature` and `dropped_terms`.
        """
        ours = self._update.stats(0, self._device(), self._own_state)
        stats = {"displacement_norm": ours["momentum_norm"]} if "momentum_norm" in ours else {}
        return stats | {"skips": ours["skips"] + self._skips} | super().stats()

    def __getstate__(self) -> dict[str, Any]:
        self._check_savable()
        state = {k: v for k, v in super().__getstate__().items() if k not in _NOT_STORED}
        ours = dict(own_state=self._own_state, backend=self._rule_option("backend"))
        return state | ours | {"optimizers": self.optimizers, "state_dtype": self._state_dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {_OLD_NAMES.get(k, k): v for k, v in state.items() if k not in _NOT_STORED}
        if "optimizers" in state:  # otherwise the caller is torch's load_state_dict
            if _wrappers_of(optimizers := state.pop("optimizers")):
                raise ValueError(_WRAPPED_TWICE)
            self.optimizers, self._own_state = optimizers, state.pop("own_state")
            self._update_options = UPDATE_OPTIONS | {"backend": state.pop("backend")}
            self._set_state_dtype(state.pop("state_dtype", None))
            self._first, self._known_defaults = state["defaults"], dict(state["defaults"])
            self._groups, self._steps = JoinedGroups(optimizers), WrappedSteps(optimizers)
            self._state = JoinedState(optimizers, self._own_state)
            hooks = (*self._steps.hooks, *self._register_checkpoint_hooks())
            self._removers = [weakref.finalize(self, hook.remove) for hook in hooks]
            _wrappers.update((id(each), self) for each in optimizers)
        super().__setstate__(state)

    def _release(self) -> None:
        """Give the optimizers up to a new wrapper."""
        while self._removers:
            self._removers.pop()()
        for each in self.optimizers:
            del _wrappers[id(each)]


def _wrappers_of(optimizers: Sequence[Optimizer]) -> set[HessianCorrected]:
    return set(filter(None, map(_wrappers.get, map(id, optimizers))))


def _unused_wrappers(optimizers: Sequence[Optimizer]) -> set[HessianCorrected]:
    """Return the wrappers that `optimizers` are in, or raise if one of them has a last step."""
    wrappers = _wrappers_of(optimizers)
    if any(entry for wrapper in wrappers for entry in wrapper._own_state.values()):
        raise ValueError(_WRAPPED_TWICE)
    return wrappers


def _with_plain_values(group: Group) -> Group:
    """Convert the options that every library takes as plain values, and leave the others alone."""
    known = (
        "lr",
        "betas",
        "momentum",
        "eps",
        "weight_decay",
        *_GROUP_OPTIONS,
        *options.MODE_OPTIONS,
    )
    return group | options.plain_options({name: group[name] for name in known if name in group})
