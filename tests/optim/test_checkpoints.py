"""Saving and loading: this package's format, torch's, and the authors'."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from training import (
    CASES,
    assert_identical,
    assert_same_weights,
    build,
    corrected,
    expected,
    flat,
    given_steps,
    network,
    parameters,
    plain,
    snapshot,
    through_a_file,
    train,
)

from sgdhess_fused import AdamHess, HessianCorrected, LoadPlanner, SGDHess

VARIANTS = {case: (case, {}) for case in CASES} | {
    "nesterov": ("plain", dict(nesterov=True)),
    "lookahead": ("clipped", dict(lookahead=True)),
    "adam-lookahead": ("adam", dict(lookahead=True)),
}


def mixed_parameters(device="cpu"):
    return [
        p
        for t in (torch.float32, torch.bfloat16, torch.float16)
        for p in parameters([(3, 2)], t, device)
    ]


@pytest.mark.parametrize("variant", VARIANTS)
def test_resumes_bit_for_bit(variant, backend, device):
    case, options = VARIANTS[variant]
    optimizer = build(case, params := mixed_parameters(device), backend=backend, **options)
    given_steps(optimizer, 3)
    resumed = build(
        case, copy.deepcopy(params), lr=5.0, backend=backend
    )  # the checkpoint's options win
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_identical(resumed.displacements(), optimizer.displacements())
    for each in (optimizer, resumed):
        given_steps(each, 2, seed=1)
    assert_identical(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("case", CASES)
def test_correct_resumes_bit_for_bit(case):
    def make(model):
        return build(case, [{"params": layer.parameters()} for layer in model[::2]])

    optimizer = make(model := network(torch.float32))
    train(model, optimizer, range(3), corrected)
    resumed = make(twin := copy.deepcopy(model))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_identical(
        train(twin, resumed, range(3, 6), corrected),
        train(model, optimizer, range(3, 6), corrected),
    )


def test_loading_copies_and_keeps_the_backend_and_the_skips():
    source = build("plain", parameters(), backend="reference", skip_nonfinite=True)
    given_steps(source, 2)
    source.step(hvps=[None, torch.full((5,), torch.nan)])
    before, target = snapshot(source), build("plain", parameters(), backend="native")
    target.load_state_dict(source.state_dict())
    given_steps(target, 2)
    assert_identical(snapshot(source), before)
    assert (target.backend, target.stats()["skips"]) == ("native", 1)


SAMPLES = {
    1: VARIANTS,
    2: {
        "limited": ("adam", dict(max_correction=0.1)),
        "eval": ("adam", dict(lookahead=True)),
        "wrapped": ("wrapped", dict(max_correction=0.1)),
        "wrapped-eval": ("wrapped", dict(lookahead=True)),
    },
    3: {
        "clipped": ("adaptive", dict(max_grad_norm=1.0)),
        "lean": ("adam", dict(state_dtype=torch.bfloat16, kahan=False)),
    },
}


def sample_of(version):
    return Path(__file__).with_name(f"format_{version}.pt")


@pytest.mark.filterwarnings("ignore:The checkpoint's lookahead")
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_distributed", [False, True])
@pytest.mark.parametrize(("version", "variant"), [(n, v) for n in SAMPLES for v in SAMPLES[n]])
def test_each_older_formats_committed_sample_opens_whole(
    version, variant, is_distributed, tmp_path
):
    """tests/release has the samples of format 4."""
    saved = torch.load(sample_of(version), weights_only=True)[variant]
    assert saved["optimizer"]["param_groups"][0]["format_version"] == version
    case, options = SAMPLES[version][variant]
    kept = {name: options[name] for name in options.keys() & {"state_dtype"}}
    saved["weights"] = list(map(torch.nn.Parameter, saved["weights"]))
    optimizer = build(case, saved["weights"], **kept)
    if is_distributed:
        dcp.save({"optimizer": saved["optimizer"]}, checkpoint_id=tmp_path)
        get_optimizer_state_dict(torch.nn.ParameterList(saved["weights"]), optimizer)
        dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path, planner=LoadPlanner())
    else:
        optimizer.load_state_dict(saved["optimizer"])
    state = optimizer.state_dict()["state"]
    for key, entry in saved["optimizer"]["state"].items():
        assert_identical({name: state[key][name] for name in entry}, entry)
    optimizer.train()
    given_steps(optimizer, 2, seed=1)
    torch.testing.assert_close(saved["weights"], saved["two_steps_on"])


@pytest.mark.parametrize(
    "options", [dict(momentum=0.8, dampening=0.1), dict(momentum=0.8, nesterov=True), {}]
)
def test_torchs_sgd(options):
    model = network()
    theirs = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1, **options)
    train(model, theirs, range(3), plain)
    ours = SGDHess((twin := copy.deepcopy(model)).parameters())
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert not flat(ours.displacements()).any()  # the checkpoint does not say what d was
    assert_same_weights(train(twin, ours, [3]), train(model, theirs, [3], plain))


@pytest.mark.parametrize("case", ["normalized", "adaptive"])
def test_the_other_rules_take_sgds_momentum(case):
    theirs = torch.optim.SGD((model := network()).parameters(), lr=0.1, momentum=0.9)
    train(model, theirs, range(2), plain)
    ours = build(case, model.parameters())
    ours.load_state_dict(theirs.state_dict())
    momenta = [[entry["momentum_buffer"] for entry in o.state.values()] for o in (ours, theirs)]
    assert_identical(*momenta)
    train(model, ours, [2], corrected)
    assert 0 < ours.stats()["alpha"] < 1


@pytest.mark.parametrize("nesterov", [False, True])
def test_the_authors_checkpoint(nesterov):
    model = network()
    original = build("plain", model.parameters(), nesterov=nesterov)
    train(model, original, range(3))
    entries = zip(original.state.values(), original.displacements(), strict=True)
    options = dict(lr=0.1, momentum=0.9, dampening=0, weight_decay=0.02, nesterov=nesterov)
    checkpoint = {
        "state": {
            i: {
                "displacement": d,
                "max_grad": torch.zeros(1),
                "momentum_buffer": entry["momentum_buffer"],
            }
            for i, (entry, d) in enumerate(entries)
        },
        "param_groups": [options | {"params": [0, 1, 2, 3]}],
    }
    resumed = SGDHess(model.parameters())
    resumed.load_state_dict(checkpoint)
    assert_same_weights(
        train(model, resumed, range(3, 5)), expected("plain", range(5), nesterov=nesterov)
    )


def test_adamw_loads_and_goes_on_as_adamw_without_the_correction(backend, device):
    model, options = network(device=device), dict(lr=0.02, betas=(0.7, 0.95), weight_decay=0.1)
    theirs = torch.optim.AdamW(model.parameters(), **options)
    ours = AdamHess(
        (twin := copy.deepcopy(model)).parameters(), correction=0, backend=backend, **options
    )
    assert_same_weights(train(twin, ours, range(3), plain), train(model, theirs, range(3), plain))
    resumed = AdamHess(twin.parameters(), correction=0, backend=backend)
    resumed.load_state_dict(through_a_file(theirs.state_dict()))
    assert not flat(resumed.displacements()).any()
    assert_same_weights(
        train(twin, resumed, range(3, 6), plain), train(model, theirs, range(3, 6), plain)
    )
    sizes = [
        sum(v.numel() for e in o.state.values() for v in e.values() if v.ndim)
        for o in (ours, theirs)
    ]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("case", "cls", "options"),
    [("plain", torch.optim.SGD, dict(momentum=0.9)), ("adam", torch.optim.AdamW, {})],
)
def test_torchs_state_loaded_in_place_over_a_blank_export(case, cls, options):
    """What torch.distributed.checkpoint does with allow_partial_load=True."""

    def blank():
        optimizer = build(case, params := parameters(), lr=0.0)
        for p in params:
            p.grad = torch.zeros_like(p)
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.1
        return optimizer

    theirs = cls(params := parameters(), **options)
    for p in params:
        p.grad = p.detach().relu()  # with zeros, where Adam has 0/0
    theirs.step()
    whole, in_place = blank(), blank()
    whole.load_state_dict(theirs.state_dict())
    template = whole.state_dict() | {"state": in_place.state_dict()["state"]}
    for index, entry in theirs.state_dict()["state"].items():
        template["state"][index] |= entry
    in_place.load_state_dict(template)
    assert not flat(in_place.displacements()).any()
    for optimizer in (whole, in_place):
        given_steps(optimizer, 1)
    assert_identical(snapshot(in_place), snapshot(whole))


def of(cls, shapes=((3, 2), (5,)), edit=lambda checkpoint: None, **options):
    optimizer = cls(params := parameters(shapes), **options)
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer.step()
    checkpoint = optimizer.state_dict()
    edit(checkpoint)
    return checkpoint


@pytest.mark.parametrize(
    ("case", "checkpoint", "match"),
    [
        (
            "plain",
            lambda: of(SGDHess, [(3, 2), (4,)]),
            "parameter 1 of group 0 has shape.*another model",
        ),
        ("plain", lambda: of(torch.optim.SGD, [(2, 3), (5,)], momentum=0.9), "another model"),
        ("plain", lambda: of(SGDHess, [(3, 2)]), "another model"),
        (
            "plain",
            lambda: of(SGDHess, edit=lambda c: c["param_groups"][0].update(format_version=5)),
            "version 5.*upgrade",
        ),
        (
            "plain",
            lambda: of(SGDHess, edit=lambda c: c["param_groups"][0].update(lr=-1)),
            "lr must be",
        ),
        ("plain", lambda: of(SGDHess, edit=lambda c: c["state"][1].pop("step_scale")), "damaged"),
        ("plain", lambda: of(SGDHess, edit=lambda c: c["state"].update({"0": {}})), "do not list"),
        ("plain", lambda: network().state_dict(), "not an optimizer's checkpoint"),
        ("plain", lambda: "checkpoint.pt", "state_dict"),
        ("plain", lambda: of(torch.optim.RMSprop, momentum=0.9), "another optimizer"),
        ("plain", lambda: of(torch.optim.AdamW), "another optimizer"),
        ("adaptive", lambda: of(SGDHess), "kind 'sgd'"),
        ("adam", lambda: of(torch.optim.AdamW, amsgrad=True), "amsgrad"),
        ("adam", lambda: of(torch.optim.Adam, weight_decay=0.1), "coupled"),
        ("adam", lambda: of(torch.optim.NAdam), "another optimizer"),
        ("adam", lambda: of(torch.optim.RAdam), "another optimizer"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(case, checkpoint, match):
    optimizer = build(case, parameters())
    given_steps(optimizer, 2)
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises((ValueError, TypeError), match=match):
        optimizer.load_state_dict(checkpoint())
    assert_identical(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


def keys_of(optimizer):
    saved = optimizer.state_dict()
    return [set(saved), *map(set, saved["param_groups"]), *map(set, saved["state"].values())]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("plain", dict(nesterov=True, max_norm=1.0)),
        ("normalized", dict(lookahead=True, max_grad_norm=1.0)),
        ("adaptive", dict(max_correction=0.1)),
        ("adam", dict(lookahead=True, state_dtype=torch.bfloat16, kahan=False)),
        ("wrapped", dict(lookahead=True)),
        ("wrapped", dict(max_correction=0.1)),
    ],
)
def test_the_keys_do_not_depend_on_the_options_or_the_mode(case, options):
    default, other = build(case, mixed_parameters()), build(case, mixed_parameters(), **options)
    for optimizer in (default, other):
        given_steps(optimizer, 2)
        optimizer.eval()
    assert keys_of(other) == keys_of(default)


@pytest.mark.parametrize("case", ["adam", "wrapped"])
def test_a_state_dtype_of_a_later_version_is_refused_by_name(case):
    given_steps(optimizer := build(case, parameters()), 1)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["state_dtype"] = "int4"
    with pytest.raises(ValueError, match=r"state_dtype=int4.*upgrade"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize(
    ("case", "name"),
    [("adam", "max_correction"), ("adam", "max_grad_norm"), ("wrapped", "max_correction")],
)
@pytest.mark.parametrize(("saved", "in_force"), [(None, 0.1), (0.3, 0.3)])
def test_a_limit_stays_unless_the_checkpoint_has_its_own(case, name, saved, in_force):
    optimizer = build(case, parameters(), **{name: 0.1})
    optimizer.load_state_dict(build(case, parameters(), **{name: saved}).state_dict())
    assert optimizer.param_groups[0][name] == in_force


def test_the_wrapper_refuses_the_checkpoint_of_another_wrapped_class():
    saved = HessianCorrected(torch.optim.NAdam(parameters())).state_dict()
    with pytest.raises(ValueError, match="AdamW was saved by NAdam"):
        HessianCorrected(torch.optim.AdamW(parameters())).load_state_dict(saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (torch.optim.AdamW, AdamHess),
        (torch.optim.AdamW, lambda params: HessianCorrected(torch.optim.AdamW(params))),
        (partial(torch.optim.SGD, momentum=0.8), partial(build, "adaptive")),
        (torch.optim.NAdam, torch.optim.NAdam),
    ],
)
def test_the_planner_loads_torchs_checkpoints_as_load_state_dict_does(theirs, ours, tmp_path):
    source = theirs((model := network()).parameters(), lr=0.02)
    train(model, source, range(2), plain)
    source.zero_grad()
    dcp.save(get_optimizer_state_dict(model, source), checkpoint_id=tmp_path)
    direct, planned = ours(model.parameters()), ours(model.parameters())
    direct.load_state_dict(source.state_dict())
    state = get_optimizer_state_dict(model, planned)
    dcp.load(state, checkpoint_id=tmp_path, planner=LoadPlanner())
    set_optimizer_state_dict(model, planned, state)
    assert_identical(planned.state_dict()["state"], direct.state_dict()["state"])
    assert planned.state_dict()["param_groups"] == direct.state_dict()["param_groups"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_planner_refuses_an_optimizer_that_has_no_state_to_load_into(tmp_path):
    given_steps(optimizer := AdamHess(parameters()), 1)
    dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path)
    fresh = {"optimizer": AdamHess(parameters())}
    with pytest.raises(dcp.CheckpointException, match=r"no place for it.*get_state_dict"):
        dcp.load(fresh, checkpoint_id=tmp_path, planner=LoadPlanner())
