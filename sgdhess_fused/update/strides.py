"""Questions about strides."""

from torch import Tensor


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride, size) from the innermost axis out. The stride of a size-1 axis means nothing."""
    return sorted(axis for axis in zip(tensor.stride(), tensor.shape, strict=True) if axis[1] > 1)


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    filled = 1
    for stride, size in _axes(tensor):
        if stride != filled:
            return False
        filled *= size
    return True


def may_overlap_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    extent = 1
    for stride, size in _axes(tensor):
        if stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape put each element at the same offset."""
    if a.stride() == b.stride() or a.numel() == 0:
        return True
    return all(
        s == t for s, t, size in zip(a.stride(), b.stride(), a.shape, strict=True) if size > 1
    )
