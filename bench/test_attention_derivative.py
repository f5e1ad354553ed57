"""Times attention's second derivative on a GPU: the kernels against the tile loop, in bf16."""

import statistics
import time

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from sgdhess_fused.hessian.derivatives.fused import ATTENTION

# Samples, query heads, key heads, tokens and width.
CASES = {"GPT-2": (16, 12, 12, 1024, 64), "Llama": (2, 32, 8, 4096, 128)}


@pytest.mark.parametrize("case", CASES)
def test_causal_attention(benchmark, request, case):
    device = torch.device(request.config.getoption("device"))
    if device.type != "cuda":
        pytest.skip("the kernels need --device cuda")
    batch, heads, key_heads, tokens, width = CASES[case]
    *inputs, output_grad = (
        torch.randn(batch, tokens, count, width, device=device).bfloat16().transpose(1, 2)
        for count in (heads, key_heads, key_heads, heads)
    )
    output = scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    operands = [*inputs, None, *map(torch.randn_like, inputs), None]
    args = operands, output, output_grad, width**-0.5, 0, False
    assert ATTENTION.serves(*args)

    def seconds(function) -> float:
        start = time.perf_counter()
        function(*args)
        torch.cuda.synchronize(device)
        return time.perf_counter() - start

    loop_times = []
    benchmark.pedantic(
        lambda: seconds(ATTENTION.run),
        setup=lambda: loop_times.append(seconds(ATTENTION.formula)),
        rounds=10,
        warmup_rounds=2,
    )
    ratio = benchmark.stats["median"] / statistics.median(loop_times)
    benchmark.extra_info.update(attention=case, time_ratio=ratio)
    print(f"\n{case}: the kernels take {ratio:.2f} of the tile loop's time")
    for ours, loops in zip(ATTENTION.run(*args), ATTENTION.formula(*args), strict=True):
        assert (ours.float() - loops).norm() < 2**-5 * loops.float().norm()
