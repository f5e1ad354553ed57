"""The one registry of second derivatives, and the pass over a graph that applies it.

An operator with no entry has autograd's own second derivative. To give it another, or to refuse it,
add a row here: `correct()`, the drop-in way, `checkpoint` and `compile_loss` all read this table.
"""

from collections.abc import Collection, Iterable

from torch.autograd.graph import Node

from sgdhess_fused.hessian.derivatives import (
    activations,
    attention,
    custom_functions,
    doubts,
    dtensor,
    embedding,
    norms,
    products,
    refusals,
)
from sgdhess_fused.hessian.derivatives.entries import (
    BackwardRefusal,
    Entry,
    Exact,
    Fast,
    Refusal,
    Stage,
)
from sgdhess_fused.hessian.derivatives.graph import Graph
from sgdhess_fused.torch_private import node_types
from sgdhess_fused.torch_private.autograd import is_python_function

# Stands for every torch.autograd.Function that has no row of its own.
OTHER_FUNCTIONS = "<custom Function>"
# The rows that catch a backward which hides from autograd. verify_hvp measures the damage instead.
OPAQUE = (OTHER_FUNCTIONS, node_types.ONCE_DIFFERENTIABLE)

# By the type of node. Rows apply in this order, so an earlier refusal speaks first.
REGISTRY: dict[str, list[Entry | Fast]] = {}


def register(types: str | Iterable[str], *entries: Entry | Fast) -> None:
    for name in [types] if isinstance(types, str) else types:
        REGISTRY.setdefault(name, []).extend(entries)


def prepare(graph: Graph, stage: Stage, *, skip: Collection[str] = ()) -> None:
    """Make a product through `graph` exact, or raise RuntimeError with the remedy."""
    doubts.refuse(graph, stage)
    custom = [
        node
        for name, nodes in graph.by_type.items()
        if name not in REGISTRY and is_python_function(nodes[0])
        for node in nodes
    ]
    for name, entries in REGISTRY.items():
        nodes = custom if name == OTHER_FUNCTIONS else graph.of_type(name)
        for entry in entries if nodes and name not in skip else ():
            if not isinstance(entry, Fast) and stage in entry.stages:
                for node in nodes:
                    entry.apply(node)


def fast_formulas(graph: Graph) -> dict[Node, Fast]:
    return {
        node: entry
        for name, nodes in graph.by_type.items()
        for entry in REGISTRY.get(name, ())
        if isinstance(entry, Fast) and name not in doubts.dropped
        for node in nodes
    }


# Distributed training.
_UNPREPARED_DTENSOR = Refusal(dtensor.NOT_IN_DROP_IN, Stage.DROP_IN)
register(node_types.FROM_LOCAL, Exact(dtensor.from_local), _UNPREPARED_DTENSOR)
register(node_types.TO_LOCAL, Exact(dtensor.to_local), _UNPREPARED_DTENSOR)
register(node_types.REDISTRIBUTE, Exact(dtensor.redistribute), _UNPREPARED_DTENSOR)
register(node_types.LEAF, Refusal(dtensor.restarted_graph, Stage.DROP_IN))
register(node_types.LOG_SOFTMAX.name, BackwardRefusal(dtensor.loss_parallel))
register(node_types.SYNC_BATCH_NORM, Refusal(refusals.SYNC_BATCH_NORM, Stage.LOSS))
register(node_types.FSDP2, Refusal(refusals.FSDP2, Stage.LOSS))

# No second derivative can be had.
register(node_types.COMPILED, Refusal(refusals.COMPILED))
register(node_types.VENDOR_RNN, Refusal(refusals.VENDOR_RNN))
register(node_types.REENTRANT_CHECKPOINT, Refusal(refusals.REENTRANT_CHECKPOINT))
register(node_types.WITHOUT_FORMULA, Refusal(refusals.without_formula, Stage.AFTER_BACKWARD))
register(node_types.NOT_IMPLEMENTED, Refusal(refusals.not_implemented, Stage.AFTER_BACKWARD))
register(
    OTHER_FUNCTIONS,
    BackwardRefusal(custom_functions.opaque_backward),
    Refusal(custom_functions.once_differentiable, Stage.DROP_IN),
)
register(
    node_types.ONCE_DIFFERENTIABLE, Refusal(custom_functions.UNNAMED_MARKED, Stage.AFTER_BACKWARD)
)

# torch's is missing or wrong.
register(node_types.ATTENTION, Exact(attention.gradients))
register(node_types.HARDSIGMOID, Exact(activations.hardsigmoid_gradients))
_WEIGHT_NORM = Exact(norms.weight_norm_gradients)
register(
    node_types.WEIGHT_NORM,
    _WEIGHT_NORM,
    Refusal(
        lambda node: None if _WEIGHT_NORM.is_on(node) else refusals.UNPREPARED_WEIGHT_NORM,
        Stage.AFTER_BACKWARD,
    ),
)
register(node_types.EMBEDDING, Refusal(embedding.sparse_with_padding))
register(node_types.EMBEDDING_GRADIENT, Exact(embedding.second_derivative, Stage.AFTER_BACKWARD))

# torch's is right but slow.
for _fast in (
    Fast(node_types.MM, products.matrix_product, products.is_plain, ignores_weight_grad=True),
    Fast(node_types.ADDMM, products.matrix_product, products.is_plain, ignores_weight_grad=True),
    Fast(node_types.CONVOLUTION, products.convolution, ignores_weight_grad=True),
    Fast(node_types.BATCH_NORM, norms.batch_norm, norms.is_training),
    Fast(node_types.CUDNN_BATCH_NORM, norms.batch_norm, norms.is_training),
    Fast(node_types.LAYER_NORM, norms.layer_norm),
    Fast(node_types.GELU, activations.gelu),
    Fast(node_types.SILU, activations.silu),
    Fast(node_types.RELU, activations.relu),
    Fast(node_types.LOG_SOFTMAX, activations.log_softmax),
):
    register(_fast.layer.name, _fast)
