"""Keeps `optimizer.state` in the form that the backends need, and notices when it no longer is.

Kernels hold raw addresses, while users move models, swap `.data` and edit the state. So each step
compares all that the plans rest on, and any difference builds a new cache.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES, Ranks
from sgdhess_fused.update import backends, checks
from sgdhess_fused.update.plan import Plan, PlannedParam
from sgdhess_fused.update.rule import ParamState, Rule
from sgdhess_fused.update.scalars import DeviceScalars, GlobalScalar, ParamScalar, state_key
from sgdhess_fused.update.snapshot import snapshot
from sgdhess_fused.update.state import (
    buffer_fits,
    buffer_mismatch,
    completed,
    new_buffer,
    read_scalar,
    shared_scalars,
)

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
        self.is_sharded = not PLAIN_TYPES.issuperset(map(type, params))
        group_of = [number for number, group in enumerate(groups) for _ in group["params"]]
        held = [i for i, p in enumerate(params) if rule.has_momentum(state.get(p, {}))]
        members = {i: params[i] for i in sorted({*held, *starting})}
        self._check(members, state, checks.namer(groups))
        self.ranks = Ranks(params)

        by_device: dict[Hashable, list[int]] = {}
        for position, param in members.items():
            by_device.setdefault(device_key(param), []).append(position)
        devices = [params[positions[0]].device for positions in by_device.values()]
        self.backends = [backends.choose(groups[0]["backend"], device) for device in devices]

        # Below, entries gain and lose items but no tensor in them is written, so it can be undone.
        self.stateless = [i for i in range(len(params)) if i not in members]
        self._state = state
        adopted = shared_scalars(rule, (state[params[i]] for i in held))
        is_partial = len(devices) > 1 or self.ranks.size > 1
        self.plans = []
        for device, positions in zip(devices, by_device.values(), strict=True):
            scalars = DeviceScalars(len(positions), device)
            if statistics is not None:
                scalars.global_scalars[STATISTICS] = statistics
            shared = _adopt(scalars.global_scalars.data, rule.global_scalars, adopted)
            rows = scalars.param_scalars.data  # its version counts users' writes alone
            planned = []
            for row, position in enumerate(positions):
                param, group = params[position], group_of[position]
                entry = state.setdefault(param, {})
                if group in rates:
                    scalars.param_scalars[row, RATES] = rates[group]
                self._complete(entry, param, groups[group], rows[row], shared)
                replicas = self.ranks.replicas(param)
                planned.append(PlannedParam(position, row, group, replicas, param, state, rule))
            self.plans.append(Plan(device, scalars, tuple(planned), is_partial))
        self._structure = _structure(groups)
        scalars_used = (*rule.param_scalars, *rule.global_scalars, ParamScalar.LOOKAHEAD_SCALE)
        scalar_keys = set(map(state_key, scalars_used))
        self._keys = frozenset({rule.momentum_key, rule.second_key, "compensation", *scalar_keys})
        # Held, so that no other object can take the identity of one.
        self._views = [state[p].get(key) for p in members.values() for key in scalar_keys]
        self._snapshot = snapshot(params, state, self._keys, not self.is_sharded)

    def rates(self) -> dict[int, Tensor]:
        """Each group's last η and α."""
        rows = {p.group: (plan.scalars, p.row) for plan in self.plans for p in plan.params}
        return {group: scalars.param_scalars[row, RATES] for group, (scalars, row) in rows.items()}

    def is_current(
        self, groups: Groups, params: list[Tensor], state: Mapping[Tensor, ParamState]
    ) -> bool:
        return (
            state is self._state
            and _structure(groups) == self._structure
            and snapshot(params, state, self._keys, not self.is_sharded) == self._snapshot
        )

    def _check(
        self, members: Mapping[int, Tensor], state: Mapping[Tensor, ParamState], name: checks.Namer
    ) -> None:
        checks.check_listed_once(self._params, name)
        for position, param in members.items():
            checks.check_layout_and_dtype(param, name(position))
            entry = state.get(param, {})
            for key in (self._rule.momentum_key, self._rule.second_key):
                in_use = self._rule.has_momentum(entry) and key in entry
                if in_use and (mismatch := buffer_mismatch(entry[key], param)):
                    raise ValueError(
                        f"The {key} of {name(position)} {mismatch}. After replacing a parameter's "
                        "data, start it afresh with `del optimizer.state[parameter]`."
                    )
        checks.check_memory(members, name)

    def _complete(
        self,
        entry: ParamState,
        param: Tensor,
        group: Mapping[str, Any],
        row: Tensor,
        global_scalars: ParamState,
    ) -> None:
        rule = self._rule
        if not rule.has_momentum(entry):
            stale = map(state_key, rule.scalars_in_use(group, entry))
            for key in (rule.momentum_key, rule.second_key, "compensation", *stale):
                entry.pop(key, None)
        else:
            entry.update(completed(rule, group, entry))
            if group.get("nesterov") and rule.second_key not in entry:
                entry[rule.second_key] = entry[rule.momentum_key].clone()  # d lay along m

        dtypes = rule.buffer_dtypes(param, group, entry)
        # One that was not sliced along with the moments belongs to other weights.
        if "compensation" not in dtypes or buffer_mismatch(entry.get("compensation"), param):
            entry.pop("compensation", None)
        for key, dtype in dtypes.items():
            if key not in entry or not buffer_fits(entry[key], param, dtype):
                entry[key] = new_buffer(param, dtype, entry.get(key))
        entry.update(_adopt(row, rule.scalars_in_use(group, entry), entry) | global_scalars)
        entry["step_scale"] = entry["step_scale"].data  # a version of its own shows who set d


def _structure(groups: Groups) -> tuple[Any, ...]:
    first = groups[0]
    return (
        (first["backend"], first["kahan"], first["lookahead"]),
        [(len(group["params"]), group.get("nesterov")) for group in groups],
    )


def _adopt(
    values: Tensor, scalars: Iterable[GlobalScalar | ParamScalar], entry: ParamState
) -> ParamState:
    """Copy those of `scalars` that `entry` has into `values`, and return views of them all."""
    views = {state_key(scalar): values[scalar] for scalar in scalars}
    for key, view in views.items():
        if (value := entry.get(key)) is not None:
            view.copy_(read_scalar(value, key, view.device))
    return views
