"""The optimizer's methods that save and restore it, as a checkpoint or as a pickle."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.optim import checkpoint_format, checkpoints, options, templates
from sgdhess_fused.optim.checkpoint_format import Checkpoint, Group
from sgdhess_fused.optim.core import _OptimizerCore
from sgdhess_fused.update import offsets


class _SavingMethods(_OptimizerCore):
    _template: templates.Template | None = None

    def state_dict(self) -> Checkpoint:
        """Return the options and the state as torch does, in the format of docs/saving.md."""

        def complete(_: object, checkpoint: Checkpoint) -> Checkpoint:
            self._notice_edits(self._params())  # `checkpoint` holds the state's own entries
            checkpoint = self._with_checksums(self._save(checkpoint), self._params())
            shared = self._progress()
            if self.defaults["rule"] == checkpoint_format.WRAPPER_RULE:
                shared["state_dtype"] = options.state_dtype_name(self.rule.rounded_dtype)
            groups = checkpoint_format.with_counts(checkpoint, self._params())
            self._template = templates.Template(checkpoint, self._corrector.steps)
            return checkpoint | {"param_groups": [_saved(group) | shared for group in groups]}

        # As the innermost hook, this follows the user's pre-hooks and precedes their post-hooks.
        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def _with_checksums(self, checkpoint: Checkpoint, params: list[Tensor]) -> Checkpoint:
        """Give it checksums that recognize its weights with any sharding, layout or dtype."""
        if not self._looks_ahead or self._is_in_eval_mode:
            return checkpoint
        checksums = offsets.checksums_to_save(self.rule, self._rule_state(), params)
        return checkpoint_format.with_checksums(checkpoint, checksums)

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        """Load a checkpoint of this class or of the optimizer that it corrects, or refuse it.

        The three SGD classes load checkpoints of torch's SGD and of the SGDHess that the paper's
        authors published, AdamHess those of AdamW, and HessianCorrected those of the optimizer that
        it wraps. As in torch, the saved options replace the optimizer's. The exceptions are
        `backend`, `state_dtype`, options that the checkpoint lacks, and a `max_correction`,
        `max_grad_norm` or `max_norm` that it does not set. If both have parameter names, the state
        is matched by name. Load the weights separately.

        Args:
            state_dict: what `state_dict()` returned.

        Raises:
            ValueError: the checkpoint was saved with another model, grouping or class, or by a
                newer version; or torch.distributed.checkpoint has left a part of it out.
            RuntimeError: a captured CUDA graph would not see the loaded state.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"Expected what state_dict() returns, not {type(state_dict).__name__}.")
        self._refuse_if_captured("the loaded state")
        self._notice_edits(self._params())  # the checkpoint may share the state's tensors
        looked_ahead, rates = self._looks_ahead, [group.get("lr") for group in self.param_groups]
        loaded: dict[str, Any] = {}

        def read(_: object, checkpoint: Checkpoint) -> Checkpoint:
            checkpoint = self._as_saved(checkpoint)
            groups, state = self._load(checkpoints.by_name(checkpoint, self.param_groups))
            loaded.update(state=state, progress=checkpoint["param_groups"][0])
            return {"state": {}, "param_groups": groups}

        def install(_: object) -> None:
            self._rule_state().clear()
            self._rule_state().update(loaded["state"])
            _refill_rates(self.param_groups, rates)
            self._restart(loaded["progress"])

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

    def _as_saved(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return the checkpoint in the current format, with all that was saved and nothing else."""
        checkpoint_format.check_is_checkpoint(checkpoint)
        if (template := self._template) and template.steps == self._corrector.steps:
            checkpoint = template.removed_from(checkpoint, self.rule.torch_checkpoint.state_keys)
        checkpoint = checkpoint_format.read(checkpoint, self.param_groups)
        keys = (key for group in checkpoint["param_groups"] for key in group["params"])
        if template or isinstance(next(keys, None), str):  # torch may have filled in a template
            templates.refuse_incomplete(checkpoint, self.param_groups, self._rule_state())
        return checkpoint

    def _restart(self, progress: Mapping[str, Any]) -> None:
        self._template = None
        for group in (self.defaults, *self.param_groups):
            group.update(checkpoint_format.UNFILLED)
        if hasattr(self, "_corrector"):
            self._corrector.clear(d_has_changed=True)
        self._start(progress)
        self._watch()
        self._notice_edits(self._params())

    def __getstate__(self) -> dict[str, Any]:
        """Return plain data only, so that a pickle names no private class or attribute."""
        self._notice_edits(self._params())
        return super().__getstate__() | self._progress()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle of any release. torch's `load_state_dict` calls this too."""
        saved = ("skips", "dropped_terms", "eval_mode", "is_in_eval_mode")
        progress = {name: state[name] for name in saved if name in state}
        super().__setstate__({k: v for k, v in state.items() if k not in saved})
        self.defaults.pop("differentiable")  # torch has just added it, but it is no option here
        groups, entries = [*self.param_groups, self.defaults], self._rule_state()
        pickled = progress | {"state": entries, "param_groups": groups}
        if (migrated := checkpoint_format.migrate(pickled)) is not pickled:
            progress = migrated["param_groups"][0]
            entries.update(migrated["state"])
            for group, new in zip(groups, migrated["param_groups"], strict=True):
                group.update(options.EXTRAPOLATION | new if self.rule.offers_extrapolation else new)
        self._restart(progress)


def _saved(group: Group) -> Group:
    """Return the group with plain values, whatever schedulers and users have written to it."""
    group = options.plain_options(checkpoint_format.with_limits(group))
    # Groups may share a tensor, and a distributed load would write each one's value into it.
    return {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in group.items()}


@torch.no_grad()
def _refill_rates(groups: list[Group], earlier: list[Any]) -> None:
    """Put each loaded lr into the tensor that was the group's lr, which the user may still hold."""
    filled: dict[Tensor, float] = {}
    for group, tensor in zip(groups, earlier, strict=True):
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            lr = float(group["lr"])
            is_free = filled.setdefault(tensor, lr) == lr  # several groups may have shared it
            group["lr"] = (tensor if is_free else tensor.clone()).fill_(lr)
