"""Notices what user code does to `optimizer.state` between steps.

d and the look-ahead offset are rebuilt from the moments, so an edited moment would stand for a step
that was never taken. Both are therefore set to zero before anything reads them.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import local
from sgdhess_fused.runtime import devices
from sgdhess_fused.torch_private.autograd import version
from sgdhess_fused.torch_private.optim import version_counter, versions
from sgdhess_fused.update.rule import ParamState, Rule, State
from sgdhess_fused.update.state import making_state
from sgdhess_fused.update.strides import is_dense

CHECKSUM_CHUNK = 2**20
MULTIPLIER = 0x2545F4914F6CDD1D  # Any large odd number will do.


class StateWatch:
    """Remembers the state of `params` as it is now, without keeping any buffer alive."""

    def __init__(self, rule: Rule, params: Sequence[Tensor], state: State) -> None:
        self._rule = rule
        self._freed: list[None] = []
        with making_state():
            self._old = {id(p): _OldEntry(rule, p, state.get(p, {}), self._freed) for p in params}
        stateful = [old for old in self._old.values() if old.moments]
        self._counters = [c for old in stateful for m in old.moments.values() for c in m.counters]
        # The `step` tensors of a plan share one version counter, so one for each device is enough.
        steps = [step for old in stateful if isinstance(step := old.scalars["step"], Tensor)]
        self._counters += {step.device: step for step in steps if not step.is_inference()}.values()
        self._versions = versions(self._counters)

    def is_quiet(self) -> bool:
        """Whether no moment or step count has been written to or freed."""
        return not self._freed and versions(self._counters) == self._versions

    def apply_edits(self, params: Sequence[Tensor], state: State) -> bool:
        """Zero d and the offset where a moment was edited. Return whether any d or c changed."""
        key = self._rule.momentum_key
        with_momentum = (old for old in self._old.values() if key in old.moments)
        by_momentum = {id(old.moments[key].tensor()): old for old in with_momentum}
        changed = False
        for param in params:
            entry, old = state.get(param, {}), self._old.get(id(param))
            has_state = self._rule.has_momentum(entry)
            if old is None or not old.moments:  # Its state may come from another parameter.
                changed |= has_state and old is not None and bool(by_momentum)
                old = by_momentum.get(id(entry[key])) if has_state else None
            if old is None:
                continue
            if old.param is param:
                old.restore_order_of_codes(entry)
            if not has_state:
                changed = True
            elif old.was_edited(entry, old.param is param):
                changed = True
                if not old.was_restored(entry):
                    _forget_last_step(entry)
            else:
                changed |= any(old.scalar_changed(entry, name) for name in old.scalars)
        return changed


class _OldEntry:
    def __init__(self, rule: Rule, param: Tensor, entry: ParamState, freed: list[None]) -> None:
        self.param = param  # Holding it keeps its id from being reused.
        watched = rule.momentum_key, rule.second_key, "block_scales"
        keys = [key for key in watched if isinstance(entry.get(key), Tensor)]
        self.moments = {key: _OldMoment(entry[key], freed) for key in keys}
        coded = ((key, entry[key]) for key in rule.coded_keys(entry))
        self.code_layouts = {k: (t.shape, t.stride()) for k, t in coded if is_dense(local(t))}
        self.scalars = {key: entry.get(key) for key in ("step", "step_scale")}
        self.versions = {k: version(s) for k, s in self.scalars.items() if isinstance(s, Tensor)}

    def restore_order_of_codes(self, entry: ParamState) -> None:
        """Undo a change of layout, which would pair int8 codes with other blocks' scales."""
        for key, (shape, strides) in self.code_layouts.items():
            new: Any = entry.get(key)
            is_coded = type(new) is Tensor and new.dtype is torch.int8 and new.shape == shape
            if is_coded and new.stride() != strides:
                with making_state():
                    entry[key] = new.new_empty_strided(shape, strides).copy_(new)

    def was_edited(self, entry: ParamState, same_param: bool) -> bool:
        """Whether a moment has new values. Moving or slicing it does not count as an edit."""
        return any(
            versions(old.counters) != old.versions or (same_param and old.differs(entry.get(key)))
            for key, old in self.moments.items()
        )

    def scalar_changed(self, entry: ParamState, key: str) -> bool:
        old, new = self.scalars[key], entry.get(key)
        if new is old:
            return isinstance(new, Tensor) and version(new) != self.versions[key]
        if new is None or old is None:
            return True
        # Compare in fp32, so that casting the whole state does not count as an edit.
        return torch.as_tensor(new).float().tolist() != torch.as_tensor(old).float().tolist()

    def was_restored(self, entry: ParamState) -> bool:
        """Whether d was set along with the moments, as when an earlier state is put back."""
        if self.scalar_changed(entry, "step_scale"):
            return True
        is_replaced = entry.get("step_scale") is not self.scalars["step_scale"]
        return is_replaced and self.scalar_changed(entry, "step") and bool(entry.get("step"))


class _OldMoment:
    """A weak reference to a moment. When that is freed, it takes a checksum and adds to `freed`."""

    def __init__(self, tensor: Tensor, freed: list[None]) -> None:
        values = local(tensor)
        self._shapes = tensor.shape, values.shape
        # A DTensor and its local shard have separate version counters.
        parts = [tensor] if values is tensor else [tensor, values]
        self.counters = [version_counter(part) for part in parts if not part.is_inference()]
        self.versions = versions(self.counters)
        self._last_checksum: list[Tensor] = []
        self.tensor = weakref.ref(tensor, _on_free(values, self._last_checksum, freed))

    def differs(self, new: object) -> bool:
        """Whether `new` has other values in the same shape. This waits for the device."""
        if not isinstance(new, Tensor):
            return True
        tensor = self.tensor()
        if new is tensor or (new.shape, local(new).shape) != self._shapes:
            return False
        old = self._last_checksum if tensor is None else [_checksum(tensor)]
        return any(int(checksum) != int(_checksum(new)) for checksum in old)


def _on_free(tensor: Tensor, checksums: list[Tensor], freed: list[None]) -> Callable[..., None]:
    """Return a weakref callback that keeps nothing alive, and reads the storage if it is left."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return lambda _: freed.append(None)
    memory, size = weakref.ref(tensor.untyped_storage()), tensor.untyped_storage().nbytes()
    dtype, layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
    is_exiting = sys.is_finalizing  # Python may clear this module before it frees the state.

    def on_free(_: object) -> None:
        if is_exiting():
            return
        freed.append(None)
        if (storage := memory()) is not None and size and storage.nbytes() == size:
            values = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
            checksums.append(_checksum(values))

    return on_free


def _checksum(tensor: Tensor) -> Tensor:
    """Hash the fp32 values and their positions, with the same result on every device."""
    values = local(tensor).detach().flatten()
    count = min(len(values), CHECKSUM_CHUNK)
    weights = torch.arange(1, count + 1, device=values.device).mul_(MULTIPLIER)
    weights = weights.bitwise_xor_(weights >> 29).mul_(MULTIPLIER).bitwise_or_(1)
    total = weights.new_zeros(())
    for chunk in values.split(CHECKSUM_CHUNK):
        bits = chunk.float().view(torch.int32)
        total = total * MULTIPLIER + (weights[: len(bits)] * bits).sum()
    return total


def _forget_last_step(entry: ParamState) -> None:
    if devices.is_capturing():
        raise RuntimeError(
            "The optimizer's state was edited, and a CUDA graph captured now would reset the last "
            "step again at every replay. Take one step outside the capture first."
        )
    for key in entry.keys() & {"step_scale", "lead_scale"}:
        if isinstance(scale := entry[key], Tensor) and not scale.is_inference():
            scale.data.zero_()  # The kernels read this very memory.
        else:
            entry[key] = 0.0
