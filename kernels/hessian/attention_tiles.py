"""Loads, scores and the dropout mask for one tile of attention.

A tensor comes as (pointer, and its strides by batch, head, token and width). `rows` are queries
and `columns` are keys, as a column and a row of numbers; the other way round, the tile is Sᵀ.
"""

import triton.language as tl

from sgdhess_fused.kernels.device_function import device_function

# Split for three TF32 products, whole fp32 tokens that are wider would not fit in registers.
SLICE = tl.constexpr(32)


@device_function
def _addresses(
    tensor: tl.tuple,
    place: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    tokens, features = tl.arange(0, TOKENS)[:, None], tl.arange(0, PADDED)[None, :]
    # 64 bits for the scalar, and 32 for the many offsets from it.
    base = tensor[0] + place[0] * tensor[1] + place[1] * tensor[2]
    base += tl.cast(first, tl.int64) * tensor[3]
    inside = first + tokens < count
    if WIDTH < PADDED:
        inside = inside & (features < WIDTH)
    return base + (tokens * tensor[3] + features * tensor[4]), inside


@device_function
def load_tokens(
    tensor: tl.tuple,
    place: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tuple:
    """TOKENS tokens from `first` of the head at `place`, (batch, head). Zeros beyond `count`.

    After the values comes what `pairs` needs to read them in slices. What is unused costs nothing.
    """
    at, inside = _addresses(tensor, place, first, count, TOKENS, WIDTH, PADDED)
    slice_at, is_token = _addresses(tensor, place, first, count, TOKENS, SLICE, SLICE)
    return tl.load(at, mask=inside, other=0.0), slice_at, is_token, tensor[4]


@device_function
def widened(tokens: tl.tuple) -> tl.tensor:
    return tokens[0].to(tl.float32)


@device_function
def store_tokens(
    tensor: tl.tuple,
    place: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    at, inside = _addresses(tensor, place, first, count, values.shape[0], WIDTH, values.shape[1])
    tl.store(at, values.to(tensor[0].dtype.element_ty), mask=inside)


@device_function
def pairs(
    left: tl.tuple, right: tl.tuple, total: tl.tensor, WIDTH: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """total + left·rightᵀ."""
    if PRECISION == "tf32x3" and WIDTH > SLICE:
        if total is None:
            result = tl.zeros((left[0].shape[0], right[0].shape[0]), tl.float32)
        else:
            result = total
        for start in range(0, WIDTH, SLICE):
            inside = start + tl.arange(0, SLICE)[None, :] < WIDTH
            a = tl.load(left[1] + start * left[3], mask=left[2] & inside, other=0.0)
            b = tl.load(right[1] + start * right[3], mask=right[2] & inside, other=0.0)
            result = tl.dot(a, tl.trans(b), result, input_precision=PRECISION)
    else:
        result = tl.dot(left[0], tl.trans(right[0]), total, input_precision=PRECISION)
    return result


@device_function
def mix(
    weights: tl.tensor, tokens: tl.tuple, total: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """total + weights·tokens."""
    return tl.dot(weights.to(tokens[0].dtype), tokens[0], total, input_precision=PRECISION)


@device_function
def masked(
    scores: tl.tensor,
    bias: tl.tuple,
    place: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    offset: tl.tensor,
) -> tl.tensor:
    """With the bias, and −∞ where a query does not see a key."""
    if bias is not None:
        base = bias[0] + place[0] * bias[1] + place[1] * bias[2]
        at = base + rows.to(tl.int64) * bias[3] + columns.to(tl.int64) * bias[4]
        scores += tl.load(at, mask=(rows < queries) & (columns < keys), other=0.0).to(tl.float32)
    return tl.where(columns <= tl.minimum(rows + offset, keys - 1), scores, -float("inf"))


@device_function
def dropout_factors(
    dropout: tl.tuple,
    head: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    """0 or 1/(1 − p), from a hash of one random word for the query and one for the key."""
    row_words = tl.load(dropout[0] + head * queries + rows, mask=rows < queries, other=0)
    column_words = tl.load(dropout[1] + columns, mask=columns < keys, other=0)
    word = row_words.to(tl.uint32, bitcast=True) ^ column_words.to(tl.uint32, bitcast=True)
    word = (word ^ (word >> 16)) * 0x7FEB352D
    word = (word ^ (word >> 15)) * 0x846CA68B
    return tl.where((word >> 8).to(tl.int32) >= dropout[2], dropout[3], 0.0)


@device_function
def load_plane(
    planes: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    PLANE: tl.constexpr,
    PLANES: tl.constexpr,
) -> tl.tensor:
    """One number a query, from a tensor of (batch, head, PLANES, query)."""
    return tl.load(planes + (head * PLANES + PLANE) * queries + rows, rows < queries, 0.0)


@device_function
def store_plane(
    planes: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    values: tl.tensor,
    PLANE: tl.constexpr,
    PLANES: tl.constexpr,
) -> None:
    tl.store(planes + (head * PLANES + PLANE) * queries + rows, values, rows < queries)
