"""A torchvision ResNet on a folder of train/<class>/ and val/<class>/ images."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from experiments.run import InputError, Run, digest
from experiments.tasks.classification import Classification, hold_out
from experiments.tasks.task import Batch, generator, shuffled_rows


def _torchvision() -> ModuleType:
    try:
        import torchvision
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"ImageNet needs torchvision, which does not import: {error}. "
            "Install the torchvision that is built for your torch."
        ) from error
    return torchvision


class _Seeded(Dataset):
    """Indexed by (row, seed), so that a crop does not depend on which worker makes it."""

    def __init__(self, folder: Dataset) -> None:
        self.folder = folder

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, int]:
        row, seed = key
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                return self.folder[row]
            except OSError as error:
                path = self.folder.samples[row][0]
                raise InputError(f"Cannot decode {path}: {error}. Replace or delete it.") from error


class ImageNet(Classification):
    """Validation images are held out of train/, and val/ is the test split."""

    def __init__(
        self, data: Path, device: torch.device, side: int = 224, workers: int = 16
    ) -> None:
        self.vision = _torchvision()
        t = self.vision.transforms
        to_tensor = [t.ToTensor(), t.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
        random = t.Compose([t.RandomResizedCrop(side), t.RandomHorizontalFlip(), *to_tensor])
        centre = t.Compose([t.Resize(side * 8 // 7), t.CenterCrop(side), *to_tensor])
        try:
            self.train, unchanged, test = (
                self.vision.datasets.ImageFolder(data / name, transform)
                for name, transform in [("train", random), ("train", centre), ("val", centre)]
            )
        except OSError as error:
            raise InputError(
                f"Cannot read ImageNet from {data}: {error} Sort the images into train/<class>/ "
                "and val/<class>/; the official validation archive comes unsorted."
            ) from error
        if odd := sorted(set(self.train.classes) ^ set(test.classes)):
            raise InputError(
                f"{len(odd)} classes, such as {odd[0]}, are in only one of {data}'s train/ and "
                "val/, which would shift the labels. Give both the same folders."
            )
        self.device, self.workers = device, min(workers, os.cpu_count() or 1)
        names = [os.path.relpath(path, data) for path, _ in self.train.samples + test.samples]
        self.fingerprint = digest(str((names, side)).encode())
        self.kept, held = hold_out(len(self.train), 10_000)
        self.examples = len(self.kept)
        self.splits = {"validation": (unchanged, held), "test": (test, torch.arange(len(test)))}

    def _loader(self, folder: Dataset, keys: Iterable[list[tuple[int, int]]]) -> DataLoader:
        # With its own generator, starting a loader draws nothing from the run's.
        return DataLoader(
            _Seeded(folder), batch_sampler=keys, num_workers=self.workers, generator=generator(0)
        )

    def model(self, run: Run) -> nn.Module:
        return self.vision.models.get_model(run.model["name"], num_classes=len(self.train.classes))

    def batches(self, run: Run, start: int) -> Iterator[Batch]:
        def keys() -> Iterator[list[tuple[int, int]]]:
            for step, rows in shuffled_rows(self.examples, run, start):
                seeds = torch.randint(2**31, rows.shape, generator=generator(run.seed, step, 2))
                yield list(zip(self.kept[rows].tolist(), seeds.tolist(), strict=True))

        yield from self._loader(self.train, keys())

    def held_out(self, split: str) -> Iterable[Batch]:
        folder, rows = self.splits[split]
        return self._loader(
            folder, [[(row, 0) for row in part.tolist()] for part in rows.split(100)]
        )
