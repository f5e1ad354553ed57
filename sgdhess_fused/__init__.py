"""Hessian-corrected momentum for PyTorch, with fused multi-tensor kernels."""

from . import theory
from .hessian.checkpoint import checkpoint
from .hessian.context import twice_differentiable
from .hessian.verify import HvpReport, verify_hvp
from .optim.adam import AdamHess
from .optim.adaptive import AdaptiveSGDHess
from .optim.base import HessianOptimizer
from .optim.compiled import compile_loss
from .optim.normalized import NormalizedSGDHess
from .optim.schedule import CubeRootSchedule
from .optim.sgd import SGDHess
from .zero3.model import shard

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
