"""The default backend, which rewrites the graph and draws its own random numbers."""

import pytest
import torch
from compiled_pairs import Pair, batch
from torch import nn
from torch.nn import functional

from sgdhess_fused import SGDHess, compile_loss

pytestmark = pytest.mark.slow


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, 4, 2, bias=False)
        self.norm = nn.BatchNorm2d(4)

    def forward(self, images):
        x = functional.gelu(self.norm(self.convolution(images)))
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True).mean((2, 3))


def test_convolution_batch_norm_and_attention():
    torch.manual_seed(0)
    data = torch.randn(3, 1, 3, 3).double(), torch.tensor([0, 3, 1])
    pair = Pair(
        Mixed().double(),
        lambda model, x, y: functional.cross_entropy(model(x), y),
        compiler="inductor",
    )
    pair.train(3, lambda t: data)


def test_long_attention():
    def loss_fn(model, x, y):
        q = model(x).view(1, -1, 2, 2).transpose(1, 2)
        return functional.scaled_dot_product_attention(q, q, q, is_causal=True).square().mean()

    torch.manual_seed(0)
    pair = Pair(nn.Linear(3, 4, bias=False).double(), loss_fn, compiler="inductor")
    pair.train(3, lambda t: batch(t, rows=300))


def test_each_call_has_a_new_dropout_mask_that_the_product_shares():
    def loss_fn(model):
        return functional.dropout(model.x, 0.5).pow(4).sum() / 64

    model = nn.ParameterDict(dict(x=torch.ones(64, dtype=torch.float64)))
    optimizer = SGDHess(model.parameters(), lr=0.1, momentum=0.5)
    f, masks = compile_loss(model, loss_fn, optimizer), set()
    for _ in range(4):
        optimizer.zero_grad()
        loss = f()
        loss.backward()
        x, (d,), kept = model.x.detach(), optimizer.displacements(), model.x.grad != 0
        torch.testing.assert_close(loss, (kept * x**4).sum() / 4)
        torch.testing.assert_close(model.x.grad, kept * (x**3 + 0.5 * 3 * x**2 * d))
        masks.add(tuple(kept.tolist()))
        optimizer.step()
    assert len(masks) == 4
