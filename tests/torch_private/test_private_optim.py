"""Pins what sgdhess_fused.torch_private.optim expects of torch."""

import sys
import weakref

import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from sgdhess_fused.torch_private import optim


def test_uncompiled_code_is_not_traced():
    @optim.disable_dynamo
    def inner():
        return torch.compiler.is_compiling()

    assert torch.compile(lambda x: (x + 1, inner()), backend="eager")(torch.ones(1))[1] is False


def test_profiled_names_a_range():
    with torch.profiler.profile() as profiler, optim.profiler_range("phase"):
        torch.ones(1)
    assert "sgdhess::phase" in {event.name for event in profiler.events()}


def test_a_version_counter_follows_a_tensor_and_holds_no_memory():
    tensor = torch.ones(4)
    counter, memory = optim.version_counter(tensor), weakref.ref(tensor.untyped_storage())
    (before,) = optim.versions([counter])
    tensor[:2].zero_()
    assert optim.versions([counter]) == [before + 1]
    del tensor
    assert memory() is None


def test_foreach_operations():
    tensors = [torch.full((4,), 1.5), torch.ones(1, dtype=torch.bfloat16)]
    scaled = optim.foreach_mul(tensors, [torch.tensor(2.0, dtype=torch.float64)] * 2)
    torch.testing.assert_close(scaled, [2 * t for t in tensors])
    norms = optim.foreach_norm(tensors, 2, torch.float64)
    assert [(n.item(), n.dtype) for n in norms] == [(3, torch.float64), (1, torch.float64)]
    copies = optim.foreach_copies(tensors)
    optim.foreach_mul_(tensors, torch.tensor([2.0]))
    torch.testing.assert_close([2 * copy for copy in copies], tensors)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.double(),
        lambda t: t.to("meta"),
        lambda t: t[:1],
        lambda t: t.t(),
        lambda t: t[None],
        lambda t: t.to_sparse(),
        lambda t: t._neg_view(),
        lambda t: torch.nn.Parameter(t, requires_grad=False),
        lambda t: None,
        lambda t: 1.0,
    ],
)
@pytest.mark.parametrize("others", [[], [None]])
def test_the_guard_notices(change, others):
    guard = optim.MetadataGuard([torch.ones(2, 2), *others])
    assert guard.matches([torch.zeros(2, 2), *others])
    assert not guard.matches([change(torch.ones(2, 2)), *others])
    assert not guard.matches([torch.ones(2, 2), *others, None])


@pytest.mark.parametrize("unscaled", [False, True])
def test_grad_scaler_hands_over_the_scale_and_the_overflow(unscaled):
    class Probe(optim.GradScalerSupport, torch.optim.SGD):
        def step(self):
            called = self._calling_scaler()
            return called and (*called, called.is_scale(factor), called.is_scale(factor.clone()))

    x = torch.ones(1, requires_grad=True)
    probe, scaler = Probe([x]), torch.amp.GradScaler("cpu", init_scale=8.0)
    factor = (loss := scaler.scale(x * torch.inf)).grad_fn._saved_other
    loss.backward()
    if unscaled:
        scaler.unscale_(probe)
    assert scaler.step(probe) == (None if unscaled else 8, 1, True, False)
    assert probe.step() is None


def test_step_pre_hooks_are_seen():
    optimizer = torch.optim.SGD([torch.ones(1)])
    for register in (optimizer.register_step_pre_hook, register_optimizer_step_pre_hook):
        with register(print):
            assert print in optim.step_pre_hooks(optimizer)
        assert print not in optim.step_pre_hooks(optimizer)


def test_foreach_copy_converts():
    targets = [torch.zeros(2), torch.zeros(2, 2).t()]
    optim.foreach_copy_(targets, [torch.ones(2).bfloat16(), torch.eye(2).flip(0).bfloat16()])
    assert [t.tolist() for t in targets] == [[1, 1], [[0, 1], [1, 0]]]


def test_foreach_sub():
    optim.foreach_sub_(tensors := [torch.ones(2)], [torch.full((2,), 3.0)])
    assert tensors[0].tolist() == [-2, -2]


def test_a_hook_can_be_moved_last():
    optimizer = torch.optim.SGD([torch.ones(1)])
    first, _ = map(optimizer.register_step_pre_hook, (print, repr))
    optim.run_last(first)
    assert optim.step_pre_hooks(optimizer) == [repr, print]
    assert optim.has_hooks(optimizer)
    assert not optim.has_hooks(object.__new__(torch.optim.SGD))


def test_only_fused_optimizers_remove_the_loss_scale():
    for fused in (False, True):
        assert optim.removes_loss_scale(torch.optim.Adam([torch.ones(1)], fused=fused)) == fused


def test_the_scaler_shows_which_parts_were_unscaled():
    class Probe(optim.GradScalerSupport, torch.optim.SGD):
        def step(self):
            return tuple(self._calling_scaler().after_unscaling(parts))

    x, y = (torch.ones(1, requires_grad=True) for _ in range(2))
    parts, scaler = [torch.optim.SGD([x]), torch.optim.SGD([y])], torch.amp.GradScaler("cpu")
    scaler.scale(x * torch.inf + 3 * y).backward()
    scaler.unscale_(parts[0])
    x.grad.zero_()
    assert (*scaler.step(Probe([x, y])), y.grad) == (None, 1, 3)


def test_torchs_wrapper_around_step_runs_only_for_a_hook_or_the_profiler():
    class Idle(optim.IdleHooksSkipped, torch.optim.Optimizer):
        def step(self):
            return sys._getframe(1).f_globals["__name__"]

    optimizer, seen = Idle([torch.ones(1)], {}), []
    assert Idle([torch.ones(1)], {}).step() == optim.__name__
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda *_: seen.append(None)):
            optimizer.step()
    assert len(seen) == 4
    with torch.profiler.profile() as profiler:
        optimizer.step()
    assert "Optimizer.step#Idle.step" in {event.name for event in profiler.events()}


def test_hooks_after_a_step_are_found():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    for register in (optimizer.register_step_post_hook, register_optimizer_step_post_hook):
        assert not optim.has_step_post_hooks(optimizer)
        with register(lambda *_: None):
            assert optim.has_step_post_hooks(optimizer)
