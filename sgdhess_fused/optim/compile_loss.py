"""`compile_loss`: `correct()` with the forward pass inside, so that all of it can be compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sgdhess_fused.distributed.dtensor import is_sharded
from sgdhess_fused.hessian.compile.capture import CompiledCorrection
from sgdhess_fused.hessian.compile.loss_graph import refuse
from sgdhess_fused.optim.base import HessianOptimizer
from sgdhess_fused.torch_private import compile as private
from sgdhess_fused.torch_private.optim import uncompiled
from sgdhess_fused.update import checks


def compile_loss(
    model: nn.Module,
    loss_fn: Callable[..., Tensor],
    optimizer: HessianOptimizer,
    *,
    backend: private.Compiler = "inductor",
) -> "CompiledLoss":
    """Return f, such that `f(*batch)` is `optimizer.correct(loss_fn(model, *batch))`, compiled.

        f = compile_loss(model, lambda model, x, y: cross_entropy(model(x), y), optimizer)
        f(x, y).backward()
        optimizer.step()

    Args:
        model: a module, or a DistributedDataParallel around one.
        loss_fn: takes the model and a batch, and returns a scalar.
        backend: what compiles the graph, as for `torch.compile`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, not a {type(loss_fn).__name__}.")
    if not isinstance(optimizer, HessianOptimizer):
        raise TypeError(
            f"optimizer must be one of sgdhess_fused's, not {type(optimizer).__name__}."
        )
    return CompiledLoss(model, loss_fn, optimizer, backend)


class CompiledLoss:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Tensor],
        optimizer: HessianOptimizer,
        backend: private.Compiler,
    ) -> None:
        self._model, self._loss_fn, self._optimizer = model, loss_fn, optimizer
        self._correction = CompiledCorrection(backend)
        self._captured_model = model
        if isinstance(model, DistributedDataParallel):
            self._captured_model = _Unreduced(model.module)

    @uncompiled
    def __call__(self, *batch: Any, weight: float = 1.0) -> Tensor:
        """The corrected loss. `weight` multiplies its Hessian term, as in `correct()`."""
        model, optimizer = self._model, self._optimizer
        if not torch.is_grad_enabled():
            return optimizer.correct(self._loss_fn(model, *batch), weight)
        params = optimizer._params()
        term = optimizer._new_term(params, *optimizer._read_for_correct(weight))
        if any(map(is_sharded, params)):
            refuse("sharded parameters")

        def corrected(*batch: Any) -> Tensor:
            loss = self._correction(self._loss_fn, self._captured_model, batch, params, term)
            checks.check_loss(loss)
            return loss

        if not isinstance(model, DistributedDataParallel):
            loss = corrected(*batch)
        elif private.has_hooks(model):
            refuse("hooks on a DistributedDataParallel", "Register them on its module")
        else:
            loss = private.as_ddp_forward(model, corrected, batch)
        term.corrections.outstanding.add(term.number)
        return loss


class _Unreduced(nn.Module):
    """What loss_fn sees of a DistributedDataParallel, whose own work stays out of the graph."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
