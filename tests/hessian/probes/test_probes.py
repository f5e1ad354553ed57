"""On a torch that the package was not tested with, a guard that has lapsed refuses."""

import contextlib
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hvp_oracles import Square
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from sgdhess_fused import SGDHess, compile_loss, selfcheck, verify_hvp
from sgdhess_fused.hessian import probes
from sgdhess_fused.hessian.derivatives import graph, registry
from sgdhess_fused.hessian.derivatives.entries import Exact, Fast, Stage
from sgdhess_fused.hessian.derivatives.formula import Derivatives
from sgdhess_fused.hessian.probes import cases, trial, verdicts
from sgdhess_fused.torch_private import features, node_types

VERSIONS = (f"2.99.{n}" for n in itertools.count())
REFUSAL = r"torch 2\.99\.\d+.*{}.*2\.11, 2\.13, 2\.14.*lookahead=True"
BATCH = torch.linspace(-1, 2, 12, dtype=torch.float64).view(4, 3)


@pytest.fixture(autouse=True)
def untested(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(next(VERSIONS)))
    yield
    monkeypatch.undo()
    probes.check_guards()


@pytest.fixture
def runs(monkeypatch):
    calls, run = [], verdicts.run_probes
    monkeypatch.setattr(verdicts, "run_probes", lambda: calls.append(run()) or calls[-1])
    return calls


def rename(monkeypatch, name):
    """As if torch had."""
    node_type = graph.node_type
    monkeypatch.setattr(
        graph, "node_type", lambda node: "New" if node_type(node) == name else node_type(node)
    )


def rename_function(request, function):
    node_class = function._backward_cls
    request.addfinalizer(partial(setattr, node_class, "__name__", node_class.__name__))
    node_class.__name__ = "New"


def correct(optimizer, loss):
    optimizer.correct(loss).backward()


def drop_in(optimizer, loss):
    loss.backward(create_graph=True)


def plain(optimizer, loss):
    loss.backward()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh()).double()


def trained(way=correct, last=lambda y: y, **options):
    model = network()
    optimizer = SGDHess(model.parameters(), lr=0.3, **options)
    for _ in range(3):
        before = nn.utils.parameters_to_vector(model.parameters())
        optimizer.zero_grad()
        try:
            way(optimizer, last(model(BATCH)).square().mean())
            optimizer.step()
        except RuntimeError:
            assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), before)
            raise
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.fixture(scope="module")
def right():
    return trained()


def test_every_row_has_a_probe():
    probed = {row for each in (cases.BASICS, *cases.CASES, *features.FEATURES) for row in each.rows}
    assert probed == verdicts.ROWS


def test_every_probe_passes_here():
    assert [(each.operator, each.fault) for each in probes.run_probes() if each.fault] == []


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [
        ("2.11.0+cu130", True),
        ("2.14.1", True),
        ("2.12.0", False),
        ("2.140.0", False),
        ("2.14.0.dev20260101+cpu", False),
        ("2.13.0a0+git1234567", False),
    ],
)
def test_probes_run_once_and_only_on_other_versions(version, is_tested, runs, monkeypatch, right):
    probes.check_guards()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    runs.clear()
    trained(plain, lookahead=True)
    assert not runs
    torch.testing.assert_close(trained(correct), right)
    torch.testing.assert_close(trained(drop_in), right)
    assert len(runs) == (not is_tested)


GUARDED = [
    case
    for case in cases.CASES
    if registry.OTHER_FUNCTIONS not in case.rows and not verdicts._is_only_fast(case)
]


@pytest.mark.parametrize("case", GUARDED, ids=lambda case: case.operator)
def test_a_renamed_node_is_refused_and_a_plain_network_trains(case, monkeypatch, right):
    rename(monkeypatch, case.rows[0])
    torch.testing.assert_close(trained(), right)
    leaves = [x.requires_grad_() for x in trial._drawn(case, seed=2)]
    with pytest.raises(RuntimeError, match=REFUSAL.format("")):
        SGDHess(leaves).correct(case.function(*leaves).sin().sum())


@pytest.mark.parametrize("way", [correct, drop_in])
def test_a_silently_wrong_operator_is_refused_in_each_way(way, monkeypatch):
    def last(y):
        return cases.weight_norm(y, y[:, :1] + 2)

    rename(monkeypatch, node_types.WEIGHT_NORM)
    with pytest.raises(RuntimeError, match=REFUSAL.format("weight_norm")):
        trained(way, last)
    assert trained(plain, last, lookahead=True).isfinite().all()


def test_compile_loss_and_verify_hvp_refuse_too(monkeypatch):
    def loss_fn(model):
        return F.hardsigmoid(model(BATCH)).square().mean()

    model = network()
    rename(monkeypatch, node_types.HARDSIGMOID)
    with pytest.raises(RuntimeError, match=REFUSAL.format("hardsigmoid")):
        verify_hvp(lambda: loss_fn(model), model.parameters())
    optimizer = SGDHess(model.parameters())
    compiled = compile_loss(model, loss_fn, optimizer, backend="eager")
    with pytest.raises(RuntimeError, match=REFUSAL.format("hardsigmoid")):
        for _ in range(2):
            compiled().backward()
            optimizer.step()


def test_a_renamed_python_function(request):
    rename_function(request, CheckpointFunction)
    with pytest.raises(RuntimeError, match=REFUSAL.format("reentrant")):
        trained(last=lambda y: checkpoint(torch.sin, y, use_reentrant=True))


def test_a_row_lost_on_a_tested_version(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))
    monkeypatch.delitem(registry.REGISTRY, node_types.WEIGHT_NORM)
    with pytest.raises(RuntimeError, match="check of weight_norm failed"):
        trained(last=lambda y: cases.weight_norm(y, y[:, :1] + 2))


def test_an_exact_formula_that_has_become_wrong(monkeypatch):
    detached = Exact(lambda node, grads, _: (grads[0].detach(),))
    monkeypatch.setitem(registry.REGISTRY, node_types.HARDSIGMOID, [detached])
    with pytest.raises(RuntimeError, match=REFUSAL.format(r"hardsigmoid failed \(H·d was off")):
        trained(last=F.hardsigmoid)


@pytest.mark.parametrize("fault", [lambda _, dot, *rest: Derivatives(2 * dot.x), lambda: None])
def test_a_faulty_fast_formula_is_dropped_with_a_warning(fault, monkeypatch, right):
    monkeypatch.setitem(registry.REGISTRY, node_types.RELU.name, [Fast(node_types.RELU, fault)])
    with pytest.warns(RuntimeWarning, match=r"2\.99.*relu.*slower"):
        torch.testing.assert_close(trained(), right)


def test_a_renamed_fast_node_costs_only_time(monkeypatch, right):
    rename(monkeypatch, node_types.ADDMM.name)
    torch.testing.assert_close(trained(), right)


@pytest.mark.parametrize("way", [correct, drop_in])
def test_without_the_basics_every_exact_way_is_refused(way, monkeypatch):
    rename(monkeypatch, node_types.LEAF)
    with pytest.raises(RuntimeError, match=REFUSAL.format("a plain network")):
        trained(way)


def test_functions_that_are_no_longer_recognised(monkeypatch, right):
    monkeypatch.setattr(registry, "is_custom_function", lambda node: False)
    torch.testing.assert_close(trained(), right)
    with pytest.raises(RuntimeError, match=REFUSAL.format("Function")):
        trained(last=Square.apply)


def test_a_row_without_a_probe_must_still_name_a_node(monkeypatch, right):
    monkeypatch.setitem(registry.REGISTRY, "GoneBackward0", [])
    monkeypatch.setattr(verdicts, "ROWS", verdicts.ROWS | {"GoneBackward0"})
    torch.testing.assert_close(trained(), right)
    with pytest.raises(RuntimeError, match=REFUSAL.format("GoneBackward0")):
        trained(last=torch.erf)


@pytest.mark.parametrize("replacement", [None, object], ids=["class", "saved tensors"])
def test_a_gpu_node_that_has_changed(replacement, monkeypatch):
    def prepare(device, operator):
        x = torch.ones(2, device=device, requires_grad=True)
        registry.prepare(graph.Graph([operator(x).sum()]), Stage.LOSS)

    name = "ScaledDotProductEfficientAttentionBackward0"
    monkeypatch.setattr(torch._C._functions, name, replacement)
    probes.check_guards()
    prepare("cpu", torch.erf)
    prepare("meta", torch.tanh)
    with pytest.raises(RuntimeError, match=REFUSAL.format("fused attention on a GPU")):
        prepare("meta", torch.erf)


def test_a_function_of_torchs_that_has_changed(request):
    rename_function(request, SyncBatchNorm)
    assert trained(last=Square.apply).isfinite().all()
    stand_in = type("New", (Square,), {"__module__": SyncBatchNorm.__module__})
    with pytest.raises(RuntimeError, match=REFUSAL.format("SyncBatchNorm")):
        trained(last=stand_in.apply)


@pytest.mark.parametrize("change", [{"words": ("_renamed",)}, {"module": "torch.moved"}])
def test_a_wrappers_mark_that_has_changed(change, monkeypatch, request, right):
    (mark,) = (each for each in features.FEATURES if "FSDP1" in each.operator)
    monkeypatch.setattr(features, "FEATURES", [*features.FEATURES, mark._replace(**change)])
    torch.testing.assert_close(trained(), right)
    request.getfixturevalue("one_rank")
    with pytest.raises(RuntimeError, match=REFUSAL.format("FSDP1")):
        trained()


class Untouched(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func is not F.hardsigmoid
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("error", "ignore:Anomaly")
@pytest.mark.parametrize(
    "setting",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: default_dtype(torch.bfloat16),
        lambda: torch.autograd.graph.saved_tensors_hooks(lambda _: 1 / 0, lambda _: 1 / 0),
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        lambda: torch.autograd.set_detect_anomaly(True),
        Untouched,
    ],
)
def test_the_callers_settings_and_the_probes_leave_each_other_alone(setting, runs):
    def state():
        flags = torch.is_grad_enabled(), torch.backends.cuda.flash_sdp_enabled()
        return flags, torch.get_default_dtype(), torch.get_rng_state().tolist()

    with setting():
        before = state()
        probes.check_guards()
        assert state() == before
    assert [each.fault for each in runs[0] if each.fault] == []


@pytest.mark.slow
def test_from_inside_a_compiled_function(runs):
    x = torch.ones(2, requires_grad=True)
    optimizer = SGDHess([x])
    torch.compile(lambda: optimizer.correct(x.square().sum()), backend="eager")().backward()
    assert x.grad.tolist() == [2, 2]
    assert [each.fault for each in runs[0] if each.fault] == []


@pytest.fixture
def no_backends(monkeypatch):
    monkeypatch.setattr(selfcheck, "verdict", lambda *_: ("left out here", False))


def test_the_self_check_has_a_line_for_each_way_and_guard(no_backends, capsys):
    assert selfcheck.main() == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    for name in (*selfcheck.WAYS, *(each.operator for each in (*cases.CASES, *features.FEATURES))):
        assert any(line.startswith(f"{name} ok") for line in lines)


def test_the_self_check_probes_a_tested_version_too(no_backends, capsys, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))
    rename(monkeypatch, node_types.WEIGHT_NORM)
    assert selfcheck.main() == 1
    assert "weight_norm FAILED: H·d was off" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("way", selfcheck.WAYS)
def test_the_self_check_fails_on_a_wrong_term(way, no_backends, capsys, monkeypatch):
    def without_term(optimizer, loss):
        optimizer.correct(loss, weight=0).backward()

    monkeypatch.setitem(selfcheck.WAYS, way, without_term)
    assert selfcheck.main() == 1
    assert f"{way:<10} MISMATCH" in capsys.readouterr().out
