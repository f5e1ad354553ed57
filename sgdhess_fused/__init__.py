"""Hessian-corrected momentum for PyTorch, with fused multi-tensor kernels."""
