"""Attention's kernels against the tile loop and plain autograd, in float64."""

import pytest
import torch
from hessian_kernels import DEVICES, DTYPES, assert_matches, in_float64, on_kernels
from hvp_oracles import randoms
from hypothesis import given, settings
from hypothesis import strategies as st

from sgdhess_fused.hessian.derivatives import attention_maths, fused
from sgdhess_fused.hessian.derivatives.fused import attention, dropout

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize("where", DEVICES)
# Each takes a contiguous tensor to one of the same values. Gaps hold NaN.
LAYOUTS = {
    "contiguous": lambda t: t,
    "token-major": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "width-major": lambda t: t.mT.contiguous().mT,
    "gaps": lambda t: torch.stack([t * torch.nan, t], -1)[..., 1],
}


def bias_of(kind, batch, heads, queries, keys, dtype):
    if kind == "none":
        return None
    shape = {"padding": (batch, 1, 1, keys), "additive": (1, heads, queries, keys)}
    (values,) = randoms(shape.get(kind, (queries, keys)), seed=9, dtype=dtype)
    if kind == "padding":
        return torch.zeros_like(values).masked_fill(values > 0.5, -torch.inf)
    if kind == "blind row":
        values[-1] = -torch.inf
    return values


def check(
    where,
    dtype,
    lengths,
    widths,
    heads=(1, 1, 1),
    offset=None,
    bias="none",
    layouts=("contiguous",),
    dropout_p=0.0,
):
    (batch, key_heads, group), (queries, keys), (width, value_width) = heads, lengths, widths
    shapes = [
        (batch, key_heads * group, queries, width),
        (batch, key_heads, keys, width),
        (batch, key_heads, keys, value_width),
    ]
    tensors = randoms(*shapes, *shapes, (*shapes[0][:3], value_width), dtype=dtype, device=where)
    tensors = [LAYOUTS[layouts[i % len(layouts)]](t) for i, t in enumerate(tensors)]
    bias = bias_of(bias, *shapes[0][:3], keys, dtype)
    bias, scale = bias if bias is None else bias.to(where), 1.3 / width**0.5
    problem = attention.problem_of(tensors, bias, scale, offset)
    if dropout_p:
        torch.manual_seed(0)
        problem = problem._replace(words=dropout._words(*tensors[:2]), dropout_p=dropout_p)
        kernel, args = dropout.WITH_DROPOUT, (tensors, problem)
    else:
        output = attention_maths.whole_attention(tensors[:3], problem.bias, scale, problem.offset)
        operands = [*tensors[:3], bias, *tensors[3:6], None]
        kernel, args = fused.ATTENTION, (operands, output, tensors[6], scale, offset, False)
    with on_kernels() as launches:
        found = kernel.run(*args) if dropout_p else kernel(*args)
    assert launches.total() == (6 if dropout_p else 3)
    # With a single key the true results are zero, from terms as large as this.
    assert_matches(found, kernel.formula(*in_float64(args)), dtype, floor=4 / keys)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_causal_one_of_several_tiles(where, dtype):
    check(where, dtype, (70, 70), (64, 64), offset=0, layouts=["token-major"])


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    dtype=st.sampled_from(DTYPES),
    lengths=st.tuples(st.integers(1, 80), st.integers(1, 80)),
    widths=st.tuples(*[st.sampled_from([64, 32, 128, 40, 80, 96, 7])] * 2),
    heads=st.sampled_from([(1, 1, 1), (2, 1, 1), (1, 1, 3), (1, 2, 1)]),
    mask=st.sampled_from([None, "top left", "bottom right"]),
    bias=st.sampled_from(["none", "padding", "additive", "blind row"]),
    layouts=st.lists(st.sampled_from(list(LAYOUTS)), min_size=1, max_size=7),
    dropout_p=st.sampled_from([0.0, 0.0, 0.25]),
)
def test_any_shape(where, dtype, lengths, widths, heads, mask, bias, layouts, dropout_p):
    offset = {None: None, "top left": 0, "bottom right": lengths[1] - lengths[0]}[mask]
    check(where, dtype, lengths, widths, heads, offset, bias, layouts, dropout_p)


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_grouped_queries_over_several_samples(where, dropout_p):
    check(where, torch.float16, (9, 20), (32, 16), (2, 2, 2), 11, "padding", dropout_p=dropout_p)


def test_more_queries_than_keys_from_the_bottom_right(where):
    check(where, torch.bfloat16, (100, 20), (32, 32), offset=-80)


def test_a_row_masked_by_the_lowest_number_is_uniform(where):
    tensors = randoms(*[(1, 1, 9, 32)] * 7, dtype=torch.float32, device=where)
    bias = torch.zeros(9, 9, device=where)
    bias[:4] = bias[:, :3] = torch.finfo(bias.dtype).min
    output = attention_maths.whole_attention(tensors[:3], bias, 0.2, 9)
    args = [*tensors[:3], bias, *tensors[3:6], None], output, tensors[6], 0.2, None, False
    with on_kernels():
        found = fused.ATTENTION(*args)
    assert_matches(found, fused.ATTENTION.formula(*in_float64(args)), torch.float32)
