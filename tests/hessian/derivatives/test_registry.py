"""One row in the registry reaches every way to the Hessian term."""

import pytest
import torch
from training import assert_same_weights, network

from sgdhess_fused import SGDHess, checkpoint, compile_loss
from sgdhess_fused.hessian.derivatives import registry
from sgdhess_fused.hessian.derivatives.entries import Exact, Fast, Refusal
from sgdhess_fused.hessian.derivatives.formula import Derivatives
from sgdhess_fused.torch_private.node_types import Layer

TANH = Layer("TanhBackward0", (0,), ("result",))
BATCH = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3)


def loss_of(model):
    return model(BATCH).square().mean()


def by_correct(model, optimizer):
    return lambda: optimizer.correct(loss_of(model)).backward()


def by_checkpoint(model, optimizer):
    return lambda: optimizer.correct(checkpoint(loss_of, model)).backward()


def by_compile_loss(model, optimizer):
    compiled = compile_loss(model, loss_of, optimizer, backend="eager")
    return lambda: compiled().backward()


def by_drop_in(model, optimizer):
    return lambda: loss_of(model).backward(create_graph=True)


def trained(way):
    model = network()
    optimizer = SGDHess(model.parameters(), lr=0.3)
    backward = way(model, optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize("way", [by_correct, by_checkpoint, by_compile_loss, by_drop_in])
def test_a_refusal(way, monkeypatch):
    monkeypatch.setitem(registry.REGISTRY, TANH.name, [Refusal("No tanh today.")])
    with pytest.raises(RuntimeError, match="No tanh today"):
        trained(way)


@pytest.mark.parametrize("way", [by_correct, by_checkpoint, by_compile_loss])
@pytest.mark.parametrize("kind", ["exact", "fast"])
def test_a_formula(way, kind, monkeypatch):
    want, calls = trained(by_drop_in), []

    def gradients(node, grads, y_grad):
        calls.append(node.name())
        return (y_grad * (1 - node._saved_result.square()),)

    def formula(y_grad, dot, wanted, y):
        calls.append(TANH.name)
        return Derivatives(dot.x * (1 - y * y), -2 * y * y_grad * dot.x)

    entry = Exact(gradients) if kind == "exact" else Fast(TANH, formula)
    monkeypatch.setitem(registry.REGISTRY, TANH.name, [entry])
    assert_same_weights(trained(way), want)
    assert set(calls) == {TANH.name}
