"""Compares the order in which tensors keep their elements in memory."""

from torch import Tensor


def axes(tensor: Tensor) -> list[tuple[int, int]]:
    """Return (stride, size) for each axis longer than 1, from the innermost out."""
    return sorted(axis for axis in zip(tensor.stride(), tensor.shape, strict=True) if axis[1] > 1)


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory without gaps, in any order."""
    if tensor.is_contiguous():
        return True
    filled = 1
    for stride, size in axes(tensor):
        if stride != filled:
            return False
        filled *= size
    return True


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of the same shape store each element at the same offset."""
    if a.stride() == b.stride() or a.numel() == 0:
        return True
    strides = zip(a.stride(), b.stride(), a.shape, strict=True)
    return all(s == t for s, t, size in strides if size > 1)
