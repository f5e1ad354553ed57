"""What the training loop needs from a task."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from experiments.run import InputError, Run

Batch = tuple[Tensor, ...]
Scores = dict[str, float]


class Task(ABC):
    device: torch.device
    fingerprint: str  # of the data, as prepared
    examples: int  # in an epoch
    keeps_checkpoints = True  # False where a run is short and its state large

    @abstractmethod
    def model(self, run: Run) -> nn.Module: ...

    @abstractmethod
    def batches(self, run: Run, start: int) -> Iterator[Batch]:
        """From step `start` on. A batch depends only on the seed and the step, so runs resume."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """A mean over the batch's rows, so that the losses of its parts add up."""

    @abstractmethod
    def evaluate(self, model: nn.Module, split: str) -> Scores:
        """The scores on "validation" or "test". They include "loss"."""

    def objective(self, scores: Scores) -> float:
        """What tuning minimizes."""
        return scores["loss"]

    def optimizer(self, model: nn.Module, run: Run) -> tuple[Optimizer, LRScheduler] | None:
        """For a task that dictates its optimizer's settings."""
        return None

    def observe(
        self, model: nn.Module, optimizer: Optimizer, run: Run, step: int
    ) -> Callable[[], Scores]:
        """Called before a step; the result is called after it, and its values are tallied."""
        return dict


def generator(*key: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


def shuffled_rows(examples: int, run: Run, start: int) -> Iterator[tuple[int, Tensor]]:
    """Each step with its rows. Every epoch is a new shuffle, and drops its incomplete batch."""
    first_epoch, first = divmod(start, steps_per_epoch(examples, run.batch))
    step = itertools.count(start)
    for epoch in itertools.count(first_epoch):
        order = torch.randperm(examples, generator=generator(run.seed, epoch, 1))
        for rows in order[: examples - examples % run.batch].split(run.batch)[first:]:
            yield next(step), rows
        first = 0


def steps_per_epoch(examples: int, batch: int) -> int:
    if batch > examples:
        raise InputError(
            f"A batch of {batch} is more than the {examples} training examples. "
            "Lower --batch, or give more data."
        )
    return examples // batch


def random_state(device: torch.device, restore: list[Tensor] | None = None) -> list[Tensor]:
    """The state of the generators that a step draws from, after restoring them if asked."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index or 0])
    for source, state in zip(generators, restore or [], strict=False):
        source.set_state(state)
    return [source.get_state() for source in generators]
