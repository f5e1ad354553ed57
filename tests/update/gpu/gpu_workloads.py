"""What the GPU tests share. Each also runs on the CPU, so that its body is known to work."""

import pytest
import torch
from rules_oracle import PUSHED

from sgdhess_fused import AdamHess, AdaptiveSGDHess, NormalizedSGDHess, SGDHess

ADAM = dict(eps=0.1, max_correction=None)
# The optimizer, its options, and how many sweeps a step takes. Between them they run every kernel.
RULES = {
    "plain": (SGDHess, dict(weight_decay=0.1), 1),
    "clipped": (SGDHess, dict(max_norm=20.0), 2),
    "normalized": (NormalizedSGDHess, dict(), 2),
    "adaptive": (AdaptiveSGDHess, dict(K=2.0), 1),
    "skipping": (SGDHess, dict(skip_nonfinite=True), 2),
    "adam": (AdamHess, ADAM, 1),
    "skipping-adam": (AdamHess, dict(ADAM, skip_nonfinite=True), 2),
    "clipped-adam": (AdamHess, dict(ADAM, max_grad_norm=20.0, skip_nonfinite=True), 2),
    "pushed-adam": (AdamHess, dict(ADAM, **PUSHED), 1),
    "lean": (SGDHess, dict(max_norm=20.0, state_dtype=torch.bfloat16), 2),
    "lean-adam": (AdamHess, dict(ADAM, state_dtype=torch.bfloat16, kahan=False), 1),
    "int8": (SGDHess, dict(max_norm=20.0, state_dtype=torch.int8), 2),
    "int8-adam": (AdamHess, dict(ADAM, state_dtype=torch.int8, kahan=False, **PUSHED), 1),
}
LENGTHS = (40_001, 3, 0, 2048)

each_rule = pytest.mark.parametrize("rule", RULES)
each_target = pytest.mark.parametrize(
    ("fused", "place"),
    [
        pytest.param("native", "cuda", marks=pytest.mark.gpu),
        pytest.param("triton", "cuda", marks=pytest.mark.gpu),
        ("native", "cpu"),
    ],
)


class Workload:
    """An optimizer whose g and h stay at fixed addresses, and take new values at each step."""

    def __init__(self, rule, backend, devices, lengths=LENGTHS, dtypes=(torch.float32,), lr=0.125):
        random = torch.Generator().manual_seed(0)
        self.params, self.hvps, self._sources = [], [], []
        for dtype in dtypes:
            for index, length in enumerate(lengths):
                x, *source = torch.randn(3, length, generator=random).to(dtype)
                device = devices[index % len(devices)]
                param = x.to(device, copy=True).requires_grad_()
                param.grad = torch.zeros_like(param)
                self.params.append(param)
                self.hvps.append(torch.zeros_like(param))
                self._sources.append([values.to(device) for values in source])
        kind, options, self.sweeps = RULES[rule]
        self.optimizer = kind(self.params, lr=lr, backend=backend, **options)

    def load(self, t):
        for param, hvp, (g, h) in zip(self.params, self.hvps, self._sources, strict=True):
            param.grad.copy_(g.roll(t))
            hvp.copy_(h.roll(t))

    def step(self):
        self.optimizer.step(hvps=self.hvps)

    def run(self, steps, before_each=lambda: None):
        for t in steps:
            before_each()
            self.load(t)
            self.step()
        return self

    def outcome(self):
        state = self.optimizer.state_dict()["state"].values()
        tensors = (*self.params, *(value for entry in state for value in entry.values()))
        return [tensor.detach().cpu() for tensor in tensors]


def synchronize(place):
    torch.get_device_module(place).synchronize()


def hold_up_stream(place, cycles):
    if place == "cuda":
        torch.cuda._sleep(cycles)
