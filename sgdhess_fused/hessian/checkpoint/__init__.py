"""Activation checkpointing that saves memory in the second-order pass too."""

from sgdhess_fused.hessian.checkpoint.block import checkpoint

__all__ = ["checkpoint"]
