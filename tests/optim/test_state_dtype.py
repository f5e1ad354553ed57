"""bf16 moments: their size, their checkpoints, and the d and offset that are rebuilt from them."""

import copy
import warnings

import pytest
import torch
from training import (
    CASES,
    assert_identical,
    build,
    flat,
    given_steps,
    parameters,
    snapshot,
    through_a_file,
)

from sgdhess_fused import AdamHess, SGDHess

LEAN = dict(state_dtype=torch.bfloat16)
SHAPES = [(33, 7), (5,)]


def moments(optimizer):
    entries = optimizer.state.values()
    return [t for e in entries for key, t in e.items() if t.ndim and key != "compensation"]


@pytest.mark.parametrize(("kahan", "size"), [(True, 10), (False, 8)])
def test_bytes_a_bf16_parameter(kahan, size):
    [x] = parameters([(64,)], torch.bfloat16)
    given_steps(optimizer := AdamHess([x], kahan=kahan, **LEAN), 1)
    held = [x, x.grad, *(t for t in optimizer.state[x].values() if t.ndim)]
    assert sum(t.nbytes for t in held) == size * 64


@pytest.mark.parametrize("case", ["clipped", "adam"])
def test_a_resumed_run_repeats_and_leaves_torchs_generator_alone(case, backend, device):
    def make():
        params = parameters(SHAPES, torch.bfloat16, device)
        return params, build(case, params, backend=backend, kahan=False, lookahead=True, **LEAN)

    (params, optimizer), (twins, resumed) = make(), make()
    generator = torch.get_rng_state()
    given_steps(optimizer, 2)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for twin, param in zip(twins, params, strict=True):
        twin.data.copy_(param)
    for each in (optimizer, resumed):
        given_steps(each, 2, seed=1)
    assert_identical(snapshot(resumed), snapshot(optimizer))
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("case", "options"),
    [("plain", dict(nesterov=True)), ("clipped", {}), ("adam", dict(weight_decay=0))],
)
@pytest.mark.parametrize(
    ("dtype", "shapes", "stored"),
    [
        (torch.bfloat16, SHAPES, {torch.bfloat16}),
        (torch.int8, [(3, 64), (33, 7), (70,), ()], {torch.int8, torch.uint8}),
    ],
    ids=["bfloat16", "int8"],
)
def test_d_and_the_offset_are_those_of_the_rounded_moments(
    dtype, shapes, stored, case, options, backend, device
):
    """In float64 any other rounding would show."""
    params = parameters(shapes, torch.float64, device)
    optimizer = build(case, params, backend=backend, lookahead=True, state_dtype=dtype, **options)
    iterate = flat(params)
    for seed in range(3):
        given_steps(optimizer, 1, seed)
        iterate += flat(optimizer.displacements())
    optimizer.eval()
    torch.testing.assert_close(flat(params), iterate, rtol=0, atol=1e-13)
    assert {t.dtype for t in moments(optimizer)} == stored


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtypes", [(None, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_checkpoints_load_across_state_dtypes(case, dtypes):
    source, target = (build(case, parameters(SHAPES), state_dtype=dtype) for dtype in dtypes)
    given_steps(source, 2)
    target.load_state_dict(through_a_file(source.state_dict()))
    assert_identical(moments(target), [t.to(dtypes[1]) for t in moments(source)])
    torch.testing.assert_close(target.displacements(), source.displacements(), rtol=0.01, atol=0)
    given_steps(target := copy.deepcopy(target), 1)
    assert {t.dtype for t in moments(target)} == {dtypes[1]}
    # torch.distributed.checkpoint would demand any further key of the other's checkpoint.
    assert target.param_groups[0].keys() == source.param_groups[0].keys()


def test_losing_the_weights_stochastic_rounding_turns_kahan_on():
    params = parameters(SHAPES, torch.bfloat16)
    given_steps(lean := AdamHess(params, kahan=False, **LEAN), 1)
    with pytest.warns(UserWarning, match="kahan=True has been set.*state_dtype"):
        (plain := AdamHess(params)).load_state_dict(lean.state_dict())
    assert plain.param_groups[0]["kahan"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for optimizer in (lean, plain):
            optimizer.load_state_dict(optimizer.state_dict())


def test_adamws_bf16_state_loads_whole():
    params = parameters(SHAPES, torch.bfloat16)
    theirs, ours = torch.optim.AdamW(params), AdamHess(params, **LEAN)
    for param in params:
        param.grad = param.detach().clone()
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    assert_identical(moments(ours), moments(theirs))


def test_the_momentums_norm_is_not_rounded():
    given_steps(optimizer := SGDHess(parameters(SHAPES), **LEAN), 1)
    want = flat(moments(optimizer)).norm().item()
    assert optimizer.stats()["momentum_norm"].item() == pytest.approx(want, rel=1e-6)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float64, torch.uint8, "half", "nn"], ids=str
)
def test_another_dtype_is_refused_by_name(dtype):
    with pytest.raises(ValueError, match=r"state_dtype must be None, torch\.float32, "):
        AdamHess(parameters(), state_dtype=dtype)


def test_fp32_state_is_refused_for_fp64_weights():
    with pytest.raises(ValueError, match=r"state_dtype=torch\.float32 is not offered"):
        AdamHess(parameters(dtype=torch.float64), state_dtype=torch.float32)


def test_a_group_cannot_have_its_own():
    with pytest.raises(ValueError, match="state_dtype must be the same in all"):
        AdamHess([{"params": parameters(), **LEAN}])
    optimizer = AdamHess([{"params": parameters(), **LEAN}], **LEAN)
    optimizer.param_groups[0]["state_dtype"] = None
    with pytest.raises(ValueError, match="state_dtype must be the same in all"):
        given_steps(optimizer, 1)
    assert not optimizer.state
