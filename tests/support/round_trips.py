"""Compares the fused sweeps of eval() and train() with the plain PyTorch that they stand in for."""

import copy
from unittest import mock

import torch
from training import assert_identical

from sgdhess_fused import AdamHess, HessianCorrected, SGDHess
from sgdhess_fused.update import offsets
from sgdhess_fused.update.backends.fused import CHUNK

LEAN, INT8 = dict(state_dtype=torch.bfloat16), dict(state_dtype=torch.int8)
RULES = {
    "sgd": lambda p, **more: SGDHess(p, 0.1, **more),
    "lean nesterov": lambda p, **more: SGDHess(p, 0.1, nesterov=True, **LEAN, **more),
    "adam": lambda p, **more: AdamHess(p, 0.1, **more),
    "lean adam": lambda p, **more: AdamHess(p, 0.1, kahan=False, **LEAN, **more),
    "int8 nesterov": lambda p, **more: SGDHess(p, 0.1, nesterov=True, **INT8, **more),
    "int8 adam": lambda p, **more: AdamHess(p, 0.1, kahan=False, **INT8, **more),
    "wrapped": lambda p, **more: HessianCorrected(torch.optim.SGD(p, 0.1, momentum=0.9), **more),
}
DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16
SHAPES = (CHUNK + 11,), (0,), (3, 5), (), (2048,)


def stepped(rule, backend, device="cpu", dtypes=DTYPES, shapes=SHAPES):
    """An optimizer after a step. Matrices are transposed, and the last tensors are unaligned."""
    torch.manual_seed(0)
    params = []
    for dtype in dtypes:
        params += [torch.randn(shape).to(device, dtype).t() for shape in shapes]
        params[-1] = torch.cat([params[-1][:1], params[-1]])[1:]
    optimizer = RULES[rule]([p.requires_grad_() for p in params], lookahead=True, backend=backend)
    for param in params:
        param.grad = torch.randn_like(param) * (torch.rand_like(param) < 0.9)  # Some v are zero.
    optimizer.step()
    return optimizer


def contents(optimizer):
    state = optimizer._rule_state()
    return [(param.detach(), dict(state[param])) for param in optimizer._params()]


def assert_round_trips_match(optimizer, trips=2, between=lambda params: None):
    """A copy has no plan, so it takes the plain path. `between` edits weights in eval mode."""
    twin = copy.deepcopy(optimizer)
    for method in ("eval", "train") * trips:
        with mock.patch.object(offsets, "_move", side_effect=AssertionError("not fused")):
            getattr(optimizer, method)()
        with mock.patch.object(offsets.OffsetSweep, "move", side_effect=AssertionError("fused")):
            getattr(twin, method)()
        assert_identical(contents(optimizer), contents(twin))
        if method == "eval":
            between(optimizer._params()), between(twin._params())
