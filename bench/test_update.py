"""Times the update alone: `pytest bench/test_update.py`. docs/performance.md has the method."""

import statistics
import time
from dataclasses import dataclass

import contenders
import pytest
import torch
from contenders import CASES, Update
from memory import peak_bytes
from peers import PEERS
from shapes import MODELS
from torch import Tensor

from sgdhess_fused.update import backends

SECONDS, LEAST_ROUNDS, MOST_ROUNDS = 0.6, 7, 300
TORCHS = ("fused-sgd", "clip+fused-sgd", "fused-adamw", "clip+fused-adamw", "foreach-adamw")


@dataclass
class Workload:
    model: str
    dtype: str
    params: list[Tensor]
    hvps: list[Tensor]
    baselines: dict[str, Update]

    @property
    def steps_per_round(self) -> int:
        """On a GPU the host prepares one step while the device runs the last, as in training."""
        return 8 if self.params[0].is_cuda else 1

    def wait(self) -> None:
        if self.params[0].is_cuda:
            torch.cuda.synchronize()


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    on_gpu = option("device") != "cpu"
    rows = [("baseline", name) for name in ("copy", *TORCHS)]
    for name in option("cases").split(",") if option("cases") else CASES:
        rows += [(name, backend) for backend in backends.FUSED[torch.device(option("device")).type]]
        if CASES[name].mode == "given" and name in ("plain", "clipped", "normalized", "adaptive"):
            rows += [(name, "eager-foreach"), (name, "reference")]
            rows += [(name, "compiled-foreach")] * (on_gpu and name in ("plain", "clipped"))
        rows += [(name, "foreach")] * (name == "plain" or name.endswith("adam"))
        rows += [(name, peer) for peer in PEERS if name in PEERS[peer].cases]
    if option("contenders"):
        rows = [row for row in rows if row[1] in option("contenders").split(",")]
    pairs = [(m, d) for m in option("models").split(",") for d in option("dtypes").split(",")]
    metafunc.parametrize("workload", pairs, indirect=True, scope="module", ids="-".join)
    metafunc.parametrize(("case", "contender"), rows)


@pytest.fixture(scope="module")
def workload(request):
    model, dtype = request.param
    like = {"device": request.config.getoption("device"), "dtype": getattr(torch, dtype)}
    torch.manual_seed(0)
    params = [
        torch.empty(shape, **like).uniform_(-1, 1).requires_grad_() for shape in MODELS[model]
    ]
    for param in params:
        param.grad = param.detach() / 8
    baselines = {"fused-sgd": contenders.torchs("fused-sgd", params)}
    yield Workload(model, dtype, params, [p.detach() / -64 for p in params], baselines)
    for param in params:
        param.grad = None


def build(case: str, contender: str, workload: Workload) -> Update:
    params, hvps = workload.params, workload.hvps
    if contender in backends.NAMES:
        if problem := backends.module(contender).why_unavailable(params[0].device):
            pytest.skip(problem)
        return contenders.ours(CASES[case], contender, params, hvps)
    if contender in PEERS:
        if problem := PEERS[contender].obstacle(params[0]):
            pytest.skip(problem)
        return contenders.peer(PEERS[contender], CASES[case], params)
    if contender.endswith("foreach"):
        torch.compiler.reset()
        return contenders.foreach(
            CASES[case], params, hvps, compiled=contender == "compiled-foreach"
        )
    return contenders.copy(params) if contender == "copy" else contenders.torchs(contender, params)


def one_round(update: Update, workload: Workload) -> float:
    """Returns the host's time, up to where it waits for the device."""
    start = time.perf_counter()
    update.run()
    for _ in range(workload.steps_per_round - 1):
        update.before()
        update.run()
    issued = time.perf_counter()
    workload.wait()
    return issued - start


def seconds(update: Update, workload: Workload) -> float:
    update.before()
    workload.wait()
    start = time.perf_counter()
    one_round(update, workload)
    return time.perf_counter() - start


def test_update(benchmark, workload, case, contender):
    update = build(case, contender, workload)
    rival = "clip+fused-adamw" if contender == "clip+fused-adamw" else "fused-sgd"
    rival = CASES[case].baseline if case in CASES else rival
    if contender == "foreach":
        rival = rival.replace("fused", "foreach")
    baseline = workload.baselines.get(rival) or contenders.torchs(rival, workload.params)
    for _ in range(3):
        once = seconds(update, workload) + seconds(baseline, workload)
    update.before()
    temporary = peak_bytes(update.run, workload.params[0].device)

    # The baseline runs between the rounds, so that a drifting machine slows both alike.
    baseline_times, host_times = [], []

    def between() -> None:
        baseline_times.append(seconds(baseline, workload))
        update.before()
        workload.wait()

    benchmark.group = f"{workload.model} {workload.dtype}"
    rounds = max(LEAST_ROUNDS, min(MOST_ROUNDS, int(SECONDS / once)))
    benchmark.pedantic(
        lambda: host_times.append(one_round(update, workload)), setup=between, rounds=rounds
    )
    count = sum(param.numel() for param in workload.params)
    state_bytes = sum(tensor.nbytes for tensor in update.state())
    benchmark.extra_info.update(
        model=workload.model,
        dtype=workload.dtype,
        case=case,
        contender=contender,
        baseline=rival,
        host_seconds=statistics.median(host_times) / workload.steps_per_round,
        baseline_seconds=statistics.median(baseline_times) / workload.steps_per_round,
        steps_per_round=workload.steps_per_round,
        bytes_moved=update.bytes_per_element * count,
        state_bytes=state_bytes,
        parameter_bytes=state_bytes / count + 2 * workload.params[0].element_size(),
        temporary_bytes=temporary,
    )
    assert all(param.isfinite().all() for param in workload.params)
