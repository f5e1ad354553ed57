"""SGDHess by hand, with H·d from differences of plain gradients: an oracle for any loss."""

import torch
from training import flat, network, train

from sgdhess_fused import SGDHess

LR, MOMENTUM = 0.1, 0.9


def by_differences(loss_at, steps=3):
    model = network()
    params = list(model.parameters())

    def gradient(x, t):
        torch.nn.utils.vector_to_parameters(x, params)
        return flat(torch.autograd.grad(loss_at(model, t), params, materialize_grads=True))

    x = flat(params)
    m = d = torch.zeros_like(x)
    for t in range(steps):
        h = (gradient(x + 1e-5 * d, t) - gradient(x - 1e-5 * d, t)) / 2e-5
        m = MOMENTUM * (m + h) + gradient(x, t)
        x = x + (d := -LR * m)
    return x


def by_the_package(loss_at, way, steps=3, dtype=torch.float64):
    model = network(dtype)
    optimizer = SGDHess(model.parameters(), lr=LR, momentum=MOMENTUM)
    return train(model, optimizer, range(steps), way, loss_at=loss_at)


def batch(model, t):
    data = torch.randn(8, 3, generator=torch.Generator().manual_seed(t))
    return data.to(model[0].weight), torch.arange(8) % 2
