"""One model trained twice, through `correct()` and through `compile_loss`."""

import copy
from dataclasses import dataclass

import torch
from torch import nn
from training import build, network

from sgdhess_fused import compile_loss


def squared_error(model, x, y):
    return (model(x) - y).square().mean()


def batch(t, rows=8, dtype=torch.float64):
    data = torch.randn(rows, 5, generator=torch.Generator().manual_seed(t)).to(dtype)
    return data[:, :3].contiguous(), data[:, 3:].contiguous()


class CountingBackend:
    """Runs the traced graph as it is, which takes no time to compile."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return graph


@dataclass
class Run:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    f: object

    def step(self, *arguments):
        self.optimizer.zero_grad()
        loss = self.f(*arguments)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class Pair:
    def __init__(
        self,
        model=None,
        loss_fn=squared_error,
        case="plain",
        groups=nn.Module.parameters,
        compiler=None,
        tolerance=1e-11,
        **options,
    ):
        model = network() if model is None else model
        twin = copy.deepcopy(model)
        self.counter, self.tolerance, self.time = CountingBackend(), tolerance, 0
        first, second = (build(case, groups(m), **options) for m in (model, twin))

        def disable_dynamo(*arguments, weight=1.0):
            return first.correct(loss_fn(model, *arguments), weight)

        f = compile_loss(twin, loss_fn, second, backend=compiler or self.counter)
        self.eager, self.compiled = Run(model, first, disable_dynamo), Run(twin, second, f)

    @property
    def compiles(self):
        return len(self.counter.graphs)

    def both(self, action):
        """Do `action` to each run, from the same random state, and compare all that comes of it."""
        self.time += 1
        seen = []
        for run in (self.eager, self.compiled):
            torch.manual_seed(self.time)
            result = action(run)
            seen.append(
                dict(
                    result=result if isinstance(result, torch.Tensor) else None,
                    state=run.model.state_dict(),
                    grads={name: p.grad for name, p in run.model.named_parameters()},
                )
            )
        torch.testing.assert_close(seen[1], seen[0], rtol=0, atol=self.tolerance)

    def train(self, steps=3, batch=batch):
        for _ in range(steps):
            self.both(lambda run: run.step(*batch(self.time)))
        return self


def compiled(model=None, loss_fn=squared_error, **options):
    """A compiled run with no twin."""
    model = network() if model is None else model
    optimizer = build("plain", model.parameters(), **options)
    return Run(model, optimizer, compile_loss(model, loss_fn, optimizer, backend="eager"))


def around(*middle):
    """A network of the usual inputs and outputs, with five features passing through `middle`."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 2)).double()
