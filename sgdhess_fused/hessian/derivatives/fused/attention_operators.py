"""The three launches of kernels/hessian/attention.py.

Each takes `inputs`: the query, key and value, and then their tangents if it is to differentiate.
The bias has the scores' whole shape. Query i sees the keys up to i + offset. `words` are dropout's
random ones for the queries and for the keys, or none.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgdhess_fused.hessian.derivatives.attention_maths import visible_scores
from sgdhess_fused.hessian.derivatives.fused.launch import launch, power_of_two, tiles
from sgdhess_fused.operators import operator

WIDEST = 128
DROPOUT_LEVELS = 2**24


class Tile(NamedTuple):
    OWN: int  # tokens that a program has results for
    STEP: int  # tokens of the other side, at each turn of its loop
    num_warps: int
    num_stages: int


# By the bytes of an element and the padded width: for the output, the queries and the keys. They
# were chosen from the compiler's reports alone, to spill nothing and to fit in shared memory.
TILES = {
    (2, 32): (Tile(64, 32, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 4, 2)),
    (2, 64): (Tile(64, 32, 4, 2), Tile(64, 16, 4, 2), Tile(32, 32, 8, 2)),
    (2, 128): (Tile(32, 32, 8, 2), Tile(32, 32, 8, 2), Tile(32, 32, 8, 2)),
    (4, 32): (Tile(64, 16, 4, 1), Tile(16, 32, 8, 1), Tile(16, 32, 8, 1)),
    (4, 64): (Tile(16, 32, 8, 1), Tile(16, 32, 8, 1), Tile(16, 32, 8, 1)),
    (4, 128): (Tile(16, 32, 8, 1), Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
}
# Without a bias and dropout there are registers for these.
PLAIN_TILES = TILES | {
    (2, 32): (Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(64, 16, 4, 2)),
    (2, 64): (Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(64, 16, 4, 2)),
    (2, 128): (Tile(32, 32, 8, 2), Tile(64, 16, 4, 2), Tile(32, 32, 8, 2)),
}
KERNELS = ("output_kernel", "query_kernel", "key_kernel")


def dropout_threshold(dropout_p: float) -> int:
    return round(dropout_p * DROPOUT_LEVELS)


def _strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())


def _within_reach(tensor: Tensor) -> Tensor:
    """Offsets inside a tile have 32 bits."""
    return tensor if max(tensor.stride()[2:]) < 2**31 // (2 * WIDEST) else tensor.contiguous()


def _launch(
    kernel: str,
    tensors: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    bias: Tensor | None,
    words: Sequence[Tensor],
    scale: float,
    offset: int,
    dropout_p: float,
    *rest: Any,
) -> None:
    """`tensors` are further ones to read by their strides, and `rest` are passed as they are."""
    query, value = inputs[0], inputs[2]
    (batch, heads, queries, width), (_, key_heads, keys, value_width) = query.shape, value.shape
    padded = max(power_of_two(max(width, value_width)), 32)
    table = PLAIN_TILES if bias is None and not words else TILES
    tile = table[query.element_size(), padded][KERNELS.index(kernel)]
    owners = (key_heads, keys) if kernel == "key_kernel" else (heads, queries)
    read = [*inputs, *[None] * (6 - len(inputs)), *tensors]
    strided = [_strided(t if t is None else _within_reach(t)) for t in read]
    dropout = None
    if words:
        dropout = (
            *(w.contiguous() for w in words),
            dropout_threshold(dropout_p),
            1 / (1 - dropout_p),
        )
    # Three TF32 products keep fp32's precision. AMD's matrix cores take fp32 as it is.
    is_split = query.dtype == torch.float32 and not torch.version.hip
    launch(
        f"attention.{kernel}", query, batch * owners[0] * tiles(owners[1], tile.OWN),
        *strided[:3], _strided(bias), dropout, *strided[3:], *rest,
        heads, heads // key_heads, queries, keys, offset, scale,
        K=width, V=value_width, W=padded, PRECISION="tf32x3" if is_split else "ieee",
        **tile._asdict(),
    )  # fmt: skip


def _flops(first: tuple[int, int], second: tuple[int, int]) -> Callable[..., int]:
    """From the products as wide as a key and as a value, without tangents and with them."""

    def count(
        inputs: Sequence[Tensor], bias: Any, words: Any, scale: Any, offset: int, *_: Any
    ) -> int:
        query, key, value = inputs[:3]
        of_key, of_value = second if len(inputs) > 3 else first
        widths = of_key * key.shape[3] + of_value * value.shape[3]
        return 2 * visible_scores(query, key, offset) * widths

    return count


def _token_major(like: Tensor, width: int) -> Tensor:
    """As torch's kernels lay out their results, so that joining the heads copies nothing."""
    batch, heads, tokens, _ = like.shape
    if like.stride(1) > like.stride(2):
        return like.new_empty(batch, heads, tokens, width)
    return like.new_empty_strided(
        (batch, heads, tokens, width), (tokens * heads * width, width, heads * width, 1)
    )


@operator(_flops((1, 1), (3, 2)))
def attention_output(
    inputs: Sequence[Tensor],
    bias: Tensor | None,
    words: Sequence[Tensor],
    scale: float,
    offset: int,
    dropout_p: float,
    output: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """O, or from it Ȯ; and the softmax's statistics."""
    query = inputs[0]
    result = _token_major(query, inputs[2].shape[3])
    stats = query.new_empty(*query.shape[:2], 3, query.shape[2], dtype=torch.float32)
    problem = inputs, bias, words, scale, offset, dropout_p
    _launch("output_kernel", [output], *problem, _strided(result), stats)
    return result, stats


@operator(_flops((2, 1), (5, 2)))
def attention_query_gradient(
    inputs: Sequence[Tensor],
    bias: Tensor | None,
    words: Sequence[Tensor],
    scale: float,
    offset: int,
    dropout_p: float,
    output: Tensor,
    output_dot: Tensor | None,
    output_grad: Tensor,
    stats: Tensor,
) -> tuple[Tensor, Tensor]:
    """dQ or its derivative; and the row sums that the keys' need."""
    query = inputs[0]
    result = _token_major(query, query.shape[3])
    sums = stats.new_empty(*query.shape[:2], 2, query.shape[2])
    problem = inputs, bias, words, scale, offset, dropout_p
    outputs = output, output_dot, output_grad
    _launch("query_kernel", outputs, *problem, stats, _strided(result), sums)
    return result, sums


@operator(_flops((2, 2), (5, 3)))
def attention_key_gradients(
    inputs: Sequence[Tensor],
    bias: Tensor | None,
    words: Sequence[Tensor],
    scale: float,
    offset: int,
    dropout_p: float,
    output_grad: Tensor,
    stats: Tensor,
    sums: Tensor,
) -> tuple[Tensor, Tensor]:
    """dK and dV, or their derivatives."""
    key_result, value_result = (_token_major(t, t.shape[3]) for t in inputs[1:3])
    problem = inputs, bias, words, scale, offset, dropout_p
    results = map(_strided, (key_result, value_result))
    _launch("key_kernel", [output_grad], *problem, stats, sums, *results)
    return key_result, value_result
