"""`correct(loss)` in the loops that people run, and the ways of misusing it."""

import itertools

import pytest
import torch
from training import (
    CASES,
    OracleRun,
    assert_identical,
    assert_same_weights,
    build,
    corrected,
    drop_in,
    expected,
    flat,
    loss_at,
    network,
    plain,
    snapshot,
    train,
)

from sgdhess_fused import SGDHess

every_case = pytest.mark.parametrize("case", CASES)
NOT_ADAPTIVE = [case for case in CASES if case != "adaptive"]


def warmed_up(case="plain", dtype=torch.float64, **options):
    model = network(dtype)
    optimizer = build(case, model.parameters(), **options)
    train(model, optimizer, range(2), corrected)
    optimizer.zero_grad()
    return model, optimizer


@pytest.mark.parametrize(
    ("case", "second"),
    [
        ("plain", dict(momentum=0.5, dampening=0.3, maximize=True)),
        ("plain", dict(momentum=0)),
        ("plain", dict(dampening=1)),
        ("normalized", dict(correction=0)),
        ("adaptive", dict(K=4.0)),
        ("adaptive", dict(weight_decay=0)),
        ("adam", dict(betas=(0.5, 0.9))),
    ],
)
def test_groups_with_their_own_options(case, second):
    def run(way):
        model = network()
        optimizer = build(
            case, [{"params": model[0].parameters()}, {"params": model[2].parameters(), **second}]
        )
        return train(
            model,
            OracleRun(case, optimizer) if way is OracleRun.backward else optimizer,
            range(5),
            way,
        )

    assert_same_weights(run(corrected), run(OracleRun.backward))


def test_adaptive_groups_whose_rates_part_and_meet_again():
    def run(way):
        model = network()
        optimizer = build("adaptive", [{"params": layer.parameters()} for layer in model[::2]])
        stepper = OracleRun("adaptive", optimizer) if way is OracleRun.backward else optimizer
        for t, lr in enumerate([0.3, 0.3, 0.3, 0.1, 0.3, 0.3, 0.3]):
            optimizer.param_groups[1]["lr"] = lr
            train(model, stepper, [t], way)
        return flat(model.parameters())

    assert_same_weights(run(corrected), run(OracleRun.backward))


@pytest.mark.parametrize("case", NOT_ADAPTIVE)
def test_accumulation(case):
    def run(accumulate):
        model = network()
        optimizer = build(case, model.parameters())
        for t in range(0, 12, 3):
            optimizer.zero_grad()
            if accumulate:
                for part in range(3):
                    loss = optimizer.correct(loss_at(model, t + part))
                    loss /= 3
                    loss.backward()
                    assert not any(p.grad.requires_grad for p in model.parameters())
            else:
                drop_in(optimizer, sum(loss_at(model, t + part) for part in range(3)) / 3)
            optimizer.step()
        return flat(model.parameters())

    assert_same_weights(run(True), run(False))


def test_the_adaptive_rule_sums_the_mean_squared_norm_of_the_calls():
    model, optimizer = warmed_up("adaptive")
    squares = []
    for t in (5, 6):
        squares.append(
            flat(torch.autograd.grad(loss_at(model, t), model.parameters())).square().sum()
        )
        (optimizer.correct(loss_at(model, t)) * 100).backward()
    optimizer.step()
    assert_same_weights(optimizer.state[model[0].weight]["last_squared_norm"], sum(squares) / 2)


@pytest.mark.parametrize("to_none", [True, False])
def test_a_batch_dropped_by_the_models_zero_grad_leaves_no_trace(to_none):
    model, optimizer = warmed_up("adaptive")
    corrected(optimizer, loss_at(model, 9) * torch.nan)
    model.zero_grad(to_none)
    for t in (2, 3, 4):
        corrected(optimizer, loss_at(model, t))
        optimizer.step()
        model.zero_grad()
    assert_same_weights(flat(model.parameters()), expected("adaptive", range(5)))


@every_case
def test_the_term_from_one_part_in_four_is_unbiased(case):
    def gradient(weights):
        model, optimizer = warmed_up(case)
        for part, weight in enumerate(weights):
            loss = loss_at(model, 10 + part)
            ((optimizer.correct(loss, weight) if weight else loss) / 4).backward()
        return flat(p.grad for p in model.parameters())

    estimates = torch.stack([gradient(4 * row) for row in torch.eye(4)])
    assert estimates.std(0).max() > 1e-3
    assert_same_weights(estimates.mean(0), gradient([1] * 4))


def test_zero_grad_may_come_between_correct_and_backward():
    def lightning_order(optimizer, loss):
        loss = optimizer.correct(loss)
        optimizer.zero_grad()
        loss.backward()

    model = network()
    optimizer = build("adaptive", model.parameters())
    assert_same_weights(
        train(model, optimizer, range(4), lightning_order), expected("adaptive", range(4))
    )


def test_clip_grad_norm_sees_the_corrected_gradient():
    model, optimizer = warmed_up()
    grads = torch.autograd.grad(loss_at(model, 2), model.parameters(), create_graph=True)
    hvps = torch.autograd.grad(grads, list(model.parameters()), optimizer.displacements())
    corrected(optimizer, loss_at(model, 2))
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    assert_same_weights(norm, (flat(grads) + 0.9 * flat(hvps)).norm())


def test_another_optimizers_parameters_get_a_plain_gradient():
    model = network()
    optimizer = build("plain", model[0].parameters())
    train(model, optimizer, range(2), corrected)
    model.zero_grad()
    corrected(optimizer, loss_at(model, 2))
    assert_same_weights(
        model[2].weight.grad, torch.autograd.grad(loss_at(model, 2), model[2].weight)[0]
    )


@pytest.mark.parametrize("correction", [1.0, 0.5])  # with one c for all, and without
def test_a_gradient_hook_sees_the_corrected_gradient_once(correction):
    model = network()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
    optimizer = build("plain", [groups[0], groups[1] | {"correction": correction}])
    train(model, optimizer, range(2), corrected)
    grads = []
    for _ in range(2):
        optimizer.zero_grad()
        corrected(optimizer, loss_at(model, 2))
        grads.append(model[0].weight.grad)
        model[0].weight.register_hook(lambda grad: grad / 4)
    assert_same_weights(grads[1], grads[0] / 4)


def test_two_optimizers_may_correct_one_loss():
    def run(nested):
        model = network()
        first, second = (build("plain", layer.parameters()) for layer in model[::2])
        for t in range(3):
            model.zero_grad()
            if nested:
                first.correct(second.correct(loss_at(model, t))).backward()
            else:
                for optimizer in (first, second):
                    optimizer.correct(loss_at(model, t)).backward(
                        inputs=optimizer.param_groups[0]["params"]
                    )
            first.step()
            second.step()
        return flat(model.parameters())

    assert_same_weights(run(True), run(False))


def hessian_term(way, dtype, scale, lr):
    """μ·H·d/lr of a second step, read off the momentum."""

    def momentum(correction):
        torch.manual_seed(0)
        layers = torch.nn.Linear(3, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64), torch.nn.Tanh()
        model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 2))
        optimizer = SGDHess(model.parameters(), lr=lr)
        train(model, optimizer, [0], plain)
        # A strength of 1/lr lifts the term to the size of g, but only after it has been computed.
        optimizer.param_groups[0]["correction"] = correction / lr
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = loss_at(model, 1) * 1e-3 if scale > 2**20 else loss_at(model, 1)
        loss = optimizer.correct(loss) if way is corrected else loss
        scaler.scale(loss).backward(create_graph=way is drop_in)
        scaler.step(optimizer)
        assert optimizer.stats()["skips"] == 0
        return flat(entry["momentum_buffer"] for entry in optimizer.state.values())

    return momentum(1.0) - momentum(0.0)


@pytest.mark.parametrize("way", [corrected, drop_in])
@pytest.mark.parametrize(
    ("dtype", "scale", "lr", "tolerance"),
    [
        (torch.bfloat16, 1, 1e-2, 3e-2),
        (torch.float16, 2**10, 1e-2, 4e-3),
        (torch.float16, 2**10, 1e-9, 4e-3),  # d is far below fp16's range
        (torch.float16, 2**21, 1e-9, 4e-3),  # and so is g, without the loss scale
    ],
)
def test_autocast_keeps_the_hessian_term(way, dtype, scale, lr, tolerance):
    got, want = (hessian_term(way, each, scale, lr) for each in (dtype, torch.float32))
    assert (got - want).norm() / want.norm() < tolerance


def test_the_drop_in_way_backs_off_when_only_the_product_overflows_fp16():
    x = torch.full((4,), 2.0**-10, requires_grad=True)
    optimizer, scaler = (
        SGDHess([x], lr=2.0**-20, momentum=0.5),
        torch.amp.GradScaler("cpu", init_scale=2.0**14),
    )
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale((16 * x.half()).square().float().sum()).backward(create_graph=True)
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.stats()["skips"] == 0
    g, h = 512 * (2.0**-10 - 2.0**-21), 512 * -(2.0**-21)
    assert optimizer.state[x]["momentum_buffer"].tolist() == pytest.approx(
        [0.5 * (0.5 + h) + g] * 4, rel=1e-6
    )


@pytest.mark.parametrize("way", [corrected, drop_in])
def test_inputs_so_large_that_their_change_along_d_overflows_fp16(way):
    def run(dtype):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(784, 1, bias=False), torch.rand(64, 784) * 255
        torch.nn.init.zeros_(model.weight)

        def loss(model, _):
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                return (model(x).float() - 1).square().mean()

        return train(model, SGDHess(model.parameters(), lr=1e-8), range(4), way, loss_at=loss)

    torch.testing.assert_close(run(torch.float16), run(torch.float32), rtol=1e-2, atol=0)


def test_a_term_too_large_for_an_fp16_gradient():
    model, optimizer = warmed_up("adaptive", torch.float16)
    optimizer.param_groups[0]["lr"] = 0.0
    with pytest.raises(RuntimeError, match=r"fp16 \.grad.*create_graph"):
        corrected(optimizer, loss_at(model, 2))
    assert train(model, optimizer, [2], drop_in).isfinite().all()


@pytest.mark.parametrize("way", [corrected, drop_in])
@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float32])
def test_bfloat16_weights(way, grad_dtype):
    model = network(torch.bfloat16)
    for p in model.parameters():
        p.grad_dtype = grad_dtype
    got = train(model, build("plain", model.parameters()), range(4), way)
    want, without = (expected("plain", range(4), correction=gamma) for gamma in (1, 0))
    assert (got - want).norm() < 0.15 * (without - want).norm()


def refused(optimizer, match, **arguments):
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=match):
        optimizer.step(**arguments)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("others", [0, 1])
def test_a_corrected_loss_that_was_never_backpropagated(others):
    model, optimizer = warmed_up()
    for _ in range(others):
        corrected(optimizer, loss_at(model, 2))
    loss = loss_at(model, 2)
    optimizer.correct(loss)
    loss.backward()
    refused(optimizer, "never backpropagated")
    assert_same_weights(train(model, optimizer, [2], corrected), expected("plain", range(3)))


def test_two_ways_in_one_step():
    for first, second in itertools.permutations([corrected, drop_in]):
        model, optimizer = warmed_up()
        first(optimizer, loss_at(model, 2))
        second(optimizer, loss_at(model, 3))
        refused(optimizer, "Both correct.*create_graph")
    model, optimizer = warmed_up()
    optimizer.correct(loss_at(model, 2)).backward(create_graph=True)
    refused(optimizer, "Both correct.*create_graph")
    optimizer.zero_grad()
    corrected(optimizer, loss_at(model, 2))
    refused(optimizer, "Both correct.*hvps", hvps=[None] * 4)


def test_accumulating_with_and_without_a_graph():
    for first, second in itertools.permutations([plain, drop_in]):
        model, optimizer = warmed_up()
        twin, reference = warmed_up()
        first(optimizer, loss_at(model, 2))
        second(optimizer, loss_at(model, 3))
        optimizer.step()
        # Only the micro-batch that kept its graph has a Hessian term, as if corrected alone.
        for way, t in ((first, 2), (second, 3)):
            (corrected if way is drop_in else plain)(reference, loss_at(twin, t))
        reference.step()
        assert_same_weights(flat(model.parameters()), flat(twin.parameters()))


def test_lookahead_takes_no_other_way():
    optimizer = build("plain", (model := network()).parameters(), lookahead=True)
    with pytest.raises(RuntimeError, match="lookahead"):
        optimizer.correct(loss_at(model, 0))
    drop_in(optimizer, loss_at(model, 0))
    refused(optimizer, "Both lookahead")


@pytest.mark.parametrize(("case", "option"), [("plain", "momentum"), ("adaptive", "lr")])
def test_options_that_change_between_correct_and_step(case, option):
    model, optimizer = warmed_up(case)
    corrected(optimizer, loss_at(model, 2))
    optimizer.param_groups[0][option] /= 2
    refused(optimizer, "changed between")


@every_case
def test_unscaling_before_the_step(case):
    model, scaler = network(torch.float32), torch.amp.GradScaler("cpu")
    optimizer = build(case, model.parameters())
    for t in range(4):
        optimizer.zero_grad()
        scaler.scale(optimizer.correct(loss_at(model, t))).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(flat(model.parameters()), expected(case, range(4)), 2e-6)


def test_the_drop_in_way_after_unscale():
    model, optimizer = warmed_up(dtype=torch.float32)
    scaler, before = torch.amp.GradScaler("cpu"), snapshot(optimizer)
    scaler.scale(loss_at(model, 2)).backward(create_graph=True)
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match=r"unscale_.*correct"):
        scaler.step(optimizer)
    assert_identical(snapshot(optimizer), before)


class OnceCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def test_the_drop_in_way_finds_once_differentiable_at_the_end_of_the_loss():
    def hidden(model, t):
        return OnceCube.apply(model[0].bias).mean() + loss_at(model, t)

    optimizer = build("plain", (model := network()).parameters())
    elsewhere = OnceCube.apply(torch.ones(1, requires_grad=True))
    train(model, optimizer, [0], loss_at=hidden)  # a first step needs no h
    optimizer.zero_grad()
    hidden(model, 1).backward(create_graph=True)
    for _ in range(2):
        refused(optimizer, "OnceCubeBackward is marked once_differentiable")
    train(model, optimizer, [1, 2])
    assert elsewhere.grad_fn is not None
    assert optimizer.state[model[0].bias]["step"] == 3


def test_the_drop_in_way_after_a_gradient_was_replaced():
    model, optimizer = warmed_up()
    drop_in(optimizer, loss_at(model, 2))
    model[0].weight.grad = model[0].weight.grad.detach() / 2
    refused(optimizer, "replaced")


def test_the_drop_in_way_after_another_optimizers_step():
    model = network()
    other, optimizer = torch.optim.SGD(model[2].parameters()), build("plain", model[0].parameters())
    train(model, optimizer, [0])
    optimizer.zero_grad()
    drop_in(optimizer, loss_at(model, 1))
    other.step()
    refused(optimizer, "Another optimizer's step")


@every_case
def test_an_optimizer_whose_parameters_are_all_frozen(case):
    model = network()
    optimizer = build(case, model[0].requires_grad_(False).parameters())
    train(model, optimizer, [0], corrected)
    assert_identical(model[2].bias.grad, torch.autograd.grad(loss_at(model, 0), model[2].bias)[0])


def test_a_deleted_momentum_restarts_that_parameter():
    def run(way):
        model, optimizer = warmed_up()
        del optimizer.state[model[0].bias]["momentum_buffer"]
        return train(model, optimizer, [2, 3], way)

    assert_same_weights(run(corrected), run(drop_in))


def test_a_stale_corrected_loss():
    model, optimizer = warmed_up()
    loss = optimizer.correct(loss_at(model, 2))
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(RuntimeError, match="stale"):
        loss.backward()


def test_what_correct_refuses():
    model, optimizer = warmed_up()
    loss = loss_at(model, 2)
    for bad, match in [((loss.expand(2),), "scalar"), ((1.0,), "scalar"), ((loss, -1), "weight")]:
        with pytest.raises(ValueError, match=match):
            optimizer.correct(*bad)
    with pytest.raises(RuntimeError, match="twice"):
        optimizer.correct(optimizer.correct(loss) / 2)
    with pytest.raises(RuntimeError, match="none of this optimizer's parameters"):
        optimizer.correct(loss_at(network(), 2))
    with pytest.raises(RuntimeError, match="nesterov"):
        SGDHess(model.parameters(), nesterov=True).correct(loss)
