"""Keeps `optimizer.state` in the form that the backends need, and notices when it no longer is.

Kernels hold raw addresses, while users move models, swap `.data` and edit the state. So each step
compares all that the plans rest on, and any difference builds a new store.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import starmap
from operator import getitem, is_
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES, Ranks, local
from sgdhess_fused.torch_private.optim import Likeness
from sgdhess_fused.update import backends, checks
from sgdhess_fused.update.plan import Plan, Slot
from sgdhess_fused.update.scalars import Column, Ledger, Total
from sgdhess_fused.update.state import (
    Entry,
    Schema,
    buffer_fits,
    buffer_mismatch,
    key_of,
    new_buffer,
)

Groups = Sequence[Mapping[str, Any]]
STATISTICS = slice(Total.SKIPS, None)
RATES = slice(Column.ETA, Column.ALPHA + 1)


def device_key(param: Tensor) -> Hashable:
    """Parameters with the same key share a plan."""
    return param.device


class Store:
    def __init__(
        self,
        schema: Schema,
        groups: Groups,
        state: dict[Tensor, Entry],
        starting: Iterable[int],
        statistics: Tensor | None,
        rates: Mapping[int, Tensor],
    ) -> None:
        """Adopt what `state` holds, and give state to the parameters at `starting`.

        `statistics` and each group's `rates` are not in `state`, so they come from the last store.
        """
        self._schema = schema
        self._params = params = [p for group in groups for p in group["params"]]
        self._sharded = not PLAIN_TYPES.issuperset(map(type, params))
        group_of = [number for number, group in enumerate(groups) for _ in group["params"]]
        held = [i for i, p in enumerate(params) if schema.momentum in state.get(p, ())]
        members = {i: params[i] for i in sorted({*held, *starting})}
        self._check(members, state, checks.namer(groups))
        self.ranks = Ranks(params)

        by_device: dict[Hashable, list[int]] = {}
        for index, param in members.items():
            by_device.setdefault(device_key(param), []).append(index)
        devices = [params[indices[0]].device for indices in by_device.values()]
        self.backends = [backends.choose(groups[0]["backend"], device) for device in devices]

        # Nothing above has changed anything, and nothing below can refuse.
        self._members = list(members.values())
        self.stateless = [i for i in range(len(params)) if i not in members]
        self._buffers: list[tuple[Entry, str]] = []
        self._scalars: list[tuple[Entry, str]] = []
        shared = dict(state[params[held[0]]]) if held else {}
        self.plans = []
        for device, indices in zip(devices, by_device.values(), strict=True):
            ledger = Ledger(len(indices), device)
            if statistics is not None:
                ledger.totals[STATISTICS] = statistics
            totals = {
                key_of(t): _adopt(ledger.totals[t], shared.get(key_of(t))) for t in schema.totals
            }
            slots = []
            for row, index in enumerate(indices):
                param, group = params[index], group_of[index]
                entry = state.setdefault(param, {})
                if group in rates:
                    ledger.rows[row, RATES] = rates[group]
                self._fill(entry, param, groups[group], ledger.rows[row], totals)
                keys = schema.momentum, schema.second
                slots.append(
                    Slot(index, row, group, self.ranks.replicas(param), param, entry, *keys)
                )
            self.plans.append(Plan(device, ledger, slots))
        self._entries = list(state.values())  # so that their ids stay theirs
        self._outline = _outline(groups, params, state)
        self._views = list(starmap(getitem, self._scalars))
        arrays = self._arrays()
        self._likeness = Likeness(arrays)
        self._addresses = list(map(Tensor.data_ptr, arrays))

    def rates(self) -> dict[int, Tensor]:
        """Each group's last η and α."""
        rows = {slot.group: (plan, slot.row) for plan in self.plans for slot in plan.slots}
        return {group: plan.ledger.rows[row, RATES] for group, (plan, row) in rows.items()}

    def is_current(
        self, groups: Groups, params: list[Tensor], state: Mapping[Tensor, Entry]
    ) -> bool:
        if _outline(groups, params, state) != self._outline:
            return False
        try:
            arrays = self._arrays()
            return (
                all(map(is_, starmap(getitem, self._scalars), self._views))
                and self._likeness.matches(arrays)
                and list(map(Tensor.data_ptr, arrays)) == self._addresses
            )
        except KeyError:
            return False

    def _arrays(self) -> list[Tensor]:
        # One scalar stands for all: code that offloads state through `.data` moves every tensor.
        arrays: list[Any] = [*self._members, *starmap(getitem, self._buffers), *self._views[:1]]
        return list(map(local, arrays)) if self._sharded else arrays

    def _check(
        self,
        members: Mapping[int, Tensor],
        state: Mapping[Tensor, Entry],
        name: Callable[[int], str],
    ) -> None:
        checks.check_listed_once(self._params, name)
        for index, param in members.items():
            checks.check_kind(param, name(index))
            entry = state.get(param, {})
            for key in (self._schema.momentum, self._schema.second, "compensation"):
                if key in entry and (mismatch := buffer_mismatch(entry[key], param)):
                    raise ValueError(
                        f"The {key} of {name(index)} {mismatch}. After replacing a parameter's "
                        "data, start it afresh with `del optimizer.state[parameter]`."
                    )
        checks.check_memory(members, name)

    def _fill(
        self, entry: Entry, param: Tensor, group: Mapping[str, Any], row: Tensor, totals: Entry
    ) -> None:
        schema = self._schema
        if schema.momentum not in entry:
            for key in (
                schema.second,
                "compensation",
                *map(key_of, schema.columns_of(group, entry)),
            ):
                entry.pop(key, None)
        else:
            entry.setdefault("step", 1)  # a momentum that the user supplied is not a first step
            if group.get("nesterov") and schema.second not in entry:
                entry[schema.second] = entry[schema.momentum].clone()  # the last step lay along m

        dtypes = schema.buffer_dtypes(param, group, entry)
        if "compensation" not in dtypes:
            entry.pop("compensation", None)
        for key, dtype in dtypes.items():
            if key not in entry or not buffer_fits(entry[key], param, dtype):
                entry[key] = new_buffer(param, dtype, entry.get(key))
        scalars = {
            key_of(c): _adopt(row[c], entry.get(key_of(c))) for c in schema.columns_of(group, entry)
        }
        entry.update(scalars | totals)
        self._buffers += [(entry, key) for key in dtypes]
        self._scalars += [(entry, key) for key in (*scalars, *totals)]


def _outline(
    groups: Groups, params: list[Tensor], state: Mapping[Tensor, Entry]
) -> tuple[Any, ...]:
    first = groups[0]
    return (
        (first["backend"], first["kahan"], first["lookahead"]),
        [(len(group["params"]), group.get("nesterov")) for group in groups],
        list(map(id, params)),
        list(map(id, state.values())),
    )


def _adopt(place: Tensor, value: Tensor | float | None) -> Tensor:
    """Move a scalar into the ledger; the state then holds this view of it."""
    if value is not None:
        place.copy_(torch.as_tensor(value, dtype=place.dtype, device=place.device).reshape(()))
    return place
