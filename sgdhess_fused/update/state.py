"""What a parameter's entry in `optimizer.state` holds. docs/checkpoints.md describes the keys."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import is_sharded, local
from sgdhess_fused.update.plan import Rule, real_dtype
from sgdhess_fused.update.scalars import Column, Total
from sgdhess_fused.update.strides import is_dense, same_order

Entry = dict[str, Any]


@dataclass(frozen=True)
class Schema:
    """The keys of one rule. A scalar's key is the lower-case name of its place in the ledger."""

    momentum: str = "momentum_buffer"
    second: str = "direction"
    columns: tuple[Column, ...] = (Column.STEP, Column.STEP_SCALE)
    totals: tuple[Total, ...] = ()

    def buffer_dtypes(
        self, param: Tensor, group: Mapping[str, Any], entry: Entry
    ) -> dict[str, torch.dtype]:
        """The full-size buffers that `param` needs now."""
        dtypes = {self.momentum: real_dtype(param.dtype)}
        if self is ADAM_SCHEMA or group.get("nesterov") or self.second in entry:
            dtypes[self.second] = real_dtype(param.dtype)
        if group["kahan"] and param.element_size() == 2:
            dtypes["compensation"] = param.dtype
        return dtypes

    def columns_of(self, group: Mapping[str, Any], entry: Entry) -> tuple[Column, ...]:
        leads = group["lookahead"] or key_of(Column.LEAD_SCALE) in entry
        return (*self.columns, Column.LEAD_SCALE) if leads else self.columns

    def direction(self, entry: Entry) -> Tensor:
        """The last step d is `step_scale` times this."""
        if self is not ADAM_SCHEMA:
            return entry[self.second if self.second in entry else self.momentum]
        direction = torch.empty_like(entry[self.momentum])
        denominator = torch.sqrt(local(entry[self.second]), out=local(direction)).add_(
            entry["step_eps"]
        )
        # Where there was no step there is no step_eps, and this could be 0/0.
        denominator.masked_fill_(entry["step_scale"] == 0, 1)
        torch.div(local(entry[self.momentum]), denominator, out=denominator)
        return direction


ADAM_SCHEMA = Schema("exp_avg", "exp_avg_sq", (Column.STEP, Column.STEP_SCALE, Column.STEP_EPS))
SCHEMAS = {
    Rule.SGD: Schema(),
    Rule.NORMALIZED: Schema(),
    Rule.ADAPTIVE: Schema(
        columns=(Column.STEP, Column.STEP_SCALE, Column.ETA),
        totals=(Total.PAST_SQUARED_NORMS, Total.LAST_SQUARED_NORM),
    ),
    Rule.ADAM: ADAM_SCHEMA,
}


@contextlib.contextmanager
def making_state() -> Iterator[None]:
    """State made under inference_mode could not be written to outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def key_of(place: IntEnum) -> str:
    return place.name.lower()


def new_buffer(param: Tensor, dtype: torch.dtype, values: Tensor | None = None) -> Tensor:
    """A dense buffer in the weight's element order, holding `values` or zeros."""
    order = torch.preserve_format if is_dense(local(param)) else torch.contiguous_format
    buffer = torch.zeros_like(param, dtype=dtype, memory_format=order)
    return buffer if values is None else buffer.copy_(values.detach())


def buffer_fits(buffer: Tensor, param: Tensor, dtype: torch.dtype) -> bool:
    weight, values = local(param), local(buffer)
    in_order = same_order(values, weight) if is_dense(weight) else values.is_contiguous()
    return in_order and values.dtype == dtype and values.device == weight.device


def buffer_mismatch(buffer: object, param: Any) -> str | None:
    """Why `buffer` cannot be state of `param`, if it cannot."""
    if not isinstance(buffer, Tensor) or not buffer.is_floating_point() or buffer.is_sparse:
        return "is not a dense tensor of real numbers"
    if buffer.shape != param.shape:
        return f"has shape {tuple(buffer.shape)}, but the parameter has {tuple(param.shape)}"
    if is_sharded(buffer) != is_sharded(param) or local(buffer).shape != local(param).shape:
        return "is not sharded as the parameter is (torch.distributed.checkpoint can reshard it)"
    return None
