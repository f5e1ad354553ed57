"""`verify_hvp`: the Hessian-vector product against differences of gradients.

In fp32 a step large enough to beat rounding carries some ReLU across its kink, and the difference
is then wrong by as much as a faulty product. So the differences are taken in float64, with steps
small enough to cross none.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sgdhess_fused.hessian import forward_state
from sgdhess_fused.hessian.gradients import autocast_disabled, differentiable_gradients
from sgdhess_fused.hessian.verify.float64 import computing_in_float64

# Fractions of each parameter's size, tried in turn. The large ones serve kernels that round to
# fp32 inside. A wrong product agrees with none, so the best can be kept.
_FLOAT64_STEPS = (1e-8, 1e-10, 1e-6, 1e-4, 1e-3, 1e-2)
_OWN_PRECISION_STEPS = (1e-3, 3e-3, 1e-2, 3e-4)
# Gradients this close in two precisions come from the same random draws and the same kinks.
_SAME_GRADIENT = 1e-5
_SIZE_OF_ZERO_PARAMETER = 1e-2
_WORST_LISTED = 5


@dataclass(frozen=True)
class HvpReport:
    """What `verify_hvp` found. It is true if `ok`, and prints as a sentence.

    Args:
        ok: whether the error is within the tolerance.
        relative_error: ‖product − difference‖ over the larger of their norms.
        worst: (name, that parameter's error relative to the whole product), largest first.

    Example:
        >>> print(HvpReport(ok=False, relative_error=0.5, worst=(("bias", 0.5),)))
        H·d differs from finite differences: relative error 5.0e-01, most in bias (5.0e-01)
    """

    ok: bool
    relative_error: float
    worst: tuple[tuple[str, float], ...]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "agrees with" if self.ok else "differs from"
        text = f"H·d {verdict} finite differences: relative error {self.relative_error:.1e}"
        if self.ok:
            return text
        return f"{text}, most in " + ", ".join(f"{name} ({e:.1e})" for name, e in self.worst)


def verify_hvp(
    loss_fn: Callable[[], Tensor],
    params: Iterable[Tensor] | Iterable[tuple[str, Tensor]],
    *,
    tolerance: float = 1e-3,
    float64: bool = True,
) -> HvpReport:
    """Check the product that `opt.correct` would use, along a random direction d.

    It compares H·d with (g(x + εd) − g(x − εd))/2ε, and so finds what no inspection of the graph
    can, such as a hand-written backward kernel. Weights, modules' buffers, gradients and torch's
    random state are left as they were.

    Args:
        loss_fn: takes no arguments and returns the loss of one fixed batch.
        params: `model.parameters()`, or `model.named_parameters()` for names in the report.
        tolerance: the largest relative error that counts as ok.
        float64: False keeps the model's own precision, for kernels that cannot run in float64.
            Kinks, such as ReLU's, may then raise a false alarm.

    Raises:
        ValueError, TypeError: the loss is not a finite scalar that depends on `params`, or those
            are not real leaf tensors.
        RuntimeError: `correct()` would refuse the loss, it cannot run in float64, or the model is
            already inside DistributedDataParallel.

    Example:
        >>> model, x = torch.nn.Linear(4, 2), torch.randn(8, 4)
        >>> verify_hvp(lambda: model(x).tanh().square().mean(), model.named_parameters()).ok
        True
    """
    names, tensors = _trainable(params)
    probe = _Probe(loss_fn, tensors)
    gradient, product = probe.gradient_and_product()
    with computing_in_float64(tensors) if float64 else contextlib.nullcontext():
        if float64:
            wide_gradient, wide_product = probe.gradient_and_product()
            # The product as training computes it is the better witness, where it is comparable.
            if not _norm(_distances(gradient, wide_gradient)) <= _SAME_GRADIENT * _size(gradient):
                product = wide_product
        reports = []
        for step in _FLOAT64_STEPS if float64 else _OWN_PRECISION_STEPS:
            reports.append(_compare(names, product, probe.difference(step), tolerance))
            if reports[-1].ok:
                break
    return min(reports, key=lambda report: report.relative_error)


class _Probe:
    """Evaluates the loss again and again from the same random state and buffers."""

    def __init__(self, loss_fn: Callable[[], Tensor], params: list[Tensor]) -> None:
        self._loss_fn = loss_fn
        self._params = params
        self._random = forward_state.RandomState(forward_state.devices_in_use(params))
        generator = torch.Generator().manual_seed(0)
        self._direction = [_random_like(param.detach(), generator) for param in params]

    def gradient_and_product(self) -> tuple[list[Tensor], list[Tensor]]:
        with self._loss() as loss:
            grads = differentiable_gradients(loss, self._params, allow_opaque=True)
            if all(grad is None for grad in grads):
                raise ValueError("The loss does not depend on any of params.")
            slopes = [
                (grad.to_dense() * direction.to(grad.dtype)).sum()
                for grad, direction in zip(grads, self._direction, strict=True)
                if grad is not None and grad.requires_grad
            ]
            return self._dense(grads), self._gradient(slopes)

    def difference(self, step: float) -> list[Tensor]:
        ahead, behind = self._gradient_at(step), self._gradient_at(-step)
        return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]

    def _gradient_at(self, step: float) -> list[Tensor]:
        with contextlib.ExitStack() as stack:
            for param, direction in zip(self._params, self._direction, strict=True):
                moved = param.data.add(direction.to(param.dtype), alpha=step)
                forward_state.set_until_exit(stack, param, "data", moved)
            return self._gradient([stack.enter_context(self._loss())])

    def _gradient(self, terms: list[Tensor]) -> list[Tensor]:
        if not terms:
            return self._dense([None] * len(self._params))
        with autocast_disabled(self._params):
            return self._dense(torch.autograd.grad(terms, self._params, allow_unused=True))

    def _dense(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        return [
            torch.zeros_like(param) if grad is None else grad.detach().to_dense()
            for param, grad in zip(self._params, grads, strict=True)
        ]

    @contextlib.contextmanager
    def _loss(self) -> Iterator[Tensor]:
        with contextlib.ExitStack() as stack:

            def lend_copies_of_buffers(module: nn.Module) -> None:
                for name, buffer in forward_state.own_buffers(module).items():
                    forward_state.set_until_exit(stack, module, name, buffer.clone())

            stack.enter_context(torch.enable_grad())
            stack.enter_context(self._random.replayed())
            stack.enter_context(forward_state.before_each_module(lend_copies_of_buffers))
            loss = self._loss_fn()
            if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise ValueError("loss_fn must return a one-element tensor that needs a gradient.")
            if not loss.isfinite():
                raise ValueError(
                    f"loss_fn returned {loss.item()}. Give it a batch with a finite loss."
                )
            yield loss


def _trainable(
    params: Iterable[Tensor] | Iterable[tuple[str, Tensor]],
) -> tuple[list[str], list[Tensor]]:
    if isinstance(params, Tensor):
        raise TypeError("params must be an iterable of tensors, not one tensor.")
    named = (p if isinstance(p, tuple) else (f"params[{i}]", p) for i, p in enumerate(params))
    unique = {param: name for name, param in named if param.requires_grad}
    if not unique:
        raise ValueError("params holds no tensor that needs a gradient.")
    if not all(param.is_floating_point() and param.is_leaf for param in unique):
        raise ValueError("params must be real-valued leaf tensors.")
    return list(unique.values()), list(unique)


def _random_like(param: Tensor, generator: torch.Generator) -> Tensor:
    size = _size([param]) / math.sqrt(max(param.numel(), 1)) or _SIZE_OF_ZERO_PARAMETER
    return (torch.randn(param.shape, generator=generator, device="cpu") * size).to(param)


def _compare(
    names: list[str], product: list[Tensor], difference: list[Tensor], tolerance: float
) -> HvpReport:
    scale = max(_size(product), _size(difference)) or 1.0
    errors = [distance / scale for distance in _distances(product, difference)]
    errors = [math.inf if math.isnan(error) else error for error in errors]
    ranked = sorted(zip(names, errors, strict=True), key=lambda entry: -entry[1])
    return HvpReport(_norm(errors) <= tolerance, _norm(errors), tuple(ranked[:_WORST_LISTED]))


def _distances(first: list[Tensor], second: list[Tensor]) -> list[float]:
    return [_size([a - b]) for a, b in zip(first, second, strict=True)]


def _size(tensors: list[Tensor]) -> float:
    return _norm(tensor.cpu().double().norm().item() for tensor in tensors)


def _norm(values: Iterable[float]) -> float:
    return math.hypot(*values)
