"""Everything the Hessian term needs from autograd that torch does not promise to keep.

tests/torch_private/test_private_autograd.py pins each item.
"""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, once_differentiable
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.checkpoint import GraphExecGroup

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_map_only", "tree_unflatten"]


class AttentionNode(NamedTuple):
    """How one fused kernel's node differs from the others. All are (batch, head, token, width)."""

    bias_name: str | None
    causal_from_bottom_right: bool = False


ATTENTION_NODES = {
    "ScaledDotProductFlashAttentionForCpuBackward0": AttentionNode("attn_mask"),
    "ScaledDotProductFlashAttentionBackward0": AttentionNode(None, causal_from_bottom_right=True),
    "ScaledDotProductEfficientAttentionBackward0": AttentionNode("attn_bias"),
    "ScaledDotProductCudnnAttentionBackward0": AttentionNode("attn_bias"),
}
# Parts of operator names, as `complaint_of` gives them, and what users call each.
REPAIRABLE_OPERATORS = {
    "_scaled_dot_product_flash_attention": "fused scaled_dot_product_attention",
    "_scaled_dot_product_efficient_attention": "fused scaled_dot_product_attention",
    "_scaled_dot_product_cudnn_attention": "fused scaled_dot_product_attention",
    "hardsigmoid": "hardsigmoid",
}
HARDSIGMOID_NODE = "HardsigmoidBackward0"
EMBEDDING_NODE = "EmbeddingBackward0"
WEIGHT_NORM_NODE = "WeightNormInterfaceBackward0"
EMBEDDING_GRADIENT_NODE = "EmbeddingDenseBackwardBackward0"
VENDOR_RNN_NODES = frozenset(
    {"CudnnRnnBackward0", "CudnnRnnBackwardBackward0", "MiopenRnnBackward0"}
)
COMPILED_NODES = frozenset({"CompiledFunctionBackward", "CompiledFunctionBackwardBackward"})
REENTRANT_CHECKPOINT_NODE = "CheckpointFunctionBackward"
LEAF_NODE = "AccumulateGrad"
ONCE_DIFFERENTIABLE_NODE = "Error"
NOT_IMPLEMENTED_NODE = "NotImplemented"
# These nodes look like any other, but their formula only raises or, for the last, gives nothing.
NODES_WITHOUT_FORMULA = {
    "CdistBackwardBackward0": "torch.cdist",
    "PdistBackwardBackward0": "torch.pdist",
    "EmbeddingBagBackwardBackward0": "embedding_bag",
    "EmbeddingBagDenseBackwardBackward0": "embedding_bag",
    "StandardGammaGradBackward0": "Gamma.rsample",
    "WarnNotImplemented": "an operator registered without an autograd kernel",
}

# The function behind both of torch.nn's weight_norm interfaces.
weight_norm = torch._weight_norm

_ONCE_DIFFERENTIABLE_CODE = once_differentiable(lambda ctx: None).__code__


def kind(node: Node) -> str:
    """The name under which the tables above list `node`."""
    name = type(node).__name__
    # Nodes that torch gives no Python class of their own share this one.
    return node.name().rpartition("::")[2] if name == "CppFunction" else name


def running_node() -> Node:
    """The node whose hook is running. A hook that held its node would form a reference cycle."""
    return torch._C._current_autograd_node()


def saved(node: Node, *names: str) -> list[Any]:
    """What `node` kept for its backward, by the argument names in torch's derivatives.yaml."""
    # torch's non-reentrant checkpoint hands out each tensor once per group, and the node has
    # had its turn by the time a hook runs.
    with GraphExecGroup():
        return [getattr(node, f"_saved_{name}") for name in names]


def has_padding_row(node: Any) -> bool:
    """Whether an embedding's node, or its gradient's, has a `padding_idx`."""
    # "None" is −1, which torch reports as an unsigned number.
    return 0 <= node._saved_padding_idx < 2**63


def is_python_function(node: Node) -> bool:
    return isinstance(node, BackwardCFunction)


def is_once_differentiable(node: Any) -> bool:
    """Whether a Python Function's backward is marked so, under however many other decorators."""

    def is_marker(function: Any) -> bool:
        return getattr(function, "__code__", None) is _ONCE_DIFFERENTIABLE_CODE

    return is_marker(inspect.unwrap(node._forward_cls.backward, stop=is_marker))


def is_foreign_once_differentiable(node_type: Any) -> bool:
    """The same for a type of node, if its Function was defined outside torch."""
    function = getattr(node_type, "_forward_cls", None)
    foreign = function is not None and not function.__module__.startswith("torch.")
    return foreign and is_once_differentiable(node_type)


def complaint_of(node: Any) -> str:
    """The message of a NOT_IMPLEMENTED_NODE, which is the only place that names its operator."""
    try:
        node(*[None] * len(node._input_metadata))
    except RuntimeError as error:
        return str(error).splitlines()[0]
    raise AssertionError(f"{node.name()} has a derivative")


def next_sequence_number() -> int:
    """Nodes that this thread creates from now on have at least this `sequence_number`."""
    return torch.autograd._get_sequence_nr()


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


def leaf_of(node: Any) -> Tensor:
    return node.variable


def version(tensor: Tensor) -> int:
    """A counter that every in-place change raises; constant for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def gradient_hooks_muted(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Keep what `Tensor.register_hook` attached from running."""
    muted = [(hooks, dict(hooks)) for tensor in tensors if (hooks := tensor._backward_hooks)]
    for hooks, _ in muted:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, contents in muted:
            hooks.update(contents)


def function_modes() -> list[Any]:
    """The TorchFunctionModes that the next torch call would go through."""
    return torch.overrides._get_current_function_mode_stack()


def softmax_tangent(tangent: Tensor, probabilities: Tensor) -> Tensor:
    """P·(t − Σ P·t) along the last dimension, in one pass."""
    return torch._softmax_backward_data(tangent, probabilities, -1, probabilities.dtype)


def aliases_an_argument(operator: Any) -> bool:
    """Whether an operator seen by a TorchDispatchMode returns a view or writes in place."""
    return any(argument.alias_info is not None for argument in operator._schema.arguments)


def receives_float16(node: Any) -> bool:
    return any(metadata.dtype == torch.float16 for metadata in node._input_metadata)
