"""Why an operator has no exact Hessian term, each with its remedy."""

from torch.autograd.graph import Node

from sgdhess_fused.torch_private import node_types
from sgdhess_fused.torch_private.autograd import node_type, not_implemented_message

REWRITE = (
    "Write that part with differentiable torch operations, or use `lookahead=True`, which needs "
    "no second derivative."
)
_IN_CONTEXT = "Run the forward pass inside `with sgdhess_fused.twice_differentiable():`"
_TOO_LATE = (
    f"{_IN_CONTEXT}, or replace `loss.backward(create_graph=True)` with "
    "`opt.correct(loss).backward()`."
)

COMPILED = (
    "Part of the model went through torch.compile, whose backward cannot be differentiated. "
    "Call the uncompiled model, or give it to `sgdhess_fused.compile_loss`, or keep it "
    "compiled and use `lookahead=True`."
)
VENDOR_RNN = f"The cuDNN and MIOpen RNN kernels have no second derivative. {_IN_CONTEXT}."
REENTRANT_CHECKPOINT = (
    "Reentrant activation checkpointing hides its block from the Hessian term. Use "
    "`sgdhess_fused.checkpoint(module, ...)`. torch's checkpoint with `use_reentrant=False` is "
    "exact too, but saves no memory."
)
SYNC_BATCH_NORM = (
    "SyncBatchNorm's backward sums across ranks outside autograd, so the Hessian term would "
    "miss it. Use BatchNorm or GroupNorm, or lookahead=True with a plain backward()."
)
FSDP2 = (
    "The loss passes through a fully_shard (FSDP2) module, which frees its weights before the "
    "Hessian term is done with them. Use sgdhess_fused.shard(model), or lookahead=True."
)
UNPREPARED_WEIGHT_NORM = f"torch's second derivative of weight_norm is wrong. {_TOO_LATE}"


def without_formula(node: Node) -> str:
    operation = node_types.WITHOUT_FORMULA[node_type(node)]
    return f"torch has no second derivative for {operation}. {REWRITE}"


def not_implemented(node: Node) -> str:
    message = not_implemented_message(node)
    for operator, operation in node_types.NOT_IMPLEMENTED_IN_TORCH_ALONE.items():
        if operator in message:
            return f"torch has no second derivative for {operation}. {_TOO_LATE}"
    return f"torch lacks a second derivative: {message}. {REWRITE}"
