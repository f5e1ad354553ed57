"""What a step under fully_shard sends, beside a plain one."""

import pytest
import torch
from collectives import Collectives
from gloo_ranks import on_ranks
from ranked_training import unequal_corrections
from sharded_models import Model, build, data, loss_of, mine, sharded
from torch import nn

pytestmark = pytest.mark.slow


def second_step(calls, make, weight=None):
    opt = make(model := sharded(Model(calls)))
    for batch in data(steps=2):
        with Collectives() as issued:
            loss = loss_of(model, mine(batch))
            (loss if weight is None else opt.correct(loss, weight)).backward()
            opt.step()
            opt.zero_grad()
    return issued


def plain(calls):
    return second_step(calls, lambda model: torch.optim.AdamW(model.parameters()))


@pytest.mark.parametrize("calls", ["direct", "outside", "inside"])
@pytest.mark.parametrize("groups", [nn.Module.parameters, unequal_corrections])
@on_ranks(2)
def test_gradients_are_reduced_once(calls, groups):
    exact, theirs = second_step(calls, lambda model: build("adam", groups(model)), 1), plain(calls)
    assert exact.counts["scatter"] == theirs.counts["scatter"] == 4
    assert exact.bytes["scatter"] == theirs.bytes["scatter"]
    assert exact.bytes["reduce"] < 1000  # the ranks' checks


@pytest.mark.parametrize(("calls", "models"), [("direct", 1), ("outside", 4)])
@on_ranks(2)
def test_what_the_term_gathers(calls, models):
    """d alone, or with checkpoints both d and the weights twice more."""
    exact = second_step(calls, lambda model: build("adam", model.parameters()), 1)
    theirs = plain(calls)
    whole = theirs.bytes["scatter"]
    assert models - 0.5 < (exact.bytes["gather"] - theirs.bytes["gather"]) / whole <= models


@pytest.mark.parametrize(("options", "norms"), [({}, 0), ({"max_grad_norm": 1.0}, 1)])
@on_ranks(2)
def test_lookahead_adds_only_a_norm(options, norms):
    ours = second_step(
        "outside", lambda m: build("adam", m.parameters(), lookahead=True, **options)
    )
    assert ours.counts.pop("reduce", 0) == norms
    assert ours.counts == plain("outside").counts
