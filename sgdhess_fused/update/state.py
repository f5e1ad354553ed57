"""Creates and checks the buffers in `optimizer.state`. docs/saving.md describes its keys."""

import contextlib
from collections.abc import Iterable, Iterator, Set
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES, is_sharded, local
from sgdhess_fused.runtime.devices import scalar_dtype
from sgdhess_fused.update import codes
from sgdhess_fused.update.rule import Group, ParamState, Rule
from sgdhess_fused.update.scalars import state_key
from sgdhess_fused.update.strides import is_dense, same_order


@contextlib.contextmanager
def making_state() -> Iterator[None]:
    """Leave inference mode, because state created in it could not be written to outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def new_buffer(param: Tensor, dtype: torch.dtype, values: Tensor | None = None) -> Tensor:
    """Return a dense buffer in the parameter's element order that holds `values` or zeros."""
    order = torch.preserve_format if is_dense(local(param)) else torch.contiguous_format
    buffer = torch.zeros_like(param, dtype=dtype, memory_format=order)
    return buffer if values is None else buffer.copy_(values.detach())


def buffer_mismatch(buffer: object, param: Any, *, may_be_coded: bool = False) -> str | None:
    """Return why `buffer` cannot be state of `param`, or None if it can."""
    is_coded = may_be_coded and getattr(buffer, "dtype", None) is torch.int8
    if (
        not isinstance(buffer, Tensor)
        or buffer.is_sparse
        or not (is_coded or buffer.is_floating_point())
    ):
        return "is not a dense tensor of real numbers"
    if buffer.shape != param.shape:
        return f"has shape {tuple(buffer.shape)}, but the parameter has {tuple(param.shape)}"
    if type(buffer) in PLAIN_TYPES and type(param) in PLAIN_TYPES:
        return None
    if is_sharded(buffer) != is_sharded(param) or local(buffer).shape != local(param).shape:
        return "is not sharded as the parameter is (torch.distributed.checkpoint can reshard it)"
    return None


def check_moments(rule: Rule, entry: ParamState, param: Tensor, name: str) -> None:
    for key in rule.moment_keys:
        if key in entry and (mismatch := buffer_mismatch(entry[key], param, may_be_coded=True)):
            raise ValueError(
                f"The {key} of {name} {mismatch}. After replacing a parameter's data, reset its "
                "state with `del optimizer.state[parameter]`."
            )
    rule.check_codes(entry, name)


def read_scalar(value: Any, key: str, device: torch.device) -> Tensor:
    """Return a scalar of the state as a tensor on `device`, whatever user code has made of it."""
    is_double = type(value) is Tensor and value.dtype is torch.float64
    if is_double and not value.ndim and value.device == device:
        return value
    scalar = torch.as_tensor(value, dtype=scalar_dtype(device), device=device)
    if scalar.numel() != 1:
        raise ValueError(
            f"A parameter's {key} has shape {tuple(scalar.shape)}, but it must be a scalar. Mask "
            "or slice only those tensors of optimizer.state that have the parameter's shape."
        )
    return scalar.reshape(()) if scalar.ndim else scalar


def shared_scalars(rule: Rule, entries: Iterable[ParamState]) -> ParamState:
    """Return the optimizer-wide scalars. Every entry has them, unless user code created it."""
    keys = [state_key(scalar) for scalar in rule.global_scalars]
    entry = next((e for e in entries if rule.has_momentum(e) and all(k in e for k in keys)), {})
    return {key: entry.get(key, 0.0) for key in keys}


def completed(rule: Rule, group: Group, entry: ParamState) -> ParamState:
    """Return a copy of `entry`, plus the scalars that it lacks if a torch optimizer made it."""
    present = {key: value for key, value in entry.items() if value is not None}
    return rule.scalars_for_torch_state(group) | present


def complete_buffers(rule: Rule, entry: ParamState, param: Tensor, group: Group) -> None:
    """Give `entry` the buffers that the parameter needs, each in the right dtype and layout."""
    if not rule.has_momentum(entry):
        stale = map(state_key, rule.param_scalars)
        for key in (*rule.moment_keys, "compensation", "block_scales", *stale):
            entry.pop(key, None)
    else:
        entry.update(completed(rule, group, entry))
        if group.get("nesterov") and rule.second_key not in entry:
            # The last direction was m.
            entry[rule.second_key] = rule.moment(entry, rule.momentum_key).clone()

    dtypes = rule.buffer_dtypes(param, group, entry)
    # A compensation buffer that was not sliced along with the moments belongs to other weights.
    if "compensation" not in dtypes or buffer_mismatch(entry.get("compensation"), param):
        entry.pop("compensation", None)
    if "trend" not in dtypes:
        entry.pop("trend", None)
    kept = {key for key, dtype in dtypes.items() if _is_usable(entry.get(key), param, dtype)}
    convert_buffers(rule, entry, param, dtypes, kept)


def convert_buffers(
    rule: Rule, entry: ParamState, param: Tensor, dtypes: dict[str, Any], kept: Set[str]
) -> None:
    """Replace all but the `kept` buffers with copies in these dtypes, or with zeros if missing."""
    old, weight = dict(entry), local(param)
    scales = old.get("block_scales")
    if torch.int8 not in dtypes.values():
        entry.pop("block_scales", None)
    elif scales is None or not rule.coded_keys(old):
        entry["block_scales"] = codes.new_scales(param)
    elif kept != dtypes.keys() or not (scales.is_contiguous() and _is_writable(scales, param)):
        entry["block_scales"] = codes.new_scales(param).copy_(scales)
    for key in [key for key in dtypes if key not in kept]:
        if key not in old:
            entry[key] = new_buffer(param, dtypes[key])
        elif dtypes[key] is not torch.int8:
            entry[key] = new_buffer(param, dtypes[key], rule.moment(old, key))
        elif old[key].dtype is torch.int8 and _is_in_order(local(old[key]), weight):
            entry[key] = new_buffer(param, torch.int8, old[key])
        else:
            entry[key] = new_buffer(param, torch.int8)
            values, is_signed = rule.moment(old, key), rule.is_signed(key)
            codes.encode(values, is_signed, entry[key], rule.scales(entry, key))


def _is_in_order(values: Tensor, weight: Tensor) -> bool:
    return same_order(values, weight) if is_dense(weight) else values.is_contiguous()


def _is_writable(buffer: Tensor, param: Tensor) -> bool:
    values = local(buffer)
    is_read_only = values.is_inference() or buffer.requires_grad
    return values.device == local(param).device and not is_read_only


def _is_usable(buffer: Tensor | None, param: Tensor, dtype: torch.dtype) -> bool:
    if buffer is None or buffer.dtype != dtype:
        return False
    return _is_in_order(local(buffer), local(param)) and _is_writable(buffer, param)
