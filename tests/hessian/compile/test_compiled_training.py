"""compile_loss serves every optimizer and training loop as correct() does."""

import gc
import weakref

import pytest
import torch
from compiled_pairs import Pair, batch, compiled, squared_error
from torch import nn
from training import CASES, assert_same_weights, expected, flat, network, through_a_file

from sgdhess_fused import CubeRootSchedule


@pytest.mark.parametrize("case", CASES)
def test_every_rule_matches_the_oracle_with_one_graph(case):
    pair = Pair(case=case)
    for t in range(5):
        generator = torch.Generator().manual_seed(t)
        data = torch.randn(8, 5, generator=generator).double()
        pair.both(lambda run, data=data: run.step(data[:, :3], data[:, 3:]))
    assert_same_weights(flat(pair.compiled.model.parameters()), expected(case, range(5)))
    assert pair.compiles == 1


@pytest.mark.parametrize("case", ["plain", "adaptive", "adam"])
def test_groups_with_their_own_corrections(case):
    def groups(model):
        return [
            dict(params=model[0].parameters(), correction=0.3, lr=0.02),
            dict(params=[model[2].weight]),
            dict(params=[model[2].bias], correction=0),
        ]

    assert Pair(case=case, groups=groups).train(4).compiles == 1


@pytest.mark.parametrize(
    "schedule",
    [
        lambda opt: torch.optim.lr_scheduler.OneCycleLR(opt, 0.2, total_steps=10),
        lambda opt: CubeRootSchedule(opt, C=4.0, K=1.0),
    ],
    ids=["OneCycleLR", "CubeRootSchedule"],
)
def test_a_scheduler_causes_no_recompile(schedule):
    pair = Pair()
    for run in (pair.eager, pair.compiled):
        run.scheduler = schedule(run.optimizer)
    for _ in range(8):
        pair.train(1).both(lambda run: run.scheduler.step())
    assert pair.compiles == 1


@pytest.mark.parametrize("case", ["plain", "adaptive"])
def test_accumulation_with_the_term_from_one_part(case):
    def accumulate(run):
        run.optimizer.zero_grad()
        for part, weight in enumerate([3.0, 0.0, 0.0]):
            (run.f(*batch(pair.time * 3 + part), weight=weight) / 3).backward()
        run.optimizer.step()

    pair = Pair(case=case)
    for _ in range(4):
        pair.both(accumulate)
    with_term, without = (len(graph.graph.nodes) for graph in pair.counter.graphs)
    assert without < with_term / 1.5


def test_two_calls_before_one_backward_and_two_backwards_of_one_call():
    def twice(run):
        loss = run.f(*batch(0)) + 0.5 * run.f(*batch(1))
        loss.backward(retain_graph=True)
        loss.backward()

    Pair().train(2).both(twice)


@pytest.mark.parametrize("case", ["plain", "adaptive"])
def test_grad_scaler_clipping_and_a_skipped_first_step(case):
    def step(run, x, y):
        run.optimizer.zero_grad()
        run.scaler.scale(run.f(x, y)).backward()
        run.scaler.unscale_(run.optimizer)
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.3)
        run.scaler.step(run.optimizer)
        run.scaler.update()

    pair = Pair(network(torch.float32), case=case, tolerance=1e-6)
    x, y = batch(0, dtype=torch.float32)
    for run in (pair.eager, pair.compiled):
        run.scaler = torch.amp.GradScaler("cpu")
        step(run, x, y * torch.inf)
    for t in range(3):
        pair.both(lambda run, t=t: step(run, *batch(t, dtype=torch.float32)))
    assert pair.compiled.optimizer.stats()["skips"] == 1


def test_frozen_then_late_and_unused_parameters():
    model = network()
    model.unused = nn.Parameter(torch.ones(2, dtype=torch.float64))
    model[0].weight.requires_grad_(False)
    pair = Pair(model).train()
    pair.both(lambda run: run.model[0].weight.requires_grad_().shape)
    pair.train().both(lambda run: run.model[2].bias.requires_grad_(False).shape)
    assert pair.train().compiled.model.unused.grad is None


def test_parameters_outside_the_optimizer_get_a_plain_gradient_until_they_join():
    pair = Pair(groups=lambda model: model[2].parameters()).train()
    pair.both(lambda run: run.optimizer.add_param_group(dict(params=run.model[0].parameters())))
    pair.train()


@pytest.mark.parametrize("case", ["plain", "adaptive"])
def test_tied_parameters(case):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 2)).double()
    model[2].weight = model[0].weight
    Pair(model, case=case).train()


def test_a_parameter_that_the_loss_is_linear_in():
    def loss_fn(model, x, y):
        return model[0](x).tanh().square().mean() + model[2].bias.sum()

    for case in ("plain", "adaptive"):
        Pair(loss_fn=loss_fn, case=case).train()


def test_replaced_data_and_loaded_state_cause_no_recompile():
    def rewind(run):
        run.model.load_state_dict(saved[0])
        run.optimizer.load_state_dict(through_a_file(saved[1]))

    def replace_data(run):
        run.model[0].weight.data = run.model[0].weight.data * 0.5

    pair = Pair().train(2)
    saved = through_a_file([pair.eager.model.state_dict(), pair.eager.optimizer.state_dict()])
    pair.train(1).both(replace_data)
    pair.train(2).both(rewind)
    assert pair.train(2).compiles == 1


def test_a_replaced_parameter():
    def replace(run):
        run.model[2].bias = nn.Parameter(torch.ones(2, dtype=torch.float64))
        run.optimizer.add_param_group(dict(params=[run.model[2].bias]))

    pair = Pair().train(2)
    pair.both(replace)
    pair.train()


def test_a_call_without_gradients_is_the_plain_loss():
    pair = Pair().train(2)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            loss = pair.compiled.f(*batch(9, rows=3))
            assert torch.equal(loss, squared_error(pair.compiled.model, *batch(9, rows=3)))
    pair.both(lambda run: run.optimizer.step(lambda: run.f(*batch(0)).backward()))
    assert pair.compiles == 1


def test_a_call_inside_a_compiled_function():
    pair = Pair()
    f = pair.compiled.f
    pair.compiled.f = torch.compile(lambda x, y: f(x + 0, y), backend="eager")
    pair.train()


def test_the_model_is_freed_with_the_function():
    run = compiled()
    run.step(*batch(0))
    weight = weakref.ref(run.model[0].weight)
    del run
    gc.collect()
    assert weight() is None
