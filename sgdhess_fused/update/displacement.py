"""Computes the last step d, which is not stored: it is `step_scale` times the rule's direction."""

import functools
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES
from sgdhess_fused.runtime import devices, first_use
from sgdhess_fused.runtime.operators import operator
from sgdhess_fused.torch_private.optim import foreach_mul
from sgdhess_fused.update import backends, codes
from sgdhess_fused.update.backends.fused import CHUNK
from sgdhess_fused.update.rule import ParamState, Rule, State, real_dtype
from sgdhess_fused.update.state import check_moments, read_scalar
from sgdhess_fused.update.strides import is_dense, same_order

SCALE_STRIDES = (codes.SCALES_PER_BLOCK, 1)


class Source(NamedTuple):
    """d = scale × direction, divided by √variance + eps if there is a variance."""

    direction: Tensor
    variance: Tensor | None
    block_scales: Tensor | None  # as `Rule.direction_parts` returns them
    scale: Tensor
    eps: Tensor | None


def stepped(rule: Rule, state: State, params: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Yield the index and the parameter for each of `params` whose state records a step."""
    for index, param in enumerate(params):
        if _records_a_step(rule, entry := state.get(param, {})):
            check_moments(rule, entry, param, "a parameter")
            yield index, param


def any_moved(rule: Rule, state: State, params: Sequence[Tensor]) -> bool:
    """Whether the last step moved any of `params`. This waits for the device."""
    entries = (state.get(param, {}) for param in params)
    return any(_records_a_step(rule, entry) and bool(entry["step_scale"]) for entry in entries)


def _records_a_step(rule: Rule, entry: ParamState) -> bool:
    lacks_second = rule.second_is_variance and rule.second_key not in entry
    return rule.has_momentum(entry) and not lacks_second and "step_scale" in entry


def displacements(
    rule: Rule, state: State, params: Sequence[Tensor], backend: str, factor: Tensor | None = None
) -> list[Tensor | None]:
    """Return factor × d in each parameter's `real_dtype`, or None where there has been no step."""
    by_kind: dict[tuple[torch.device, torch.dtype, torch.dtype], dict[int, ParamState]] = {}
    for index, param in stepped(rule, state, params):
        kind = param.device, real_dtype(param.dtype), state[param][rule.momentum_key].dtype
        by_kind.setdefault(kind, {})[index] = state[param]

    found: dict[int, Tensor] = {}
    for (device, dtype, _), entries in by_kind.items():
        on_device = torch.ones((), device=device) if factor is None else factor
        on_device = on_device.to(device, devices.scalar_dtype(device))
        sources = [_source(rule, entry, device) for entry in entries.values()]
        if fused := _fused_backend(backend, sources, device, dtype):
            found.update(zip(entries, sweep(sources, on_device, fused, dtype), strict=True))
            continue
        scales = torch.stack([source.scale for source in sources]) * on_device
        directions = [rule.direction(entry, dtype).to(device) for entry in entries.values()]
        if PLAIN_TYPES.issuperset(map(type, directions)):
            steps = foreach_mul(directions, list(scales.to(dtype).unbind()))
        else:
            steps = [(d * scale).to(dtype) for d, scale in zip(directions, scales, strict=True)]
        found.update(zip(entries, steps, strict=True))
    return list(map(found.get, range(len(params))))


def _source(rule: Rule, entry: ParamState, device: torch.device) -> Source:
    direction, variance, blocks = rule.direction_parts(entry)
    eps = None if variance is None else read_scalar(entry.get("step_eps", 0), "step_eps", device)
    scale = read_scalar(entry["step_scale"], "step_scale", device)
    return Source(direction, variance, blocks, scale, eps)


def _fused_backend(
    requested: str, sources: list[Source], device: torch.device, dtype: torch.dtype
) -> str | None:
    """Return the backend that can compute all of `sources` in one sweep, if there is one."""
    like = sources[0].direction
    # State that user code has edited may have any type, dtype or layout until the next step.
    for m, v, blocks, _, _ in sources:
        if blocks is not None and not (
            blocks.device == device and blocks.stride() == SCALE_STRIDES
        ):
            return None
        for buffer in (m,) if v is None else (m, v):
            is_like = buffer.dtype is like.dtype and buffer.device == device
            if not (is_like and type(buffer) in PLAIN_TYPES):
                return None
        if not is_dense(m) or (v is not None and not same_order(v, m)):
            return None
    setting = first_use.setting()
    has_kernel = like.dtype in (dtype, torch.bfloat16, torch.int8)
    if setting == "0" or requested in backends.UNFUSED or not has_kernel:
        return None
    name = "native" if like.is_meta else backends.choose(requested, device)
    if name in backends.UNFUSED or (name == "triton" and like.is_cpu and setting != "interpret"):
        return None
    run = functools.partial(sweep, backend=name, dtype=dtype)
    sample = functools.partial(_sample, like=like)
    is_right = first_use.agrees("c·d", (name, like.dtype, dtype), device, run, _formula, sample)
    return name if is_right else None


@torch.no_grad()
def sweep(sources: list[Source], factor: Tensor, backend: str, dtype: torch.dtype) -> list[Tensor]:
    """Compute factor × d in one pass. All scalars must be float64 tensors on the same device."""
    return scaled_displacements(*zip(*sources, strict=True), factor, backend, dtype)


@operator(
    flops=lambda directions, *_: 4 * sum(map(Tensor.numel, directions)),
    fake=lambda directions, *rest: [torch.empty_like(d, dtype=rest[-1]) for d in directions],
)
def scaled_displacements(
    directions: Sequence[Tensor],
    variances: Sequence[Tensor | None],
    block_scales: Sequence[Tensor | None],
    scales: Sequence[Tensor],
    epsilons: Sequence[Tensor | None],
    factor: Tensor,
    backend: str,
    dtype: torch.dtype,
) -> list[Tensor]:
    results = [torch.empty_like(direction, dtype=dtype) for direction in directions]
    records = array("q")  # an array of the `Displacement` struct in csrc/displacement.h
    for tensors in zip(results, directions, variances, block_scales, scales, epsilons, strict=True):
        if numel := tensors[0].numel():
            records.extend([0 if tensor is None else tensor.data_ptr() for tensor in tensors])
            records.append(numel)
    if records:
        backends.module(backend).write_displacements(records, factor, dtype, directions[0].dtype)
    return results


def _formula(sources: Sequence[Any], factor: Tensor) -> list[Tensor]:
    """Compute what `sweep` must return, for the check on first use."""
    results = []
    for m, v, blocks, scale, eps in sources:
        if blocks is not None:
            m = codes.decoded(m, blocks[:, 0], True).double()
            v = None if v is None else codes.decoded(v, blocks[:, 1], False).double()
        direction = m if v is None else torch.where(v == 0, 0, m / (v.sqrt() + eps))
        results.append(factor * scale * direction)
    return results


def _sample(draw: first_use.Draw, like: Tensor) -> tuple[Any, ...]:
    factor, scale, eps = torch.tensor([0.5, -3.0, 0.1], dtype=torch.float64)
    is_coded = like.dtype is torch.int8
    like = like.new_empty(0, dtype=torch.float32) if is_coded else like

    def stored(m: Tensor, v: Tensor | None) -> tuple[Any, Any, Any]:
        if not is_coded:
            return m, v, None
        buffers: list[Tensor | None] = [None, None]
        blocks = codes.new_scales(m)
        for slot, values in enumerate([m] if v is None else [m, v]):
            buffers[slot] = coded = torch.empty_like(values, dtype=torch.int8)
            codes.encode(values, slot == 0, coded, blocks[:, slot])
        return buffers[0], buffers[1], blocks

    adams = stored(draw([CHUNK + 1031], like), draw([CHUNK + 1031], like).relu())
    plain = stored(draw([3, 5], like), None)
    return [Source(*plain, eps, None), Source(*adams, scale, eps)], factor
