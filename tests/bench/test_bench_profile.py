"""The profile by kernel: what it records, and how its table adds up."""

import time

import profile_report
import pytest
import torch
from kernel_times import kernel_times


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_counts_each_launch_once(place):
    small, large, elapsed = torch.randn(8, device=place), torch.rand(2**23, device=place), []

    def work():
        start = time.perf_counter()
        with torch.profiler.record_function("a label, not a kernel"):
            for _ in range(3):
                small.sin_()
            large.square_()  # it calls another operator, whose time must not count twice
        torch.get_device_module(place).synchronize()
        elapsed.append(time.perf_counter() - start)

    work()
    times = kernel_times(work, small.device)
    assert [launches for name, (_, launches) in times.items() if "sin" in name] == [3]
    assert not any("label" in name for name in times)
    assert 0 < sum(seconds for seconds, _ in times.values()) < 1.1 * elapsed[-1]
    assert place == "cpu" or sum(launches for _, launches in times.values()) == 4


def test_the_table_accounts_for_every_kernel(monkeypatch):
    kernels = {
        "exact": {"small": (0.001, 50), "void at::native::large<4>": (0.009, 2)},
        "plain": {"void at::native::large<4>": (0.003, 1), "its own": (0.001, 7)},
    }
    info = dict(task="gpt2", precision="bfloat16", device="cuda", kernels=kernels)
    monkeypatch.setattr(profile_report, "MOST_KERNELS", 1)
    table = profile_report.table(profile_report.rows_of([{"extra_info": info}]))
    assert table.splitlines()[-3:] == [
        "| total | 10.00 | 100.0% | 52 | 4.00 | 100.0% | 8 |",
        "| `large<4>` | 9.00 | 90.0% | 2 | 3.00 | 75.0% | 1 |",
        "| 2 others | 1.00 | 10.0% | 50 | 1.00 | 25.0% | 7 |",
    ]
