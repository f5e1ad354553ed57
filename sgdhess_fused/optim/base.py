"""What the four rules share: their parameter groups, and a step through the fused update."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sgdhess_fused.optim import checkpoint_format, checkpoints, options
from sgdhess_fused.optim.checkpoint_format import Checkpoint, Group
from sgdhess_fused.optim.core import State
from sgdhess_fused.optim.corrector import PreparedStep
from sgdhess_fused.optim.group_reader import GroupReader
from sgdhess_fused.optim.protocol import _OptimizerBase
from sgdhess_fused.runtime import devices
from sgdhess_fused.update import backends, checks, cuda_graphs
from sgdhess_fused.update.plan import DeviceInputs, Step
from sgdhess_fused.update.rule import GroupOptions


class HessianOptimizer(_OptimizerBase):
    """The base class of SGDHess, NormalizedSGDHess, AdaptiveSGDHess and AdamHess.

    Each corrects its momentum with h = H·d, the Hessian times the last step. It does so by using
    u = g + c·h in place of the gradient g. If the new momentum is a·m + b·g, where m is the old
    one, then c = correction·a/b. Supply the Hessian correction c·h in one of four modes::

        optimizer.correct(loss).backward(); optimizer.step()    exact; .grad holds u
        loss.backward(create_graph=True); optimizer.step()      exact; step() computes h
        optimizer.step(hvps=[...])                              h as you computed it
        lookahead=True and a plain loss.backward()              first order; no extra pass

    The four classes share these keyword options. All but `correction` and `maximize` must be the
    same in all parameter groups, as must `max_norm`. Every step checks the options again.

    - `correction`: γ, the strength of the Hessian correction. 0 turns it off.
    - `maximize`: maximize the loss, by negating g and h.
    - `backend`: "auto", "native", "triton", "foreach" or "reference".
    - `skip_nonfinite`: skip a step whose gradient or Hessian correction contains inf or NaN.
    - `kahan`: carry the rounding error of 16-bit weights into the next step.
    - `lookahead`: during training, shift the weights by c·d, so that an ordinary gradient
      approximates u. Call `eval()` to remove the shift before you evaluate, and `train()` after.
    - `max_correction`: in the exact modes, scale the correction down to at most this times ‖g‖.
    - `max_grad_norm`: clip the corrected gradient u to this norm, as `clip_grad_norm_` would, but
      without changing `.grad`.
    - `state_dtype`: torch.bfloat16, or "bfloat16", stores the moments with stochastic rounding, and
      with kahan=False rounds 16-bit weights stochastically too. torch.int8 does the same with one
      byte for each value. None means fp32, or fp64 for fp64 weights.
    - `foreach`, `fused`, `capturable`: accepted as in torch. foreach=True means backend="foreach",
      and the other two are accepted only for compatibility.
    - `differentiable`: accepted as in torch, but it must be False.

    Options may come from NumPy or from a configuration library. The groups hold them as plain
    Python values, except that a tensor stays the same tensor.

    Args:
        params: tensors, (name, tensor) pairs, or dicts that define parameter groups.
        defaults: the subclass's options, for groups that do not set their own.

    Raises:
        ValueError: an option is out of range, an option of the whole optimizer differs between
            groups, or a parameter is complex or listed twice.
        RuntimeError: the named backend cannot run on the parameters' device, a parameter is sparse,
            or the program uses FSDP1, ZeroRedundancyOptimizer or DDP around tensor parallelism.

    Example:
        >>> isinstance(AdamHess(torch.nn.Linear(2, 1).parameters()), HessianOptimizer)
        True
    """

    _update_checks_inputs = True

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        name = self.rule.kernel.name.lower()
        marks = dict(rule=name, format_version=checkpoint_format.VERSION, eval_mode=False)
        self.defaults = {k: v for k, v in defaults.items() if k not in options.TORCH_ONLY}
        self.defaults |= marks | checkpoint_format.UNFILLED
        self._start({})
        self._read_groups([defaults | self.defaults])
        super().__init__(params, self.defaults)

    def _start(self, progress: Mapping[str, Any]) -> None:
        # A pickle from an earlier release has a dtype in `defaults`, and no such key in its groups.
        name = options.state_dtype_name(self.defaults.get("state_dtype"))
        for group in (self.defaults, *getattr(self, "param_groups", ())):
            group["state_dtype"] = name
        self.rule = type(self.rule)(None if name is None else getattr(torch, name))
        self._group_reader = GroupReader()
        super()._start(progress)

    def _options_now(self) -> list[GroupOptions]:
        return self._group_reader.read(self.param_groups, self._read_groups)

    def _read_groups(self, groups: list[Group]) -> list[GroupOptions]:
        backends.check_name(groups[0]["backend"])
        read, state_dtype = [], self.defaults["state_dtype"]
        decouples = self.rule.decouples_weight_decay
        for group in groups:
            given = group.get("state_dtype", state_dtype)
            if given != state_dtype and options.state_dtype_name(given) != state_dtype:
                raise ValueError(
                    "state_dtype must be the same in all parameter groups, but one has "
                    f"{given!r} instead of {state_dtype!r}. Pass it to the "
                    "constructor. To change it, load state_dict() into a new optimizer."
                )
            options.check_whole_optimizer(group, groups[0])
            options.refuse_unknown(group, self.defaults, type(self).__name__, decouples=decouples)
            read.append(self.rule.read_group(group))
            if group["lookahead"] and not read[-1].grad_coef:
                raise ValueError(
                    "lookahead=True does not work if the momentum ignores the gradient. Use "
                    "dampening below 1 in SGDHess, or momentum below 1 in NormalizedSGDHess."
                )
        return read

    def add_param_group(self, param_group: Group) -> None:
        """Add a parameter group, or raise as the constructor would and add nothing.

        Args:
            param_group: a dict with the group's "params" and any options of its own. The options
                of the whole optimizer come from the first group.
        """
        self._refuse_if_captured("a new parameter group")
        first = self.param_groups[0] if self.param_groups else self.defaults
        if isinstance(param_group, dict):
            own = {name: param_group[name] for name in param_group.keys() & self.defaults.keys()}
            param_group.update(options.plain_options(own))
            for name in options.WHOLE_OPTIMIZER:
                if name in first or name in self.defaults:
                    param_group.setdefault(name, first.get(name))
            param_group["eval_mode"] = self._is_in_eval_mode
            checks.refuse_duplicates_in(param_group)
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._read_groups([first, group])
            options.number("lr", group["lr"])  # steps do not check an lr on a GPU, which would wait
            options.check_state_dtype(self.defaults["state_dtype"], group["params"])
            self._check_new_params(self.param_groups, len(self.param_groups) - 1, group["backend"])
        except (ValueError, RuntimeError):
            self.param_groups.pop()
            raise
        group["state_dtype"] = self.defaults["state_dtype"]
        self._watch()

    def _defer_clip(self, max_norm: float) -> Tensor:
        """Have the next step clip as `clip_grad_norm_` would now. The trainer integrations call it.

        That step writes the gradient's norm into the returned tensor, even if it is skipped.
        """
        device = self._device()
        norm = torch.zeros((), dtype=devices.scalar_dtype(device), device=device)
        self._deferred_clip = options.limit("max_grad_norm", max_norm) or 0.0, norm
        return norm

    def _apply_step(self, step: PreparedStep) -> None:
        inputs, scaler, params = step.inputs, step.scaler, step.inputs.params
        first, deferred = self.param_groups[0], self._deferred_clip
        scale, skip = scaler or (None, step.must_skip)
        products = step.hvps or [None] * len(params)
        # GradScaler has looked for inf and NaN in .grad only.
        has_unchecked_hvps = scaler is not None and any(h is not None for h in products)
        max_grad_norm = options.limit("max_grad_norm", first.get("max_grad_norm")) or 0.0
        if deferred:
            max_grad_norm = min(max_grad_norm or math.inf, deferred[0])
        fused = Step(
            self.rule,
            inputs.groups,
            step.grads,
            products,
            DeviceInputs(scale, step.hvp_scale, skip, step.may_be_state_init, step.squared_norm),
            options.limit("max_norm", first.get("max_norm")) or math.inf,
            grad_is_corrected=step.grad_is_corrected,
            lookahead=inputs.lookahead,
            skip_nonfinite=bool(first["skip_nonfinite"]) or has_unchecked_hvps,
            max_grad_norm=max_grad_norm,
        )
        record = self._corrector.limit_stats.recorder(step.limits) if step.limits else None
        skips = self._update.skips_on(params[0].device) if record else None

        def end_step() -> None:
            self._end_step(step)
            if deferred:
                self._update.copy_grad_norm(deferred[1])
            if record and skips is not None:
                record(self._update.skips_on(skips.device) != skips)
            if self._update.captured and devices.is_capturing():
                fixed = self.defaults.keys() - {"eval_mode"}
                groups = self.param_groups
                groups[:] = [cuda_graphs.CapturedGroup(group, fixed) for group in groups]

        if not inputs.is_checked:
            if self._update.try_run(fused, params, end_step):
                return
            self._check_state(inputs)
            if step.grad_is_corrected:
                self._corrector.check_unchanged(inputs)
        self._update.run(fused, self.param_groups, self.state, inputs.is_planned, end_step)

    def release_graphs(self) -> None:
        """Declare that no CUDA graph captured so far will be replayed.

        Once a step has been captured, the optimizer refuses changes that the graph would not see:
        to the groups, to the state, or to any option but an lr on the GPU. Call this method to
        allow such changes again.
        """
        self._update.captured.clear()
        self.param_groups[:] = map(dict, self.param_groups)

    def stats(self) -> dict[str, Tensor]:
        """Return scalar tensors that describe the last step that was not skipped.

        The tensors stay on the parameters' device, so this call does not synchronize with a GPU.
        The keys are `momentum_norm` (before the clip), `clip_factor`, `eta` (the learning rate),
        `alpha` (the weight of g in m) and `skips`. Later groups add `eta_1`, `alpha_1` and so on.
        `max_grad_norm` adds `grad_norm`, and `max_correction` adds `correction_ratio`, `curvature`
        and `dropped_terms`. With DTensors, `momentum_norm` is present only if the step needed it.
        """
        stats = self._update.stats(len(self.param_groups), self._device(), self.state)
        if self.param_groups[0].get("max_grad_norm") is None and not self._update.clipped_gradient:
            del stats["grad_norm"]
        return stats | super().stats()

    def _save(self, checkpoint: Checkpoint) -> Checkpoint:
        state = dict(checkpoint["state"])
        for saved, group in zip(checkpoint["param_groups"], self.param_groups, strict=True):
            for key, param in zip(saved["params"], group["params"], strict=True):
                if key in state:
                    state[key] = checkpoint_format.saved_entry(state[key], param, group, self.rule)
        return checkpoint | {"state": state}

    def _load(self, checkpoint: Checkpoint) -> tuple[list[Group], State]:
        groups = checkpoints.read_groups(checkpoint, self.param_groups, self.rule)
        self._read_groups(groups)
        if any(param.element_size() == 2 for param in self._params()):
            checkpoints.keep_small_updates(
                checkpoint, groups, self.rule, self._rule_option("kahan")
            )
        return groups, checkpoints.read_state(checkpoint, groups, self.param_groups, self.rule)
