"""What only a GPU can show of the Triton backend."""

import os
from pathlib import Path

import pytest
import torch
from triton_processes import run_compiled
from triton_steps import CASES, Run, assert_alike

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="TRITON_INTERPRET=1"),
]
SIZES = [300_000, 7, 0, 16_384, *range(1, 200)]  # several pages, and more rows than threads


def pair(case, sizes=SIZES, **options):
    return [Run(case, name, sizes, device="cuda", **options) for name in ("triton", "reference")]


@pytest.mark.slow
def test_the_first_step_on_a_cold_cache_is_taken_once(tmp_path):
    assert run_compiled(
        Path(__file__).with_name("triton_first_step.py"), TRITON_CACHE_DIR=tmp_path
    ) == [[-0.5]]
    assert any(tmp_path.rglob("sweep_kernel.json"))


def test_steps_in_flight_keep_their_own_operands_and_options():
    runs = pair("guarded", SIZES[:40])
    operands = [(runs[0].draw(t), runs[0].draw(-t)) for t in range(1, 12)]
    busy = torch.zeros(8192, 8192, device="cuda")
    for run in runs:
        run.step_on(*operands[0])
        for _ in range(50):
            busy @ busy
        started = torch.cuda.current_stream().record_event()
        for t, (grads, hvps) in enumerate(operands[1:], 1):
            run.group["lr"] = 0.5 / t
            run.step_on(grads, hvps)
        assert run is runs[1] or not started.query(), "the steps waited for the GPU"
    assert_alike(*runs, 1e-11)


@pytest.mark.parametrize("case", CASES)
def test_a_graph_replays_between_eager_steps(case):
    lr = torch.tensor(0.1, dtype=torch.float64, device="cuda")
    run, reference = pair(case, lr=lr)
    static = run.draw(100), run.draw(101)
    for each in (run, reference):
        each.step_on(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run.step_on(*static)

    for t in range(3):
        lr.mul_(0.7)
        grads, hvps = run.draw(t), run.draw(t + 50)
        grads[t] = None  # which replaces the runner that was captured
        for each in (run, reference):
            each.step_on(grads, hvps)
        graph.replay()
        reference.step_on(*static)
    assert_alike(run, reference, 1e-11)


def test_the_last_program_sees_every_sum():
    """Thousands of programs race for the ticket, and a stale sum would change the norm."""
    param = torch.zeros(2**26, device="cuda", requires_grad=True)
    kind, _ = CASES["ahead"]
    optimizer = kind([param], momentum=0.0, backend="triton")
    param.grad, norms = torch.empty_like(param), []
    for value in range(1, 201):
        param.grad.fill_(value)
        optimizer.step(hvps=[None])
        norms.append(optimizer.stats()["momentum_norm"])
    assert torch.stack(norms).tolist() == [2**13 * value for value in range(1, 201)]
