"""Checks the Hessian-vector product against differences of gradients."""

from sgdhess_fused.hessian.verify.differences import HvpReport, verify_hvp

__all__ = ["HvpReport", "verify_hvp"]
