"""Weights and state that users edit by hand, as pruning, ReLoRA and offloading do."""

import copy
import weakref
from collections import defaultdict

import pytest
import torch
from training import (
    CASES,
    assert_identical,
    assert_same_weights,
    build,
    corrected,
    drop_in,
    flat,
    given_steps,
    loss_at,
    network,
    parameters,
    snapshot,
    through_a_file,
    train,
    warmed_up,
)

from sgdhess_fused import SGDHess

TORCH_KEYS = ("momentum_buffer", "exp_avg", "exp_avg_sq")
MOMENTS = [
    ("plain", {}, "momentum_buffer"),
    ("plain", dict(nesterov=True), "direction"),
    ("adam", {}, "exp_avg"),
    ("adam", {}, "exp_avg_sq"),
]
every_case = pytest.mark.parametrize("case", CASES)


def pruned(tensor):
    return tensor * (tensor.abs() > tensor.abs().median())


def in_place(entry, key):
    entry[key].copy_(pruned(entry[key]))


def replaced(entry, key):
    entry[key] = pruned(entry[key])


def while_offloaded(entry, key):
    entry[key] = entry[key].clone()
    in_place(entry, key)
    entry[key] = entry[key].clone()


def before_offloading(entry, key):
    in_place(entry, key)
    entry.update({name: value.clone() for name, value in entry.items()})


def keeping_the_old(entry, key):
    entry["old"], entry[key] = entry[key], pruned(entry[key])


@pytest.mark.parametrize(
    "edit", [in_place, replaced, while_offloaded, before_offloading, keeping_the_old]
)
@pytest.mark.parametrize(("case", "options", "key"), MOMENTS)
def test_an_edited_moment_leaves_no_d_and_no_offset(case, options, key, edit, backend, device):
    def run(by_hand):
        params = parameters(dtype=torch.float64, device=device)
        optimizer = build(case, params, lookahead=True, backend=backend, **options)
        given_steps(optimizer, 2)
        entry = optimizer.state[params[0]]
        if by_hand:
            entry[key].data.copy_(pruned(entry[key]))
            entry["step_scale"].zero_(), entry["lead_scale"].zero_()
        else:
            edit(entry, key)
        given_steps(optimizer, 2, seed=1)
        return params

    assert_identical(run(False), run(True))


def resumed(optimizer):
    twin = build("adam", optimizer.param_groups[0]["params"])
    twin.load_state_dict(through_a_file(optimizer.state_dict()))
    return twin


@pytest.mark.parametrize("edit", [in_place, replaced])
@pytest.mark.parametrize("before", [lambda o: o, resumed, copy.deepcopy])
@pytest.mark.parametrize("after", [lambda o: o, resumed, copy.deepcopy])
def test_an_edit_is_seen_on_either_side_of_a_checkpoint(edit, before, after):
    given_steps(optimizer := build("adam", parameters()), 2)
    optimizer = before(optimizer)
    untouched = optimizer.displacements()[1]
    edit(optimizer.state[optimizer.param_groups[0]["params"][0]], "exp_avg")
    assert_identical(after(optimizer).displacements(), [torch.zeros(3, 2), untouched])


def prune_one(optimizer, param):
    entry = optimizer.state[param]
    replaced(entry, optimizer.rule.momentum_key)


def keep_torchs_keys(optimizer, param):
    entry = optimizer.state[param]
    optimizer.state[param] = {key: entry[key] for key in TORCH_KEYS if key in entry}
    if "exp_avg" in entry:
        optimizer.state[param]["step"] = int(entry["step"])


def reset_one(optimizer, param):
    for value in optimizer.state[param].values():
        if value.ndim:
            value.zero_()
    optimizer.state[param]["step"].zero_()


EDITS = {
    "prune": prune_one,
    "torchs-keys": keep_torchs_keys,
    "reset": reset_one,
    "del": lambda optimizer, param: optimizer.state.pop(param),
    "clear-one": lambda optimizer, param: optimizer.state[param].clear(),
    "clear": lambda optimizer, _: optimizer.state.clear(),
    "new": lambda optimizer, _: setattr(optimizer, "state", defaultdict(dict)),
}


@every_case
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_every_way_agrees_after_an_edit(case, edit):
    def run(way, saved=False):
        model, optimizer = warmed_up(case)
        edit(optimizer, model[0].weight)
        assert optimizer.stats()["skips"] == 0
        if saved:
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        if way is drop_in:
            assert not optimizer.displacements()[0].any()
        return train(model, optimizer, [2, 3], way)

    want = run(drop_in)
    assert_same_weights(run(corrected), want)
    if edit is not reset_one:
        assert_same_weights(run(corrected, saved=True), want)


@pytest.mark.parametrize("case", ["plain", "adam"])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_between_correct_and_step_is_refused(case, edit):
    model, optimizer = warmed_up(case)
    corrected(optimizer, loss_at(model, 2))
    edit(optimizer, model[0].weight)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="state changed between"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@every_case
def test_offloading_between_correct_and_step_is_no_edit(case):
    def offloading(optimizer, loss):
        corrected(optimizer, loss)
        for entry in optimizer.state.values():
            entry.update({key: value.clone() for key, value in entry.items()})

    assert_identical(*(train(*warmed_up(case), [2, 3], way) for way in (offloading, corrected)))


@pytest.mark.parametrize("by_copy", [False, True])
def test_a_whole_state_that_is_put_back_keeps_its_d(by_copy):
    given_steps(optimizer := build("plain", params := parameters()), 2)
    saved, d = copy.deepcopy(optimizer.state[params[0]]), optimizer.displacements()[0]
    given_steps(optimizer, 1)
    if by_copy:
        for key, value in saved.items():
            optimizer.state[params[0]][key].copy_(value)
    else:
        optimizer.state[params[0]] = saved
    assert_identical(optimizer.displacements()[0], d)


@every_case
@pytest.mark.parametrize("rows", [slice(2), [2, 0, 1]])
def test_d_follows_state_that_is_sliced_onto_a_replacement(case, rows):
    given_steps(optimizer := build(case, params := parameters(dtype=torch.bfloat16)), 2)
    d, entry = optimizer.displacements()[0], optimizer.state.pop(params[0])
    entry.update({key: entry[key][rows] for key in TORCH_KEYS if key in entry})
    new = optimizer.param_groups[0]["params"][0] = params[0][rows].detach().requires_grad_()
    optimizer.state[new] = entry
    assert_identical(optimizer.displacements()[0], d[rows])
    given_steps(optimizer, 1)
    assert entry["step"] == 3


def test_a_mask_that_was_applied_to_the_scalars_too_is_refused():
    given_steps(optimizer := build("plain", params := parameters()), 1)
    entry = optimizer.state[params[0]]
    entry.update({key: value * torch.ones(3, 2) for key, value in entry.items() if key != "step"})
    with pytest.raises(ValueError, match=r"step_scale has shape.*only those"):
        given_steps(optimizer, 1)


def test_a_variance_pruned_through_data_invents_no_step(backend, device):
    optimizer = build("adam", params := parameters(device=device), lookahead=True, backend=backend)
    given_steps(optimizer, 2)
    optimizer.state[params[0]]["exp_avg_sq"].data.zero_()
    assert not optimizer.displacements()[0].any()
    before = flat(params)
    given_steps(optimizer, 1)
    assert (flat(params) - before).abs().max() < 1


@pytest.mark.parametrize("through_data", [False, True])
def test_state_that_is_dropped_is_freed_at_once(through_data):
    given_steps(optimizer := build("plain", params := parameters()), 2)
    memory = weakref.ref(optimizer.state[params[0]]["momentum_buffer"].untyped_storage())
    if through_data:
        optimizer.state[params[0]]["momentum_buffer"].data = torch.zeros(3, 2)
    else:
        optimizer.state.clear()
    assert memory() is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_set_by_hand_lose_the_old_remainder(dtype, backend, device):
    x = torch.full((4,), 3.0, dtype=dtype, device=device, requires_grad=True)
    optimizer = SGDHess([x], lr=0.4 * torch.finfo(dtype).eps, momentum=0, backend=backend)
    x.grad = torch.ones_like(x)
    optimizer.step()
    remainder = optimizer.state[x]["compensation"][0].item()
    x.data.copy_(torch.tensor([0, 2**-6, 1, 3]))
    x.grad.zero_()
    optimizer.step()
    assert x.tolist() == [0, 2**-6, 1, 3]
    assert optimizer.state[x]["compensation"].tolist() == [0, 0, 0, remainder] != [0] * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_remainder_that_was_rounded_up_to_half_a_place_is_kept(dtype, backend, device):
    eps = torch.finfo(dtype).eps
    x = torch.full((2,), 1 + eps, dtype=dtype, device=device, requires_grad=True)
    optimizer = SGDHess([x], lr=eps / 2 * (1 - eps / 8), momentum=0, backend=backend)
    x.grad = torch.tensor([1, -1]).to(x)
    for _ in range(2):
        optimizer.step()
    assert x.tolist() == [1, 1 + 2 * eps]


@every_case
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("way", [corrected, drop_in])
def test_an_empty_group_changes_nothing(case, place, way):
    groups = [{"params": (model := network()).parameters()}]
    groups.insert(place, {"params": []})
    optimizer = build(case, groups)
    assert optimizer.stats()["skips"] == 0
    train(model, optimizer, range(2), way)
    assert optimizer.stats()["eta" if place else "eta_1"] > 0
    optimizer.load_state_dict(optimizer.state_dict())
    want = train(twin := network(), build(case, twin.parameters()), range(3), way)
    assert_same_weights(train(model, optimizer, [2], way), want)


@every_case
def test_an_optimizer_with_only_an_empty_group(case):
    optimizer = build(case, [{"params": []}])
    train(network(), optimizer, range(2), corrected)
    assert (optimizer.stats()["skips"], optimizer.displacements()) == (0, [])
