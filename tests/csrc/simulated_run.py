"""Steps a public optimizer through the CUDA branch of the native backend, beside the reference."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from int8_oracle import in_numbers

from sgdhess_fused.update.backends import extension, native
from sgdhess_fused.update.backends.fused import CHUNK
from sgdhess_fused.update.checksum import checksum

DEVICE = torch.device("cuda", 1)  # not the default one
STREAM = 0x5EED0
# Two chunks with a ragged end, less than a vector, nothing, and a block's first pass exactly.
LENGTHS = (CHUNK + 11, 3, 0, 2048)
BUFFERS = ("momentum_buffer", "direction", "exp_avg", "exp_avg_sq", "trend")


class FakeCuda:
    """What the native backend uses of torch.cuda. Each device has its own current stream."""

    def __init__(self):
        self.current = 0

    def is_available(self):
        return True

    def current_device(self):
        return self.current

    def current_stream(self, device=None):
        return SimpleNamespace(cuda_stream=STREAM + (device.index if device else self.current))

    @contextlib.contextmanager
    def device(self, device):
        before = self.current
        self.current = before if device.index is None else device.index
        try:
            yield
        finally:
            self.current = before


@contextlib.contextmanager
def posing_as_cuda(simulator, device=DEVICE, replicas=lambda planned: planned.replicas):
    """Make backend="native" take CPU tensors for ones on `device`, and run `simulator`."""
    real_runner, real_problem = native.Runner, native.why_unavailable
    real_offsets = native.sweep_offsets

    def runner(plan, step):
        params = tuple(p._replace(replicas=replicas(p)) for p in plan.params)
        made = real_runner(plan._replace(device=device, params=params), step)
        made.device = plan.device
        return made

    fake_torch = SimpleNamespace(**vars(torch) | dict(cuda=FakeCuda(), zeros=simulator.allocate))
    # These see the real device.
    for name in ("displacements_cpu", "cpu_instruction_sets", "snapshot", "addresses"):
        setattr(simulator, name, getattr(extension.load().module, name))
    built = extension.Extension(simulator, report={"cuda": "simulated"})
    with (
        mock.patch.object(extension, "load", lambda: built),
        mock.patch.multiple(
            native, torch=fake_torch, Runner=runner, why_unavailable=lambda _: real_problem(device)
        ),
        mock.patch.object(native, "sweep_offsets", lambda _, *work: real_offsets(device, *work)),
    ):
        yield


def shifted(values, offset):
    """A copy that starts `offset` elements into its memory."""
    return values.new_empty(offset + len(values))[offset:].copy_(values)


class Twins:
    """The same optimizer on the simulated kernels and on the reference. Use it while posing."""

    def __init__(self, kind, options, dtypes=(torch.float32,), lengths=LENGTHS, groups=1, offset=0):
        self.random = torch.Generator().manual_seed(0)
        values = [self.draw(length, dtype) for dtype in dtypes for length in lengths]
        self.params = [shifted(value, offset).requires_grad_() for value in values]
        self.twins = [value.clone().requires_grad_() for value in values]
        options = dict(lr=0.125) | options

        def build(params, backend):
            listed = [
                dict(params=params[i * len(params) // groups : (i + 1) * len(params) // groups])
                | dict(lr=options["lr"] / (1 + i))
                for i in range(groups)
            ]
            return kind(listed, **options, backend=backend)

        self.optimizer = build(self.params, "native")
        self.reference = build(self.twins, "reference")

    def draw(self, length, dtype):
        return torch.randn(length, generator=self.random, dtype=torch.float64).to(dtype)

    def step(self, idle=(), hvp_dtype=None, unaligned=None, spoil=lambda grads, hvps: None):
        """Step both on random g and h, and compare."""
        grads = [self.draw(len(p), p.dtype) for p in self.params]
        hvps = [self.draw(len(p), hvp_dtype or p.dtype) for p in self.params]
        spoil(grads, hvps)
        hvps = [shifted(hvp, int(unaligned == "hvp")) for hvp in hvps]
        for optimizer, params in ((self.optimizer, self.params), (self.reference, self.twins)):
            for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
                param.grad = None if index in idle else shifted(grad, int(unaligned == "grad"))
            optimizer.step(hvps=None if optimizer.defaults["lookahead"] else hvps)
        self.compare()

    def step_folded(self):
        for optimizer, params in ((self.optimizer, self.params), (self.reference, self.twins)):
            optimizer.zero_grad()
            optimizer.correct(sum(param.sin().sum() for param in params)).backward()
            optimizer.step()
        self.compare()

    @torch.no_grad()
    def compare(self):
        """The reference then adopts our values, so that only one step's rounding counts."""
        wide = all(param.dtype == torch.float64 for param in self.params)
        tolerance = 1e-13 if wide else 2e-6
        close = dict(rtol=tolerance, atol=tolerance)
        for param, twin in zip(self.params, self.twins, strict=True):
            ours, theirs = self.optimizer.state.get(param, {}), self.reference.state.get(twin, {})
            assert ours.keys() == theirs.keys()
            if self.optimizer.rule.rounds_state:
                _compare_rounded(param, twin, ours, theirs, tolerance)
            elif param.element_size() == 2:
                _compare_narrow(param, twin, ours.get("compensation"), theirs.get("compensation"))
            else:
                torch.testing.assert_close(param, twin, **close)
            twin.copy_(param)
            if ours:  # It differs wherever a last bit does, so it is checked against our weights.
                assert ours["checksum"] == (checksum(param) if ours["lead_scale"] else 0)
            for key in ours:
                if key not in ("compensation", "checksum") and ours[key].element_size() > 2:
                    limits = close if key in BUFFERS else dict(rtol=tolerance, atol=0)
                    torch.testing.assert_close(ours[key], theirs[key], **limits)
                theirs[key].copy_(ours[key])
        torch.testing.assert_close(
            self.optimizer.stats(), self.reference.stats(), rtol=tolerance, atol=0
        )

    def bits(self):
        states = [value for entry in self.optimizer.state.values() for value in entry.values()]
        tensors = (*self.params, *states, *self.optimizer.stats().values())
        return torch.cat([t.detach().flatten().view(torch.uint8) for t in tensors if t.numel()])


def _compare_rounded(weight, twin, ours, theirs, tolerance):
    """Both draw the same bits, so a moment rounds the other way only at the very threshold."""
    alike = torch.ones_like(weight, dtype=torch.bool)
    place = 2**-2 if "block_scales" in ours else 2**-7
    ours, theirs = in_numbers(ours), in_numbers(theirs)
    for key in ours.keys() & BUFFERS:
        torch.testing.assert_close(ours[key], theirs[key], rtol=place, atol=2**-6)
        alike &= ours[key] == theirs[key]
    assert (~alike).sum() <= 1 + weight.numel() / 1000
    if weight.element_size() > 2:
        torch.testing.assert_close(weight[alike], twin[alike], rtol=tolerance, atol=tolerance)
    else:
        remainders = [
            e["compensation"][alike] if "compensation" in e else None for e in (ours, theirs)
        ]
        _compare_narrow(weight[alike], twin[alike], *remainders)


def _compare_narrow(weight, twin, compensation, twin_compensation):
    """A value at a rounding boundary may go either way, but few lie there."""
    eps = torch.finfo(weight.dtype).eps
    torch.testing.assert_close(weight, twin, rtol=eps, atol=2e-6)
    assert (weight != twin).sum() <= 1 + weight.numel() / 100
    if compensation is not None:
        ours, theirs = weight.double() + compensation, twin.double() + twin_compensation
        torch.testing.assert_close(ours, theirs, rtol=eps**2, atol=2e-6)
