"""The optimizer's scalars, in one tensor on the device so that a step never waits for the host.

The layout is that of `Ledger` and `Row` in csrc/layout.h.
"""

from enum import IntEnum

import torch


class Total(IntEnum):
    """Scalars of the whole optimizer."""

    MOMENTUM_SUM = 0  # this step's ‖m‖²
    GRADIENT_SUM = 1  # this step's ‖g‖²; under Adam ‖v‖², which serves only to reveal an overflow
    PAST_SQUARED_NORMS = 2  # Σ G² up to two steps ago
    LAST_SQUARED_NORM = 3
    SKIPS = 4
    MOMENTUM_NORM = 5
    CLIP_FACTOR = 6


class Column(IntEnum):
    """Scalars of one parameter."""

    STEP = 0  # steps taken
    STEP_SCALE = 1  # d = step_scale × direction
    LEAD_SCALE = 2  # the weights rest lead_scale × direction ahead of the iterate
    STEP_EPS = 3  # Adam's direction is m / (√v + step_eps)
    ETA = 4
    ALPHA = 5


def scalar_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64  # Metal has no fp64


class Ledger:
    def __init__(self, rows: int, device: torch.device) -> None:
        size = len(Total) + rows * len(Column)
        self.values = torch.zeros(size, dtype=scalar_dtype(device), device=device)
        self.totals = self.values[: len(Total)]
        self.sums = self.values[: Total.GRADIENT_SUM + 1]
        self.rows = self.values[len(Total) :].view(rows, len(Column))
        self.totals[Total.CLIP_FACTOR].fill_(1)
