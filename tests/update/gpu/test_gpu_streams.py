"""Where and when a step's work is queued: streams, devices, graphs, and no wait for the host."""

import contextlib

import pytest
import torch
from gpu_workloads import RULES, Workload, each_rule, each_target, hold_up_stream, synchronize
from training import assert_identical, network

BRIEFLY, LONG = 10**8, 2 * 10**9  # GPU clock cycles


@each_rule
@each_target
def test_a_side_stream(fused, place, rule):
    """The stream is held up, so a kernel on any other would run before its gradients exist."""
    expected = Workload(rule, fused, [place]).run(range(3)).outcome()
    workload, streams = Workload(rule, fused, [place]), torch.get_device_module(place)
    synchronize(place)
    with streams.stream(streams.Stream()):
        workload.run(range(3), lambda: hold_up_stream(place, BRIEFLY))
    synchronize(place)
    assert_identical(workload.outcome(), expected)


@pytest.mark.parametrize("indices", [[1], [0, 1]], ids=["second", "both"])
@pytest.mark.parametrize("rule", ["plain", "clipped", "adaptive"])
@each_target
def test_a_second_device(fused, place, rule, indices):
    if place == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    devices = [torch.device(place, index) for index in indices]
    workload = Workload(rule, fused, devices).run(range(4))
    assert torch.get_device_module(place).current_device() in (0, "cpu")
    expected = Workload(rule, "reference", ["cpu"]).run(range(4)).outcome()
    torch.testing.assert_close(workload.outcome(), expected, rtol=1e-5, atol=1e-5)


@contextlib.contextmanager
def waiting_forbidden(place):
    with contextlib.ExitStack() as stack:
        if place == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


class Training:
    """A small network on one batch, with its lr on the device."""

    def __init__(self, rule, fused, place, way="correct", scaled=False):
        self.model, self.way = network(torch.float32, place), way
        self.batch = torch.randn(8, 3, generator=torch.Generator().manual_seed(0)).to(place)
        self.lr = torch.full((), 0.05, device=place)
        kind, options, _ = RULES[rule]
        options = options | dict(lookahead=way == "lookahead", backend=fused)
        self.optimizer = kind(self.model.parameters(), lr=self.lr, **options)
        self.scaler = torch.amp.GradScaler(place, enabled=scaled)

    def backward(self):
        self.optimizer.zero_grad()
        loss = self.model(self.batch).square().mean()
        if self.way == "correct":
            loss = self.optimizer.correct(loss)
        self.scaler.scale(loss).backward(create_graph=self.way == "drop-in")

    def step(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.lr.mul_(0.9)

    def iterate(self):
        self.backward()
        self.step()

    def weights(self):
        return [param.detach().cpu().clone() for param in self.model.parameters()]


@pytest.mark.parametrize("scaled", [False, True], ids=["unscaled", "GradScaler"])
@pytest.mark.parametrize(
    ("rule", "way"),
    [
        *((rule, "correct") for rule in ("plain", "clipped", "normalized", "adaptive", "adam")),
        *((rule, "drop-in") for rule in ("clipped", "adaptive")),
        ("clipped", "lookahead"),
    ],
)
@each_target
def test_no_wait_for_the_device(fused, place, rule, way, scaled):
    training = Training(rule, fused, place, way, scaled)
    training.iterate()
    training.backward()  # the second correct() reads, once, whether the first step was skipped
    before = training.weights()
    with waiting_forbidden(place):
        training.step()
        for _ in range(2):
            training.iterate()
        training.optimizer.stats()
    assert not any(map(torch.equal, training.weights(), before))


@pytest.mark.parametrize("rule", ["plain", "clipped"])
@each_target
def test_the_host_runs_ahead(fused, place, rule):
    """torch cannot see a wait inside the extension or Triton, but that would drain the stream."""
    expected = Workload(rule, fused, [place]).run(range(6)).outcome()
    workload = Workload(rule, fused, [place]).run(range(2))
    hold_up_stream(place, LONG)
    for t in range(2, 6):
        workload.hvps = [hvp.clone() for hvp in workload.hvps]  # so that the table changes
        workload.run([t])
    assert place == "cpu" or not torch.cuda.current_stream().query()
    assert_identical(workload.outcome(), expected)


def captured(work, place):
    """`work` as a graph. It has run three times when this returns."""
    streams = torch.get_device_module(place)
    synchronize(place)
    side = streams.Stream()
    with streams.stream(side):
        for _ in range(3):
            work()
    synchronize(place)
    if place == "cpu":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        work()
    return graph.replay


@pytest.mark.parametrize("rule", ["plain", "clipped", "adaptive", "adam"])
@each_target
def test_a_captured_update_follows_its_lr(fused, place, rule):
    outcomes = []
    for capture in (False, True):
        lr = torch.full((), 0.125, device=place)
        workload = Workload(rule, fused, [place], lr=lr)
        workload.load(0)
        step = captured(workload.step, place if capture else "cpu")
        for t in range(1, 4):
            lr.mul_(0.5)
            workload.load(t)
            step()
        outcomes.append(workload.outcome())
    assert_identical(*outcomes)


@pytest.mark.parametrize("rule", ["clipped", "adaptive", "adam"])
@each_target
def test_a_captured_training_step(fused, place, rule):
    outcomes = []
    for capture in (False, True):
        training = Training(rule, fused, place)
        iterate = captured(training.iterate, place if capture else "cpu")
        for _ in range(3):
            iterate()
        outcomes.append(training.weights())
    torch.testing.assert_close(*outcomes)
