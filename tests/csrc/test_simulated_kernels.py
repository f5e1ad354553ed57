"""The real CUDA source, kernels and launch code, run on the CPU under sanitizers."""

import functools
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cuda_simulator import BACKWARD, FORWARD, SANITIZERS, SHUFFLED, Builder, Schedule, Simulator
from cuda_toolkit import SOURCES
from round_trips import RULES, assert_round_trips_match, stepped
from rules_oracle import PUSHED
from simulated_run import DEVICE, LENGTHS, STREAM, Twins, posing_as_cuda, shifted

from sgdhess_fused import AdamHess, AdaptiveSGDHess, HessianCorrected, NormalizedSGDHess, SGDHess
from sgdhess_fused.optim import options as option_checks
from sgdhess_fused.update import displacement
from sgdhess_fused.update.backends import native
from sgdhess_fused.update.backends.fused import CHUNK
from sgdhess_fused.update.codes import block_count

pytestmark = pytest.mark.slow

# The dtype of the weights, and of h.
FORMATS = {
    "f32": (torch.float32, None),
    "f64": (torch.float64, None),
    "bf16": (torch.bfloat16, None),
    "f16": (torch.float16, None),
    "bf16_f32": (torch.bfloat16, torch.float32),
    "f16_f32": (torch.float16, torch.float32),
}
LEAN, INT8 = dict(state_dtype=torch.bfloat16), dict(state_dtype=torch.int8)
# Between them these run each of a format's kernels, and each sweep.
SWEEPS = {
    "single": (SGDHess, dict(weight_decay=0.1, dampening=0.2)),
    "accumulate-apply": (SGDHess, dict(weight_decay=0.1, nesterov=True, max_norm=20.0)),
    "measure-update": (AdaptiveSGDHess, dict(K=2.0, max_norm=20.0, skip_nonfinite=True)),
    "adam-measure-update": (AdamHess, dict(skip_nonfinite=True)),
    "lean-measure-update": (SGDHess, LEAN | dict(nesterov=True, max_norm=20.0)),
    "lean-adam-gradient-single": (AdamHess, LEAN | PUSHED | dict(max_grad_norm=20.0, kahan=False)),
    "int8-measure-update": (SGDHess, INT8 | dict(nesterov=True, max_norm=20.0)),
    "int8-adam-single": (AdamHess, INT8 | PUSHED | dict(lookahead=True, kahan=False)),
    "lookahead-single": (SGDHess, dict(lookahead=True)),
    "lookahead-adam-measure-update": (AdamHess, PUSHED | dict(lookahead=True, skip_nonfinite=True)),
}
OPTIONS = {
    "nesterov": (SGDHess, dict(nesterov=True, maximize=True)),
    "no-momentum": (SGDHess, dict(momentum=0.0)),
    "loose-clip": (SGDHess, dict(max_norm=1e9)),
    "no-kahan": (SGDHess, dict(kahan=False)),
    "normalized": (NormalizedSGDHess, dict(lr=16.0, weight_decay=0.1)),
    "adaptive": (AdaptiveSGDHess, dict(K=2.0, weight_decay=0.1)),
    "lookahead": (SGDHess, dict(lookahead=True, weight_decay=0.1)),
    "lookahead-clip": (SGDHess, dict(lookahead=True, max_norm=20.0)),
    "lookahead-normalized": (NormalizedSGDHess, dict(lookahead=True, skip_nonfinite=True)),
    "lookahead-adam": (AdamHess, dict(lookahead=True)),
    "lookahead-clip-no-kahan": (SGDHess, dict(lookahead=True, max_norm=20.0, kahan=False)),
    "lookahead-lean-adam": (AdamHess, LEAN | dict(lookahead=True, max_grad_norm=2.0)),
    "lean-adam": (AdamHess, LEAN | dict(kahan=False)),
    "two-clips": (AdaptiveSGDHess, dict(K=2.0, max_norm=1.0, max_grad_norm=2.0)),
}
SCHEDULES = [Schedule(False, FORWARD), Schedule(True, BACKWARD), Schedule(True, SHUFFLED)]
SHORT = (1029, 3)
# With these values, the order of the operations cannot change a bit.
EXACT_PUSH = dict(extrapolation=0.5, extrapolation_beta=0.0, extrapolation_start=1)
# For cases that share memory between threads just as others do.
address_only = pytest.mark.parametrize("executable", ["address"], indirect=True)


def cases(table):
    return pytest.mark.parametrize(("kind", "options"), table.values(), ids=table)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def build_once(sanitizer):
        folder = tmp_path_factory.mktemp(sanitizer)
        return Builder(sanitizer, folder).build(SOURCES, folder)

    return build_once


@pytest.fixture(params=SANITIZERS)
def executable(request, build):
    return build(request.param)


@pytest.fixture
def simulator(executable):
    with Simulator(executable) as running, posing_as_cuda(running):
        yield running


def step_in_each_order(simulator, step):
    for simulator.schedule in SCHEDULES:
        step()


@cases(SWEEPS)
@pytest.mark.parametrize(("dtype", "hvp_dtype"), FORMATS.values(), ids=FORMATS)
def test_each_kernel_matches_the_reference(simulator, kind, options, dtype, hvp_dtype):
    twins = Twins(kind, options, [dtype])
    step_in_each_order(simulator, lambda: twins.step(hvp_dtype=hvp_dtype))


@pytest.mark.parametrize("dtype", [each for each, wider in FORMATS.values() if not wider], ids=str)
@pytest.mark.parametrize("lookahead", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, EXACT_PUSH, EXACT_PUSH | LEAN, EXACT_PUSH | INT8],
    ids=["", "pushed", "lean", "int8"],
)
def test_the_wrappers_sweeps_match_the_reference(simulator, dtype, lookahead, options):
    def wrapped_run(backend):
        torch.manual_seed(0)
        params = [shifted(torch.randn(n).to(dtype), n % 2) for n in (*LENGTHS, CHUNK + 12)]
        inner = torch.optim.SGD([p.requires_grad_() for p in params], 0.125, momentum=0.5)
        optimizer = HessianCorrected(inner, lookahead=lookahead, backend=backend, **options)
        for simulator.schedule in SCHEDULES:
            for param in params:
                param.grad = torch.randn_like(param)
            if simulator.schedule is SCHEDULES[-1]:
                params[0].grad = None
            optimizer.step(hvps=None if lookahead else [None] * len(params))
        return params, optimizer.state_dict()["state"]

    torch.testing.assert_close(wrapped_run("native"), wrapped_run("reference"), rtol=0, atol=0)
    assert len(simulator.launches) == (6 if lookahead else 4)


@pytest.mark.parametrize("rule", RULES)
def test_round_trips_match_plain_pytorch(simulator, rule):
    optimizer = stepped(rule, "native")
    simulator.launches.clear()
    simulator.schedule = SCHEDULES[-1]
    assert_round_trips_match(optimizer, trips=1)
    # Each of four dtypes has a checksum and two moves.
    assert [launch[:2] for launch in simulator.launches] == [(1, STREAM + 1)] * 4 * 3


@address_only
def test_a_round_trip_with_more_tensors_than_fit_in_a_launch(simulator):
    optimizer = stepped("sgd", "native", dtypes=[torch.float32], shapes=[(2,)] * 541)
    simulator.launches.clear()
    assert_round_trips_match(optimizer, trips=1)
    assert [launch.blocks for launch in simulator.launches] == [540, 1] * 3


@address_only
@cases(OPTIONS)
def test_options_across_formats_and_groups(simulator, kind, options):
    twins = Twins(kind, options, [torch.float32, torch.bfloat16], SHORT, groups=3)
    step_in_each_order(simulator, twins.step)
    twins.step(idle={0, 3})
    twins.step()


@address_only
@pytest.mark.parametrize("kind", [SGDHess, NormalizedSGDHess, AdaptiveSGDHess, AdamHess])
def test_folded_steps(simulator, kind):
    twins = Twins(kind, dict(weight_decay=0.1), [torch.float64], SHORT)
    step_in_each_order(simulator, twins.step_folded)


@address_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_no_order_or_alignment_changes_a_bit(simulator, dtype):
    outcomes = []
    for offset, simulator.schedule in zip((0, 1, 2), SCHEDULES, strict=True):
        twins = Twins(NormalizedSGDHess, dict(lr=16.0), [dtype], (*LENGTHS, 77), offset=offset)
        twins.step()
        twins.step()
        outcomes.append(twins.bits())
    assert all(torch.equal(outcome, outcomes[0]) for outcome in outcomes)


@address_only
@pytest.mark.parametrize("odd_one", ["grad", "hvp", "exp_avg", "exp_avg_sq", "compensation"])
def test_one_unaligned_buffer(simulator, odd_one):
    twins = Twins(AdamHess, {}, [torch.float16], [1029])
    twins.step()
    entry = twins.optimizer.state[twins.params[0]]
    if odd_one in entry:
        entry[odd_one] = shifted(entry[odd_one], 1)
    twins.step(unaligned=odd_one)


@pytest.mark.parametrize("kind", [SGDHess, AdaptiveSGDHess, AdamHess])
@pytest.mark.parametrize("operand", [0, 1], ids=["grad", "hvp"])
def test_a_nonfinite_value_in_the_last_launch_stops_the_first(simulator, kind, operand):
    def spoil(*operands):
        operands[operand][-1][-1] = math.inf

    options = dict(skip_nonfinite=True, max_correction=None)  # A limit would drop h instead.
    twins = Twins(kind, options, [torch.float32, torch.float16], SHORT)
    twins.step()
    before = twins.params[0].clone()
    twins.step(spoil=spoil)
    assert twins.optimizer.stats()["skips"] == 1
    assert torch.equal(twins.params[0], before)
    twins.step()


@pytest.mark.parametrize(
    "options",
    [{}, dict(max_norm=20.0), dict(skip_nonfinite=True), dict(max_grad_norm=2.0)],
    ids=str,
)
def test_grad_scaler(simulator, options):
    twins = Twins(SGDHess, options, lengths=SHORT)
    for factor in (1.0, math.inf, 1.0):
        pairs = (twins.optimizer, twins.params), (twins.reference, twins.twins)
        for optimizer, params in pairs:
            scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
            optimizer.zero_grad()
            loss = sum(param.sin().sum() for param in params) * factor
            scaler.scale(optimizer.correct(loss)).backward()
            scaler.step(optimizer)
        twins.compare()
    assert twins.optimizer.stats()["skips"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_kernel_reads_a_tensor_lr(simulator, dtype):
    twins = Twins(AdaptiveSGDHess, dict(lr=torch.tensor(0.3, dtype=dtype)), lengths=SHORT, groups=2)
    # An lr on the CPU would otherwise be read on the host.
    with mock.patch.object(option_checks, "learning_rate", lambda group: group["lr"]):
        for _ in range(3):
            twins.step()
            for group in (*twins.optimizer.param_groups, *twins.reference.param_groups):
                group["lr"].mul_(0.5)


def test_a_replicated_tensor_adds_its_share(executable):
    with (
        Simulator(executable) as simulator,
        posing_as_cuda(simulator, replicas=lambda planned: 1 + 3 * planned.position),
    ):
        params = [torch.zeros(length, requires_grad=True) for length in (5, 80)]
        optimizer = AdaptiveSGDHess(params, max_norm=100.0, backend="native")
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
    assert optimizer.stats()["momentum_norm"] == 5
    assert optimizer.state[params[0]]["last_squared_norm"] == 25


def test_a_step_with_no_elements_still_counts(simulator):
    twins = Twins(AdaptiveSGDHess, {}, lengths=(0, 7, 0))
    twins.step()
    twins.step(idle={1})
    twins.step()


@pytest.mark.parametrize(
    ("tensors", "groups", "blocks"),
    [(321, 1, [320, 1]), (66, 33, [64, 2])],
)
def test_a_full_launch_is_followed_by_another(simulator, tensors, groups, blocks):
    twins = Twins(AdaptiveSGDHess, dict(max_norm=1.0), lengths=[2] * tensors, groups=groups)
    simulator.schedule = SCHEDULES[-1]
    twins.step()
    assert [launch.blocks for launch in simulator.launches] == blocks * 2
    if groups > 1:  # η feels a gradient two steps later
        twins.step()
        twins.step()


def test_each_launch_starts_its_checksums_from_zero(simulator):
    twins = Twins(SGDHess, dict(lookahead=True), lengths=[2] * 321)
    twins.step()
    assert len(simulator.launches) == 2


@cases(SWEEPS)
def test_a_sweep_is_one_launch_a_format_on_the_current_stream(simulator, kind, options):
    twins = Twins(kind, options, [torch.float32, torch.bfloat16] * 2, SHORT)
    twins.step()
    sweeps = 2 if {"max_norm", "max_grad_norm", "skip_nonfinite"} & options.keys() else 1
    assert simulator.launches == [(DEVICE.index, STREAM + DEVICE.index, 4)] * 2 * sweeps


@address_only
@pytest.mark.parametrize("elements", [2**31 - CHUNK, 2**32 - CHUNK])
def test_indices_beyond_32_bits(simulator, elements):
    simulator.phantom_chunks = elements // CHUNK
    twins = Twins(NormalizedSGDHess, dict(lr=16.0), [torch.bfloat16])
    twins.step()
    assert simulator.launches[0].blocks == elements // CHUNK + 4


@address_only
def test_a_runtime_error_is_reported_and_cleared(simulator):
    assert native.why_unavailable(DEVICE) is None
    twins = Twins(SGDHess, {}, lengths=SHORT)
    twins.step()
    assert "invalid device ordinal" in simulator.why_cuda_unavailable(2)
    twins.step()


@address_only
def test_a_device_that_fails_is_refused(executable):
    with (
        Simulator(executable) as simulator,
        posing_as_cuda(simulator, torch.device("cuda", 2)),
        pytest.raises(RuntimeError, match=r"do not run on this GPU \(CUDA: invalid device"),
    ):
        SGDHess([torch.zeros(1, requires_grad=True)], backend="native")


def random_moments(length, dtype):
    if dtype is not torch.int8:
        return torch.randn(length, dtype=dtype), torch.randn(length, dtype=dtype).relu(), None
    m, v = torch.randint(-127, 128, (2, length), dtype=dtype)
    return m, v.clone(), torch.randint(120, 130, (block_count(length), 3), dtype=torch.uint8)


@address_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("lengths", "state"),
    [(LENGTHS, None), (LENGTHS, torch.bfloat16), (LENGTHS, torch.int8), ([3] * 541, None)],
    ids=["chunks", "bf16", "int8", "two launches"],
)
def test_the_sweep_for_displacements(simulator, monkeypatch, dtype, lengths, state):
    factor, scale, eps = torch.tensor([0.5, -3.0, 0.1], dtype=torch.float64)
    on_gpu = SimpleNamespace(device=DEVICE, data_ptr=factor.data_ptr)
    write = native.write_displacements
    monkeypatch.setattr(native, "write_displacements", lambda work, _, *t: write(work, on_gpu, *t))
    torch.manual_seed(0)
    sources = [
        displacement.Source(
            shifted(m, i % 4 // 3), *[(v, b, scale, eps), (None, b, eps, None)][i % 2]
        )
        for i, length in enumerate([*lengths, *lengths[:1]])
        for m, v, b in [random_moments(length, state or dtype)]
    ]
    found = displacement.sweep(sources, factor, "native", dtype)
    wide = [
        s._replace(direction=s.direction.to(dtype), variance=s.eps and s.variance.to(dtype))
        if s.block_scales is None
        else s
        for s in sources
    ]
    torch.testing.assert_close(found, [d.to(dtype) for d in displacement._formula(wide, factor)])
    assert len(simulator.launches) == (2 if len(lengths) > 540 else 1)
