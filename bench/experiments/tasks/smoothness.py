"""The paper's Figure 4: is one example's gradient much less smooth than a large batch's?"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim import Optimizer

from experiments.run import Run
from experiments.tasks.cifar import Cifar
from experiments.tasks.task import Batch, Scores

Weights = dict[str, Tensor]


def _weights(model: nn.Module) -> Weights:
    return {name: p.detach().clone().requires_grad_() for name, p in model.named_parameters()}


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    return nn.utils.get_total_norm([a - b for a, b in zip(first, second, strict=True)]).item()


class Smoothness(Cifar):
    """Trains as `Cifar`, and measures ‖∇f(x_t) − ∇f(x_{t+1})‖/‖x_t − x_{t+1}‖ at every step."""

    def _gradient(self, model: nn.Module, weights: Weights, batch: Batch) -> list[Tensor]:
        # Copies, because BatchNorm's running statistics are the training run's.
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        loss = self.loss(lambda images: functional_call(model, weights | buffers, images), batch)
        return list(torch.autograd.grad(loss, list(weights.values())))

    def observe(
        self, model: nn.Module, optimizer: Optimizer, run: Run, step: int
    ) -> Callable[[], Scores]:
        before = _weights(model)

        def ratios() -> Scores:
            after = _weights(model)
            moved = _distance(list(before.values()), list(after.values()))
            # The next batch: the one whose Hessian would be multiplied by this step.
            large = tuple(part.to(self.device) for part in next(self.batches(run, step + 1)))
            batches = {"one": tuple(part[:1] for part in large), "batch": large}
            scores = {"step_length": moved}
            # In training mode, BatchNorm makes one image's loss another function than the batch's.
            for mode in ("eval", "train"):
                model.train(mode == "train")
                for name, batch in batches.items():
                    change = _distance(*(self._gradient(model, x, batch) for x in (before, after)))
                    scores[f"max_ratio_{mode}_{name}"] = change / moved if moved else 0.0
            return scores

        return ratios
