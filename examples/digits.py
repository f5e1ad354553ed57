"""Trains ResNet-20 on scikit-learn's handwritten digits with four optimizers.

AdamHess uses look-ahead and extrapolation, and is compared with torch's AdamW. SGDHess uses the
paper's exact Hessian correction, and is compared with torch's SGD.
"""

import argparse
import time
from collections.abc import Iterator

import torch
from resnet import resnet
from torch import Tensor, nn
from tqdm import tqdm

from sgdhess_fused import AdamHess, SGDHess

try:
    from sklearn.datasets import load_digits

except ImportError as error:
    raise SystemExit(f"This example needs {error.name}. Run: pip install '.[demo]'") from None

BATCH, HELD_OUT = 64, 400
Split = tuple[Tensor, Tensor]


def build(name: str, params: Iterator[Tensor], backend: str) -> torch.optim.Optimizer:
    if name == "AdamHess":
        # This run is only about a hundred steps long, so the extrapolation starts early.
        slow = dict(extrapolation=0.6, extrapolation_start=20)
        return AdamHess(params, 0.003, lookahead=True, correction=0.2, backend=backend, **slow)
    if name == "torch.optim.AdamW":
        return torch.optim.AdamW(params, 0.003, fused=True)
    if name == "SGDHess":
        return SGDHess(params, 0.05, momentum=0.9, weight_decay=5e-4, backend=backend)
    return torch.optim.SGD(params, 0.05, momentum=0.9, weight_decay=5e-4, fused=True)


def load(device: str) -> tuple[Split, Split]:
    """Return the training split and the held-out split, each as images and labels."""
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None].to(device) / 8 - 1
    labels = torch.tensor(digits.target)[order].to(device)
    return (images[HELD_OUT:], labels[HELD_OUT:]), (images[:HELD_OUT], labels[:HELD_OUT])


def train(model: nn.Module, optimizer: torch.optim.Optimizer, data: Split, epochs: int) -> None:
    images, labels = data
    batches = [b for _ in range(epochs) for b in torch.randperm(len(labels)).split(BATCH)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    with tqdm(batches, desc=f"{type(optimizer).__name__:<8}", unit="step") as progress:
        for batch in progress:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            if isinstance(optimizer, SGDHess):
                loss = optimizer.correct(loss)  # the only line that SGDHess adds to the loop
            loss.backward()
            optimizer.step()
            schedule.step()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    if isinstance(optimizer, AdamHess):
        optimizer.eval()  # removes the look-ahead offset from the weights
        torch.optim.swa_utils.update_bn(images.split(BATCH), model)


@torch.no_grad()
def accuracy(model: nn.Module, data: Split) -> float:
    return (model.eval()(data[0]).argmax(1) == data[1]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=5, help="passes over the training digits")
    parser.add_argument(
        "--backend",
        default="auto",
        choices=["auto", "native", "triton", "foreach", "reference"],
        help="the implementation of this package's updates; auto takes the fastest one available",
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", default=device, help="the torch device to train on")
    parser.add_argument("--seed", type=int, default=0, help="seed for the weights and batch order")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")

    training, held_out = load(args.device)
    rows = []
    for name in ("AdamHess", "torch.optim.AdamW", "SGDHess", "torch.optim.SGD"):
        torch.manual_seed(args.seed)
        model = resnet(20, channels=1).to(args.device)
        optimizer = build(name, model.parameters(), args.backend)
        start = time.perf_counter()
        train(model, optimizer, training, args.epochs)
        seconds = time.perf_counter() - start
        backend = getattr(optimizer, "backend", "torch fused")
        rows.append(f"{name:<19}{backend:<13}{accuracy(model, held_out):>8.1%}{seconds:>8.1f} s")
    print(f"\nResNet-20, {args.epochs} epochs on {args.device}, {HELD_OUT} held-out digits")
    print(f"{'optimizer':<19}{'backend':<13}{'accuracy':>8}{'time':>10}", *rows, sep="\n")


if __name__ == "__main__":
    main()
