"""The GPT of bench/gpt.py in JAX, and its compiled Hessian-vector product."""

from collections.abc import Callable, Mapping
from functools import partial

import jax
from gpt import GPT
from jax import Array
from jax import numpy as jnp
from torch import Tensor

Weights = Mapping[str, Array]  # by the names of the torch model's parameters


def _loss(layers: int, heads: int, ids: Array, targets: Array, weights: Weights) -> Array:
    def linear(name: str, x: Array) -> Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: Array) -> Array:
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["tokens.weight"][ids] + weights["positions.weight"][: ids.shape[1]]
    for block in (f"blocks.{index}" for index in range(layers)):
        parts = jnp.split(linear(f"{block}.qkv", norm(f"{block}.attention_norm", x)), 3, -1)
        q, k, v = (part.reshape(*ids.shape, heads, -1) for part in parts)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += linear(f"{block}.projection", attended.reshape(x.shape))
        hidden = linear(f"{block}.mlp.1", norm(f"{block}.mlp.0", x))
        x += linear(f"{block}.mlp.3", jax.nn.gelu(hidden, approximate=False))
    scores = jax.nn.log_softmax(linear("head.1", norm("head.0", x)))
    return -jnp.take_along_axis(scores, targets[..., None], -1).mean()


def product(
    model: GPT, ids: Tensor, targets: Tensor, vectors: list[Tensor]
) -> Callable[[], list[Array]]:
    """Return a function that computes H·v, by forward mode over reverse mode."""
    names, params = zip(*model.named_parameters(), strict=True)
    loss = partial(_loss, len(model.blocks), model.blocks[0].heads)

    @jax.jit
    def compiled(ids: Array, targets: Array, weights: Weights, tangents: Weights) -> list[Array]:
        _, found = jax.jvp(jax.grad(partial(loss, ids, targets)), (weights,), (tangents,))
        return [found[name] for name in names]

    by_name = (dict(zip(names, tensors, strict=True)) for tensors in (params, vectors))
    arguments = jax.tree.map(
        lambda tensor: jnp.asarray(tensor.detach().cpu().numpy()), (ids, targets, *by_name)
    )
    return lambda: jax.block_until_ready(compiled(*arguments))
