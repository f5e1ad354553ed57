"""A tiny case for each row of the registry that the CPU can reach. A new row needs a line here."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from sgdhess_fused.hessian.derivatives.custom_functions import REFUSED_GRADIENT
from sgdhess_fused.hessian.derivatives.registry import OTHER_FUNCTIONS
from sgdhess_fused.torch_private import node_types
from sgdhess_fused.torch_private.autograd import aten, safe_softmax, weight_norm
from sgdhess_fused.torch_private.features import gamma_sample


class Case(NamedTuple):
    """`function` takes float64 tensors of `shapes`. Its result must come from the guarded node."""

    operator: str  # as users know it
    rows: tuple[str, ...]
    function: Callable[..., Tensor]
    shapes: tuple[tuple[int, ...], ...] = ((3, 4),)


class _Cube(torch.autograd.Function):
    """x³, with the backward that it is given."""

    __module__ = "probe"  # it stands for a user's Function, and must not be trusted as ours

    @staticmethod
    def forward(ctx: Any, x: Tensor, backward: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.gradient = backward
        return x**3

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient(grad, *ctx.saved_tensors), None


class _MarkedCube(_Cube):
    __module__ = _Cube.__module__

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Cube.backward(ctx, grad)


def _cube_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return 3 * x * x * grad


def _opaque(x: Tensor) -> Tensor:
    return _Cube.apply(x, lambda *args: _cube_gradient(*args).detach())


def _fused(x: Tensor) -> Tensor:
    return _Cube.apply(x, lambda grad, x: _cube_gradient(grad, x.detach()))


def _gradient_of(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("sgdhess_fused_probe", "FRAGMENT")
    library.define("cube_gradient(Tensor grad, Tensor x) -> Tensor")
    library.impl("cube_gradient", lambda grad, x: _cube_gradient(grad.detach(), x.detach()), "CPU")
    return library


def _without_autograd_kernel(x: Tensor) -> Tensor:
    return _Cube.apply(x, getattr(torch.ops, _library().ns).cube_gradient)


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def _reentrant(x: Tensor) -> Tensor:
    return checkpoint(torch.tanh, x, use_reentrant=True, preserve_rng_state=False)


def _indices() -> Tensor:
    return torch.tensor([[0, 2], [1, 0]], device="cpu")


def _network(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The nodes that have no row, and that a plain network and its loss are made of."""
    y = functional.linear(x.unsqueeze(0), weight, bias).squeeze(0).tanh()
    y = (y * y.sigmoid() - y.softmax(1) / 2 + 1).to(y.dtype, copy=True)
    classes = functional.nll_loss(y, _indices()[0].repeat(2)[:3])
    return classes + functional.mse_loss(y, y.exp()) + y.square().mean()


# If this one fails, nothing can be trusted.
BASICS = Case("a plain network", (node_types.LEAF,), _network, ((3, 4), (3, 4), (3,)))
_NORM = ((3, 4), (4,), (4,))
CASES = [
    Case("mm", (node_types.MM.name,), torch.mm, ((3, 4), (4, 2))),
    Case("linear", (node_types.ADDMM.name,), functional.linear, ((3, 4), (2, 4), (2,))),
    Case(
        "convolution",
        (node_types.CONVOLUTION.name,),
        functional.conv2d,
        ((1, 2, 3, 3), (2, 2, 2, 2), (2,)),
    ),
    Case(
        "batch_norm",
        (node_types.BATCH_NORM.name,),
        lambda x, weight, bias: functional.batch_norm(x, None, None, weight, bias, training=True),
        _NORM,
    ),
    Case(
        "layer_norm",
        (node_types.LAYER_NORM.name,),
        lambda x, *affine: functional.layer_norm(x, (4,), *affine),
        _NORM,
    ),
    Case("gelu", (node_types.GELU.name,), functional.gelu),
    Case("silu", (node_types.SILU.name,), functional.silu),
    Case("relu", (node_types.RELU.name,), functional.relu),
    Case("log_softmax", (node_types.LOG_SOFTMAX.name,), lambda x: x.log_softmax(-1)),
    Case("softmax", (node_types.SOFTMAX.name,), lambda x: x.softmax(-1)),
    Case("attention's softmax", (node_types.SAFE_SOFTMAX.name,), lambda x: safe_softmax(x, -1)),
    Case(
        "nll_loss",
        (node_types.NLL_LOSS.name,),
        lambda x: functional.nll_loss(x, _indices()[0], reduction="none"),
        ((2, 3),),
    ),
    Case(
        "scaled_dot_product_attention",
        ("ScaledDotProductFlashAttentionForCpuBackward0",),
        _attention,
        ((1, 1, 3, 4),) * 3,
    ),
    Case("hardsigmoid", (node_types.HARDSIGMOID,), functional.hardsigmoid),
    Case("weight_norm", (node_types.WEIGHT_NORM,), weight_norm, ((3, 4), (3, 1))),
    Case(
        "embedding",
        (node_types.EMBEDDING, node_types.EMBEDDING_GRADIENT),
        lambda weight: functional.embedding(_indices(), weight, padding_idx=0),
    ),
    Case(
        "a sparse embedding",
        (node_types.EMBEDDING,),
        lambda weight: functional.embedding(_indices(), weight, padding_idx=0, sparse=True),
    ),
    Case("cdist", ("CdistBackwardBackward0",), torch.cdist, ((3, 4), (2, 4))),
    Case("pdist", ("PdistBackwardBackward0",), functional.pdist),
    Case(
        "embedding_bag",
        ("EmbeddingBagBackwardBackward0", "EmbeddingBagDenseBackwardBackward0"),
        lambda weight: functional.embedding_bag(_indices(), weight),
    ),
    Case("Gamma.rsample", ("StandardGammaGradBackward0",), lambda x: gamma_sample(x.exp())),
    Case("reentrant checkpointing", (node_types.REENTRANT_CHECKPOINT,), _reentrant),
    Case(
        "a once_differentiable Function",
        (OTHER_FUNCTIONS, node_types.ONCE_DIFFERENTIABLE),
        lambda x: _MarkedCube.apply(x, _cube_gradient),
    ),
    Case("a Function that hides its backward", (OTHER_FUNCTIONS, REFUSED_GRADIENT), _opaque),
    Case("a fused loss", (OTHER_FUNCTIONS, REFUSED_GRADIENT), _fused),
    Case(
        "a gradient through layer_norm",
        ("NativeLayerNormBackwardBackward0",),
        lambda x: _gradient_of(functional.layer_norm(x, (4,)), x),
    ),
    Case(
        "a gradient through batch_norm",
        ("NativeBatchNormBackwardBackward0",),
        lambda x: _gradient_of(functional.batch_norm(x, None, None, training=True), x),
    ),
    Case("an operator without autograd", ("WarnNotImplemented",), _without_autograd_kernel),
    Case(
        "an operator without a second derivative",
        (node_types.NOT_IMPLEMENTED,),
        lambda x: _Cube.apply(x, aten.hardsigmoid_backward),
    ),
]
