"""The kernels' 16-bit casts against torch's, on a GPU if there is one."""

import os

import pytest
import torch

pytest.importorskip("triton")
import triton
import triton.language as tl

from sgdhess_fused.kernels.update.tile import narrow, widen

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
HELD_AS = {torch.bfloat16: torch.uint16, torch.float16: torch.float16}
pytestmark = [
    pytest.mark.parametrize("dtype", HELD_AS, ids=str),
    pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning"),
    *([] if INTERPRETED else [pytest.mark.gpu]),
]


@triton.jit
def cast_kernel(source, target, NARROWS: tl.constexpr, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    if NARROWS:
        tl.store(target + at, narrow(tl.load(source + at), target.dtype.element_ty))
    else:
        tl.store(target + at, widen(tl.load(source + at)))


def cast(source, dtype):
    source = source.to(DEVICE)
    target, tile = torch.empty_like(source, dtype=dtype), 2**16 if INTERPRETED else 2**10
    cast_kernel[(len(source) // tile,)](source, target, dtype != torch.float32, tile)
    return target.cpu()


def assert_same_bits(got, want):
    bits = torch.int32 if want.dtype == torch.float32 else torch.int16
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(got.view(bits)[~want.isnan()], want.view(bits)[~want.isnan()])


def test_every_value_widens(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_same_bits(cast(values.view(HELD_AS[dtype]), torch.float32), values.float())


def test_every_way_to_round_narrows(dtype):
    """The top 20 bits hold all that are kept and the next; of the tail, only zero or not counts."""
    tops = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
    for tail in (0, 1, 0x800, 0xFFF):
        values = (tops | tail).view(torch.float32)
        assert_same_bits(cast(values, HELD_AS[dtype]).view(dtype), values.to(dtype))
