"""`stats()` as the trainers' loggers take it."""

import torch

from sgdhess_fused.optim.protocol import CorrectedOptimizer


def as_numbers(optimizer: CorrectedOptimizer) -> dict[str, float]:
    """It waits for the device once."""
    stats = optimizer.stats()
    return dict(zip(stats, torch.stack(list(stats.values())).tolist(), strict=True))
