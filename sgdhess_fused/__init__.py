"""Hessian-corrected momentum for PyTorch, with fused multi-tensor kernels."""

from . import theory
from .hessian.context import twice_differentiable
from .optim.adam import AdamHess
from .optim.adaptive import AdaptiveSGDHess
from .optim.base import HessianOptimizer
from .optim.normalized import NormalizedSGDHess
from .optim.schedule import CubeRootSchedule
from .optim.sgd import SGDHess
from .zero3.model import shard

__all__ = [
    "AdamHess",
    "AdaptiveSGDHess",
    "CubeRootSchedule",
    "HessianOptimizer",
    "NormalizedSGDHess",
    "SGDHess",
    "shard",
    "theory",
    "twice_differentiable",
]
