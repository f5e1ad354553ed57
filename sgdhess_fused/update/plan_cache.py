"""Keeps `optimizer.state` in the form that the backends need, and notices when it no longer is.

Kernels hold raw addresses, while users move models, swap `.data` and edit the state. So each step
compares all that the plans rest on, and any difference builds a new cache.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import starmap
from operator import getitem, is_
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES, Ranks, local
from sgdhess_fused.torch_private.optim import MetadataGuard
from sgdhess_fused.update import backends, checks
from sgdhess_fused.update.plan import Plan, PlannedParam
from sgdhess_fused.update.rule import ParamState, Rule
from sgdhess_fused.update.scalars import DeviceScalars, GlobalScalar, ParamScalar, state_key
from sgdhess_fused.update.state import buffer_fits, buffer_mismatch, new_buffer

Groups = Sequence[Mapping[str, Any]]
STATISTICS = slice(GlobalScalar.SKIPS, None)
RATES = slice(ParamScalar.ETA, ParamScalar.ALPHA + 1)


def device_key(param: Tensor) -> Hashable:
    """Parameters with the same key share a plan."""
    return param.device


class PlanCache:
    def __init__(
        self,
        rule: Rule,
        groups: Groups,
        state: dict[Tensor, ParamState],
        starting: Iterable[int],
        statistics: Tensor | None,
        rates: Mapping[int, Tensor],
    ) -> None:
        """Adopt what `state` holds, and give state to the parameters at `starting`.

        `statistics` and each group's `rates` are not in `state`, so they come from the last cache.
        """
        self._rule = rule
        self._params = params = [p for group in groups for p in group["params"]]
        self._sharded = not PLAIN_TYPES.issuperset(map(type, params))
        group_of = [number for number, group in enumerate(groups) for _ in group["params"]]
        held = [i for i, p in enumerate(params) if rule.momentum_key in state.get(p, ())]
        members = {i: params[i] for i in sorted({*held, *starting})}
        self._check(members, state, checks.namer(groups))
        self.ranks = Ranks(params)

        by_device: dict[Hashable, list[int]] = {}
        for position, param in members.items():
            by_device.setdefault(device_key(param), []).append(position)
        devices = [params[positions[0]].device for positions in by_device.values()]
        self.backends = [backends.choose(groups[0]["backend"], device) for device in devices]

        # Nothing above has changed anything, and nothing below can refuse.
        self._members = list(members.values())
        self.stateless = [i for i in range(len(params)) if i not in members]
        self._buffers: list[tuple[ParamState, str]] = []
        self._scalars: list[tuple[ParamState, str]] = []
        first_state = dict(state[params[held[0]]]) if held else {}
        is_partial = len(devices) > 1 or self.ranks.size > 1
        self.plans = []
        for device, positions in zip(devices, by_device.values(), strict=True):
            scalars = DeviceScalars(len(positions), device)
            if statistics is not None:
                scalars.global_scalars[STATISTICS] = statistics
            shared = _adopt(scalars.global_scalars, rule.global_scalars, first_state)
            planned = []
            for row, position in enumerate(positions):
                param, group = params[position], group_of[position]
                entry = state.setdefault(param, {})
                if group in rates:
                    scalars.param_scalars[row, RATES] = rates[group]
                self._fill(entry, param, groups[group], scalars.param_scalars[row], shared)
                replicas = self.ranks.replicas(param)
                planned.append(PlannedParam(position, row, group, replicas, param, entry, rule))
            self.plans.append(Plan(device, scalars, tuple(planned), is_partial))
        self._entries = list(state.values())  # so that their ids stay theirs
        self._structure = _structure(groups, params, state)
        self._views = list(starmap(getitem, self._scalars))
        tensors = self._tensors()
        self._guard = MetadataGuard(tensors)
        self._addresses = list(map(Tensor.data_ptr, tensors))

    def rates(self) -> dict[int, Tensor]:
        """Each group's last η and α."""
        rows = {p.group: (plan.scalars, p.row) for plan in self.plans for p in plan.params}
        return {group: scalars.param_scalars[row, RATES] for group, (scalars, row) in rows.items()}

    def is_current(
        self, groups: Groups, params: list[Tensor], state: Mapping[Tensor, ParamState]
    ) -> bool:
        if _structure(groups, params, state) != self._structure:
            return False
        try:
            tensors = self._tensors()
            return (
                all(map(is_, starmap(getitem, self._scalars), self._views))
                and self._guard.matches(tensors)
                and list(map(Tensor.data_ptr, tensors)) == self._addresses
            )
        except KeyError:
            return False

    def _tensors(self) -> list[Tensor]:
        # One scalar stands for all: code that offloads state through `.data` moves every tensor.
        tensors: list[Any] = [*self._members, *starmap(getitem, self._buffers), *self._views[:1]]
        return list(map(local, tensors)) if self._sharded else tensors

    def _check(
        self, members: Mapping[int, Tensor], state: Mapping[Tensor, ParamState], name: checks.Namer
    ) -> None:
        checks.check_listed_once(self._params, name)
        for position, param in members.items():
            checks.check_layout_and_dtype(param, name(position))
            entry = state.get(param, {})
            for key in (self._rule.momentum_key, self._rule.second_key, "compensation"):
                if key in entry and (mismatch := buffer_mismatch(entry[key], param)):
                    raise ValueError(
                        f"The {key} of {name(position)} {mismatch}. After replacing a parameter's "
                        "data, start it afresh with `del optimizer.state[parameter]`."
                    )
        checks.check_memory(members, name)

    def _fill(
        self,
        entry: ParamState,
        param: Tensor,
        group: Mapping[str, Any],
        row: Tensor,
        global_scalars: ParamState,
    ) -> None:
        rule = self._rule
        if rule.momentum_key not in entry:
            stale = map(state_key, rule.scalars_in_use(group, entry))
            for key in (rule.second_key, "compensation", *stale):
                entry.pop(key, None)
        else:
            entry.setdefault("step", 1)  # a momentum that the user supplied is not a first step
            if group.get("nesterov") and rule.second_key not in entry:
                entry[rule.second_key] = entry[rule.momentum_key].clone()  # d lay along m

        dtypes = rule.buffer_dtypes(param, group, entry)
        if "compensation" not in dtypes:
            entry.pop("compensation", None)
        for key, dtype in dtypes.items():
            if key not in entry or not buffer_fits(entry[key], param, dtype):
                entry[key] = new_buffer(param, dtype, entry.get(key))
        scalars = _adopt(row, rule.scalars_in_use(group, entry), entry) | global_scalars
        entry.update(scalars)
        self._buffers += [(entry, key) for key in dtypes]
        self._scalars += [(entry, key) for key in scalars]


def _structure(
    groups: Groups, params: list[Tensor], state: Mapping[Tensor, ParamState]
) -> tuple[Any, ...]:
    first = groups[0]
    return (
        (first["backend"], first["kahan"], first["lookahead"]),
        [(len(group["params"]), group.get("nesterov")) for group in groups],
        list(map(id, params)),
        list(map(id, state.values())),
    )


def _adopt(
    values: Tensor, scalars: Iterable[GlobalScalar | ParamScalar], entry: ParamState
) -> ParamState:
    """Copy those of `scalars` that `entry` has into `values`, and return views of them all."""
    views = {state_key(scalar): values[scalar] for scalar in scalars}
    for key, view in views.items():
        if (value := entry.get(key)) is not None:
            view.copy_(torch.as_tensor(value, dtype=view.dtype, device=view.device).reshape(()))
    return views
