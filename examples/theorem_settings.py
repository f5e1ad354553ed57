"""Train a small network with the paper's three algorithms, at the settings of their theorems.

`theory.estimate` measures the constants at the initial weights. They are local estimates and not
bounds, so the theorems' guarantees need not hold along the whole run.
"""

import argparse
import copy
from collections.abc import Sequence
from functools import partial
from itertools import chain, islice, repeat

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from sgdhess_fused import AdaptiveSGDHess, CubeRootSchedule, NormalizedSGDHess, SGDHess, theory


def loss_of(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="steps of each algorithm (1000)")
    if (steps := parser.parse_args(argv).steps) < 1:
        parser.error("--steps must be 1 or more")

    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    everything = images.float() / 8 - 1, labels
    loader = DataLoader(TensorDataset(*everything), batch_size=64, shuffle=True, drop_last=True)
    # The theorems need a smooth loss, which rules out ReLU.
    initial = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))

    found = theory.estimate(partial(loss_of, initial), initial.parameters(), list(loader))
    shared = dict(L=found.L, rho=found.rho, sigma_H=found.sigma_H)
    Delta = loss_of(initial, everything).item()  # because no cross-entropy is below zero
    print(f"Initial loss: {Delta:.3f}\nConstants: {shown(found._asdict())}")

    for algorithm in (1, 2, 3):
        model, schedule = copy.deepcopy(initial), None
        if algorithm == 1:
            settings = theory.clipped(**shared, G=found.G)
            optimizer = SGDHess(model.parameters(), max_norm=found.G)
            schedule = CubeRootSchedule(optimizer, **settings)
        elif algorithm == 2:
            settings = theory.normalized(**shared, sigma_G=found.sigma_G, Delta=Delta, T=steps)
            optimizer = NormalizedSGDHess(model.parameters(), **settings)
        else:
            settings = theory.adaptive(**shared, G=found.G)
            optimizer = AdaptiveSGDHess(model.parameters(), **settings)
        for batch in islice(chain.from_iterable(repeat(loader)), steps):
            optimizer.zero_grad()
            optimizer.correct(loss_of(model, batch)).backward()
            optimizer.step()
            if schedule is not None:
                schedule.step()
        loss = loss_of(model, everything).item()
        print(f"Algorithm {algorithm} ends at loss {loss:.3f}, with {shown(settings)}")


def shown(numbers: dict[str, float]) -> str:
    return ", ".join(f"{name} = {value:.3g}" for name, value in numbers.items())


if __name__ == "__main__":
    main()
