"""Hands the corrected gradient u to HessianCorrected's optimizers, and steps them."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sgdhess_fused.distributed.dtensor import Ranks, local
from sgdhess_fused.hessian.nonfinite import NonfiniteTermError, is_finite
from sgdhess_fused.hessian.passes import Tensors
from sgdhess_fused.optim.corrected_checks import is_torchs
from sgdhess_fused.optim.corrected_views import params_of
from sgdhess_fused.optim.corrector import PreparedStep
from sgdhess_fused.runtime.devices import scalar_dtype
from sgdhess_fused.torch_private import optim as private
from sgdhess_fused.update.checksum import checksum
from sgdhess_fused.update.tracked_update import Part


@contextlib.contextmanager
def corrected_gradients(step: PreparedStep, optimizers: Sequence[Optimizer]) -> Iterator[bool]:
    """Put u into `.grad`, remove any loss scale, and yield whether to skip the step.

    If the block raises, `.grad` is put back as it was.
    """
    params, scale = step.inputs.params, step.scaler.grad_scale if step.scaler else None
    self_scaling = [] if scale is None else list(filter(_keeps_the_scale, optimizers))
    sums = _with_products(step, scale) if step.hvps else step.grads
    is_skipped = _must_skip(step, sums)
    replaced = [(p, g, u) for p, g, u in zip(params, step.grads, sums, strict=True) if g is not u]
    for param, _, new in replaced:
        param.grad = new
    if scale is not None:
        unscaled = [
            p.grad for each in optimizers if each not in self_scaling for p in params_of(each)
        ]
        _scale_(unscaled, 1 / scale)
        for each in self_scaling:
            vars(each).update(grad_scale=scale, found_inf=torch.zeros_like(scale))
    try:
        yield is_skipped
    except BaseException:
        if scale is not None:
            _scale_(unscaled, scale)
        for param, old, _ in replaced:
            param.grad = old
        raise
    finally:
        for each in self_scaling:
            private.forget_scaler(each)


def _is_half(grad: Tensor | None) -> bool:
    return grad is not None and grad.dtype is torch.float16


def _keeps_the_scale(optimizer: Optimizer) -> bool:
    """Whether the optimizer must remove the loss scale itself, inside its fused kernel."""
    if not any(_is_half(param.grad) for param in params_of(optimizer)):
        return False
    if private.removes_loss_scale(optimizer):
        return True
    raise RuntimeError(
        f"Removing the loss scale from fp16 gradients would flush the small ones to zero, and "
        f"{type(optimizer).__name__} cannot take scaled gradients. Keep the weights in fp32 under "
        "autocast, wrap an optimizer that has fused=True, or use AdamHess or SGDHess."
    )


def _with_products(step: PreparedStep, loss_scale: Tensor | None) -> Tensors:
    """Return g + c·h, times any loss scale. It is computed in fp32 or wider, and rounded once."""
    params, device = step.inputs.params, step.inputs.params[0].device
    factor = torch.ones((), dtype=scalar_dtype(device), device=device)
    factor = factor * (1 if loss_scale is None else loss_scale.to(factor))
    factor = factor / (1 if step.hvp_scale is None else step.hvp_scale.to(factor))
    sums: list[Tensor | None] = []
    for grad, hvp, coef in zip(step.grads, step.hvps or (), step.inputs.coefs(params), strict=True):
        if grad is not None and hvp is not None and coef:
            wide = torch.promote_types(grad.dtype, torch.float32)
            sums.append(
                (grad + hvp.to(wide) * (coef * factor).to(grad.device, wide)).to(grad.dtype)
            )
        else:  # A retry reuses the products only if nothing has written to the gradients.
            sums.append(grad.clone() if grad is not None and step.has_graph else grad)
    return sums


def _must_skip(step: PreparedStep, sums: Tensors) -> bool:
    """This waits for the device, because only the host can skip another optimizer's step."""
    if step.scaler is not None:
        found_inf, params = step.scaler.found_inf, step.inputs.params
        if (ranks := Ranks(params)).size > 1:  # an overflow on one rank must stop them all
            ranks.max_(found_inf := found_inf.to(params[0].device, torch.float32, copy=True))
        # GradScaler has looked for inf and NaN in g only.
        return bool(found_inf) or bool(step.hvps and not is_finite(sums))
    if step.must_skip is not None and step.must_skip:
        return True
    may_overflow = step.hvps and step.inputs.max_correction is None and any(map(_is_half, sums))
    if may_overflow and not is_finite(sums) and is_finite(step.grads):
        raise NonfiniteTermError(
            "This step was not taken, because the corrected gradient is not finite in fp16. Set "
            "max_correction, keep the weights in fp32 or bf16, or use lookahead=True."
        )
    return False


def _scale_(grads: Tensors, factor: Tensor) -> None:
    shards = [local(grad) for grad in grads if grad is not None]
    for device in {shard.device for shard in shards}:
        private.foreach_mul_(
            [shard for shard in shards if shard.device == device], factor.to(device)
        )


class WrappedSteps:
    """Steps the optimizers, and makes a retry after a failed step right or refuses it.

    A failed step cannot put the optimizers' state back, which would take a copy at every step. An
    optimizer that had finished therefore keeps its step, and a retry with the same inputs steps
    only the others.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self.called: Sequence[Optimizer] = ()
        # The optimizers that have begun a step that the wrapper has not finished, and whether each
        # has finished its own part.
        self.ahead: dict[Optimizer, bool] = {}
        self._failed_inputs: object = None
        self.hooks = [each.register_step_pre_hook(self._before_step) for each in optimizers]

    @contextlib.contextmanager
    def calling(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """Tell the hooks that the wrapper, and not the user, is calling these optimizers."""
        before, self.called = self.called, optimizers
        try:
            yield
        finally:
            self.called = before

    @private.disable_dynamo
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Refuse a direct step(), which would make d wrong, or note that the state may change."""
        if optimizer not in self.called:
            private.forget_scaler(optimizer)
            raise RuntimeError(
                f"This {type(optimizer).__name__} is inside a HessianCorrected, so its own step "
                "would skip the correction. Call the wrapper's step(), or give the wrapper to "
                "GradScaler."
            )
        self.ahead[optimizer] = False

    @contextlib.contextmanager
    def attempt(self, step: PreparedStep) -> Iterator[None]:
        """Surround a step, which restores the gradients and the unfinished weights if it raises."""
        if self.ahead and (
            False in self.ahead.values() or _inputs(step, self.ahead) != self._failed_inputs
        ):
            self.check_finished()
            self.ahead.clear()
        try:
            yield
        except BaseException:
            self._failed_inputs = None
            with contextlib.suppress(Exception):  # the first error matters more than a retry
                self._failed_inputs = _inputs(step, self.ahead) if self.ahead else None
            raise
        self.ahead.clear()

    def parts(self) -> list[Part]:
        """Return the optimizers that have yet to take this step.

        A hook that follows an optimizer's step may read or edit the weights of those before it,
        which must then not have been recorded yet. So they all become one part.
        """
        runs: list[tuple[range, list[Optimizer]]] = []
        start = 0
        for optimizer in self._optimizers:
            positions = range(start, start := start + len(params_of(optimizer)))
            if optimizer in self.ahead:
                continue
            if runs and private.has_step_post_hooks(optimizer):
                earlier = [each for _, some in runs for each in some]
                runs = [(range(runs[0][0].start, start), [*earlier, optimizer])]
            else:
                runs.append((positions, [optimizer]))
        return [
            Part(
                positions,
                partial(self._take_all, some),
                partial(self.ahead.update, dict.fromkeys(some, True)),
            )
            for positions, some in runs
        ]

    def _take_all(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            self._take(optimizer, self.hooks[self._optimizers.index(optimizer)])

    def _take(self, optimizer: Optimizer, hook: RemovableHandle) -> None:
        versions = _gradient_versions(optimizer) if _is_new(optimizer) else None
        try:
            private.run_last(hook)  # If another hook raises, the optimizer has then not begun.
            with self.calling([optimizer]):
                optimizer.step()
            self.ahead[optimizer] = False
        except BaseException:
            # The first step allocates the state, so it is the one most likely to run out of memory.
            if versions == _gradient_versions(optimizer):
                optimizer.state.clear()
                self.ahead.pop(optimizer, None)
            raise

    def check_finished(self) -> None:
        """Raise if the optimizers' state does not agree with the weights."""
        if self.called:
            raise RuntimeError(
                "HessianCorrected cannot be saved in the middle of its step. Register the hook on "
                "the wrapper instead of on the optimizer inside it."
            )
        if torn := [each for each, is_finished in self.ahead.items() if not is_finished]:
            raise RuntimeError(
                f"An earlier step failed inside {type(torn[0]).__name__}, which may have updated "
                "part of its state, while its weights were put back. Load a checkpoint, or call "
                "eval() and go on with new optimizers."
            )
        # Optimizers that have never stepped have no d that the failed step could have made stale.
        behind = (each for each in self._optimizers if each not in self.ahead)
        if self.ahead and any(any(each.state.values()) for each in behind):
            names = " and ".join(type(each).__name__ for each in self.ahead)
            raise RuntimeError(
                f"An earlier step failed after {names} had taken its part of it. To finish that "
                "step, call step() again with the same weights, gradients and options. Otherwise "
                "load a checkpoint."
            )


def _is_new(optimizer: Optimizer) -> bool:
    """Whether clearing its state would undo its next step, if that leaves the gradients alone."""
    has_scale = "grad_scale" in vars(optimizer)  # a fused kernel would then write to `.grad` unseen
    return not (any(optimizer.state.values()) or has_scale) and is_torchs(optimizer)


def _gradient_versions(optimizer: Optimizer) -> list[int]:
    return private.versions([p.grad for p in params_of(optimizer) if p.grad is not None])


def _inputs(step: PreparedStep, finished: Iterable[Optimizer]) -> object:
    """Return a value that is equal for steps that have the same result. It waits for the device."""
    tensors = [*step.inputs.params, *step.grads, *(step.hvps or ())]
    tensors += [step.hvp_scale, step.scaler.grad_scale if step.scaler else None]
    sums = [None if t is None else int(checksum(local(t).to_dense())) for t in tensors]
    groups = [g | {"params": None} for each in finished for g in each.param_groups]
    rates = [float(group.get("lr") or 0) for group in groups]  # a tensor's repr is rounded
    return sums, repr(groups), rates, step.inputs.edits
