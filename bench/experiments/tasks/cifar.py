"""The CIFAR ResNets on CIFAR-10, with random crops and flips."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from resnet import resnet
from torch import Tensor, nn
from torch.nn import functional

from experiments.run import Run, digest
from experiments.tasks.cifar_files import read_cifar
from experiments.tasks.classification import Classification, hold_out
from experiments.tasks.task import Batch, generator, shuffled_rows


def augmented(images: Tensor, source: torch.Generator) -> Tensor:
    """Shifts each image by up to an eighth of its side, and mirrors half of them."""
    count, _, side, _ = images.shape
    margin = side // 8
    rows, columns = torch.randint(2 * margin + 1, (2, count, 1), generator=source) + torch.arange(
        side
    )
    columns = torch.where(torch.rand(count, 1, generator=source) < 0.5, columns.flip(1), columns)
    padded = functional.pad(images, [margin] * 4)
    each = torch.arange(count)[:, None, None]
    # The result has the channels-last layout, on which convolutions are faster.
    return padded[each, :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)


class Cifar(Classification):
    def __init__(
        self,
        data: Path,
        device: torch.device,
        side: int = 32,
        validation: int = 5000,
        train: int | None = None,
        allow_pickle: bool = False,
    ) -> None:
        (images, labels), (test_images, test_labels) = read_cifar(data, allow_pickle)
        settings = str((side, validation, train)).encode()
        self.device = device
        self.fingerprint = digest(images, labels, test_images, test_labels, settings)
        x, test_x = (
            functional.adaptive_avg_pool2d(torch.from_numpy(part).float(), side)
            for part in (images, test_images)
        )
        std, mean = torch.std_mean(x, dim=(0, 2, 3), keepdim=True)
        x, test_x, y = x.sub_(mean).div_(std), test_x.sub_(mean).div_(std), torch.from_numpy(labels)
        kept, held = hold_out(len(x), validation)
        self.images, self.labels = x[kept[:train]], y[kept[:train]]
        self.examples = len(self.labels)
        self.splits = {
            "validation": (x[held], y[held]),
            "test": (test_x, torch.from_numpy(test_labels)),
        }

    def model(self, run: Run) -> nn.Module:
        return resnet(int(run.model["name"].removeprefix("resnet")))

    def batches(self, run: Run, start: int) -> Iterator[Batch]:
        for step, rows in shuffled_rows(self.examples, run, start):
            yield augmented(self.images[rows], generator(run.seed, step, 2)), self.labels[rows]

    def held_out(self, split: str) -> Iterable[Batch]:
        return zip(*(part.split(100) for part in self.splits[split]), strict=True)
