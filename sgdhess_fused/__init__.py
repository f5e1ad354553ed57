"""Hessian-corrected momentum with fused kernels, after the paper arXiv:2103.03265."""

from typing import TYPE_CHECKING

from sgdhess_fused import theory
from sgdhess_fused.curvature.operator import Hessian
from sgdhess_fused.curvature.products import hvp
from sgdhess_fused.hessian.checkpoint.block import checkpoint
from sgdhess_fused.hessian.context import twice_differentiable
from sgdhess_fused.hessian.linear_cross_entropy import linear_cross_entropy
from sgdhess_fused.hessian.nonfinite import NonfiniteTermError
from sgdhess_fused.hessian.registered_functions import register_linear, register_second_derivative
from sgdhess_fused.hessian.verify.differences import HvpReport, verify_hvp
from sgdhess_fused.optim.adam import AdamHess
from sgdhess_fused.optim.adaptive import AdaptiveSGDHess
from sgdhess_fused.optim.base import HessianOptimizer
from sgdhess_fused.optim.compile_loss import compile_loss
from sgdhess_fused.optim.corrected import HessianCorrected
from sgdhess_fused.optim.normalized import NormalizedSGDHess
from sgdhess_fused.optim.schedule import CubeRootSchedule
from sgdhess_fused.optim.sgd import SGDHess

if TYPE_CHECKING:
    from sgdhess_fused.optim.load_planner import LoadPlanner

__version__ = "0.2.0"

__all__ = [
    "AdamHess",
    "AdaptiveSGDHess",
    "CubeRootSchedule",
    "Hessian",
    "HessianCorrected",
    "HessianOptimizer",
    "HvpReport",
    "LoadPlanner",
    "NonfiniteTermError",
    "NormalizedSGDHess",
    "SGDHess",
    "checkpoint",
    "compile_loss",
    "hvp",
    "linear_cross_entropy",
    "register_linear",
    "register_second_derivative",
    "theory",
    "twice_differentiable",
    "verify_hvp",
]


def __getattr__(name: str) -> type:
    if name != "LoadPlanner":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # This imports torch.distributed.checkpoint, which is slow and which some builds of torch lack.
    from sgdhess_fused.optim.load_planner import LoadPlanner

    return LoadPlanner
