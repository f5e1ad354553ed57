"""What a model or a loss may hold, and what may change between calls."""

import random

import pytest
import torch
from compiled_pairs import Pair, around, batch, compiled, squared_error
from torch import nn
from torch.nn import functional
from training import flat, network

from sgdhess_fused import twice_differentiable

pytestmark = pytest.mark.slow


def tokens(t):
    ids = torch.randint(7, (2, 2, 6), generator=torch.Generator().manual_seed(t))
    return ids[0].clone().index_fill(1, torch.tensor([1]), 0), ids[1].clone()


def token_loss(model, ids, targets):
    return functional.cross_entropy(model(ids).flatten(0, 1), targets.flatten())


def test_dropout_draws_the_masks_that_the_eager_model_would():
    Pair(around(nn.Dropout(0.5))).train()


def test_batch_norm_statistics_move_once_a_call():
    pair = Pair(around(nn.BatchNorm1d(5))).train()
    assert pair.compiled.model[1].num_batches_tracked == 3


def test_train_and_eval_switches_of_the_model_and_of_a_submodule():
    pair = Pair(around(nn.BatchNorm1d(5), nn.Dropout(0.5))).train(2)
    for switch in (lambda m: m.eval(), lambda m: m.train(), lambda m: m[1].eval()):
        pair.both(lambda run, switch=switch: switch(run.model))
        pair.train(2)
    assert pair.compiles == 3


def test_a_changed_batch_shape_gets_a_graph_that_is_kept():
    pair = Pair()
    for rows in (8, 3, 8, 3):
        pair.train(1, lambda t, rows=rows: batch(t, rows))
    assert pair.compiles == 2


def test_nested_and_non_tensor_arguments():
    def loss_fn(model, data, power, reduction):
        errors = (model(data["x"]) - data["y"][0]).abs() ** power
        return errors.sum() if reduction == "sum" else errors.mean()

    pair = Pair(loss_fn=loss_fn, lr=0.01)
    for options in [(2.0, "sum"), (3.0, "sum"), (3.0, None)]:
        pair.train(2, lambda t, o=options: (dict(x=batch(t)[0], y=[batch(t)[1]]), *o))


def test_a_changed_attribute_or_closed_over_number():
    settings = dict(factor=1.0)
    pair = Pair(
        around(nn.Dropout(0.5)), lambda *args: squared_error(*args) * settings["factor"]
    ).train(2)
    pair.both(lambda run: setattr(run.model[1], "p", 0.2))
    pair.train(1)
    settings["factor"] = 0.3
    pair.train(1)


def test_a_closed_over_tensor_that_is_changed_or_rebound():
    factor = torch.tensor(1.0)
    pair = Pair(loss_fn=lambda *args: squared_error(*args) * factor).train(2)
    factor.fill_(0.5)
    pair.train(1)
    factor = torch.tensor(2.0)
    assert pair.train(1).compiles == 1


def test_pythons_random_numbers_are_drawn_on_each_call():
    run = compiled(loss_fn=lambda *args: squared_error(*args) * random.uniform(1, 2))
    assert len({run.f(*batch(0)).item() for _ in range(3)}) == 3


def test_an_input_that_needs_a_gradient_gets_the_plain_one():
    def input_gradient(run):
        x, y = batch(0)
        run.f(x.requires_grad_(), y).backward()
        return x.grad

    Pair().train(2).both(input_gradient)


def test_hooks_added_after_the_first_call():
    pair = Pair().train(2)
    pair.both(lambda run: run.model[0].register_forward_hook(lambda _, args, out: out * 0.5))
    pair.train(1)
    pair.both(lambda run: run.model[2].weight.register_hook(lambda grad: grad * 0.5))
    pair.train(1)
    with nn.modules.module.register_module_forward_hook(lambda _, args, out: out * 0.9):
        pair.train(1)
    pair.train(1)


def test_a_tensor_stored_for_logging_is_current():
    def loss_fn(model, x, y):
        model.prediction = model(x)
        return (model.prediction - y).square().mean()

    Pair(loss_fn=loss_fn).train().both(lambda run: run.model.prediction)


@pytest.mark.parametrize("place", ["around", "inside"])
def test_bfloat16_autocast(place):
    def loss_fn(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return squared_error(model, x, y)

    def step(run):
        run.optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=place == "around"):
            loss = run.f(*batch(pair.time, dtype=torch.float32))
        loss.backward()
        run.optimizer.step()
        return loss.detach()

    loss_fn = loss_fn if place == "inside" else squared_error
    pair = Pair(network(torch.float32), loss_fn, tolerance=1e-6)
    for _ in range(3):
        pair.both(step)
    pair.train(1, lambda t: batch(t, dtype=torch.float32))


def test_bfloat16_weights():
    Pair(network(torch.bfloat16)).train(3, lambda t: batch(t, dtype=torch.bfloat16))


def test_attention_with_a_padding_row_that_moves():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(7, 4, padding_idx=0), layer, nn.Linear(4, 7)).double()
    model[2].weight = model[0].weight
    pair = Pair(model, token_loss).train(3, tokens)
    assert pair.compiled.model[0].weight[0].abs().min() > 0


@pytest.mark.parametrize("causal", [False, True])
def test_long_attention_never_holds_all_its_scores(causal):
    def loss_fn(model, x, y):
        q = model(x)[None, None]
        mask = None if causal else torch.ones(300, 300, dtype=torch.bool).triu()
        attended = functional.scaled_dot_product_attention(q, q.sin(), q, mask, is_causal=causal)
        return (attended - y).square().mean()

    (graph,) = Pair(loss_fn=loss_fn).train(3, lambda t: batch(t, rows=300)).counter.graphs
    assert "attention_second_derivative" in graph.code and "softmax" not in graph.code


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 5)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)),
        nn.Hardsigmoid,
        nn.SiLU,
        lambda: nn.GELU("tanh"),
    ],
    ids=["weight_norm", "spectral_norm", "hardsigmoid", "silu", "gelu"],
)
def test_layers_with_a_derivative_of_our_own_or_that_rewrite_their_weights(layer):
    Pair(around(layer())).train()


def test_a_recurrent_layer():
    torch.manual_seed(0)
    Pair(nn.LSTM(3, 2).double(), lambda model, x, y: (model(x)[0] - y).square().mean()).train(
        3, lambda t: batch(t, rows=2)
    )


def test_inside_twice_differentiable():
    with twice_differentiable():
        Pair(around(nn.Hardsigmoid())).train()


def test_hugging_face_gpt2():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = dict(vocab_size=7, n_positions=6, n_embd=4, n_layer=1, n_head=2)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or it logs a warning, which cannot be captured
    pair = Pair(model, lambda model, ids, _: model(ids, labels=ids).loss, lr=1e-3, tolerance=1e-5)
    assert pair.train(3, tokens).compiles == 1


def test_compiling_disturbs_nothing():
    pair = Pair(around(nn.BatchNorm1d(5), nn.Dropout(0.5)))
    for run in (pair.eager, pair.compiled):
        for param in run.model.parameters():
            param.grad = torch.ones_like(param)
    weights = flat(pair.compiled.model.parameters())
    pair.both(lambda run: run.f(*batch(0)).detach() + torch.rand(()))
    assert torch.equal(flat(pair.compiled.model.parameters()), weights)
