"""The choice of a backend, and `python -m sgdhess_fused`."""

import warnings

import pytest
import torch
from extension_calls import extension_calls
from training import build, corrected, drop_in, given_steps, network, parameters, train

from sgdhess_fused import SGDHess, selfcheck
from sgdhess_fused.update import backends
from sgdhess_fused.update.backends import extension, native
from sgdhess_fused.update.plan import Step, Sweep


@pytest.fixture
def without_extension(monkeypatch):
    monkeypatch.setattr(extension, "load", lambda: extension.Extension(problem="no compiler"))
    backends._warn_once.cache_clear()


def test_auto_takes_native_on_the_cpu():
    assert SGDHess(parameters()).backend == "native"


def test_a_named_backend_that_cannot_run_says_why(without_extension):
    with pytest.raises(RuntimeError, match=r"native.*cannot run on cpu: no compiler"):
        SGDHess(parameters(), backend="native")


def test_auto_warns_once_when_it_falls_to_foreach(without_extension):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            given_steps(optimizer := SGDHess(parameters()), 2)
        given_steps(SGDHess(parameters(), backend="foreach"), 1)
    assert optimizer.backend == "foreach"
    assert ["no compiler" in str(warning.message) for warning in caught] == [True]


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv(native.INSTRUCTION_SET, "avx9")
    with pytest.raises(RuntimeError, match=r"avx9.*baseline"):
        SGDHess(parameters(), backend="native")


@pytest.mark.parametrize(
    ("case", "options", "count"),
    [
        ("plain", {}, 1),
        ("adaptive", {}, 1),
        ("adam", {}, 1),
        ("clipped", {}, 2),
        ("normalized", {}, 2),
        ("clipped", dict(skip_nonfinite=True), 2),
        ("adam", dict(max_grad_norm=1.0, skip_nonfinite=True), 2),
        ("adaptive", dict(max_grad_norm=1.0, state_dtype=torch.bfloat16), 2),
        ("clipped", dict(max_grad_norm=1.0), 3),
    ],
)
def test_a_step_is_one_call_of_few_sweeps_and_allocates_nothing(case, options, count, monkeypatch):
    optimizer = build(case, parameters([(1000,)] * 300), backend="native", **options)
    given_steps(optimizer, 2)
    hvps = optimizer.displacements()
    calls = extension_calls(monkeypatch)
    with torch.profiler.profile(profile_memory=True) as profiler:
        optimizer.step(hvps=hvps)
    assert [(name, len(arguments[0])) for name, arguments in calls] == [
        ("sweep_cpu", count * native.STEP_RECORD.size)
    ]
    assert not any(event.cpu_memory_usage for event in profiler.events())


@pytest.mark.parametrize(
    ("way", "phase"), [(corrected, "correct"), (corrected, "directions"), (drop_in, "product")]
)
def test_the_phases_have_names_in_the_profiler(way, phase):
    optimizer = build("plain", (model := network()).parameters())
    with torch.profiler.profile() as profiler:
        train(model, optimizer, range(2), way)
    names = {event.name for event in profiler.events()}
    assert {f"sgdhess::{name}" for name in (phase, "prepare", "update")} <= names


@pytest.fixture
def only_native(monkeypatch):
    monkeypatch.setattr(
        backends.module("triton"), "why_unavailable", lambda device: "left out here"
    )


def test_the_self_check_passes_and_says_why_a_backend_is_missing(only_native, capsys):
    assert selfcheck.main() == 0
    assert "left out here" in capsys.readouterr().out


def test_the_self_check_fails_on_a_mismatch(only_native, monkeypatch):
    monkeypatch.setattr(Step, "sweeps", lambda *_: [Sweep.SINGLE])  # loses the clip
    assert selfcheck.main() == 1
