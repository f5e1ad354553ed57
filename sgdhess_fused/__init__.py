"""Hessian-corrected momentum for PyTorch, with fused multi-tensor kernels."""

from sgdhess_fused import theory
from sgdhess_fused.distributed.shard.model import shard
from sgdhess_fused.hessian.checkpoint import checkpoint
from sgdhess_fused.hessian.context import twice_differentiable
from sgdhess_fused.hessian.verify import HvpReport, verify_hvp
from sgdhess_fused.optim.adam import AdamHess
from sgdhess_fused.optim.adaptive import AdaptiveSGDHess
from sgdhess_fused.optim.base import HessianOptimizer
from sgdhess_fused.optim.compile_loss import compile_loss
from sgdhess_fused.optim.normalized import NormalizedSGDHess
from sgdhess_fused.optim.schedule import CubeRootSchedule
from sgdhess_fused.optim.sgd import SGDHess

__all__ = [
    "AdamHess",
    "AdaptiveSGDHess",
    "CubeRootSchedule",
    "HessianOptimizer",
    "HvpReport",
    "NormalizedSGDHess",
    "SGDHess",
    "checkpoint",
    "compile_loss",
    "shard",
    "theory",
    "twice_differentiable",
    "verify_hvp",
]
