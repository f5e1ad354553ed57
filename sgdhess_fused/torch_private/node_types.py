"""The names of torch's autograd nodes, as `autograd.node_type` gives them, and what each saves.

tests/torch_private/ pins each item.
"""

from typing import NamedTuple

LEAF = "AccumulateGrad"
TRANSPOSE = "TBackward0"
CAST = "ToCopyBackward0"
MUL = "MulBackward0"

# By their nodes' names without "Backward" and its number.
PRODUCTS = {"Mul", "Div", "Dot", "Mv", "Mm", "Bmm"}
PIECEWISE_LINEAR = {
    *("Abs", "Relu", "LeakyRelu", "Hardtanh", "Clamp", "ClampMin", "ClampMax", "NanToNum"),
    *("Max", "Min", "Amax", "Amin", "Maximum", "Minimum", "Fmax", "Fmin", "Median", "Nansum"),
}
# Saved tensors that only say which elements pass.
SELECTORS = {"condition", "mask", "index", "indices"}


class Layer(NamedTuple):
    """What a layer's node saves, by the argument names in torch's derivatives.yaml."""

    name: str
    # Where the node's gradients for the input, the weight and the bias are, as far as it has them.
    slots: tuple[int, ...]
    tensors: tuple[str, ...]
    options: tuple[str, ...] = ()


MM = Layer("MmBackward0", (0, 1), ("self", "mat2"))
ADDMM = Layer("AddmmBackward0", (1, 2, 0), ("mat1", "mat2"), ("alpha", "beta"))
CONVOLUTION = Layer(
    "ConvolutionBackward0",
    (0, 1, 2),
    ("input", "weight"),
    ("stride", "padding", "dilation", "transposed", "output_padding", "groups"),
)
# result1 and result2 are the mean and 1/√(variance + ε).
_NORM_TENSORS = ("input", "weight", "result1", "result2")
BATCH_NORM = Layer("NativeBatchNormBackward0", (0, 1, 2), _NORM_TENSORS, ("training",))
CUDNN_BATCH_NORM = BATCH_NORM._replace(name="CudnnBatchNormBackward0")
LAYER_NORM = Layer("NativeLayerNormBackward0", (0, 1, 2), _NORM_TENSORS, ("normalized_shape",))
GELU = Layer("GeluBackward0", (0,), ("self",), ("approximate",))
SILU = Layer("SiluBackward0", (0,), ("self",))
RELU = Layer("ReluBackward0", (0,), ("result",))
LOG_SOFTMAX = Layer("LogSoftmaxBackward0", (0,), ("result",), ("dim",))


class Attention(NamedTuple):
    """How one fused kernel's node differs from the others. All are (batch, head, token, width)."""

    bias_name: str | None
    causal_from_bottom_right: bool = False


ATTENTION = {
    "ScaledDotProductFlashAttentionForCpuBackward0": Attention("attn_mask"),
    "ScaledDotProductFlashAttentionBackward0": Attention(None, causal_from_bottom_right=True),
    "ScaledDotProductEfficientAttentionBackward0": Attention("attn_bias"),
    "ScaledDotProductCudnnAttentionBackward0": Attention("attn_bias"),
}
HARDSIGMOID = "HardsigmoidBackward0"
WEIGHT_NORM = "WeightNormInterfaceBackward0"
EMBEDDING = "EmbeddingBackward0"
EMBEDDING_GRADIENT = "EmbeddingDenseBackwardBackward0"
VENDOR_RNN = ("CudnnRnnBackward0", "CudnnRnnBackwardBackward0", "MiopenRnnBackward0")
COMPILED = ("CompiledFunctionBackward", "CompiledFunctionBackwardBackward")
REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"

SYNC_BATCH_NORM = "SyncBatchNormBackward"
FSDP2 = "RegisterPostBackwardFunctionBackward"
FROM_LOCAL = "_FromTorchTensorBackward"
TO_LOCAL = "_ToTorchTensorBackward"
REDISTRIBUTE = "RedistributeBackward"

ONCE_DIFFERENTIABLE = "Error"
NOT_IMPLEMENTED = "NotImplemented"
# Parts of the operator names in such a node's message, and what users call each.
NOT_IMPLEMENTED_IN_TORCH_ALONE = {
    "_scaled_dot_product_flash_attention": "fused scaled_dot_product_attention",
    "_scaled_dot_product_efficient_attention": "fused scaled_dot_product_attention",
    "_scaled_dot_product_cudnn_attention": "fused scaled_dot_product_attention",
    "hardsigmoid": "hardsigmoid",
}
# These nodes look like any other, but their formula only raises or, for the last, gives nothing.
WITHOUT_FORMULA = {
    "CdistBackwardBackward0": "torch.cdist",
    "PdistBackwardBackward0": "torch.pdist",
    "EmbeddingBagBackwardBackward0": "embedding_bag",
    "EmbeddingBagDenseBackwardBackward0": "embedding_bag",
    "StandardGammaGradBackward0": "Gamma.rsample",
    "WarnNotImplemented": "an operator registered without an autograd kernel",
}
