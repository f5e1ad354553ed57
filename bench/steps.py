"""The models and the training steps that bench/test_step.py times."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from gpt import GPT
from quarter_batch import quarter_backward
from resnet import resnet
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import sgdhess_fused
from sgdhess_fused import SGDHess

OPTIONS = {"lr": 1e-3, "momentum": 0.9}
Step = Callable[[], None]


@dataclass
class Task:
    model: nn.Module
    loss_fn: Callable[[nn.Module, Tensor, Tensor], Tensor]
    inputs: Tensor
    targets: Tensor

    def loss(self, part: slice = slice(None)) -> Tensor:
        return self.loss_fn(self.model, self.inputs[part], self.targets[part])


def _images(depth: int, batch: int, side: int = 32) -> Callable[[torch.device], Task]:
    return lambda device: Task(
        resnet(depth).to(device),
        lambda model, x, y: functional.cross_entropy(model(x), y),
        torch.randn(batch, 3, side, side, device=device),
        torch.randint(10, (batch,), device=device),
    )


def _text(batch: int, tokens: int, **shape: int) -> Callable[[torch.device], Task]:
    return lambda device: Task(
        GPT(context=tokens, **shape).to(device),
        lambda model, x, y: model(x, y),
        *torch.randint(shape.get("vocabulary", 256), (2, batch, tokens), device=device),
    )


TASKS = {
    "tiny-resnet": _images(8, batch=4, side=8),
    "tiny-gpt": _text(4, 16, layers=1, width=16),
    "resnet20": _images(20, batch=128),
    "gpt": _text(16, 128, layers=4, width=256),
    "long-gpt": _text(4, 1024, layers=4, width=128),
    # For a GPU.
    "resnet110": _images(110, batch=512),
    "gpt2": _text(8, 1024, layers=12, width=768, heads=12, vocabulary=50304),
    "long-gpt2": _text(4, 4096, layers=4, width=768, heads=12),
}


def _step(optimizer: torch.optim.Optimizer, backward: Callable[[], object]) -> Step:
    def step() -> None:
        backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _sgd(task: Task) -> Step:
    return _step(
        torch.optim.SGD(task.model.parameters(), **OPTIONS), lambda: task.loss().backward()
    )


def _adamw(task: Task) -> Step:
    return _step(torch.optim.AdamW(task.model.parameters()), lambda: task.loss().backward())


def _keep_graph(task: Task, context: Callable[[], contextlib.AbstractContextManager]) -> Step:
    def backward() -> None:
        with context():
            loss = task.loss()
        loss.backward(create_graph=True)

    return backward


def _unfused_attention() -> contextlib.AbstractContextManager:
    """Without this package, only the MATH backend has a second derivative."""
    return sdpa_kernel(SDPBackend.MATH)


def _adahessian(task: Task) -> Step:
    from pytorch_optimizer import AdaHessian

    optimizer = AdaHessian(task.model.parameters(), lr=1e-6, eps=1e-4)
    return _step(optimizer, _keep_graph(task, _unfused_attention))


def _double_backward(task: Task) -> Step:
    params = list(task.model.parameters())
    optimizer = SGDHess(params, backend="reference", **OPTIONS)

    def step() -> None:
        with _unfused_attention():
            loss = task.loss()
        grads = torch.autograd.grad(loss, params, create_graph=True)
        hvps = torch.autograd.grad(grads, params, optimizer.displacements())
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.detach()
        optimizer.step(hvps=hvps)
        optimizer.zero_grad()

    return step


def _drop_in(task: Task) -> Step:
    optimizer = SGDHess(task.model.parameters(), **OPTIONS)
    return _step(optimizer, _keep_graph(task, sgdhess_fused.twice_differentiable))


def _correct(task: Task) -> Step:
    optimizer = SGDHess(task.model.parameters(), **OPTIONS)
    return _step(optimizer, lambda: optimizer.correct(task.loss()).backward())


def _quarter(task: Task) -> Step:
    optimizer = SGDHess(task.model.parameters(), **OPTIONS)
    return _step(optimizer, lambda: quarter_backward(optimizer, task.loss, len(task.inputs)))


def _lookahead(task: Task) -> Step:
    optimizer = SGDHess(task.model.parameters(), lookahead=True, **OPTIONS)
    return _step(optimizer, lambda: task.loss().backward())


def _compiled_sgd(task: Task) -> Step:
    loss_fn = torch.compile(task.loss_fn, fullgraph=True, dynamic=False)
    optimizer = torch.optim.SGD(task.model.parameters(), **OPTIONS)
    return _step(optimizer, lambda: loss_fn(task.model, task.inputs, task.targets).backward())


def _compiled(task: Task) -> Step:
    optimizer = SGDHess(task.model.parameters(), **OPTIONS)
    corrected = sgdhess_fused.compile_loss(task.model, task.loss_fn, optimizer)
    return _step(optimizer, lambda: corrected(task.inputs, task.targets).backward())


WAYS = {
    "sgd": _sgd,
    "adamw": _adamw,
    "adahessian": _adahessian,
    "double-backward": _double_backward,
    "drop-in": _drop_in,
    "correct": _correct,
    "quarter": _quarter,
    "lookahead": _lookahead,
    "compiled-sgd": _compiled_sgd,
    "compiled": _compiled,
}


def training_step(task_name: str, way: str, device: torch.device) -> Step:
    """A whole step on a model of its own, which has the same weights for every way."""
    torch.manual_seed(0)
    task = TASKS[task_name](device)
    run = WAYS[way](task)

    def step() -> None:
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    # The first step has no displacement, and so no Hessian term.
    step()
    step()
    assert all(param.isfinite().all() for param in task.model.parameters())
    return step
