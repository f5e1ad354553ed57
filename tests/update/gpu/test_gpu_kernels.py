"""What only real hardware can show of the kernels themselves."""

import gc
import math

import pytest
import torch
from gpu_workloads import Workload, each_rule, each_target, synchronize
from torch.profiler import DeviceType, ProfilerActivity, profile
from training import assert_identical

from sgdhess_fused import SGDHess

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
LARGE_TENSOR_BYTES = 24 * 2**30  # bf16 x, g and compensation, fp32 m, and room to check


@each_rule
@each_target
def test_every_kernel(fused, place, rule):
    """The GPU command runs this one under compute-sanitizer too."""
    ours = Workload(rule, fused, [place], dtypes=DTYPES)
    reference = Workload(rule, "reference", ["cpu"], dtypes=DTYPES)
    for workload in (ours, reference):
        workload.run(range(2))
        workload.hvps = [
            hvp.to(torch.promote_types(hvp.dtype, torch.float32)) for hvp in workload.hvps
        ]
        workload.run([2])
    for got, want in zip(ours.params, reference.params, strict=True):
        # A 16-bit weight may round the other way, and the decay carries a little of that onward.
        eps = torch.finfo(got.dtype).eps if got.element_size() == 2 else 0
        close = torch.isclose(got.cpu(), want, rtol=eps, atol=1e-5 + eps / 8)
        # So may a rounded moment, if it lies within fp32's error of the random threshold.
        assert (~close).sum() <= rule.startswith(("lean", "int8")) * close.numel() / 1000
        torch.testing.assert_close(
            got.cpu(), want, rtol=eps, atol=2**-3 if "int8" in rule else 2**-6
        )


@each_rule
@each_target
def test_bits_repeat(fused, place, rule):
    # Several waves of blocks on the largest card, so that they finish in another order each time.
    lengths = (2**24 if place == "cuda" else 2**16, 70_001, 5)
    first, *others = (
        Workload(rule, fused, [place], lengths).run(range(4)).outcome() for _ in range(3)
    )
    for other in others:
        assert_identical(other, first)


def device_work(step, place):
    """The kernels and copies that `step` queues. On the CPU, the operators that it calls."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (place == "cuda")]
    synchronize(place)
    with profile(activities=activities) as recording:
        step()
        synchronize(place)
    events = [event for event in recording.events() if not event.is_user_annotation]
    if place == "cpu":
        return [event.name for event in events if event.name.startswith("aten::")]
    return [event.name for event in events if event.device_type == DeviceType.CUDA]


@each_rule
@each_target
def test_a_sweep_is_one_launch_a_format(fused, place, rule):
    dtypes = (torch.float32, torch.bfloat16)
    workload = Workload(rule, fused, [place], [100] * 300, dtypes).run(range(2))
    assert device_work(workload.params[0].clone, place), "the profiler records nothing"
    work = device_work(workload.step, place)
    assert len(work) == (workload.sweeps * len(dtypes) if place == "cuda" else 0), work
    assert all("sweep_kernel" in name for name in work)


@each_target
def test_more_tensors_than_one_launch_holds(fused, place):
    ours, reference = (
        Workload("clipped", backend, [device], [5] * 1000).run(range(2))
        for backend, device in ((fused, place), ("reference", "cpu"))
    )
    torch.testing.assert_close(ours.outcome(), reference.outcome(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("max_norm", [None, 1e30], ids=["one-sweep", "two-sweeps"])
@pytest.mark.xdist_group("large")
@each_target
def test_more_than_2_to_the_31_elements(fused, place, max_norm):
    if place == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < LARGE_TENSOR_BYTES:
            pytest.skip("needs 24 GiB of free GPU memory")
    period = 1009  # a prime, so an index that wraps lands on another value
    x, g = torch.randn(2, period, generator=torch.Generator().manual_seed(0)).bfloat16().to(place)

    def stepped(rows):
        param = x.expand(rows, period).clone(memory_format=torch.contiguous_format)
        param.requires_grad_().grad = g.expand(rows, period).contiguous()
        optimizer = SGDHess([param], lr=0.3, max_norm=max_norm, backend=fused)
        for _ in range(2):
            optimizer.step(hvps=[param.grad])
        entry = optimizer.state[param]
        norm = optimizer.stats()["momentum_norm"].item() if max_norm else 0
        buffers = param.detach(), entry["momentum_buffer"], entry["compensation"]
        return [bound for b in buffers for bound in (b.amin(0), b.amax(0))], norm

    rows = (2**31 + 2**20 if place == "cuda" else 2**17) // period
    (bounds, norm), (row, row_norm) = stepped(rows), stepped(1)
    gc.collect()
    torch.cuda.empty_cache()  # other test processes share the card
    assert not torch.equal(row[0], x)
    assert_identical(bounds, row)
    assert norm == pytest.approx(row_norm * math.sqrt(rows), rel=1e-6)
