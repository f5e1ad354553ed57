"""Steps on given gradients, for comparing the Triton backend with the reference or with itself."""

import os

import pytest
import torch
from rules_oracle import PUSHED

from sgdhess_fused import AdamHess, AdaptiveSGDHess, NormalizedSGDHess, SGDHess
from sgdhess_fused.update.checksum import checksum

interpreted = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1"
)
# Between them: every rule and every sweep.
CASES = {
    "single": (SGDHess, dict(lr=0.1, weight_decay=0.1)),
    "nesterov": (SGDHess, dict(lr=0.1, nesterov=True, max_norm=9.0)),
    "ahead": (NormalizedSGDHess, dict(lr=5.0, weight_decay=0.1, lookahead=True)),
    "adaptive": (AdaptiveSGDHess, dict(lr=0.5, K=1.0)),
    "guarded": (AdaptiveSGDHess, dict(lr=0.5, K=1.0, max_norm=9.0, skip_nonfinite=True)),
    "adam": (AdamHess, dict(lr=0.1, eps=0.1)),
    "guarded adam": (AdamHess, dict(lr=0.1, eps=0.1, skip_nonfinite=True, lookahead=True)),
    "pushed adam": (AdamHess, dict(lr=0.1, eps=0.1, lookahead=True, **PUSHED)),
    "lean adam": (AdamHess, dict(lr=0.1, eps=0.1, max_grad_norm=9.0, state_dtype=torch.bfloat16)),
    "int8 adam": (AdamHess, dict(lr=0.1, eps=0.1, lookahead=True, state_dtype="int8", **PUSHED)),
}


def draw(sizes, dtypes, seed, device="cpu", place=torch.clone):
    generator = torch.Generator().manual_seed(seed)
    values = [torch.randn(size, generator=generator, dtype=torch.float64) for size in sizes]
    return [place(v.to(device, dtypes[i % len(dtypes)])) for i, v in enumerate(values)]


class Run:
    """`place` copies each weight, gradient and product to where it is to lie."""

    def __init__(
        self, case, backend, sizes, dtypes=(torch.float64,), device="cpu", place=torch.clone, **more
    ):
        self.draw = lambda seed: draw(sizes, dtypes, seed, device, place)
        self.params = [weight.detach().requires_grad_() for weight in self.draw(0)]
        kind, options = CASES[case]
        self.optimizer = kind(self.params, backend=backend, **(options | more))
        self.group = self.optimizer.param_groups[0]
        self.operands = []  # kept, so that no step reuses an address

    def step(self, *seeds):
        for seed in seeds:
            grads, hvps = self.draw(2 * seed + 1), self.draw(2 * seed + 2)
            self.operands += grads + hvps
            self.step_on(grads, hvps)
        return self

    def step_on(self, grads, hvps):
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad
        self.optimizer.step(hvps=None if self.group["lookahead"] else hvps)

    def result(self):
        """Compensated weights and the rest of the state."""
        entries = [dict(self.optimizer.state[param]) for param in self.params]
        for param, entry in zip(self.params, entries, strict=True):
            # The checksum differs wherever a last bit does, so it is checked against these weights.
            assert entry.pop("checksum") == (checksum(param) if entry["lead_scale"] else 0)
            entry["weight"] = param.detach().double() + entry.pop("compensation", 0)
        return [{key: value.double().cpu() for key, value in entry.items()} for entry in entries]


def assert_alike(run, other, tolerance=0.0):
    torch.testing.assert_close(run.result(), other.result(), rtol=tolerance, atol=tolerance)
