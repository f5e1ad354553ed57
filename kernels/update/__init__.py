"""The fused update in Triton. Its maths is that of csrc/scalars.h and csrc/element.h."""
