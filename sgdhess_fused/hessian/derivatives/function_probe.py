"""Tries one custom Function by itself, on copies of the arguments of a real call.

Each test takes the same number of runs whatever it finds, in case the Function communicates.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.torch_private.autograd import tree_flatten, tree_unflatten

# Pairs of relative steps. The first crosses no kink, the last is lost in no rounding.
_FLOAT64_STEPS = ((1e-7, 3e-7), (1e-3, 3e-3), (2e-2, 6e-2), (0.15, 0.45))
_TOLERANCE = 2e-2
# A missing term is the same at both steps of a pair. Rounding, kinks and truncation change with
# the step by at least twice this.
_SAME_RESIDUAL = 0.3
# Beyond this many elements, copies in float64 might not fit beside the model.
_LARGEST_IN_FLOAT64 = 2**24

Call = Callable[..., Any]


def hides_curvature(call: Call, arguments: Sequence[Any]) -> bool | None:
    """Whether the gradient changes in a way that its graph does not show. None if it cannot run."""
    for dtype in _precisions(arguments):
        with contextlib.suppress(Exception):  # a kernel for other dtypes, or too little memory
            return _Probe(arguments, dtype).hides_curvature(call)
    return None


def compare(call: Call, reference: Call, arguments: Sequence[Any]) -> tuple[bool, bool]:
    """Whether their gradients are the same, and whether `call` writes to an argument."""
    probe = _Probe(arguments, None)
    (ours, writes), (theirs, _) = probe.gradient(call, 0), probe.gradient(reference, 0)
    error = _norm(_minus(ours, theirs))
    return error <= 2 * _TOLERANCE * _norm(theirs), writes


def _precisions(arguments: Sequence[Any]) -> list[torch.dtype | None]:
    size = sum(value.numel() for value in tree_flatten(arguments)[0] if isinstance(value, Tensor))
    return [torch.float64, torch.float32, None][size > _LARGEST_IN_FLOAT64 :]


class _Probe:
    """Gradients of a fixed random sum of the outputs, at points on a line through the arguments."""

    def __init__(self, arguments: Sequence[Any], dtype: torch.dtype | None) -> None:
        values, self._structure = tree_flatten(arguments)
        self._varied = [
            i for i, v in enumerate(values) if isinstance(v, Tensor) and v.requires_grad
        ]
        self._values = [_cast(value, dtype) for value in values]
        self._is_float64 = dtype == torch.float64
        self._directions = []
        for seed, i in enumerate(self._varied):
            # Relative changes keep signs and zeros, and so stay in the Function's domain.
            # The first breaks ties.
            x = self._values[i]
            self._values[i] = x = (
                x * (1 + 1e-2 * _noise(x, -1 - seed)) if x.any() else _noise(x, -1)
            )
            self._directions.append(x.nan_to_num(0, 0, 0) * _noise(x, 100 + seed))

    def hides_curvature(self, call: Call) -> bool:
        with self._run(call, 0) as (total, points, _):
            grads = torch.autograd.grad(total, points, create_graph=True, materialize_grads=True)
            slope = sum((g * d).sum() for g, d in zip(grads, self._directions, strict=True))
            product = _gradients(slope, points)
        del grads, slope, total, points

        agrees = differs = False
        for steps in _FLOAT64_STEPS[not self._is_float64 :]:
            near, far = (self._difference(call, step) for step in steps)
            residual, size = _minus(far, product), max(_norm(far), _norm(product))
            if _norm(far) == 0 and steps != _FLOAT64_STEPS[-1]:
                continue  # perhaps lost in rounding
            if min(_norm(residual), _norm(_minus(near, product))) <= _TOLERANCE * size:
                agrees = True
            elif _norm(_minus(near, far)) <= _SAME_RESIDUAL * _norm(residual):
                differs = True
        return differs and not agrees

    def gradient(self, call: Call, step: float) -> tuple[list[Tensor], bool]:
        """And whether `call` wrote to an argument."""
        with self._run(call, step) as (total, points, was_written):
            return _gradients(total, points), was_written()

    def _difference(self, call: Call, step: float) -> list[Tensor]:
        change = _minus(self.gradient(call, step)[0], self.gradient(call, -step)[0])
        return [each / (2 * step) for each in change]

    @contextlib.contextmanager
    def _run(
        self, call: Call, step: float
    ) -> Iterator[tuple[Any, list[Tensor], Callable[[], bool]]]:
        device = self._directions[0].device
        others = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(others, device_type=device.type), torch.enable_grad():
            values = list(self._values)
            for i, direction in zip(self._varied, self._directions, strict=True):
                values[i] = values[i].add(direction, alpha=step).requires_grad_()
            copies = [value.clone() if isinstance(value, Tensor) else value for value in values]
            outputs = tree_flatten(call(*tree_unflatten(copies, self._structure)))[0]
            varying = [t for t in outputs if isinstance(t, Tensor) and t.requires_grad]
            total = sum((t * _noise(t, seed)).sum() for seed, t in enumerate(varying))
            pairs = [(a, b) for a, b in zip(values, copies, strict=True) if isinstance(a, Tensor)]
            points = [values[i] for i in self._varied]
            yield total, points, lambda: not all(torch.equal(*pair) for pair in pairs)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.layout == torch.strided and value.numel() and not value.untyped_storage().size():
        value = _noise(value, -2)  # another layer's weight, which FSDP2 has freed
    return value.detach().to(dtype) if dtype and value.is_floating_point() else value.detach()


def _noise(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.randn(like.shape, generator=generator, device=like.device).to(like.dtype)


def _gradients(total: Any, points: list[Tensor]) -> list[Tensor]:
    if not (isinstance(total, Tensor) and total.requires_grad):
        return [torch.zeros_like(point) for point in points]
    return list(torch.autograd.grad(total, points, materialize_grads=True))


def _minus(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    return [(a - b).nan_to_num(0, 0, 0) for a, b in zip(first, second, strict=True)]


def _norm(tensors: list[Tensor]) -> float:
    wide = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in tensors)
    return math.hypot(*(t.nan_to_num(0, 0, 0).norm().item() for t in wide))
