"""The corrector serves an optimizer that has nothing else of this package."""

import pytest
import torch
from training import assert_same_weights, corrected, drop_in, network, plain, train

from sgdhess_fused import SGDHess
from sgdhess_fused.optim.corrector import Corrector
from sgdhess_fused.optim.hvp_source import HvpSource


class CorrectedTorchSGD:
    """torch's SGD, whose c is its momentum. It is its own `CorrectionInputs`."""

    needs_hvp, max_correction = True, None

    def __init__(self, groups):
        self.inner, self.corrector = torch.optim.SGD(groups, lr=0.1), Corrector()
        self.params = [p for group in self.inner.param_groups for p in group["params"]]
        self.d = {}

    def options(self):
        return [group["momentum"] for group in self.inner.param_groups]

    def displacements(self, params, factor=None):
        factor = 1 if factor is None else factor
        return [self.d[p] * factor if p in self.d else None for p in params]

    def any_moved(self, params):
        return bool(self.d)

    def coefs(self, params):
        of = {p: group["momentum"] for group in self.inner.param_groups for p in group["params"]}
        return [of[p] for p in params]

    def common_coef(self, params):
        first, *others = set(self.coefs(params))
        return None if others else first

    def correct(self, loss):
        return self.corrector.correct(loss, 1.0, self)

    def zero_grad(self):
        self.inner.zero_grad()
        self.corrector.zero_grad()

    @torch.no_grad()
    def step(self):
        grads = [p.grad for p in self.params]
        term = self.corrector.step_term(self, grads, has_graph=grads[0].requires_grad)
        if term.source is HvpSource.DROP_IN:
            for p, c, h in zip(self.params, self.coefs(self.params), term.hvps, strict=True):
                p.grad = p.grad + (0 if h is None else c * h)
        before = [p.clone() for p in self.params]
        self.inner.step()
        self.d = {p: p - old for p, old in zip(self.params, before, strict=True)}
        self.corrector.end_step()


def groups(model, momenta):
    return [
        {"params": list(layer.parameters()), "momentum": momentum}
        for layer, momentum in zip(model[::2], momenta, strict=True)
    ]


@pytest.mark.parametrize("way", [corrected, drop_in])
@pytest.mark.parametrize("momenta", [(0.9, 0.9), (0.9, 0.5)])
def test_it_makes_sgdhess_of_torchs_sgd(way, momenta):
    ours, theirs = network(), network()
    want = train(ours, SGDHess(groups(ours, momenta), lr=0.1), range(5), corrected)
    got = train(theirs, CorrectedTorchSGD(groups(theirs, momenta)), range(5), way)
    assert_same_weights(got, want)


def test_it_refuses_a_step_without_the_term():
    optimizer = CorrectedTorchSGD(groups(model := network(), (0.9, 0.9)))
    with pytest.raises(RuntimeError, match="got none"):
        train(model, optimizer, range(2), plain)


def test_it_notices_that_c_changed_after_the_call():
    def rescheduled(optimizer, loss):
        corrected(optimizer, loss)
        optimizer.inner.param_groups[0]["momentum"] = 0.5

    optimizer = CorrectedTorchSGD(groups(model := network(), (0.9, 0.9)))
    with pytest.raises(RuntimeError, match="changed between correct"):
        train(model, optimizer, range(1), rescheduled)
