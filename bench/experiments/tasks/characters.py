"""A character-level GPT on one text file."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import torch
from gpt import GPT
from torch import Tensor, nn

from experiments.files import read_text
from experiments.run import InputError, Run, digest
from experiments.tasks.task import Batch, Scores, Task, generator


class Characters(Task):
    """The first 90% trains, the next 5% validates and the last 5% tests."""

    def __init__(self, data: Path, device: torch.device, context: int) -> None:
        text = read_text(data)
        twentieth = len(text) // 20
        if twentieth <= context:
            raise InputError(
                f"{data} has {len(text)} characters. Give a text of at least {20 * (context + 1)}."
            )
        index = {character: i for i, character in enumerate(sorted(set(text)))}
        ids = torch.tensor([index[character] for character in text])
        self.device, self.context, self.vocabulary = device, context, len(index)
        self.fingerprint = digest(text.encode(), str(context).encode())
        self.train, validation, test = ids.tensor_split([-2 * twentieth, -twentieth])
        self.held_out = {"validation": validation, "test": test}
        self.examples = len(self.train) // context

    def model(self, run: Run) -> nn.Module:
        return GPT(context=self.context, vocabulary=self.vocabulary, **run.model)

    def batches(self, run: Run, start: int) -> Iterator[Batch]:
        windows = self.train.unfold(0, self.context + 1, 1)
        for step in itertools.count(start):
            rows = torch.randint(len(windows), (run.batch,), generator=generator(run.seed, step))
            yield (windows[rows],)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        (windows,) = batch
        return model(windows[:, :-1], windows[:, 1:])

    def evaluate(self, model: nn.Module, split: str) -> Scores:
        windows = self.held_out[split].unfold(0, self.context + 1, self.context).to(self.device)
        total = sum(self.loss(model, (part,)).item() * len(part) for part in windows.split(32))
        return {"loss": total / len(windows)}
