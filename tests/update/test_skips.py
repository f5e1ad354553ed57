"""Steps that must leave no trace: overflows, and the blank step that exports a fresh optimizer."""

import pytest
import torch
from training import (
    CASES,
    assert_identical,
    assert_same_weights,
    build,
    corrected,
    drop_in,
    expected,
    flat,
    given_steps,
    loss_at,
    network,
    parameters,
    plain,
    snapshot,
    train,
)

every_case = pytest.mark.parametrize("case", CASES)


@every_case
@pytest.mark.parametrize(("operand", "poison"), [("grad", torch.inf), ("hvp", torch.nan)])
def test_skip_nonfinite_changes_only_the_count(case, operand, poison, backend, device):
    params = parameters(device=device) + parameters(dtype=torch.bfloat16, device=device)
    optimizer = build(case, params, skip_nonfinite=True, backend=backend)
    given_steps(optimizer, 3)
    before, stats = snapshot(optimizer), optimizer.stats()
    hvps = [torch.zeros_like(p) for p in params]
    (params[-1].grad if operand == "grad" else hvps[-1])[-1] = poison
    params[0].grad = None  # being passed over must not count either
    optimizer.step(hvps=hvps)
    assert_identical(snapshot(optimizer), before)
    assert stats.pop("skips") == 0
    assert optimizer.stats()["skips"] == 1
    assert_identical({name: optimizer.stats()[name] for name in stats}, stats)


@pytest.mark.parametrize("case", ["plain", "adaptive"])
def test_the_stats_outlast_a_skipped_step_that_brings_a_late_parameter(case):
    optimizer = build(case, params := parameters(), skip_nonfinite=True)
    params[0].grad = torch.ones_like(params[0])
    for _ in range(2):
        optimizer.step(hvps=[None, None])
    before = optimizer.stats()
    params[1].grad = torch.full_like(params[1], torch.inf)
    optimizer.step(hvps=[None, None])
    assert_identical(optimizer.stats(), before | {"skips": before["skips"] + 1})


def test_without_skip_nonfinite_a_nan_shows(backend, device):
    optimizer = build("clipped", params := parameters(device=device), backend=backend)
    given_steps(optimizer, 1)
    params[0].grad[0, 0] = torch.nan
    optimizer.step(hvps=[None, None])
    assert params[0][0, 0].isnan()


@every_case
@pytest.mark.parametrize("way", [drop_in, corrected])
@pytest.mark.parametrize("bad", [(0, 1), (2,)])
def test_grad_scaler(case, way, bad, backend, device):
    model = network(torch.float32, device)
    optimizer = build(case, model.parameters(), backend=backend)
    scaler = torch.amp.GradScaler(device, growth_interval=1)
    for t in range(5):
        optimizer.zero_grad()
        loss = loss_at(model, t) * (torch.inf if t in bad else 1)
        loss = optimizer.correct(loss) if way is corrected else loss
        scaler.scale(loss).backward(create_graph=way is drop_in)
        scaler.step(optimizer)
        scaler.update()
    want = expected(case, [t for t in range(5) if t not in bad])
    assert_same_weights(flat(model.parameters()), want, 2e-6)
    assert optimizer.stats()["skips"] == len(bad)


def test_grad_scaler_skips_when_only_the_product_overflows():
    x = torch.ones(2, requires_grad=True)
    optimizer, scaler = build("plain", [x]), torch.amp.GradScaler("cpu")
    given_steps(optimizer, 1)
    optimizer.zero_grad()
    before = snapshot(optimizer)
    scaler.scale((x - x.detach()).abs().pow(1.5).sum()).backward(create_graph=True)
    assert x.grad.isfinite().all()
    scaler.step(optimizer)
    assert_identical(snapshot(optimizer), before)
    assert optimizer.stats()["skips"] == 1


def test_given_products_carry_no_loss_scale():
    def run(scaler):
        optimizer = build("plain", params := parameters())
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in params)).backward()
            scaler.step(optimizer, hvps=[2 * d for d in optimizer.displacements()])
            scaler.update()
        return params

    assert_identical(
        run(torch.amp.GradScaler("cpu")), run(torch.amp.GradScaler("cpu", enabled=False))
    )


def test_a_refused_step_leaves_no_scale_behind():
    model = network(torch.float32)
    optimizer, scaler = build("plain", model.parameters()), torch.amp.GradScaler("cpu")
    for t, create_graph in [(0, True), (1, False), (1, True)]:
        optimizer.zero_grad()
        scaler.scale(loss_at(model, t)).backward(create_graph=create_graph)
        if create_graph:
            scaler.step(optimizer)
        else:
            with pytest.raises(RuntimeError, match="create_graph"):
                scaler.step(optimizer)
        scaler.update()
    assert_same_weights(flat(model.parameters()), expected("plain", range(2)), 1e-6)


@every_case
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_a_first_step_of_zeros_makes_the_state_and_nothing_else(case, tensor_lr, backend, device):
    model = network(device=device)
    optimizer = build(case, model.parameters(), backend=backend)
    group, start = optimizer.param_groups[0], flat(model.parameters())
    lr, group["lr"] = group["lr"], torch.zeros((), device=device) if tensor_lr else 0.0
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    optimizer.step()
    keys = [set(entry) for entry in optimizer.state.values()]
    assert_identical(flat(model.parameters()), start)

    group["lr"] = lr
    train(model, optimizer, [0], plain)  # still the first step, which needs no h
    assert_same_weights(train(model, optimizer, range(1, 4)), expected(case, range(4)))
    assert keys == [set(entry) for entry in optimizer.state.values()]
    assert optimizer.stats()["skips"] == 0
