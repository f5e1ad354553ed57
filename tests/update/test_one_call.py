"""A step whose plan holds is one call of the extension, which itself checks that it holds."""

import pytest
import torch
from extension_calls import extension_calls
from training import (
    CASES,
    assert_same_weights,
    build,
    corrected,
    flat,
    given_steps,
    loss_at,
    network,
    parameters,
    plain,
    train,
)

from sgdhess_fused import AdamHess


@pytest.mark.parametrize(
    ("way", "options"),
    [
        (corrected, {}),
        (plain, dict(lookahead=True, max_grad_norm=1)),
        (plain, dict(correction=0)),
    ],
)
@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
def test_new_gradients_and_rates_need_no_second_call(way, options, state_dtype, monkeypatch):
    model = network(torch.float32)
    optimizer = AdamHess(model.parameters(), state_dtype=state_dtype, **options)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    train(model, optimizer, range(2), way, schedule.step)
    optimizer.zero_grad()
    way(optimizer, loss_at(model, 2))
    calls = extension_calls(monkeypatch)
    optimizer.step()
    assert [name for name, _ in calls] == ["sweep_cpu"]


def moved_weight(optimizer, x):
    x.data = x.data.clone()


def replaced_moment(optimizer, x):
    key = optimizer.rule.momentum_key
    optimizer.held = optimizer.state[x][key]  # Freeing it would be noticed in Python.
    optimizer.state[x][key] = optimizer.held * 3


def moved_state(optimizer, x):
    for value in optimizer.state[x].values():
        value.data = value.data.clone()


def moved_scalars(optimizer, x):
    for key, value in optimizer.state[x].items():
        if key != "step" and not value.ndim:
            value.data = value.data.clone()
    optimizer.param_groups[0]["lr"] /= 2


def swapped_parameters(optimizer, x):
    optimizer.param_groups[0]["params"].reverse()


def new_option(optimizer, x):
    optimizer.param_groups[0]["weight_decay"] = 0.5


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "change",
    [moved_weight, replaced_moment, moved_state, moved_scalars, swapped_parameters, new_option],
)
def test_a_change_between_steps_is_followed(case, change):
    def run(backend):
        params = parameters([(4, 3)] * 2, torch.float64)
        optimizer = build(case, params, backend=backend, lookahead=case != "adaptive")
        given_steps(optimizer, 2)
        change(optimizer, params[0])
        given_steps(optimizer, 2, seed=1)
        return flat([*params, optimizer.state[params[0]]["step"], *optimizer.displacements()])

    assert_same_weights(run("native"), run("reference"))


def test_a_moment_that_was_replaced_after_correct_is_refused():
    optimizer = build("adam", (model := network()).parameters(), backend="native")
    before = train(model, optimizer, range(2), corrected)
    optimizer.zero_grad()
    corrected(optimizer, loss_at(model, 2))
    replaced_moment(optimizer, model[0].weight)
    with pytest.raises(RuntimeError, match=r"changed between correct\(\) and step\(\)"):
        optimizer.step()
    assert_same_weights(flat(model.parameters()), before, 0)


@pytest.mark.parametrize(("name", "value"), [("lr", -1.0), ("eps", -1.0), ("eps", torch.ones(2))])
def test_options_are_checked_at_every_step(name, value):
    given_steps(optimizer := AdamHess(parameters()), 2)
    optimizer.param_groups[0][name] = value
    with pytest.raises(ValueError, match=f"{name} must be"):
        given_steps(optimizer, 1)


def test_an_option_that_changes_in_place_is_read_again():
    optimizer = AdamHess(parameters())
    betas = optimizer.param_groups[0]["betas"] = [0.9, 0.99]
    given_steps(optimizer, 2)
    betas[0] = 0.5
    given_steps(optimizer, 1)
    assert optimizer.stats()["alpha"] == 0.5
