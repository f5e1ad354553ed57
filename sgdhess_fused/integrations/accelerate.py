"""The Hessian term in a loop written with Accelerate."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DynamoBackend
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sgdhess_fused.integrations import _fsdp, _stats
from sgdhess_fused.integrations.micro_batches import (
    NO_DEEPSPEED,
    check_every,
    corrected,
    hessian_weight,
    looks_ahead,
    unwrapped,
)
from sgdhess_fused.optim.protocol import CorrectedOptimizer

_FLATTENING = {DistributedType.DEEPSPEED: "DeepSpeed", DistributedType.MEGATRON_LM: "Megatron-LM"}


class Corrector:
    """`optimizer.correct` for an optimizer that `accelerator.prepare` has wrapped.

    Call it on each loss. Under look-ahead it returns the loss as it is, and the accelerator's
    `save_state` and `save_model` write the iterate. To evaluate that, call `optimizer.eval()`.

    Args:
        accelerator: the one that prepared the optimizer.
        optimizer: what `accelerator.prepare` returned for one of this package's optimizers.
        correct_every: take the Hessian term from one micro-batch in this many. Above 1, the
            corrector joins `accelerator.save_state`, so make it before `load_state`.
        log_every: send `stats()` to the accelerator's trackers, if any, once in this many steps.

    Raises:
        TypeError: the optimizer is not prepared, or is not one of this package's.
        ValueError: `correct_every` or `log_every` is not a whole number above 0.
        RuntimeError: the accelerator uses DeepSpeed or Megatron-LM, or compiles an exact run.

    Example:
        >>> accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 1)
        >>> model, optimizer = accelerator.prepare(model, AdamHess(model.parameters()))
        >>> correct = Corrector(accelerator, optimizer)
        >>> accelerator.backward(correct(model(torch.randn(8, 4)).square().mean()))
        >>> optimizer.step()
    """

    def __init__(
        self,
        accelerator: Accelerator,
        optimizer: Optimizer,
        *,
        correct_every: int = 1,
        log_every: int = 1,
    ) -> None:
        check_every(correct_every)
        if type(log_every) is not int or log_every < 1:
            raise ValueError(f"log_every must be a whole number, 1 or more, not {log_every!r}.")
        refuse_flattening(accelerator)
        if not isinstance(optimizer, AcceleratedOptimizer):
            raise TypeError("Give Corrector the optimizer that accelerator.prepare() returned.")
        refuse_compiling(accelerator, optimizer)
        if not looks_ahead(unwrapped(optimizer)):
            _fsdp.replace_checkpointing(accelerator)
        report_skipped_steps(optimizer)
        self._accelerator, self._optimizer = accelerator, unwrapped(optimizer)
        self._every = correct_every
        self._step = self._position = 0
        if correct_every > 1:
            accelerator.register_for_checkpointing(self)
        _log_stats(accelerator, self._optimizer, log_every)
        _SavingTheIterate(accelerator, self._optimizer)

    def __call__(self, loss: Tensor) -> Tensor:
        weight = hessian_weight(self._every, self._step, self._position)
        result = corrected(self._optimizer, loss, weight)
        if not result.requires_grad:  # an evaluation takes no turn
            return result
        if self._accelerator.sync_gradients:
            self._step, self._position = self._step + 1, 0
        else:
            self._position += 1
        return result

    def state_dict(self) -> dict[str, int]:
        return {"step": self._step, "position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._step, self._position = state["step"], state["position"]


def _log_stats(accelerator: Accelerator, optimizer: CorrectedOptimizer, every: int) -> None:
    calls = itertools.count()

    def after_step(*_: object) -> None:
        if next(calls) % every == 0 and accelerator.trackers:
            step = optimizer._steps_taken()  # unlike a count here, it goes on after a resume
            accelerator.log(_stats.as_numbers(optimizer), step=step)

    optimizer.register_step_post_hook(after_step)


class _SavingTheIterate:
    """Has an accelerator save in eval mode, unknown to a loop that is in train mode."""

    # In a saved state's folder: the loop that loads it expects train mode too.
    MARK = "sgdhess_fused_was_training"

    def __init__(self, accelerator: Accelerator, optimizer: CorrectedOptimizer) -> None:
        self._optimizer, self._must_train = optimizer, False
        accelerator.register_save_state_pre_hook(self._write_mark)
        accelerator.register_load_state_pre_hook(self._read_mark)
        for name in ("save_state", "save_model", "load_state"):
            method = getattr(accelerator, name)
            call = functools.partial(self._call, method, name != "load_state")
            setattr(accelerator, name, functools.update_wrapper(call, method))

    def _call(self, method: Callable[..., Any], saves: bool, /, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._optimizer
        self._must_train = saves and looks_ahead(optimizer) and not optimizer._is_in_eval_mode
        if self._must_train:
            optimizer.eval()
        try:
            return method(*args, **kwargs)
        finally:
            if self._must_train:
                optimizer.train()

    def _write_mark(self, _models: Any, _weights: Any, folder: str) -> None:
        mark = Path(folder, self.MARK)
        mark.touch() if self._must_train else mark.unlink(missing_ok=True)

    def _read_mark(self, _models: Any, folder: str) -> None:
        self._must_train = Path(folder, self.MARK).exists()


def refuse_flattening(accelerator: Accelerator) -> None:
    """Check that the optimizer will be given the model's own parameters, not flat copies.

    Args:
        accelerator: the run's.

    Raises:
        RuntimeError: it uses DeepSpeed or Megatron-LM.

    Example:
        >>> refuse_flattening(Accelerator(cpu=True))
    """
    if name := _FLATTENING.get(accelerator.distributed_type):
        raise RuntimeError(NO_DEEPSPEED.format(name))


def refuse_compiling(accelerator: Accelerator, optimizer: Optimizer) -> None:
    """Check that an exact run is not compiled. `correct()` would, but after the compiler's wait.

    Args:
        accelerator: the run's.
        optimizer: one of this package's, prepared or not.

    Raises:
        RuntimeError: the accelerator compiles the model, and the optimizer does not look ahead.

    Example:
        >>> refuse_compiling(Accelerator(cpu=True), SGDHess([torch.ones(1, requires_grad=True)]))
    """
    compiles = accelerator.state.dynamo_plugin.backend != DynamoBackend.NO
    if not looks_ahead(unwrapped(optimizer)) and compiles:
        raise RuntimeError(
            "The model is to go through torch.compile, whose backward cannot be differentiated. "
            "Turn torch_compile or dynamo_backend off, or keep it and use lookahead=True."
        )


def report_skipped_steps(wrapper: AcceleratedOptimizer) -> RemovableHandle:
    """Make `step_was_skipped` true after an fp16 overflow, so that schedulers wait.

    Accelerate infers a skip from `step` not being called, but ours is called and skips by itself.
    `Corrector` and the Trainer's mixin do this for you. The handle that it returns undoes it.

    Args:
        wrapper: what `accelerator.prepare` returned for one of this package's optimizers.

    Raises:
        TypeError: it wraps another optimizer.

    Example:
        >>> accelerator = Accelerator(cpu=True)
        >>> optimizer = accelerator.prepare(SGDHess([torch.ones(1, requires_grad=True)]))
        >>> report_skipped_steps(optimizer).remove()
    """

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if (scaler := optimizer._calling_scaler()) is not None and scaler.found_inf.item():
            wrapper._accelerate_step_called = False

    return unwrapped(wrapper).register_step_post_hook(after_step)
