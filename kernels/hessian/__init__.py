"""Second derivatives in Triton. Each has a plain formula in sgdhess_fused/hessian/derivatives/.

Names ending in `_dot` are derivatives along the tangents. An argument that is None is absent or
zero, and compiles to a kernel without it. Arithmetic is in fp32.
"""
