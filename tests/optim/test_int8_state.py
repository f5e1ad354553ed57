"""int8 state: its size, its checkpoints, and what happens when user code edits it."""

import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from int8_oracle import in_numbers
from memory import peak_bytes
from torch import nn
from torch.distributed.checkpoint import state_dict as sd
from training import (
    WITH_WRAPPER,
    assert_identical,
    build,
    flat,
    given_steps,
    parameters,
    snapshot,
    through_a_file,
)

from sgdhess_fused import AdamHess, HessianCorrected, LoadPlanner, SGDHess

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
INT8 = dict(state_dtype=torch.int8)
PUSHED = dict(extrapolation=0.5, extrapolation_start=0)
SHAPES = [(3, 64), (33, 7), (70,), ()]  # Only the first has rows of whole blocks.


def values(optimizer):
    """Each parameter's moments, as float64."""
    names = ("momentum_buffer", "direction", "exp_avg", "exp_avg_sq", "trend", "displacement")
    entries = [in_numbers(dict(entry)) for entry in optimizer.state.values()]
    return [
        {k: v.double() for k, v in entry.items() if k.removeprefix("corrected_") in names}
        for entry in entries
    ]


def stepped(case="adam", steps=2, dtype=torch.float32, device="cpu", **options):
    params = parameters(SHAPES, dtype, device)
    given_steps(optimizer := build(case, params, **INT8 | options), steps)
    return params, optimizer


def test_a_bf16_parameter_takes_just_over_six_bytes():
    [x] = parameters([(64, 64)], torch.bfloat16)
    given_steps(optimizer := AdamHess([x], kahan=False, **INT8), 1)
    for state in (optimizer.state[x], optimizer.state_dict()["state"][0]):
        held = [x, x.grad, *(t for t in state.values() if t.ndim)]
        assert sum(t.nbytes for t in held) == (6 + 3 / 32) * x.numel()


def test_the_manual_gives_the_bytes_of_each_setting():
    page = (Path(__file__).parents[2] / "docs" / "precision.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (fp32|bf16) \| (.+?) \|(.+?)\|(.+?)\|(.+?)\|", page, re.MULTILINE)
    assert len(rows) == 9
    for weights, text, *figures in rows:
        options = dict(kahan="kahan=False" not in text)
        options |= dict(re.findall(r"(state_dtype)=(torch.\w+)", text))
        kinds = (AdamHess, {}), (AdamHess, PUSHED), (SGDHess, {})
        for (kind, more), figure in zip(kinds, figures, strict=True):
            [x] = parameters([(64,)], torch.float32 if weights == "fp32" else torch.bfloat16)
            given_steps(optimizer := kind([x], lookahead=True, **options, **more), 1)
            held = [x, x.grad, *(t for t in optimizer.state[x].values() if t.ndim)]
            assert round(sum(t.nbytes for t in held) / 64, 1) == float(figure)


def test_neither_a_step_nor_a_checkpoint_of_a_matrix_copies_its_state():
    [x] = parameters([(512, 512)], torch.bfloat16)
    x.grad = x.detach().clone()
    optimizer = AdamHess([x], lookahead=True, kahan=False, backend="native", **INT8)
    assert peak_bytes(optimizer.step, x.device) < 2.2 * x.numel()
    for work in (optimizer.step, optimizer.eval, optimizer.state_dict, optimizer.train):
        assert peak_bytes(work, x.device) < 0.1 * x.numel()


@pytest.mark.parametrize("case", WITH_WRAPPER)
@pytest.mark.parametrize("through", ["file", "pickle"])
def test_a_resumed_run_repeats(case, through, backend, device):
    options = dict(backend=backend, lookahead=case != "adaptive")
    options |= PUSHED if case in ("adam", "wrapped") else {}
    params, optimizer = stepped(case, device=device, **options)
    if through == "file":
        twins = [param.detach().clone().requires_grad_() for param in params]
        resumed = build(case, twins, **options, **INT8)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    else:
        resumed = pickle.loads(pickle.dumps(optimizer))
    for each in (optimizer, resumed):
        each.eval(), each.train()
        given_steps(each, 2, seed=1)
    assert_identical(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_the_wrapper_removes_the_offset_that_it_stored(dtype, backend, device):
    params, twins = (parameters(SHAPES, torch.float64, device) for _ in range(2))
    inner, alone = (torch.optim.SGD(each, 0.1, 0.9) for each in (params, twins))
    optimizer = HessianCorrected(inner, lookahead=True, backend=backend, state_dtype=dtype)
    for seed in range(3):
        before = flat(twins)
        given_steps(optimizer, 1, seed)
        for twin, param in zip(twins, params, strict=True):
            twin.grad = param.grad
        alone.step()
    d = flat(twins) - before
    torch.testing.assert_close(flat(optimizer.displacements()), d, rtol=0, atol=d.abs().max() / 16)
    assert optimizer.state[params[0]]["corrected_displacement"].dtype is dtype
    optimizer.eval()
    torch.testing.assert_close(flat(params), flat(twins), rtol=0, atol=1e-13)


def assert_converted(target, source):
    """int8 state loads exactly into any dtype, and other state rounds to the nearest code."""
    for got, want in zip(values(target), values(source), strict=True):
        assert got.keys() == want.keys()
        for key in want:
            bound = want[key].abs().max() / 28 * (source.rule.rounded_dtype is not torch.int8)
            torch.testing.assert_close(got[key], want[key], rtol=0, atol=bound)


DTYPE_PAIRS = [(None, torch.int8), (torch.bfloat16, torch.int8), (torch.int8, None)]
DTYPE_PAIRS += [(torch.int8, torch.bfloat16), (torch.int8, torch.int8)]


@pytest.mark.parametrize("case", ["plain", "adam", "wrapped"])
@pytest.mark.parametrize(("saved", "loaded"), DTYPE_PAIRS, ids=str)
def test_checkpoints_load_across_state_dtypes_and_layouts(case, saved, loaded):
    options = dict(nesterov=True) if case == "plain" else PUSHED
    _, source = stepped(case, state_dtype=saved, **options)
    params = parameters(SHAPES)
    params[0].data = params[0].data.t().contiguous().t() if saved is None else params[0].data
    target = build(case, params, state_dtype=loaded, **options)
    target.load_state_dict(through_a_file(source.state_dict()))
    assert_converted(target, source)
    given_steps(target, 1)
    assert any("block_scales" in key for key in target.state[params[0]]) == (loaded is torch.int8)


def through_dcp(folder, case, saved, loaded, **planner):
    models = [nn.Sequential(nn.Linear(64, 5), nn.Linear(5, 3)) for _ in range(2)]
    source = build(case, models[0].parameters(), state_dtype=saved, **PUSHED)
    target = build(case, models[1].parameters(), state_dtype=loaded, **PUSHED)
    given_steps(source, 2)
    dcp.save(sd.get_optimizer_state_dict(models[0], source), checkpoint_id=folder)
    state = sd.get_optimizer_state_dict(models[1], target)
    dcp.load(state, checkpoint_id=folder, **planner)
    sd.set_optimizer_state_dict(models[1], target, state)
    assert_converted(target, source)


@pytest.mark.parametrize("case", ["adam", "wrapped"])
@pytest.mark.parametrize(("saved", "loaded"), DTYPE_PAIRS, ids=str)
def test_distributed_checkpoints_load_across_state_dtypes(case, saved, loaded, tmp_path):
    through_dcp(tmp_path / "ours", case, saved, loaded, planner=LoadPlanner())
    if saved is loaded:
        through_dcp(tmp_path / "torchs", case, saved, loaded)
    else:
        with pytest.raises(dcp.CheckpointException, match=r"Size mismatch.*block_scales"):
            through_dcp(tmp_path / "torchs", case, saved, loaded)


def test_adamws_distributed_checkpoint_loads(tmp_path):
    model = nn.Linear(64, 5)
    model(torch.randn(4, 64)).sum().backward()
    (adamw := torch.optim.AdamW(model.parameters())).step()
    model.zero_grad()
    dcp.save(sd.get_optimizer_state_dict(model, adamw), checkpoint_id=tmp_path)
    state = sd.get_optimizer_state_dict(model, ours := AdamHess(model.parameters(), **INT8))
    dcp.load(state, checkpoint_id=tmp_path, planner=LoadPlanner())
    sd.set_optimizer_state_dict(model, ours, state)
    torch.testing.assert_close(values(ours), values(adamw), rtol=0.13, atol=0)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.pop("block_scales"),
        lambda entry: entry.update(block_scales=entry["block_scales"][1:]),
        lambda entry: entry.update(block_scales=entry["block_scales"].float()),
        lambda entry: entry.update(exp_avg=entry["exp_avg"].float()),
    ],
)
def test_codes_without_their_scales_are_not_loaded(damage):
    _, optimizer = stepped()
    before, checkpoint = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    damage(checkpoint["state"][0])
    with pytest.raises(ValueError, match=r"int8 codes and block_scales.*LoadPlanner"):
        optimizer.load_state_dict(checkpoint)
    assert_identical(snapshot(optimizer), before)


def test_leaving_int8_state_turns_kahan_on():
    params, lean = stepped(dtype=torch.bfloat16, kahan=False)
    with pytest.warns(UserWarning, match="kahan=True has been set"):
        (plain := AdamHess(params)).load_state_dict(lean.state_dict())
    assert plain.param_groups[0]["kahan"]


def test_the_state_follows_a_new_layout_and_new_options():
    params, optimizer = stepped("plain")
    before = values(optimizer)
    params[1].data = params[1].data.t().contiguous().t()
    optimizer.param_groups[0].update(nesterov=True, momentum=1.0, weight_decay=0, correction=0)
    for param in params:
        param.grad.zero_()
    optimizer.step()
    for old, new in zip(before, values(optimizer), strict=True):
        m, bound = old["momentum_buffer"], old["momentum_buffer"].abs().max() / 16
        for key in ("momentum_buffer", "direction"):
            torch.testing.assert_close(new[key], m, rtol=0, atol=bound)


def by_numbers(entry):
    del entry["block_scales"]
    entry.update(exp_avg=torch.full((3, 64), 6.0), exp_avg_sq=torch.ones(3, 64))


@pytest.mark.parametrize(
    ("edit", "want"),
    [
        (lambda entry: entry["exp_avg"].zero_(), 1.0),
        (lambda entry: entry.update(exp_avg=torch.zeros(3, 64)), 1.0),
        (
            lambda entry: entry.update(exp_avg=torch.zeros(3, 64), exp_avg_sq=torch.zeros(3, 64)),
            1.0,
        ),
        (by_numbers, 4.0),
    ],
)
def test_a_moment_can_be_zeroed_or_replaced_with_numbers(edit, want):
    params, optimizer = stepped(betas=(0.5, 0.5), lookahead=True)
    edit(optimizer.state[params[0]])
    assert not optimizer.displacements()[0].any()
    params[0].grad.fill_(2.0)
    optimizer.step()
    assert values(optimizer)[0]["exp_avg"].unique().tolist() == [want]


@pytest.mark.parametrize("through_data", [False, True])
def test_codes_in_another_layout_keep_their_values(through_data):
    (params, optimizer), (_, twin) = stepped(lookahead=True), stepped(lookahead=True)
    entry = optimizer.state[params[1]]
    for key in ("exp_avg", "exp_avg_sq"):
        moved = entry[key].t().contiguous().t()
        setattr(entry[key], "data", moved) if through_data else entry.update({key: moved})
    given_steps(optimizer, 1), given_steps(twin, 1)
    assert_identical(snapshot(optimizer), snapshot(twin))


@pytest.mark.parametrize("edit", ["cast", "cast one", "mask", "no scales", "slice"])
def test_casting_or_slicing_the_codes_is_refused(edit):
    params, optimizer = stepped(lookahead=True)
    entry = optimizer.state[params[0]]
    if edit == "cast":
        entry.update({key: value.float() for key, value in entry.items()})
    elif edit == "cast one":
        entry["exp_avg_sq"] = entry["exp_avg_sq"].float()
    elif edit == "mask":
        entry["exp_avg"] = entry["exp_avg"] * torch.ones(3, 64).tril()
    elif edit == "no scales":
        del entry["block_scales"]
    else:
        entry.update({key: entry[key][:2].clone() for key in ("exp_avg", "exp_avg_sq")})
        params[0].data, params[0].grad = params[0].data[:2].clone(), None
    before = flat(params)
    for action in (optimizer.step, optimizer.eval, optimizer.state_dict):
        with pytest.raises(ValueError, match="int8 state cannot be sliced or cast"):
            action()
    assert_identical(flat(params), before)


def test_the_momentums_norm_is_that_of_its_values():
    given_steps(optimizer := SGDHess(parameters(SHAPES), **INT8), 1)
    want = flat(entry["momentum_buffer"] for entry in values(optimizer)).norm().item()
    assert optimizer.stats()["momentum_norm"].item() == pytest.approx(want, rel=1e-6)
