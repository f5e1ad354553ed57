"""What every optimizer of this package holds, and the methods that a subclass must provide."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from sgdhess_fused.distributed import wrappers
from sgdhess_fused.hessian.watching import Watched
from sgdhess_fused.optim.checkpoint_format import Checkpoint, Group
from sgdhess_fused.optim.corrector import CorrectionSupplier, PreparedStep
from sgdhess_fused.optim.proxies import ProxySupport
from sgdhess_fused.torch_private.optim import GradScalerSupport, IdleHooksSkipped
from sgdhess_fused.update import backends, checks, cuda_graphs
from sgdhess_fused.update.displacement import displacements
from sgdhess_fused.update.fused_update import FusedUpdate
from sgdhess_fused.update.rule import GroupOptions, ParamState, Rule

State = dict[Tensor, ParamState]


class _OptimizerCore(ProxySupport, GradScalerSupport, IdleHooksSkipped, torch.optim.Optimizer):
    """An optimizer whose `rule` and state give it the last step d and the coefficient c."""

    rule: Rule
    # Whether the subclass's update validates step(hvps=...) itself, and can check its own plan.
    _update_checks_inputs = False

    def _read_groups(self, groups: list[Group]) -> list[GroupOptions]:
        """Check the groups' options, and return them in the form that all rules share."""
        raise NotImplementedError

    def _options_now(self) -> list[GroupOptions]:
        return self._read_groups(self.param_groups)

    def _apply_step(self, step: PreparedStep) -> None:
        """Update the weights and the state, and call `_end_step`."""
        raise NotImplementedError

    def _save(self, checkpoint: Checkpoint) -> Checkpoint:
        """Complete the state in what torch's `state_dict` returned."""
        raise NotImplementedError

    def _load(self, checkpoint: Checkpoint) -> tuple[list[Group], State]:
        """Return the groups and the rule's state to install. If it raises, nothing has changed."""
        raise NotImplementedError

    def _check_capturable(self) -> None:
        cuda_graphs.check_capturable(self.param_groups, self.defaults)

    def _rule_state(self) -> State:
        """The state that `rule` describes."""
        return self.state

    def _rule_groups(self, groups: list[Group]) -> list[Group]:
        """The groups as the fused update reads them."""
        return groups

    def _rule_option(self, name: str) -> Any:
        return self._rule_groups(self.param_groups[:1])[0][name]

    def _start(self, progress: Mapping[str, Any]) -> None:
        """Set up all that is not saved. `progress` has the keys of `_progress`, or none."""
        wrappers.refuse_zero_redundancy()
        self._update = FusedUpdate(self.rule, int(progress.get("skips", 0)))
        dropped = int(progress.get("dropped_terms", 0))
        self._corrector = CorrectionSupplier(self.rule.needs_gradient_norm, dropped)
        self._is_in_eval_mode = bool(progress.get("eval_mode"))
        self._in_step: dict[int, Tensor] = {}  # see `RuleInputs`
        # A trainer's limit on the norm of the present gradients, and where to write that norm.
        self._deferred_clip: tuple[float, Tensor] | None = None

    def _progress(self) -> dict[str, Any]:
        """What must be saved besides the options and the state."""
        counts = {"skips": self._update.skips, "dropped_terms": self._corrector.limit_stats.dropped}
        return counts | {"eval_mode": self._is_in_eval_mode}

    def _steps_taken(self) -> int:
        """The step count of the first parameter that has one. Reading it waits for the device."""
        entries = (self._rule_state().get(param, {}) for param in self._params())
        return next((int(entry["step"]) for entry in entries if "step" in entry), 0)

    def _params(self) -> list[Tensor]:
        return list(chain.from_iterable(group["params"] for group in self.param_groups))

    def _device(self) -> torch.device:
        return next((param.device for param in self._params()), torch.device("cpu"))

    @property
    def _looks_ahead(self) -> bool:
        return bool(self.param_groups[0]["lookahead"])

    def _watch(self) -> None:
        """Call this whenever the parameters or `lookahead` change."""
        self._watched = Watched(self._params(), lookahead=self._looks_ahead)

    def _check_new_params(self, groups: list[Group], first: int, backend: str) -> None:
        """Check the parameters of `groups[first:]`."""
        name, start = checks.namer(groups), sum(len(group["params"]) for group in groups[:first])
        params = [param for group in groups[first:] for param in group["params"]]
        wrappers.check_parameters(params)
        for index, param in enumerate(params, start):
            if param.requires_grad or param.is_complex() or param.layout != torch.strided:
                checks.check_layout_and_dtype(param, name(index))
        if backend != "auto":
            for device in {p.device for p in params if p.requires_grad and not p.is_meta}:
                backends.choose(backend, device)

    def _notice_edits(self, params: list[Tensor]) -> bool:
        """Account for the user's edits of the state. True if the update's plan still holds."""
        edits, groups = self._update.edits, self._rule_groups(self.param_groups)
        is_planned = self._update.notice_edits(groups, params, self._rule_state())
        if self._update.edits != edits:
            self._in_step.clear()
        return is_planned

    def _refuse_if_captured(self, action: str) -> None:
        if self._update.captured:
            remedy = cuda_graphs.RELEASE
            raise RuntimeError(f"A captured CUDA graph would not see {action}. {remedy}")

    @property
    def backend(self) -> str:
        """The backend in use. If it differs between devices, their names are joined by "+"."""
        requested, in_use = self._rule_option("backend"), {p.device: None for p in self._params()}
        return "+".join({backends.choose(requested, device): None for device in in_use})

    @torch.no_grad()
    def displacements(self) -> list[Tensor]:
        """Return the last step d, which starts at 0, as a new tensor per parameter, in order."""
        params = self._params()
        self._notice_edits(params)
        steps = displacements(self.rule, self._rule_state(), params, self._rule_option("backend"))
        return [
            torch.zeros_like(p.data if is_lazy(p) else p) if d is None else d.to(p.dtype)
            for p, d in zip(params, steps, strict=True)
        ]

    def stats(self) -> dict[str, Tensor]:
        """Return the statistics of `max_correction`. Each subclass adds its own."""
        is_set = self.param_groups[0].get("max_correction") is not None and not self._looks_ahead
        return self._corrector.limit_stats.stats(self._device()) if is_set else {}
