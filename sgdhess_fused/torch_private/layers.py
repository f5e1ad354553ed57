"""The autograd nodes and backward kernels that hessian.shortcuts relies on.

tests/torch_private/test_private_shortcuts.py pins each item.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

__all__ = ["aten"]

aten = torch.ops.aten


class Layout(NamedTuple):
    """What a kind of node saves, by the argument names in torch's derivatives.yaml."""

    kind: str
    # Where the node's gradients for the input, the weight and the bias are, as far as it has them.
    slots: tuple[int, ...]
    tensors: tuple[str, ...]
    options: tuple[str, ...] = ()


MM = Layout("MmBackward0", (0, 1), ("self", "mat2"))
ADDMM = Layout("AddmmBackward0", (1, 2, 0), ("mat1", "mat2"), ("alpha", "beta"))
CONVOLUTION = Layout(
    "ConvolutionBackward0",
    (0, 1, 2),
    ("input", "weight"),
    ("stride", "padding", "dilation", "transposed", "output_padding", "groups"),
)
# result1 and result2 are the mean and 1/√(variance + ε).
_NORM_TENSORS = ("input", "weight", "result1", "result2")
BATCH_NORM = Layout("NativeBatchNormBackward0", (0, 1, 2), _NORM_TENSORS, ("training",))
CUDNN_BATCH_NORM = BATCH_NORM._replace(kind="CudnnBatchNormBackward0")
LAYER_NORM = Layout("NativeLayerNormBackward0", (0, 1, 2), _NORM_TENSORS, ("normalized_shape",))
GELU = Layout("GeluBackward0", (0,), ("self",), ("approximate",))
SILU = Layout("SiluBackward0", (0,), ("self",))
RELU = Layout("ReluBackward0", (0,), ("result",))
LOG_SOFTMAX = Layout("LogSoftmaxBackward0", (0,), ("result",), ("dim",))

TRANSPOSE_NODE = "TBackward0"
CAST_NODE = "ToCopyBackward0"


def saved_tensors(node: Any, layout: Layout) -> list[Tensor | None] | None:
    """None if they went through `saved_tensors_hooks`, which may recompute them at each reading."""
    if any(getattr(node, f"_raw_saved_{name}").unpack_hook for name in layout.tensors):
        return None
    return [getattr(node, f"_saved_{name}") for name in layout.tensors]


def saved_options(node: Any, layout: Layout) -> list[Any]:
    return [getattr(node, f"_saved_{name}") for name in layout.options]


def signed(option: int) -> int:
    """torch reports a saved integer as an unsigned one."""
    return option - 2**64 if option >= 2**63 else option


def is_immutable_zero(tensor: Tensor) -> bool:
    """Some gradients, such as sgn's, are zeros with no memory, and so are products with them."""
    return tensor._is_zerotensor()
