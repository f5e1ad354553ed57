"""The models and the training steps that bench/test_step.py times."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from experiments import recipes
from gpt import GPT, gpt2
from part_batch import part_backward
from resnet import resnet
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import sgdhess_fused
from sgdhess_fused import SGDHess

OPTIONS = {"lr": 1e-3, "momentum": 0.9}
PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16}  # for autocast; the weights stay fp32


@dataclass
class Task:
    model: nn.Module
    loss_fn: Callable[[nn.Module, Tensor, Tensor], Tensor]
    inputs: Tensor
    targets: Tensor
    autocast_dtype: torch.dtype | None = None

    def autocast(self) -> torch.autocast:
        dtype = self.autocast_dtype
        return torch.autocast(self.inputs.device.type, dtype, enabled=dtype is not None)

    def loss(self, rows: slice = slice(None)) -> Tensor:
        with self.autocast():
            return self.loss_fn(self.model, self.inputs[rows], self.targets[rows])


def _images(depth: int, batch: int, side: int = 32) -> Task:
    return Task(
        resnet(depth),
        lambda model, x, y: functional.cross_entropy(model(x), y),
        torch.randn(batch, 3, side, side),
        torch.randint(10, (batch,)),
    )


def _text(model: GPT, batch: int) -> Task:
    ids = torch.randint(model.tokens.num_embeddings, (2, batch, model.positions.num_embeddings))
    return Task(model, lambda model, x, y: model(x, y), *ids)


TASKS: dict[str, Callable[[], Task]] = {
    "tiny-resnet": lambda: _images(8, batch=4, side=8),
    "tiny-gpt": lambda: _text(GPT(layers=1, width=16, context=16), batch=4),
    "resnet20": lambda: _images(20, batch=128),
    "gpt": lambda: _text(GPT(layers=4, width=256, context=128), batch=16),
    "long-gpt": lambda: _text(GPT(layers=4, width=128, context=1024), batch=4),
    # These need a GPU.
    "resnet110": lambda: _images(110, batch=512),
    "gpt2": lambda: _text(gpt2(), batch=8),
    "gpt2-batch16": lambda: _text(gpt2(), batch=16),
    "long-gpt2": lambda: _text(GPT(layers=4, width=768, heads=12, context=4096), batch=4),
}


@dataclass
class Step:
    optimizer: torch.optim.Optimizer
    backward: Callable[[], object]
    arguments: dict[str, Any] = field(default_factory=dict)  # what `backward` passes to step()

    def __call__(self) -> None:
        try:
            self.backward()
            self.optimizer.step(**self.arguments)
        finally:
            # This also runs after running out of memory: a gradient's graph keeps its model alive.
            self.optimizer.zero_grad()
            self.arguments.clear()
        torch.get_device_module(self.device).synchronize(self.device)

    @property
    def params(self) -> list[Tensor]:
        return self.optimizer.param_groups[0]["params"]

    @property
    def device(self) -> torch.device:
        return self.params[0].device


def _plain(make: Callable[..., torch.optim.Optimizer], task: Task) -> Step:
    return Step(make(task.model.parameters()), lambda: task.loss().backward())


def _keep_graph(task: Task, context: Callable[[], AbstractContextManager]) -> Callable[[], None]:
    def backward() -> None:
        with context():
            loss = task.loss()
        loss.backward(create_graph=True)

    return backward


def unfused_attention() -> AbstractContextManager:
    """Without this package, only the MATH backend has a second derivative."""
    return sdpa_kernel(SDPBackend.MATH)


def _adahessian(task: Task) -> Step:
    from pytorch_optimizer import AdaHessian

    optimizer = AdaHessian(task.model.parameters(), lr=1e-6, eps=1e-4)
    return Step(optimizer, _keep_graph(task, unfused_attention))


def _double_backward(task: Task) -> Step:
    params, arguments = list(task.model.parameters()), {}
    optimizer = SGDHess(params, backend="reference", **OPTIONS)

    def backward() -> None:
        with unfused_attention():
            loss = task.loss()
        grads = torch.autograd.grad(loss, params, create_graph=True)
        arguments["hvps"] = torch.autograd.grad(grads, params, optimizer.displacements())
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.detach()

    return Step(optimizer, backward, arguments)


def _create_graph(task: Task) -> Step:
    optimizer = SGDHess(task.model.parameters(), **OPTIONS)
    return Step(optimizer, _keep_graph(task, sgdhess_fused.twice_differentiable))


def _correct(task: Task) -> Step:
    optimizer = SGDHess(task.model.parameters(), **OPTIONS)
    return Step(optimizer, lambda: optimizer.correct(task.loss()).backward())


def _limited(task: Task) -> Step:
    optimizer = SGDHess(task.model.parameters(), max_correction=0.25, **OPTIONS)
    return Step(optimizer, lambda: optimizer.correct(task.loss()).backward())


def _wrapped_adamw(params: Iterable[Tensor]) -> torch.optim.Optimizer:
    return sgdhess_fused.HessianCorrected(torch.optim.AdamW(params), lookahead=True)


def _muon(wraps: bool, task: Task) -> Step:
    """Muon and AdamW, as in the experiments. The wrapper adds look-ahead and extrapolation."""
    options = dict(lr=1e-3, weight_decay=0.1)
    ours = partial(recipes.wrapped_muon, correction=0.2, extrapolation=0.6, extrapolation_start=0)
    optimizer = (ours if wraps else recipes.muon)(task.model, **options)
    return Step(optimizer, lambda: task.loss().backward())


def _part(parts: int, task: Task) -> Step:
    optimizer = SGDHess(task.model.parameters(), **OPTIONS)
    return Step(optimizer, lambda: part_backward(optimizer, task.loss, len(task.inputs), parts))


def _compiled_sgd(task: Task) -> Step:
    loss_fn = torch.compile(task.loss_fn, fullgraph=True, dynamic=False)
    return MODES["sgd"](replace(task, loss_fn=loss_fn))


def _compiled(task: Task) -> Step:
    optimizer = SGDHess(task.model.parameters(), **OPTIONS)
    corrected = sgdhess_fused.compile_loss(task.model, task.loss_fn, optimizer)
    compiled = replace(task, loss_fn=lambda _, x, y: corrected(x, y))
    return Step(optimizer, lambda: compiled.loss().backward())


# The modes that users run most come first, so that a run that is cut short has measured them.
MODES: dict[str, Callable[[Task], Step]] = {
    "sgd": partial(_plain, partial(torch.optim.SGD, **OPTIONS)),
    "correct": _correct,
    "quarter": partial(_part, 4),
    "lookahead": partial(_plain, partial(SGDHess, lookahead=True, **OPTIONS)),
    "eighth": partial(_part, 8),
    "adamw": partial(_plain, torch.optim.AdamW),
    "wrapped": partial(_plain, _wrapped_adamw),
    "muon": partial(_muon, False),
    "wrapped-muon": partial(_muon, True),
    "limited": _limited,
    "create-graph": _create_graph,
    "double-backward": _double_backward,
    "adahessian": _adahessian,
    "compiled-sgd": _compiled_sgd,
    "compiled": _compiled,
}


def training_step(task_name: str, mode: str, device: torch.device, precision: str) -> Step:
    """Returns a warmed-up training step on a new model. Every mode gets the same weights."""
    torch.manual_seed(0)
    with device:  # The host would take seconds to initialize GPT-2's weights.
        task = TASKS[task_name]()
    step = MODES[mode](replace(task, autocast_dtype=PRECISIONS[precision]))
    # The first step has no displacement, and so no Hessian correction.
    step()
    step()
    return step
