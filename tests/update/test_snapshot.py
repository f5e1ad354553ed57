"""What a step reads of every tensor, in the extension and in Python."""

import sys

import pytest
import torch
from training import given_steps, parameters

from sgdhess_fused import AdamHess
from sgdhess_fused.update.backends import extension
from sgdhess_fused.update.backends.fused import addresses
from sgdhess_fused.update.plan_cache import snapshot

KEYS = dict(m=True, step=True, scale=False)
CHANGES = {
    "moved weight": lambda x, entry: setattr(x, "data", x.data.clone()),
    "transposed weight": lambda x, entry: setattr(x, "data", x.data.t()),
    "reinterpreted": lambda x, e: setattr(e["m"], "data", e["m"].view(torch.int32)),
    "shortened": lambda x, entry: setattr(entry["m"], "data", entry["m"][:1]),
    "moved scalar": lambda x, entry: setattr(entry["step"], "data", entry["step"].clone()),
    "replaced scalar": lambda x, entry: entry.update(scale=entry["scale"].clone()),
    "a number": lambda x, entry: entry.update(step=1),
    "sparse": lambda x, entry: entry.update(m=entry["m"].to_sparse()),
    "meta": lambda x, entry: entry.update(m=entry["m"].to("meta")),
    "removed": lambda x, entry: entry.pop("m"),
}


@pytest.fixture(params=["extension", "python"])
def reader(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(extension, "load", lambda: extension.Extension(problem="left out"))
    return request.param


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_shows_and_a_users_own_key_does_not(reader, change):
    [x] = params = parameters([(3, 3)])
    state = {x: {"m": torch.ones(3, 3), "step": torch.ones(()), "scale": torch.ones(())}}
    state |= {"own": {"step": 1}}
    before = snapshot(params, state, KEYS, True)
    assert isinstance(before, bytes) == (reader == "extension")
    state[x]["note"], state["own"]["step"] = torch.ones(2), 2
    state[x]["m"].add_(1)
    assert snapshot(params, state, KEYS, True) == before
    change(x, state[x])
    assert snapshot(params, state, KEYS, True) != before


def test_addresses(reader):
    tensors = [torch.ones(5)[2:], None, torch.nn.Parameter(torch.ones(())).bfloat16()]
    assert list(addresses(tensors)) == [tensors[0].data_ptr(), 0, tensors[2].data_ptr()]


def lines_run(function):
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def test_the_first_step_is_linear_in_the_groups():
    def cost(groups):
        optimizer = AdamHess([{"params": [p]} for p in parameters([(2,)] * groups)])
        return lines_run(lambda: given_steps(optimizer, 1))

    cost(1)
    assert cost(200) < 4.1 * cost(50)
