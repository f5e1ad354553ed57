"""Brings `optimizer.state` into the form that the backends need, and notices when it changes.

Kernels hold raw addresses, but user code may move the model, replace `.data` or edit the state.
So every step compares all that the plans depend on, and any difference leads to a new cache.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES, Ranks, local
from sgdhess_fused.update import backends, checks
from sgdhess_fused.update.backends import extension
from sgdhess_fused.update.offset_sweeps import OffsetSweep, offset_sweeps
from sgdhess_fused.update.plan import DeviceInputs, Plan, PlannedParam, Step
from sgdhess_fused.update.rule import EXTRAPOLATION_SCALARS, Group, ParamState, State
from sgdhess_fused.update.scalars import DeviceScalars, GlobalScalar, ParamScalar, state_key
from sgdhess_fused.update.state import check_moments, complete_buffers, read_scalar, shared_scalars

Groups = Sequence[Group]
Rates = dict[int, Tensor]  # each group's last η and α
STATISTICS = slice(GlobalScalar.SKIPS, None)
RATES = slice(ParamScalar.ETA, ParamScalar.ALPHA + 1)


def device_key(param: Tensor) -> Hashable:
    """Return a key that is equal for parameters that share a plan."""
    return param.device


class PlanCache:
    """Builds the plans from `state`, and creates missing state wherever `step` has a gradient.

    `statistics` and each group's `rates` are not in `state`, so they come from the previous cache.
    Entries of `state` gain and lose tensors, but none is written to, so the caller can undo it all.
    """

    def __init__(
        self, step: Step, groups: Groups, state: State, statistics: Tensor | None, rates: Rates
    ) -> None:
        self._state, self._structure, rule = state, _structure(groups), step.rule
        self.params = params = [p for group in groups for p in group["params"]]
        self.is_sharded = not PLAIN_TYPES.issuperset(map(type, params))
        group_of = [number for number, group in enumerate(groups) for _ in group["params"]]
        held = [i for i, p in enumerate(params) if rule.has_momentum(state.get(p, {}))]
        active = [i for i, grad in enumerate(step.grads) if grad is not None]
        members = {i: params[i] for i in sorted({*held, *active})}
        self.stateless = [i for i in range(len(params)) if i not in members]

        name = checks.namer(groups)
        checks.check_listed_once(params, name)
        for position, param in members.items():
            checks.check_layout_and_dtype(param, name(position))
        for position in held:
            check_moments(rule, state[params[position]], params[position], name(position))
        checks.check_memory(members, name)
        self.ranks = Ranks(params)

        by_device: dict[Hashable, list[int]] = {}
        for position, param in members.items():
            by_device.setdefault(device_key(param), []).append(position)
        devices = [params[positions[0]].device for positions in by_device.values()]
        self.backends = [backends.choose(groups[0]["backend"], device) for device in devices]

        largest_lrs = _largest_lrs((group_of[i], state[params[i]]) for i in held)
        old_shared = shared_scalars(rule, (state[params[i]] for i in held))
        is_partial = len(devices) > 1 or self.ranks.size > 1
        self.plans = []
        for device, positions in zip(devices, by_device.values(), strict=True):
            scalars = DeviceScalars(len(positions), device)
            if statistics is not None:
                scalars.global_scalars[STATISTICS] = statistics
            shared = _scalar_views(scalars.global_scalars.data, rule.global_scalars, old_shared)
            rows = scalars.param_scalars.data  # Its version counter then counts only users' writes.
            planned = []
            for row, position in enumerate(positions):
                param, group = params[position], group_of[position]
                entry = state.setdefault(param, {})
                if group in rates:
                    scalars.param_scalars[row, RATES] = rates[group]
                knows_largest_lr = rule.has_momentum(entry) and "largest_lr" in entry
                complete_buffers(rule, entry, param, groups[group])
                if group in largest_lrs and not knows_largest_lr:
                    entry["largest_lr"] = largest_lrs[group]
                entry.update(_scalar_views(rows[row], rule.param_scalars, entry) | shared)
                # A version counter of its own shows whether user code has set this parameter's d.
                entry["step_scale"] = entry["step_scale"].data
                replicas = self.ranks.replicas(param)
                planned.append(PlannedParam(position, row, group, replicas, param, state, rule))
            inputs = scalars.values.new_zeros(len(DeviceInputs._fields))
            inputs[:2].fill_(1)
            self.plans.append(Plan(device, scalars, tuple(planned), inputs, is_partial))

        scalar_keys = set(map(state_key, (*rule.param_scalars, *rule.global_scalars)))
        # The checksum moves only with the other scalars, and each key costs every step some time.
        keys = scalar_keys - {"checksum"}
        buffers = {rule.momentum_key, rule.second_key, "compensation", "block_scales"}
        if any(group.get("extrapolation") for group in groups):
            buffers.add("trend")
        else:
            keys -= set(map(state_key, EXTRAPOLATION_SCALARS))
        # A loop that replaces the `.data` of the state's scalars reaches one of these two.
        watched = [*buffers, "step", "step_scale"]
        self._keys = dict.fromkeys(keys, False) | dict.fromkeys(watched, True)
        # The snapshot compares ids, so these views and `params` are kept to reserve theirs.
        self._views = [state[p].get(key) for p in members.values() for key in scalar_keys]
        self._snapshot = snapshot(params, state, self._keys, not self.is_sharded)
        self._checksums = [(p, state[p]["checksum"]) for p in members.values()]
        self._offset_sweeps: list[OffsetSweep] | None = None

    def offset_sweeps(self) -> list[OffsetSweep]:
        """Return the sweeps of `eval()` and `train()`, if it has any. The cache must be current."""
        if any(self._state[p].get("checksum") is not view for p, view in self._checksums):
            return []
        if self._offset_sweeps is None:
            self._offset_sweeps = offset_sweeps(self.plans, self.backends)
        return self._offset_sweeps

    def rates(self) -> Rates:
        rows = {p.group: (plan.scalars, p.row) for plan in self.plans for p in plan.params}
        return {group: scalars.param_scalars[row, RATES] for group, (scalars, row) in rows.items()}

    def has_structure(self, groups: Groups, state: State) -> bool:
        return state is self._state and _structure(groups) == self._structure

    def is_current(self, groups: Groups, params: list[Tensor], state: State) -> bool:
        if not self.has_structure(groups, state):
            return False
        return snapshot(params, state, self._keys, not self.is_sharded) == self._snapshot

    @property
    def extension_can_check(self) -> bool:
        """Whether one call of the extension can check the only plan and also take a step on it."""
        is_alone = self.backends == ["native"] and not self.is_sharded
        return is_alone and isinstance(self._snapshot, bytes)

    def check_for_extension(self, params: list[Tensor]) -> tuple[object, ...]:
        """Return what the extension needs for the part of `is_current` after `has_structure`."""
        return Tensor, params, self._state, self._keys, self._snapshot


def _structure(groups: Groups) -> tuple[Any, ...]:
    """Return the options and group sizes that decide which buffers exist."""
    sizes = [(len(g["params"]), g.get("nesterov"), not g.get("extrapolation")) for g in groups]
    return groups[0]["backend"], groups[0]["kahan"], groups[0]["lookahead"], sizes


def _largest_lrs(entries: Iterable[tuple[int, ParamState]]) -> dict[int, Any]:
    """Return each group's largest lr so far, which a parameter takes over at its first step."""
    return {group: entry["largest_lr"] for group, entry in entries if "largest_lr" in entry}


def snapshot(params: list[Tensor], state: State, keys: dict[str, bool], is_plain: bool) -> object:
    """Return a value that stays equal while the parameters and their state under `keys` stay put.

    A value whose key maps to False need only stay the same object. The result keeps no tensor
    alive. The extension computes it faster if `is_plain` rules out subclasses.
    """
    module = extension.load().module
    can_ask = module and is_plain and isinstance(state, dict)
    if can_ask and (taken := module.snapshot(Tensor, params, state, keys)) is not None:
        return taken
    places: list[object] = list(map(id, params))
    for param, entry in state.items():
        if isinstance(param, Tensor) and (held := [key for key in entry if key in keys]):
            places += [_place(param), held, *((_place if keys[k] else id)(entry[k]) for k in held)]
    return places


def _place(value: Any) -> object:
    if not isinstance(value, Tensor) or value.is_sparse:
        return id(value)
    part = local(value)
    return id(value), part.data_ptr(), part.dtype, part.device, part.shape, part.stride()


def _scalar_views(values: Tensor, scalars: Iterable[Any], entry: ParamState) -> ParamState:
    """Return a view into `values` for each scalar, set to its value in `entry` if it has one."""
    views = {state_key(scalar): values[scalar] for scalar in scalars}
    for key, view in views.items():
        if (value := entry.get(key)) is not None:
            view.copy_(read_scalar(value, key, view.device))
    return views
