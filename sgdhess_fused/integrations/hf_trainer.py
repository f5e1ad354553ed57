"""The Hessian term in Hugging Face's Trainer."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import Trainer, TrainerCallback, TrainingArguments

from sgdhess_fused.hessian.context import twice_differentiable
from sgdhess_fused.integrations import _fsdp, _hf_options, _stats, _trl
from sgdhess_fused.integrations._clipping import defer_clip
from sgdhess_fused.integrations._mixin_order import guard_order
from sgdhess_fused.integrations.accelerate import (
    refuse_compiling,
    refuse_flattening,
    report_skipped_steps,
)
from sgdhess_fused.integrations.hf_checkpointing import enable_checkpointing
from sgdhess_fused.integrations.micro_batches import (
    check_every,
    corrected,
    hessian_weight,
    looks_ahead,
    unwrapped,
)
from sgdhess_fused.optim.adam import AdamHess
from sgdhess_fused.optim.corrected import HessianCorrected
from sgdhess_fused.optim.protocol import CorrectedOptimizer

if TYPE_CHECKING:
    _Trainer = Trainer
else:
    _Trainer = object


class HessianTrainerMixin(_Trainer):
    """Corrects each loss that a Trainer backpropagates. List it before the Trainer class.

    Unless it is given another of this package's optimizers, the Trainer builds AdamHess from the
    arguments that it would give AdamW, or wraps what `optim` names in HessianCorrected.
    `optim_args` sets their keywords, as in "lookahead=True,correction=0.2", also after a resume.
    The Trainer evaluates and saves the iterate, and logs the optimizer's `stats()`.

    Args:
        args, kwargs: the Trainer's.
        correct_every: take the Hessian term from one micro-batch in this many.

    Raises:
        ValueError: `correct_every` is not a whole number above 0, or `optim`, `optim_args` or the
            checkpointing options ask for what takes no Hessian term.
        RuntimeError: the run uses DeepSpeed or Megatron-LM, or compiles an exact step, or the
            mixin is listed after the Trainer class.
        TypeError: the optimizer is not one of this package's.

    Example:
        >>> from transformers import Seq2SeqTrainer
        >>> class HessianSeq2SeqTrainer(HessianTrainerMixin, Seq2SeqTrainer):
        ...     pass
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        guard_order(cls, HessianTrainerMixin, "training_step", lambda self: [self.optimizer])

    def __init__(self, *args: Any, correct_every: int = 1, **kwargs: Any) -> None:
        check_every(correct_every)
        _trl.register_if_imported()
        self._hessian = _HessianCallback(self, correct_every)
        super().__init__(*args, **kwargs)
        self.add_callback(self._hessian)
        if self.optimizer is not None and self.args.optim_args:
            message = "The Trainer was given an optimizer, so it ignores optim_args."
            warnings.warn(f"{message} Pass the options to its constructor.", stacklevel=2)

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: TrainingArguments, model: Any = None) -> tuple[Any, Any]:
        ours, theirs = _hf_options.split(args)
        if _hf_options.asks_for_adamw(args):
            adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
            return AdamHess, {"lr": args.learning_rate, **adam, **ours}
        args = copy.copy(args)
        args.optim_args = theirs
        return Trainer.get_optimizer_cls_and_kwargs(args, model)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is not None:
            return super().create_optimizer(*args, **kwargs)
        optimizer = super().create_optimizer(*args, **kwargs)
        if self.optimizer_cls_and_kwargs is not None:
            given, first = self.optimizer_cls_and_kwargs[1], optimizer.param_groups[0]
            _hf_options.warn_of_ignored(self.args, given, first)
            return optimizer
        if not (_hf_options.asks_for_adamw(self.args) or isinstance(optimizer, CorrectedOptimizer)):
            self.optimizer = None  # if it is refused, a second try must not find it
            self.optimizer = HessianCorrected(optimizer, **_hf_options.split(self.args)[0])
        self._hessian.choices = _hf_options.choices(self.args)
        return self.optimizer

    def _load_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():
            if "lookahead" in self._hessian.choices:  # it is put back when training begins
                warnings.filterwarnings("ignore", "The checkpoint's lookahead")
            super()._load_optimizer_and_scheduler(*args, **kwargs)

    def _clip_grad_norm(self, model: Any) -> Any:
        methods = [self._clip_grad_norm, super()._clip_grad_norm, self._get_grad_norm]
        for callback in self.callback_handler.callbacks:
            methods += [callback.on_pre_optimizer_step, callback.on_optimizer_step]
        norm = defer_clip(self.optimizer, model.parameters(), self.args.max_grad_norm, methods)
        return super()._clip_grad_norm(model) if norm is None else norm

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self._hessian.show_iterate()
        super().save_model(*args, **kwargs)

    def _load_best_model(self) -> None:
        self._hessian.show_iterate()  # or the last step's offset would come off the best weights
        super()._load_best_model()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and (optimizer := self._hessian.optimizer) is not None:
            logs.update(_stats.as_numbers(optimizer) | logs)
        super().log(logs, *args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        refuse_flattening(self.accelerator)
        # Not in compute_loss: what a subclass adds to its result would go uncorrected.
        self.accelerator.backward = partial(self._hessian.backward, self.accelerator.backward)

    def compute_loss_context_manager(self) -> contextlib.ExitStack:
        stack = super().compute_loss_context_manager()
        # On a GPU, attention with dropout needs it. Evaluation may run with no optimizer.
        is_training = self.model is not None and self.model.training
        if is_training and not looks_ahead(unwrapped(self.optimizer)):
            _replace_checkpointing(self.model, self.args)
            stack.enter_context(twice_differentiable())
        return stack


class HessianTrainer(HessianTrainerMixin, Trainer):
    """`transformers.Trainer` with `HessianTrainerMixin`, which says what it raises.

    Args:
        args, kwargs: the Trainer's.
        correct_every: take the Hessian term from one micro-batch in this many.

    Example:
        >>> arguments = TrainingArguments("run", learning_rate=1e-4, use_cpu=True)
        >>> trainer = HessianTrainer(torch.nn.Linear(4, 1), arguments, correct_every=4)
        >>> type(trainer.create_optimizer()).__name__
        'AdamHess'
    """


class _HessianCallback(TrainerCallback):
    def __init__(self, trainer: Any, every: int) -> None:
        self._trainer, self._every = trainer, every
        self.choices: dict[str, Any] = {}  # from optim_args
        self.optimizer: CorrectedOptimizer | None = None  # once training has begun
        self._position = 0
        self._skip_hook: RemovableHandle | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        self.optimizer = optimizer = unwrapped(trainer.optimizer)
        _hf_options.impose(optimizer, self.choices)
        refuse_compiling(trainer.accelerator, trainer.optimizer)
        # auto_find_batch_size starts again here, having cleared the model's gradients alone.
        optimizer.zero_grad()
        if self._skip_hook is not None:
            self._skip_hook.remove()
        self._skip_hook = report_skipped_steps(trainer.optimizer)
        if not looks_ahead(optimizer):
            _fsdp.replace_checkpointing(trainer.accelerator)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._position = 0
        unwrapped(self._trainer.optimizer).train()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.show_iterate()

    def show_iterate(self) -> None:
        if self.optimizer is not None:
            self.optimizer.eval()

    def backward(self, backward: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
        trainer = self._trainer
        weight = hessian_weight(self._every, trainer.state.global_step, self._position)
        self._position += 1
        share = 1 / trainer.current_gradient_accumulation_steps
        backward(corrected(unwrapped(trainer.optimizer), loss, weight, share), **kwargs)


def _replace_checkpointing(model: Any, args: TrainingArguments) -> None:
    """torch's checkpoint saves nothing in an exact step, and DPOTrainer keeps putting it back."""
    # transformers renamed the switch.
    is_renamed = hasattr(args, "activation_checkpointing")
    switch = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
    if not getattr(args, switch):
        return
    if options := set(getattr(args, f"{switch}_kwargs") or ()) - {"use_reentrant"}:
        raise ValueError(
            f"The second-order checkpoint has no options {sorted(options)}. Take them out of "
            f"{switch}_kwargs, or use lookahead=True, which keeps torch's checkpoint."
        )
    enable_checkpointing(model)
