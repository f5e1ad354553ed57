"""The Hessian term in Lightning. It serves `lightning` and `pytorch_lightning` alike."""

import contextlib
import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sgdhess_fused.integrations import _stats
from sgdhess_fused.integrations._clipping import defer_clip
from sgdhess_fused.integrations._mixin_order import guard_order
from sgdhess_fused.integrations.micro_batches import (
    NO_DEEPSPEED,
    corrected,
    hessian_weight,
    unwrapped,
)
from sgdhess_fused.optim.protocol import CorrectedOptimizer

if TYPE_CHECKING:
    from lightning import LightningModule
else:
    LightningModule = object


class HessianModuleMixin(LightningModule):
    """Corrects each loss that `training_step` returns. List it before LightningModule.

    Under look-ahead, validation, checkpoints and the end of `fit` see the iterate. The optimizer's
    `stats()` go to the trainer's loggers.

    Attributes:
        correct_every: take the Hessian term from one micro-batch in this many.

    Raises:
        RuntimeError: in training, under manual optimization or DeepSpeed, or if the mixin is
            listed after LightningModule.
        TypeError: in training, if the optimizer is not one of this package's.

    Example:
        >>> import lightning
        >>> class Model(HessianModuleMixin, lightning.LightningModule):
        ...     correct_every = 4
        ...     def configure_optimizers(self):
        ...         return AdamHess(self.parameters())
    """

    correct_every: int = 1
    _unscales_gradients: bool = False
    _is_in_batch: bool = False  # so the weights must stay where they are

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        guard_order(cls, HessianModuleMixin, "backward", lambda self: self.trainer.optimizers)
        # Modules define these hooks without calling super().
        _run_before(cls, "on_train_batch_start", _begin_batch)
        _run_before(cls, "on_validation_start", _show_iterate)
        _run_before(cls, "on_train_end", _show_iterate)
        _run_before(cls, "state_dict", _show_iterate_between_batches)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        # Not in training_step: Lightning calls zero_grad after it, which drops a correction.
        _refuse_deepspeed(self.trainer)
        if not self.automatic_optimization:
            raise RuntimeError(
                "Under manual optimization only you know which optimizer a loss is for. Leave "
                "HessianModuleMixin out, and call self.manual_backward(optimizer.correct(loss))."
            )
        trainer = self.trainer
        window = trainer.accumulate_grad_batches
        position = trainer.fit_loop.batch_idx % window
        weight = hessian_weight(self.correct_every, trainer.global_step, position)
        factor: Tensor | float = 1 / window
        if (scaler := _scaler(trainer)) is not None:
            factor = scaler.scale(torch.ones((), device=loss.device)) / window
        optimizer = unwrapped(trainer.optimizers[0])
        super().backward(corrected(optimizer, loss, weight, factor), *args, **kwargs)
        self._is_in_batch = self._unscales_gradients  # which says that a step follows

    def optimizer_step(
        self,
        epoch: int,
        batch_idx: int,
        optimizer: Any,
        optimizer_closure: Callable[[], Any] | None = None,
    ) -> None:
        """Unscale fp16 gradients for hooks and clipping, which Lightning leaves to our step."""
        _refuse_deepspeed(self.trainer)
        scaler = _scaler(self.trainer)

        def closure() -> Any:
            loss = optimizer_closure() if optimizer_closure else None
            if scaler is not None and loss is not None:
                scaler.unscale_(unwrapped(optimizer))
            return loss

        self._unscales_gradients = True
        try:
            super().optimizer_step(epoch, batch_idx, optimizer, closure)
        finally:
            self._unscales_gradients = self._is_in_batch = False
        trainer: Any = self.trainer
        step = trainer.global_step + 1  # it is counted after this hook
        if trainer.loggers and step % (trainer.log_every_n_steps or math.inf) == 0:
            self.log_dict(_stats.as_numbers(unwrapped(optimizer)), on_step=True, on_epoch=False)

    def clip_gradients(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        clips = gradient_clip_val or self.trainer.gradient_clip_val
        if clips and _scaler(self.trainer) is not None and not self._unscales_gradients:
            raise RuntimeError(
                "The gradients still hold the loss scale, so they cannot be clipped. In your "
                "optimizer_step, call super().optimizer_step(...) in place of optimizer.step(...)."
            )
        if self._step_will_clip(optimizer, gradient_clip_val, gradient_clip_algorithm):
            return
        # Under mixed precision Lightning refuses an optimizer that can unscale, even with no scale.
        groups: Any = SimpleNamespace(param_groups=optimizer.param_groups)
        super().clip_gradients(groups, gradient_clip_val, gradient_clip_algorithm)

    def _step_will_clip(self, optimizer: Any, limit: float | None, algorithm: str | None) -> bool:
        trainer, plugin = self.trainer, self.trainer.precision_plugin
        is_trainers = limit == trainer.gradient_clip_val and self._unscales_gradients
        by_norm = (algorithm or trainer.gradient_clip_algorithm or "norm") == "norm"
        if limit is None or not (limit > 0 and is_trainers and by_norm):
            return False
        methods: list[Callable[..., Any]] = [self.configure_gradient_clipping, self.clip_gradients]
        methods += [super().clip_gradients, plugin.clip_gradients, plugin.clip_grad_by_norm]
        methods += [self.optimizer_step, super().optimizer_step, plugin.optimizer_step]
        params = plugin.main_params(optimizer)
        return defer_clip(optimizer, params, limit, methods) is not None


def _run_before(cls: Any, name: str, action: Callable[[Any], None]) -> None:
    hook, own = getattr(cls, name, None), vars(cls).get(name)
    if hook is None or getattr(hook, "runs_first", None) is action:
        return

    @functools.wraps(hook)
    def preceded(self: Any, *args: Any, **kwargs: Any) -> Any:
        action(self)
        method = functools.partial(own, self) if own else getattr(super(cls, self), name)
        return method(*args, **kwargs)

    preceded.runs_first = action  # type: ignore[attr-defined]
    setattr(cls, name, preceded)


def _optimizers_in_training(module: Any) -> list[CorrectedOptimizer]:
    """None outside `fit`, where the weights may have been replaced by another checkpoint's."""
    with contextlib.suppress(RuntimeError, TypeError):  # no trainer, or another optimizer
        trainer = module.trainer
        is_fitting = trainer.state.fn == "fit" and not trainer.state.stopped
        if is_fitting and trainer.lightning_module is module:
            return list(map(unwrapped, trainer.optimizers))
    return []


def _begin_batch(module: Any) -> None:
    module._is_in_batch = True
    for optimizer in _optimizers_in_training(module):
        optimizer.train()


def _show_iterate(module: Any) -> None:
    module._is_in_batch = False
    for optimizer in _optimizers_in_training(module):
        optimizer.eval()


def _show_iterate_between_batches(module: Any) -> None:
    if not module._is_in_batch:
        _show_iterate(module)


def _scaler(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def _refuse_deepspeed(trainer: Any) -> None:
    if getattr(trainer.strategy, "strategy_name", None) == "deepspeed":
        raise RuntimeError(NO_DEEPSPEED.format("DeepSpeed"))
