"""The Hessian term in a loop written with Accelerate."""

from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DynamoBackend
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sgdhess_fused.integrations.micro_batches import (
    NO_DEEPSPEED,
    check_every,
    corrected,
    hessian_weight,
    looks_ahead,
    unwrapped,
)

_FLATTENING = {DistributedType.DEEPSPEED: "DeepSpeed", DistributedType.MEGATRON_LM: "Megatron-LM"}


class Corrector:
    """`optimizer.correct` for an optimizer that `accelerator.prepare` has wrapped.

        correct = Corrector(accelerator, optimizer)
        ...
        accelerator.backward(correct(loss))

    Args:
        correct_every: take the Hessian term from one micro-batch in this many. Above 1, the
            corrector joins `accelerator.save_state`, so make it before `load_state`.
    """

    def __init__(
        self, accelerator: Accelerator, optimizer: Optimizer, *, correct_every: int = 1
    ) -> None:
        check_every(correct_every)
        refuse_flattening(accelerator)
        if not isinstance(optimizer, AcceleratedOptimizer):
            raise TypeError("Give Corrector the optimizer that accelerator.prepare() returned.")
        refuse_compiling(accelerator, optimizer)
        report_skipped_steps(optimizer)
        self._accelerator, self._optimizer = accelerator, unwrapped(optimizer)
        self._every = correct_every
        self._step = self._position = 0
        if correct_every > 1:
            accelerator.register_for_checkpointing(self)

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


def refuse_flattening(accelerator: Accelerator) -> None:
    if name := _FLATTENING.get(accelerator.distributed_type):
        raise RuntimeError(NO_DEEPSPEED.format(name))


def refuse_compiling(accelerator: Accelerator, optimizer: Optimizer) -> None:
    """`correct()` would refuse too, but only after the wait for the compiler."""
    compiles = accelerator.state.dynamo_plugin.backend != DynamoBackend.NO
    if not looks_ahead(unwrapped(optimizer)) and compiles:
        raise RuntimeError(
            "The model is to go through torch.compile, whose backward cannot be differentiated. "
            "Turn torch_compile or dynamo_backend off, or keep it and use lookahead=True."
        )


def report_skipped_steps(wrapper: AcceleratedOptimizer) -> RemovableHandle:
    """Make `step_was_skipped` true after an fp16 overflow, so that schedulers wait.

    Accelerate infers a skip from `step` not being called, but ours is called and skips by itself.
    """

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        _, found_inf = optimizer._scaler_signals()
        if found_inf is not None and found_inf.item():
            wrapper._accelerate_step_called = False

    return unwrapped(wrapper).register_step_post_hook(after_step)
