"""Times whole training steps: `pytest bench/test_step.py`. docs/step-cost.md has the method."""

import statistics
from dataclasses import dataclass

import pytest
import torch
from memory import peak_bytes
from steps import WAYS, Step, training_step

LEAST_ROUNDS, MOST_ROUNDS = 3, 100


@dataclass
class Baseline:
    task: str
    device: torch.device
    step: Step
    peak_bytes: int


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    metafunc.parametrize("baseline", option("tasks").split(","), indirect=True, scope="module")
    metafunc.parametrize("way", option("ways").split(",") if option("ways") else WAYS)


@pytest.fixture(scope="module")
def baseline(request):
    device = torch.device(request.config.getoption("device"))
    step = training_step(request.param, "sgd", device)
    return Baseline(request.param, device, step, peak_bytes(step, device))


def test_step(benchmark, request, baseline, way):
    clock = benchmark._timer  # as chosen by --benchmark-timer

    def seconds(step: Step) -> float:
        start = clock()
        step()
        return clock() - start

    if way == "adahessian":
        pytest.importorskip("pytorch_optimizer", reason="pytorch-optimizer is not installed")
    torch.compiler.reset()
    try:
        step = training_step(baseline.task, way, baseline.device)
    except torch.OutOfMemoryError:
        pytest.skip(f"{way} does not fit in the device's memory")
    memory = peak_bytes(step, baseline.device)

    # SGD runs between the rounds, so that a drifting machine slows both alike.
    baseline_times = []
    rounds = request.config.getoption("seconds") / (seconds(baseline.step) + seconds(step))
    benchmark.group = baseline.task
    benchmark.pedantic(
        step,
        setup=lambda: baseline_times.append(seconds(baseline.step)),
        rounds=max(LEAST_ROUNDS, min(MOST_ROUNDS, int(rounds))),
    )
    pairs = zip(benchmark.stats["data"], baseline_times, strict=True)
    benchmark.extra_info.update(
        task=baseline.task,
        way=way,
        time_ratio=statistics.median(ours / sgds for ours, sgds in pairs),
        peak_bytes=memory,
        sgd_peak_bytes=baseline.peak_bytes,
    )
