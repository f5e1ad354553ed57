"""Takes a step: checks the plan of buffers, rebuilds it if needed, and runs the backends."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES, Ranks, local, local_operand
from sgdhess_fused.runtime import devices
from sgdhess_fused.torch_private.optim import MetadataGuard, profiler_range
from sgdhess_fused.update import atomic, backends, checks, cuda_graphs
from sgdhess_fused.update.atomic import Write
from sgdhess_fused.update.edits import StateWatch
from sgdhess_fused.update.offset_sweeps import OffsetSweep
from sgdhess_fused.update.plan import DeviceInputs, Operands, Plan, Step, Sweep
from sgdhess_fused.update.plan_cache import STATISTICS, Groups, PlanCache
from sgdhess_fused.update.rule import Rule, State, real_dtype
from sgdhess_fused.update.scalars import DeviceScalars, GlobalScalar
from sgdhess_fused.update.state import making_state


class _Runners(NamedTuple):
    """A backend's `Runner` for each plan, and what recognizes the steps that they can take."""

    runners: list[Any]
    plans: list[Plan]
    grads: MetadataGuard
    hvps: MetadataGuard
    watched: frozenset[int]
    written: list[Tensor]
    has_graph: bool

    def fit(self, step: Step) -> bool:
        is_alike = step.watched == self.watched and self.grads.matches(step.grads)
        return is_alike and self.hvps.matches(step.hvps)


class FusedUpdate:
    """The update of one optimizer. Each step calls `notice_edits` and then `run`."""

    def __init__(self, rule: Rule, skips: int = 0) -> None:
        self._rule = rule
        self._watch: StateWatch | None = None
        self.edits = 0  # how often user code has changed d or c by editing the state
        self._cache: PlanCache | None = None
        self._runners: dict[range | None, _Runners] = {}  # by `Step.part`
        self._stepped: list[Tensor] = []
        # The ids of tensors that do not require grad but are given one, as master weights are.
        self.trained_by_hand: set[int] = set()
        self._took_norm = self.clipped_gradient = False
        self.captured: list[object] = []  # keeps alive the memory that CUDA graphs point into
        self._statistics = torch.tensor([skips, 0, 1, 0], dtype=torch.float64) if skips else None

    def notice_edits(self, groups: Groups, params: list[Tensor], state: State) -> bool:
        """Handle edits to the state before d is used, and return whether the plans still fit."""
        cache, watch = self._cache, self._watch
        is_planned = cache is not None and cache.is_current(groups, params, state)
        if not (is_planned and watch is not None and watch.is_quiet()):
            if watch is not None and watch.apply_edits(params, state):
                self.edits += 1
            self._watch = StateWatch(self._rule, params, state)
        return is_planned

    def seems_unedited(self, groups: Groups, state: State) -> bool:
        """Run the cheap part of `notice_edits`. If this is true, `try_run` can run the rest."""
        cache, watch = self._cache, self._watch
        if cache is None or watch is None or not cache.extension_can_check:
            return False
        return watch.is_quiet() and cache.has_structure(groups, state) and not self.captured

    def has_seen(self, grads: Operands) -> bool:
        """Whether these gradients have no graph, and are like those that the runners serve."""
        built = self._runners.get(None)
        return built is not None and not built.has_graph and built.grads.matches(grads)

    def try_run(self, step: Step, params: list[Tensor], bookkeeping: Write) -> bool:
        """Do as `run` does, with one call of the extension, or return False and change nothing.

        `seems_unedited` and `has_seen` must both have returned True.
        """
        cache, built = self._cache, self._runners[None]
        if cache is None or built.runners[0].needs_copies or not built.hvps.matches(step.hvps):
            return False
        with profiler_range("update"):
            sweeps, inputs = step.sweeps(plan := built.plans[0]), step.inputs
            work = sweeps, _packed(inputs, plan.default_inputs), cache.check_for_extension(params)
            writes: list[Write] = [partial(self._end_step, cache, built, sweeps), bookkeeping]
            done: dict[int, bool] = {}
            try:
                built.runners[0].check_and_run(done, step, *work)
                if is_taken := True in done.values():
                    atomic.carry_out(writes)
            except BaseException:
                if True in done.values():
                    atomic.finish(writes)
                raise
        return is_taken

    def run(
        self, step: Step, groups: Groups, state: State, is_planned: bool, bookkeeping: Write
    ) -> None:
        """Either take the whole step and then call `bookkeeping`, or raise and change nothing.

        `is_planned` is what `notice_edits` has just returned.
        """
        before = dict(vars(self))
        undo: list[Write] = []
        writes = None
        try:
            with profiler_range("prepare"):
                cache = self._cache if is_planned else None
                if cache is None or cache.is_sharded or not self._runners_fit(step):
                    params = [param for group in groups for param in group["params"]]
                    checks.check_operands(params, step.grads, step.hvps, checks.namer(groups))
                    if not PLAIN_TYPES.issuperset(map(type, (*params, *step.grads, *step.hvps))):
                        step = _on_local_shards(step, params)
                    if cache is None or not self._runners_fit(step):
                        undo += [write for param in params for write in _restorers(state, param)]
                        cache = self._rebuild(cache, step, groups, state)
            with profiler_range("update"):
                writes = [*([] if cache is None else self._run_backends(step, cache)), bookkeeping]
                atomic.carry_out(writes)
        except BaseException:
            if writes is None:
                # Drop the runners too: they may be half set up, and hold copies of operands.
                before.update(_runners={})
                writes = [partial(vars(self).update, before), *undo]
            atomic.finish(writes)
            raise

    @making_state()
    def offset_sweeps(self, is_planned: bool) -> list[OffsetSweep]:
        """Return the sweeps for offsets.py, given what `notice_edits` has just returned."""
        return self._cache.offset_sweeps() if self._cache and is_planned else []

    def _runners_fit(self, step: Step) -> bool:
        return step.part in self._runners and self._runners[step.part].fit(step)

    def _rebuild(
        self, cache: PlanCache | None, step: Step, groups: Groups, state: State
    ) -> PlanCache | None:
        """Build runners for `step`, and new plans too unless `cache` covers all its gradients."""
        active = [i for i, grad in enumerate(step.grads) if grad is not None]
        if cache is None or not set(cache.stateless).isdisjoint(active):
            cuda_graphs.check_state_may_move(was_captured=bool(self.captured))
            rates = {} if self._cache is None else self._cache.rates()
            with making_state():
                cache = PlanCache(step, groups, state, self._statistics, rates)
            self._watch = StateWatch(step.rule, cache.params, state)
            self._cache, self._runners = cache if cache.plans else None, {}
            if not cache.plans:
                return None
        self._statistics = cache.plans[0].scalars.global_scalars[STATISTICS]
        plans = [_only(plan, step.part) for plan in cache.plans]
        used = [
            (name, plan) for name, plan in zip(cache.backends, plans, strict=True) if plan.params
        ]
        runners = [backends.module(name).Runner(plan, step) for name, plan in used]
        written = [cache.params[i] for i in active]
        concerned = range(len(cache.params)) if step.part is None else step.part
        by_hand = {id(param) for param in written if not param.requires_grad}
        self.trained_by_hand = self.trained_by_hand - {id(cache.params[i]) for i in concerned}
        self.trained_by_hand |= by_hand
        written += [shard for param in written if (shard := local(param)) is not param]
        has_graph = any(step.grads[i].requires_grad for i in active)  # type: ignore[union-attr]
        guards = MetadataGuard(step.grads), MetadataGuard(step.hvps)
        built = _Runners(
            runners, [plan for _, plan in used], *guards, step.watched, written, has_graph
        )
        self._runners = self._runners | {step.part: built}
        return cache

    def _run_backends(self, step: Step, cache: PlanCache) -> list[Write]:
        """Run all devices side by side up to their first write, and return the writes."""
        sweeps, built = step.sweeps(cache.plans[0]), self._runners[step.part]
        writes: list[Write] = []
        runs = [
            runner.run(step, sweeps, _packed(step.inputs, plan.default_inputs), writes)
            for runner, plan in zip(built.runners, built.plans, strict=True)
        ]
        for sums in zip(*runs, strict=True):
            if cache.plans[0].is_partial:
                _join_sums(sums, cache.ranks, step.inputs.found_inf)
        return [*writes, partial(self._end_step, cache, built, sweeps)]

    def _end_step(self, cache: PlanCache, built: _Runners, sweeps: list[Sweep]) -> None:
        if devices.is_capturing():
            entries = [dict(p.states[p.param]) for plan in cache.plans for p in plan.params]
            self.captured.append((cache, entries, built))
            # The graph only recorded these runners' setup, so an eager step needs new ones.
            self._runners = {}
        self._took_norm = sweeps[-1] in (Sweep.APPLY, Sweep.UPDATE)
        self.clipped_gradient = Sweep.GRADIENT in sweeps
        # Autograd does not see the kernels' writes, but a graph that saved the weights must notice.
        torch.autograd.graph.increment_version(built.written)
        self._stepped = built.written

    @property
    def skips(self) -> int:
        return 0 if self._statistics is None else int(self._statistics[0])

    def skips_on(self, device: torch.device) -> Tensor:
        """Return `skips` as a new tensor. After a step on `device`, this does not wait for it."""
        if self._statistics is None:
            return torch.zeros((), dtype=devices.scalar_dtype(device), device=device)
        return self._statistics[0].to(device, devices.scalar_dtype(device), copy=True)

    def copy_grad_norm(self, target: Tensor) -> None:
        """Write the ‖u‖ that the last step's clip measured, even if that step was skipped."""
        if self._cache is not None:
            target.copy_(self._cache.plans[0].scalars.gradient_sums[0]).sqrt_()

    def stats(self, group_count: int, device: torch.device, state: State) -> dict[str, Tensor]:
        scalars = DeviceScalars(0, device).global_scalars
        if self._statistics is not None:
            scalars[STATISTICS] = self._statistics
        rates = self._cache.rates() if self._cache else {}

        stats = {"momentum_norm": scalars[GlobalScalar.MOMENTUM_NORM]}
        if self._cache and not self._took_norm:  # The step did not need it, so compute it now.
            rule, key = self._rule, self._rule.momentum_key
            entries = list(filter(rule.has_momentum, (state.get(p, {}) for p in self._stepped)))
            momenta = [local(entry[key]) for entry in entries]
            if any(m.element_size() <= 2 for m in momenta):  # Their norms would have 16 bits.
                values = (local(rule.moment(entry, key)) for entry in entries)
                momenta = [torch.linalg.vector_norm(m, dtype=real_dtype(m.dtype)) for m in values]
            stats["momentum_norm"] = torch.nn.utils.get_total_norm(momenta).to(scalars)
            if self._cache.ranks.size > 1:  # An all-reduce here would hang if only one rank logs.
                del stats["momentum_norm"]
        stats["clip_factor"] = scalars[GlobalScalar.CLIP_FACTOR]
        stats["grad_norm"] = scalars[GlobalScalar.GRAD_NORM]
        for number in range(group_count):
            suffix = f"_{number}" if number else ""
            pair = rates[number].to(scalars, copy=True) if number in rates else scalars.new_zeros(2)
            stats[f"eta{suffix}"], stats[f"alpha{suffix}"] = pair
        return stats | {"skips": scalars[GlobalScalar.SKIPS]}


def _only(plan: Plan, part: range | None) -> Plan:
    if part is None:
        return plan
    return plan._replace(params=tuple(each for each in plan.params if each.position in part))


def _on_local_shards(step: Step, params: Sequence[Tensor]) -> Step:
    def shards(operands: Operands) -> Operands:
        pairs = zip(operands, params, strict=True)
        return [None if operand is None else local_operand(operand, p) for operand, p in pairs]

    # An overflow on one rank must skip the step on all, so `_join_sums` passes it on as a NaN.
    shares_overflow = step.inputs.found_inf is not None and Ranks(params).size > 1
    skips = step.skip_nonfinite or shares_overflow
    return step._replace(grads=shards(step.grads), hvps=shards(step.hvps), skip_nonfinite=skips)


def _restorers(state: State, param: Tensor) -> list[Write]:
    """Return the writes that put the parameter's state back as it is now."""
    if (entry := state.get(param)) is None:
        return [partial(state.pop, param, None)]
    return [entry.clear, partial(entry.update, dict(entry))]


def _packed(inputs: DeviceInputs, defaults: Tensor) -> Tensor:
    given = [(index, value) for index, value in enumerate(inputs) if value is not None]
    packed = defaults.clone() if given else defaults
    for index, value in given:
        if value.is_cpu:
            packed[index].fill_(value.item())  # A copy from the host would wait for the device.
        else:
            packed[index].copy_(value.reshape(()))
    return packed


def _join_sums(parts: Sequence[Tensor], ranks: Ranks, found_inf: Tensor | None) -> None:
    """Replace each device's sums with the totals over all devices and ranks."""
    with profiler_range("join_sums"):
        first, *others = parts
        for sums in others:
            first += sums.to(first)
        if ranks.size > 1 and found_inf is not None:
            first.masked_fill_(found_inf.to(first.device) != 0, math.nan)
        ranks.sum_(first)
        for sums in others:
            sums.copy_(first)
