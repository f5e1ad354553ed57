"""Private APIs of torch.optim, torch.amp and torch.compile."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import repeat
from operator import attrgetter, is_
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

Function = TypeVar("Function", bound=Callable[..., Any])

foreach_mul: Callable[..., Sequence[Tensor]] = torch._foreach_mul
foreach_copy_ = torch._foreach_copy_
foreach_sub_ = torch._foreach_sub_
foreach_norm: Callable[..., Any] = torch._foreach_norm
_VERSION = attrgetter("_version")


def disable_dynamo(function: Function) -> Function:
    """Like torch.compiler.disable, but imports Dynamo only when `function` is first called."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def profiler_range(phase: str) -> AbstractContextManager[Any]:
    """A named range in torch.profiler. The public record_function is slow even when it is off."""
    return torch._C._profiler._RecordFunctionFast(f"sgdhess::{phase}")


def step_pre_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    for_all = sys.modules[Optimizer.__module__]._global_optimizer_pre_hooks
    return [*for_all.values(), *optimizer._optimizer_step_pre_hooks.values()]


def has_step_post_hooks(optimizer: Optimizer) -> bool:
    for_all = sys.modules[Optimizer.__module__]._global_optimizer_post_hooks
    return bool(for_all or optimizer._optimizer_step_post_hooks)


class IdleHooksSkipped:
    """Skips torch's wrapper around `step` while there is no hook and no profiler for it to serve.

    That wrapper takes about 20 µs, which is a tenth of the step of a small model.
    """

    def _patch_step_function(self) -> None:
        kind: Any = type(self)
        bare = kind.step
        super()._patch_step_function()  # type: ignore[misc]
        if (hooked := kind.step) is bare:  # This class has been patched before.
            return

        @functools.wraps(hooked)
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            is_watched = (
                step_pre_hooks(self)
                or has_step_post_hooks(self)
                or torch.compiler.is_compiling()
                or torch.autograd._profiler_enabled()
            )
            return (hooked if is_watched else bare)(self, *args, **kwargs)

        kind.step = step


def has_hooks(optimizer: Optimizer) -> bool:
    """False for a subclass that skips `Optimizer.__init__`, as some wrappers do."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def run_last(hook: RemovableHandle) -> None:
    """Move a hook behind those that were registered after it."""
    hook.hooks_dict_ref().move_to_end(hook.id)  # type: ignore[union-attr]


def foreach_mul_(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor.reshape(()))


def foreach_copies(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_mul(tensors, 1)


def version_counter(tensor: Tensor) -> Tensor:
    """Return an empty tensor that shares the version counter of `tensor` but not its memory."""
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        counter = tensor.detach()
        counter.data = counter.new_empty(0)
    return counter


def versions(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(_VERSION, tensors))


class MetadataGuard:
    """Remembers the type, dtype, device, shape, strides and flags of tensors, but not the tensors.

    torch.compile's guard compares all of these in a sixth of the time that Python takes to read
    them. It never misses a change, but may report a false one, as when a tensor appears twice.
    """

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._absent = [t is None for t in tensors]
        present = [t for t in tensors if t is not None]
        self._is_full, self._is_empty = len(present) == len(tensors), not present
        self._guards = torch._C._dynamo.guards.TensorGuards(
            *present, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def matches(self, tensors: Sequence[Any]) -> bool:
        if self._is_full:
            return len(tensors) == len(self._absent) and self._guards.check(*tensors)
        if self._is_empty:
            return len(tensors) == len(self._absent) and all(map(is_, tensors, repeat(None)))
        if [t is None for t in tensors] != self._absent:
            return False
        return self._guards.check(*[t for t in tensors if t is not None])


class Scaler(NamedTuple):
    """What a GradScaler hands to `step`."""

    grad_scale: Tensor | None  # None after `unscale_`
    found_inf: Tensor

    def is_scale(self, factor: Tensor) -> bool:
        return factor is self.loss_scale()

    def loss_scale(self) -> Tensor | None:
        """Return the very tensor that the calling GradScaler multiplies losses by.

        The scaler is found on the call stack. It hands `step` only a copy of its scale, and none
        after `unscale_`, so its arguments cannot tell the scale from a factor of the user's.
        """
        return None if (scaler := _running_grad_scaler()) is None else scaler._scale

    def after_unscaling(self, parts: Sequence[Optimizer]) -> "Scaler | None":
        """Account for `unscale_` on any of `parts`, which hold the parameters of one optimizer.

        If it was called on some, this calls it on the rest. The result is None if it was called on
        the whole optimizer too.
        """
        if (scaler := _running_grad_scaler()) is None:
            return self
        records = scaler._per_optimizer_states
        stages = [records.get(id(part), {}).get("stage") for part in parts]
        if OptState.UNSCALED not in stages:
            return self
        if self.grad_scale is None:
            return None
        found_inf = self.found_inf
        for part, stage in zip(parts, stages, strict=True):
            if stage is not OptState.UNSCALED:
                scaler.unscale_(part)
            # A clip by value may have hidden an overflow since.
            for flag in records[id(part)]["found_inf_per_device"].values():
                found_inf = found_inf + flag.to(found_inf.device)
        return Scaler(None, found_inf)


def _running_grad_scaler() -> Any:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is vars(torch.amp.grad_scaler) and "self" in frame.f_locals:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def removes_loss_scale(optimizer: Optimizer) -> bool:
    """Whether the optimizer's step reads the attributes `grad_scale` and `found_inf`."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def forget_scaler(optimizer: Any) -> None:
    """Clean up after a step that raised, or GradScaler would apply the old scale again."""
    vars(optimizer).pop("grad_scale", None)
    vars(optimizer).pop("found_inf", None)


class GradScalerSupport:
    """Makes GradScaler pass its scale and overflow flag to `step` without waiting for the GPU."""

    _step_supports_amp_scaling = True

    def _calling_scaler(self) -> Scaler | None:
        if (found_inf := self.__dict__.get("found_inf")) is None:
            return None
        # found_inf is a plain 0 if no parameter has a gradient.
        return Scaler(self.__dict__.get("grad_scale"), torch.as_tensor(found_inf))

    def _forget_scaler(self) -> None:
        forget_scaler(self)
