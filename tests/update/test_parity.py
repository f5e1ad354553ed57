"""Every backend against the oracle, over drawn options, dtypes, sizes and layouts."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from int8_oracle import in_numbers
from rules_oracle import CLASSES, Oracle, as_array, norm, wrapped_sgd

GUARD, SENTINEL = 24, 77.0
LOSS_SCALE = 8.0
PLACES = {torch.bfloat16: 2.0**-7, torch.int8: 2.0**-4}  # relative to the largest value
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
# Around each vector width, and around the 16,384-element chunk.
SHAPES = [(), (0,), (1,), (2, 0, 3), (7,), (8,), (17,), (5, 3), (4, 3, 2, 2), (3, 1, 43), (2049,)]
LARGE_SHAPES = [(16384,), (129, 128), (3, 11003)]
LAYOUTS = ["contiguous", "contiguous", "reversed", "gaps", "offset1", "offset3"]
PLAIN = dict(shape=(67,), layouts=["contiguous"] * 3, wide_operands=False, history="bbbb")


class Arena:
    """Lays tensors out between sentinels, which no step may touch."""

    def __init__(self, device):
        self.device, self.blocks = device, []

    def place(self, values, dtype, layout):
        step = 2 if layout == "gaps" else 1
        start = GUARD + (int(layout[-1]) if layout.startswith("offset") else 0)
        size = start + step * values.numel() + GUARD
        block = torch.full((size,), SENTINEL, dtype=dtype, device=self.device)
        outside = torch.ones(size, dtype=torch.bool, device=self.device)
        inside = slice(start, start + step * values.numel(), step)
        outside[inside] = False
        self.blocks.append((block, outside))
        if layout == "reversed":
            axes = list(reversed(range(values.ndim)))
            return block[inside].view(values.shape[::-1]).permute(axes).copy_(values)
        return block[inside].view(values.shape).copy_(values)

    def assert_untouched(self):
        assert all((block[outside] == SENTINEL).all() for block, outside in self.blocks)


def group_options(rule, choose):
    def pick(*values):
        return choose(values)

    options = dict(
        lr=pick(0.05, 0.3, 0.0),
        weight_decay=pick(0, 0.1),
        correction=pick(1.0, 0.3, 0.0),
        maximize=pick(False, True),
    )
    if rule in ("adam", "wrapped"):
        options["extrapolation"] = pick(0.6, 0.0)
        options |= dict(extrapolation_beta=pick(0.5, 0.0), extrapolation_start=pick(0, 2))
    if rule == "wrapped":
        # The oracle's d leaves out torch's decay, and its c needs this dampening.
        momentum = pick(0.9, 0.5)
        return options | dict(weight_decay=0, momentum=momentum, dampening=momentum)
    if rule == "sgd":
        nesterov = pick(False, False, True)
        dampening = 0 if nesterov else pick(0, 0.5, 0.9)
        return options | dict(momentum=pick(0.9, 0.5, 0.0), dampening=dampening, nesterov=nesterov)
    if rule == "normalized":
        return options | dict(momentum=pick(0.9, 0.5, 0.0))
    if rule == "adaptive":
        return options | dict(K=pick(2.0, 500.0), w=pick(1.0, 30.0))
    # An eps this large keeps u/√v well conditioned where g and h happen to cancel.
    return options | dict(betas=pick((0.9, 0.999), (0.5, 0.6), (0.0, 0.9)), eps=pick(0.05, 0.5))


def shared_options(rule):
    """The values to try for each option of the whole optimizer."""
    options = dict(max_correction=[None, 0.25], state_dtype=[None, torch.bfloat16, torch.int8])
    if rule != "wrapped":
        options |= dict(skip_nonfinite=[False, True], kahan=[False, True])
        options |= dict(max_grad_norm=[None, 2.0, 1e9])
    if rule in ("sgd", "adaptive"):
        options["max_norm"] = [None, 0.5, 1e4]
    if rule != "adaptive":
        options["lookahead"] = [False, True]
    return options


def dtypes_for(rule):
    return DTYPES[:2] if rule == "wrapped" else DTYPES  # torch's SGD has 16-bit moments


@st.composite
def scenarios(draw, rule):
    shared = {name: draw(st.sampled_from(values)) for name, values in shared_options(rule).items()}
    tensors = st.fixed_dictionaries(
        dict(
            shape=st.sampled_from(SHAPES * 2 + LARGE_SHAPES),
            dtype=st.sampled_from(dtypes_for(rule)),
            layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
            wide_operands=st.sampled_from([False, False, True]),
            # Per step: both operands, no product, or passed over.
            history=st.lists(st.sampled_from("bbbnp"), min_size=4, max_size=4),
        )
    )
    groups = [
        (
            group_options(rule, lambda values: draw(st.sampled_from(values))),
            draw(st.lists(tensors, min_size=1, max_size=2)),
        )
        for _ in range(draw(st.integers(1, 2)))
    ]
    return shared, groups, draw(st.integers(0, 2**16)), draw(st.booleans())


def assert_near(got, want, tolerance, what):
    np.testing.assert_allclose(as_array(got), want, rtol=0, atol=tolerance, err_msg=what)


def recorded(optimizer, p):
    """The weights with their compensation, d, the offset and the push, as docs/saving.md says."""
    entry = {k: as_array(v) for k, v in in_numbers(optimizer.state.get(p, {})).items()}
    if "exp_avg" in entry:
        root = np.sqrt(entry["exp_avg_sq"])
        direction = entry["exp_avg"] / np.where(root == 0, np.inf, root + entry["step_eps"])
    else:
        direction = entry.get("direction", entry.get("momentum_buffer", 0))
    d, offset = (entry.get(key, 0) * direction for key in ("step_scale", "lead_scale"))
    push = entry.get("push_scale", 0) * entry.get("trend", 0)
    return as_array(p) + entry.get("compensation", 0), d, offset, push


def assert_rounded_once(p, group, is_stochastic, before, after):
    """Each 16-bit weight must be a neighbour of its exact value, given the state's own step."""
    (old, _, old_offset, _), (new, d, offset, push) = before, after
    decay = group["lr"] * group["weight_decay"] * ("betas" in group)
    want = (old - old_offset) * (1 - decay) + d + offset + push
    info = torch.finfo(p.dtype)
    place = info.eps * 2 ** np.floor(np.log2(np.maximum(np.abs(want), info.tiny)))
    sizes = sum(map(np.abs, (old, old_offset, d, offset, push)))
    if group["kahan"]:  # The decay leaves the compensation out.
        bound = (info.eps * place + info.eps * info.tiny) / 2 + decay * info.eps * np.abs(old)
    else:
        bound = place if is_stochastic else place / 2
    assert (np.abs(new - want) <= bound + 1e-6 * sizes).all(), "the weights were not rounded once"


def limited(oracle, grads, hvps, limit):
    """The products after max_correction."""
    if limit is None:
        return hvps
    members = list(zip(oracle.members(), grads, hvps, strict=True))
    terms = [
        oracle.corrected(p, group, oracle.rates(group, n), 0, h)
        for (p, group, n), g, h in members
        if g is not None and h is not None
    ]
    size, most = norm(terms), limit * norm(g for g in grads if g is not None)
    return [h if h is None or not size > most else h * (most / size) for h in hvps]


def take_step(optimizer, hvps, scaler):
    hvps = None if optimizer.param_groups[0]["lookahead"] else hvps
    if scaler is None:
        return optimizer.step(hvps=hvps)
    scaler.step(optimizer, hvps=hvps)
    return scaler.update(LOSS_SCALE)


def assert_an_overflow_is_skipped(optimizer, specs, hvps, scaler):
    grad = next((p.grad for p in specs if p.grad is not None and p.numel()), None)
    if grad is None or not (scaler or optimizer.param_groups[0].get("skip_nonfinite")):
        return
    before = [recorded(optimizer, p) for p in specs]
    grads = [(p, p.grad, p.grad.clone()) for p in specs if p.grad is not None]
    grad[(0,) * grad.ndim] = math.inf
    take_step(optimizer, hvps, scaler)
    for p, tensor, values in grads:
        p.grad = tensor.copy_(values)
    for p, old in zip(specs, before, strict=True):
        assert all(np.all(a == b) for a, b in zip(recorded(optimizer, p), old, strict=True))


def run_scenario(rule, backend, device, shared, groups, seed, uses_scaler):
    generator, arena = torch.Generator().manual_seed(seed), Arena(device)

    def make(spec, operand, dtype):
        values = torch.randn(spec["shape"], generator=generator, dtype=torch.float64)
        return arena.place(values, dtype, spec["layouts"][operand])

    specs = {make(s, 0, s["dtype"]).detach().requires_grad_(): s for _, ts in groups for s in ts}
    params = iter(specs)
    listed = [options | {"params": [next(params) for _ in ts]} for options, ts in groups]
    optimizer = CLASSES.get(rule, wrapped_sgd)(listed, backend=backend, **shared)
    oracle = Oracle(rule, optimizer)
    scale, bounds = dict.fromkeys(specs, 1.0), {}
    rounds_state = shared.get("state_dtype")

    for t in range(4):
        hvps = []
        for p, spec in specs.items():
            dtype = p.dtype
            if spec["wide_operands"]:
                p.grad_dtype, dtype = None, torch.promote_types(p.dtype, torch.float32)
            p.grad = None if spec["history"][t] == "p" else make(spec, 1, dtype)
            has_hvp = spec["history"][t] != "n" and not shared.get("lookahead")
            has_hvp &= rule != "wrapped" or p in oracle.m  # The oracle's first step ignores h.
            hvps.append(make(spec, 2, dtype) if has_hvp else None)
        grads, products = [as_array(p.grad) for p in specs], [as_array(h) for h in hvps]
        if not any(optimizer.state.values()) and not any(g is not None and g.size for g in grads):
            continue  # an empty first step leaves no trace, which the oracle does not model
        scaler = None
        if uses_scaler and any(g is not None for g in grads):
            (scaler := torch.amp.GradScaler(device, LOSS_SCALE)).scale(
                torch.ones((), device=device)
            )
            for p in specs:
                p.grad is None or p.grad.mul_(LOSS_SCALE)
        given = [None if t is None else t.clone() for t in [p.grad for p in specs] + hvps]
        if t == seed % 4:
            assert_an_overflow_is_skipped(optimizer, specs, hvps, scaler)
        for p in specs:  # The oracle goes on from 16-bit weights as they were rounded.
            if p.element_size() == 2:
                oracle.x[p] = as_array(p) - oracle.lead[p]
        before = {p: recorded(optimizer, p) for p in specs}
        take_step(optimizer, hvps, scaler)
        oracle.step(grads, limited(oracle, grads, products, shared["max_correction"]))
        for p, group, _ in oracle.members():
            if p.grad is not None and p.element_size() == 2:
                assert_rounded_once(p, group, rounds_state, before[p], recorded(optimizer, p))
            if p.grad is None and rule == "wrapped":  # The wrapper returns it to the iterate.
                oracle.lead[p] = oracle.d[p]

        for p, d in zip(specs, optimizer.displacements(), strict=True):
            # One fp32 parameter puts fp32 rounding into the norm that all share.
            real = 1e-13 if all(q.dtype == torch.float64 for q in specs) else 3e-6
            if rounds_state:  # each step rounds the moments by up to a place
                real = (t + 1) * PLACES[rounds_state]
            eps = torch.finfo(p.dtype).eps if p.element_size() == 2 else 0
            scale[p] = max(scale[p], np.abs(oracle.weight(p)).max(initial=0))
            assert_near(p, oracle.weight(p), (real + eps) * scale[p] * 1.01, "weights")
            bounds[p] = (real + 2 * eps) * scale[p] * 1.01  # eval() rounds once more
            size = max(1.0, np.abs(oracle.d[p]).max(initial=0))
            assert_near(d, oracle.d[p], (real + eps) * max(size, scale[p]), "displacement")
            if p in oracle.m:
                key = "exp_avg" if rule == "adam" else "momentum_buffer"
                momentum = in_numbers(optimizer.state[p])[key]
                size = max(scale[p], np.abs(oracle.m[p]).max(initial=0))
                assert_near(momentum, oracle.m[p], real * size, "momentum")

        if rule != "wrapped":  # The wrapper hands u to its optimizer in .grad.
            for tensor, old in zip([p.grad for p in specs] + hvps, given, strict=True):
                assert tensor is None or torch.equal(tensor, old)

    optimizer.eval()
    for p, bound in bounds.items():
        assert_near(p, oracle.weight(p) if p.grad is None else oracle.x[p], bound, "iterate")
    arena.assert_untouched()


@pytest.mark.parametrize("rule", [*CLASSES, "wrapped"])
def test_matches_the_oracle(rule, backend, device):
    interpreted = (backend, device) == ("triton", "cpu")

    @settings(
        max_examples=15 if interpreted else 100,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(scenarios(rule))
    def check(scenario):
        run_scenario(rule, backend, device, *scenario)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("rule", [*CLASSES, "wrapped"])
@pytest.mark.thorough
def test_every_combination_of_the_shared_options(rule, backend, device):
    """Drawn examples would meet a fault that needs five options together too seldom."""
    options, choose = shared_options(rule), random.Random(0).choice
    combinations = list(itertools.product(*options.values()))
    if (backend, device) == ("triton", "cpu"):
        combinations = random.Random(0).sample(combinations, 4)
    tensors = [PLAIN | {"dtype": dtype} for dtype in dtypes_for(rule)]
    for seed, values in enumerate(combinations):
        shared, groups = (
            dict(zip(options, values, strict=True)),
            [(group_options(rule, choose), tensors)],
        )
        run_scenario(rule, backend, device, shared, groups, seed, choose([False, True]))


def test_16_bit_weights_are_rounded_once_under_lookahead_and_max_norm(backend, device):
    shared = dict(lookahead=True, max_norm=0.5, kahan=False, max_correction=None)
    groups = [(group_options("sgd", operator.itemgetter(0)), [PLAIN | {"dtype": torch.bfloat16}])]
    run_scenario("sgd", backend, device, shared, groups, 0, False)
