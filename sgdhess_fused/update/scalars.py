"""The optimizer's scalars, kept in one tensor on the device so that a step never waits for it.

The two enums give their indices, which match `GlobalScalars` and `ParamScalars` in csrc/layout.h.
"""

import functools
from enum import IntEnum

import torch

from sgdhess_fused.runtime.devices import scalar_dtype


class GlobalScalar(IntEnum):
    MOMENTUM_SUM = 0  # this step's ‖m‖²
    GRADIENT_SUM = 1  # this step's ‖g‖², or for Adam ‖v‖², used only to detect an overflow
    CORRECTED_SUM = 2  # with max_grad_norm, ‖u‖² before the clip
    UNCLIPPED_SUM = 3  # with max_grad_norm, ‖g‖² before the clip
    PAST_SQUARED_NORMS = 4  # the sum of ‖g‖² over all steps before the last one
    LAST_SQUARED_NORM = 5
    SKIPS = 6
    MOMENTUM_NORM = 7
    CLIP_FACTOR = 8
    GRAD_NORM = 9


class ParamScalar(IntEnum):
    STEP = 0  # steps taken
    STEP_SCALE = 1  # d = step_scale × direction
    LOOKAHEAD_SCALE = 2  # the look-ahead offset is lookahead_scale × direction
    STEP_EPS = 3  # Adam's direction is m / (√v + step_eps)
    ETA = 4
    ALPHA = 5
    PUSH_SCALE = 6  # the last push was push_scale × trend
    LARGEST_LR = 7  # of the parameter's group, so far
    CHECKSUM = 8  # of the weights, if they include a look-ahead offset; see offsets.py


@functools.lru_cache(maxsize=None, typed=True)  # Entries that share their keys are faster to read.
def state_key(scalar: IntEnum) -> str:
    """Return the scalar's key in `optimizer.state` and in checkpoints."""
    return "lead_scale" if scalar is ParamScalar.LOOKAHEAD_SCALE else scalar.name.lower()


class DeviceScalars:
    """The global scalars, followed by a row for each parameter. The state holds views of them."""

    def __init__(self, param_count: int, device: torch.device) -> None:
        size = len(GlobalScalar) + param_count * len(ParamScalar)
        self.values = torch.zeros(size, dtype=scalar_dtype(device), device=device)
        self.global_scalars = self.values[: len(GlobalScalar)]
        self.sums = self.values[GlobalScalar.MOMENTUM_SUM :][:2]
        self.gradient_sums = self.values[GlobalScalar.CORRECTED_SUM :][:2]
        self.param_scalars = self.values[len(GlobalScalar) :].view(param_count, len(ParamScalar))
        self.global_scalars[GlobalScalar.CLIP_FACTOR].fill_(1)
