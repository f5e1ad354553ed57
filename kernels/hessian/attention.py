"""Attention and its gradients or, given tangents, the derivatives of both along them.

The maths is that of hessian/derivatives/attention_maths.py. With dropout's factors Z, P∘Z stands
for P beside V, and Z∘(dO·Vᵀ) for dO·Vᵀ. The three kernels run in order. Each result has one
program that writes it, so there are no atomics, and a run repeats to the bit.

They find the softmax's sums themselves, as torch's kernels save theirs in different layouts.
"""

import triton
import triton.language as tl

from sgdhess_fused.kernels.device_function import device_function
from sgdhess_fused.kernels.hessian.attention_tiles import (
    dropout_factors,
    load_plane,
    load_tokens,
    masked,
    mix,
    pairs,
    store_plane,
    store_tokens,
    widened,
)
from sgdhess_fused.kernels.hessian.rows import row_sums

# The planes of `stats`. A peak and a sum, since beside a mask of −10³⁸ their log-sum-exp is lossy.
PEAK, INVERSE_TOTAL, MEAN_DOT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
STATS = tl.constexpr(3)
# The planes of `sums`: rowsum(dO∘O) and rowsum(dO∘Ȯ).
SUM, SUM_DOT, SUMS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

kernel = triton.jit(do_not_specialize=["heads", "group", "offset"])


@device_function
def query_tile(queries: tl.tensor, OWN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The head, over all samples, and the first query. Late ones see most keys, so they lead."""
    tiles = (queries + OWN - 1) // OWN
    return (tl.program_id(0) // tiles).to(tl.int64), (tiles - 1 - tl.program_id(0) % tiles) * OWN


@kernel
def output_kernel(  # type: ignore[no-untyped-def]
    query, key, value, bias, dropout, query_dot, key_dot, value_dot, output, result, stats,
    heads, group, queries, keys, offset, scale,
    K: tl.constexpr, V: tl.constexpr, W: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """O, or Ȯ. K and V are the widths of keys and values, both padded to W."""
    head, first = query_tile(queries, OWN)
    place, shared = (head // heads, head % heads), (head // heads, head % heads // group)
    rows = first + tl.arange(0, OWN)[:, None]
    q = load_tokens(query, place, first, queries, OWN, K, W)
    if query_dot is not None:
        q_dot = load_tokens(query_dot, place, first, queries, OWN, K, W)

    peak = tl.full((OWN, 1), -float("inf"), tl.float32)
    total, moved = tl.zeros((OWN, 1), tl.float32), tl.zeros((OWN, 1), tl.float32)
    mixed = tl.zeros((OWN, W), tl.float32)
    for start in range(0, tl.minimum(first + OWN + offset, keys), STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        k = load_tokens(key, shared, start, keys, STEP, K, W)
        v = load_tokens(value, shared, start, keys, STEP, V, W)
        s = pairs(q, k, None, K, PRECISION) * scale
        s = masked(s, bias, place, rows, columns, queries, keys, offset)
        new_peak = tl.maximum(peak, tl.max(s, 1)[:, None])
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        e, fade = tl.exp(s - shift), tl.exp(peak - shift)
        peak, total = new_peak, total * fade + row_sums(e)
        kept = e
        if dropout is not None:
            kept = e * dropout_factors(dropout, head, rows, columns, queries, keys)
        if query_dot is None:
            mixed = mix(kept, v, mixed * fade, PRECISION)
        else:
            k_dot = load_tokens(key_dot, shared, start, keys, STEP, K, W)
            v_dot = load_tokens(value_dot, shared, start, keys, STEP, V, W)
            s_dot = pairs(q, k_dot, pairs(q_dot, k, None, K, PRECISION), K, PRECISION) * scale
            moved = moved * fade + row_sums(e * s_dot)
            mixed = mix(kept, v_dot, mix(kept * s_dot, v, mixed * fade, PRECISION), PRECISION)

    inverse = tl.where(total == 0, 0.0, 1 / total)  # a query may see no key
    mixed, mean_dot = mixed * inverse, moved * inverse
    if query_dot is not None:
        mixed -= mean_dot * widened(load_tokens(output, place, first, queries, OWN, V, W))
    store_tokens(result, place, first, queries, mixed, V)
    store_plane(stats, head, rows, queries, tl.where(total == 0, 0.0, peak), PEAK, STATS)
    store_plane(stats, head, rows, queries, inverse, INVERSE_TOTAL, STATS)
    store_plane(stats, head, rows, queries, mean_dot, MEAN_DOT, STATS)


@kernel
def query_kernel(  # type: ignore[no-untyped-def]
    query, key, value, bias, dropout, query_dot, key_dot, value_dot, output, output_dot,
    output_grad, stats, result, sums,
    heads, group, queries, keys, offset, scale,
    K: tl.constexpr, V: tl.constexpr, W: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """dQ, or its derivative."""
    head, first = query_tile(queries, OWN)
    place, shared = (head // heads, head % heads), (head // heads, head % heads // group)
    rows = first + tl.arange(0, OWN)[:, None]
    q = load_tokens(query, place, first, queries, OWN, K, W)
    do = load_tokens(output_grad, place, first, queries, OWN, V, W)
    o = load_tokens(output, place, first, queries, OWN, V, W)
    row_sum = row_sums(widened(do) * widened(o))
    store_plane(sums, head, rows, queries, row_sum, SUM, SUMS)
    peak = load_plane(stats, head, rows, queries, PEAK, STATS)
    inverse = load_plane(stats, head, rows, queries, INVERSE_TOTAL, STATS)
    if query_dot is not None:
        q_dot = load_tokens(query_dot, place, first, queries, OWN, K, W)
        o_dot = load_tokens(output_dot, place, first, queries, OWN, V, W)
        row_sum_dot = row_sums(widened(do) * widened(o_dot))
        store_plane(sums, head, rows, queries, row_sum_dot, SUM_DOT, SUMS)
        mean_dot = load_plane(stats, head, rows, queries, MEAN_DOT, STATS)

    dq = tl.zeros((OWN, W), tl.float32)
    for start in range(0, tl.minimum(first + OWN + offset, keys), STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        k = load_tokens(key, shared, start, keys, STEP, K, W)
        v = load_tokens(value, shared, start, keys, STEP, V, W)
        s = pairs(q, k, None, K, PRECISION) * scale
        p = tl.exp(masked(s, bias, place, rows, columns, queries, keys, offset) - peak) * inverse
        z = 1.0
        if dropout is not None:
            z = dropout_factors(dropout, head, rows, columns, queries, keys)
        ds = p * (z * pairs(do, v, None, V, PRECISION) - row_sum)
        if query_dot is None:
            dq = mix(ds, k, dq, PRECISION)
        else:
            k_dot = load_tokens(key_dot, shared, start, keys, STEP, K, W)
            v_dot = load_tokens(value_dot, shared, start, keys, STEP, V, W)
            s_dot = pairs(q, k_dot, pairs(q_dot, k, None, K, PRECISION), K, PRECISION) * scale
            a_dot = z * pairs(do, v_dot, None, V, PRECISION) - row_sum_dot
            ds_dot = ds * (s_dot - mean_dot) + p * a_dot
            dq = mix(ds_dot, k, mix(ds, k_dot, dq, PRECISION), PRECISION)
    store_tokens(result, place, first, queries, dq * scale, K)


@kernel
def key_kernel(  # type: ignore[no-untyped-def]
    query, key, value, bias, dropout, query_dot, key_dot, value_dot, output_grad, stats, sums,
    key_result, value_result,
    heads, group, queries, keys, offset, scale,
    K: tl.constexpr, V: tl.constexpr, W: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """dK and dV, or their derivatives, summed over the query heads that share a key."""
    tiles = (keys + OWN - 1) // OWN
    key_head, first = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * OWN
    shared = (key_head * group // heads, key_head * group % heads // group)
    columns = first + tl.arange(0, OWN)[:, None]
    k = load_tokens(key, shared, first, keys, OWN, K, W)
    v = load_tokens(value, shared, first, keys, OWN, V, W)
    if query_dot is not None:
        k_dot = load_tokens(key_dot, shared, first, keys, OWN, K, W)
        v_dot = load_tokens(value_dot, shared, first, keys, OWN, V, W)

    dk, dv = tl.zeros((OWN, W), tl.float32), tl.zeros((OWN, W), tl.float32)
    for member in range(group):
        head, place = key_head * group + member, (shared[0], shared[1] * group + member)
        earliest = tl.maximum(first - offset, 0) // STEP * STEP
        for start in range(earliest, queries, STEP):
            rows = start + tl.arange(0, STEP)[None, :]
            q = load_tokens(query, place, start, queries, STEP, K, W)
            do = load_tokens(output_grad, place, start, queries, STEP, V, W)
            s = pairs(k, q, None, K, PRECISION) * scale
            s = masked(s, bias, place, rows, columns, queries, keys, offset)
            p = tl.exp(s - load_plane(stats, head, rows, queries, PEAK, STATS))
            p *= load_plane(stats, head, rows, queries, INVERSE_TOTAL, STATS)
            z = 1.0
            if dropout is not None:
                z = dropout_factors(dropout, head, rows, columns, queries, keys)
            a = z * pairs(v, do, None, V, PRECISION)
            a -= load_plane(sums, head, rows, queries, SUM, SUMS)
            if query_dot is None:
                dv = mix(p * z, do, dv, PRECISION)
                dk = mix(p * a, q, dk, PRECISION)
            else:
                q_dot = load_tokens(query_dot, place, start, queries, STEP, K, W)
                dk = mix(p * a, q_dot, dk, PRECISION)
                s_dot = pairs(k_dot, q, pairs(k, q_dot, None, K, PRECISION), K, PRECISION) * scale
                p_dot = p * (s_dot - load_plane(stats, head, rows, queries, MEAN_DOT, STATS))
                dv = mix(p_dot * z, do, dv, PRECISION)
                a_dot = z * pairs(v_dot, do, None, V, PRECISION)
                a_dot -= load_plane(sums, head, rows, queries, SUM_DOT, SUMS)
                dk = mix(p_dot * a + p * a_dot, q, dk, PRECISION)
    store_tokens(key_result, shared, first, keys, dk * scale, K)
    store_tokens(value_result, shared, first, keys, dv, V)
