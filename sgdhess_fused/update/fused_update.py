"""Runs a step on every device that has parameters, and joins their sums."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES, local, local_operand
from sgdhess_fused.torch_private.optim import Likeness, profiled
from sgdhess_fused.update import backends, checks
from sgdhess_fused.update import cuda_graphs as capture
from sgdhess_fused.update.plan import Operands, Runner, Signal, Step
from sgdhess_fused.update.plan_cache import STATISTICS, Groups, Store
from sgdhess_fused.update.scalars import Ledger, Total, scalar_dtype
from sgdhess_fused.update.state import Entry, Schema, making_state

Signals = Mapping[Signal, Tensor]


class Engine:
    def __init__(self, schema: Schema, skips: int = 0) -> None:
        self._schema = schema
        self._store: Store | None = None
        self._runners: list[Runner] = []
        self._operands: tuple[Likeness, Likeness] | None = None  # those the runners were built for
        self._written: list[Tensor] = []
        self._quiet_signals: list[Tensor] = []
        self._took_norm = False
        self.captured: list[object] = []  # owners of the memory that CUDA graphs point into
        self._statistics = torch.tensor([skips, 0.0, 1.0], dtype=torch.float64) if skips else None

    @property
    def skips(self) -> int:
        return 0 if self._statistics is None else int(self._statistics[0])

    def run(
        self,
        step: Step,
        signals: Signals,
        groups: Groups,
        params: list[Tensor],
        state: dict[Tensor, Entry],
    ) -> None:
        with profiled("prepare"):
            store = self._prepare(step, signals, groups, params, state)
        if store is None:
            return
        runs = [
            runner.run(step, _with_signals(quiet, signals))
            for runner, quiet in zip(self._runners, self._quiet_signals, strict=True)
        ]
        with profiled("update"):
            for run in runs:
                next(run)
            if step.spread and step.needs_sums:
                with profiled("join_sums"):
                    _join_sums(store, signals)
            for run in runs:
                next(run, None)
        if capture.is_capturing():
            self.captured.append((store, self._runners, self._quiet_signals))
            # What these runners set up was only recorded, not done; an eager step needs its own.
            self._operands = None
        self._took_norm = step.needs_sums
        # Kernels write behind autograd's back; a graph that saved the old weights must notice.
        torch.autograd.graph.increment_version(self._written)

    def _prepare(
        self,
        step: Step,
        signals: Signals,
        groups: Groups,
        params: list[Tensor],
        state: dict[Tensor, Entry],
    ) -> Store | None:
        """Check the step, and bring the store and the runners up to date with it."""
        grads, hvps = step.grads, step.hvps
        plain = PLAIN_TYPES.issuperset(map(type, (*params, *grads, *hvps)))
        if not plain:
            checks.check_operands(params, grads, hvps, checks.namer(groups))
            step.grads, step.hvps = _local_operands(grads, params), _local_operands(hvps, params)
        store = self._store
        current = store is not None and store.is_current(groups, params, state)
        if store is not None and current and self._operands is not None:
            like_grads, like_hvps = self._operands
            if like_grads.matches(step.grads) and like_hvps.matches(step.hvps):
                _note_spread(step, signals, store)
                return store

        if plain:
            checks.check_operands(params, grads, hvps, checks.namer(groups))
        self._operands = None
        active = [i for i, grad in enumerate(grads) if grad is not None]
        if store is None or not current or not set(store.stateless).isdisjoint(active):
            self._check_state_may_move()
            rates = {} if store is None else store.rates()
            store, self._store, self._runners = None, None, []  # frees state that was cleared
            with making_state():
                store = Store(self._schema, groups, state, active, self._statistics, rates)
                self._quiet_signals = [_quiet_signals(plan.device) for plan in store.plans]
            self._store = store
        if not store.plans:
            self._store = None
            return None
        self._statistics = store.plans[0].ledger.totals[STATISTICS]
        _note_spread(
            step, signals, store
        )  # a runner may compile for the sweeps that follow from it
        self._runners = [
            backends.module(name).Runner(plan, step)
            for name, plan in zip(store.backends, store.plans, strict=True)
        ]
        self._written = [params[i] for i in active]
        if not plain:
            self._written += [local(param) for param in self._written]
        self._operands = Likeness(step.grads), Likeness(step.hvps)
        return store

    def _check_state_may_move(self) -> None:
        if capture.is_capturing():
            raise RuntimeError(
                "This step has state to set up, and a CUDA graph would redo that at each replay. "
                "Take a step outside the capture first, also after load_state_dict()."
            )
        if self.captured:
            raise RuntimeError(
                "The parameters or their state changed, and a captured CUDA graph still points at "
                f"the old ones. {capture.RELEASE}"
            )

    def stats(self, group_count: int, device: torch.device) -> dict[str, Tensor]:
        totals = Ledger(0, device).totals
        if self._statistics is not None:
            totals[STATISTICS] = self._statistics
        plans = self._store.plans if self._store else []
        rates = self._store.rates() if self._store else {}

        stats = {"momentum_norm": totals[Total.MOMENTUM_NORM]}
        if self._store and not self._took_norm:
            # Only those who ask should pay for a sum that the step did not need.
            stepped = set(map(id, self._written))
            momenta = [s.momentum for plan in plans for s in plan.slots if id(s.param) in stepped]
            stats["momentum_norm"] = torch.nn.utils.get_total_norm(momenta).to(totals)
            if self._store.ranks.size > 1:  # an all-reduce here would hang if one rank logs
                del stats["momentum_norm"]
        stats["clip_factor"] = totals[Total.CLIP_FACTOR]
        for number in range(group_count):
            suffix = f"_{number}" if number else ""
            pair = rates[number].to(totals, copy=True) if number in rates else totals.new_zeros(2)
            stats[f"eta{suffix}"], stats[f"alpha{suffix}"] = pair
        return stats | {"skips": totals[Total.SKIPS]}


def _note_spread(step: Step, signals: Signals, store: Store) -> None:
    step.spread = len(store.plans) > 1 or store.ranks.size > 1
    if store.ranks.size > 1 and Signal.FOUND_INF in signals:
        step.skip_nonfinite = True  # so that one rank's overflow stops them all


def _local_operands(operands: Operands, params: Sequence[Tensor]) -> Operands:
    return [t if t is None else local_operand(t, p) for t, p in zip(operands, params, strict=True)]


def _quiet_signals(device: torch.device) -> Tensor:
    signals = torch.zeros(len(Signal), dtype=scalar_dtype(device), device=device)
    signals[: Signal.HVP_SCALE + 1].fill_(1)
    return signals


def _with_signals(quiet: Tensor, given: Signals) -> Tensor:
    if not given:
        return quiet
    signals = quiet.clone()
    for signal, value in given.items():
        if value.is_cpu:
            signals[signal].fill_(value.item())  # a copy to the device would wait for it
        else:
            signals[signal].copy_(value.reshape(()))
    return signals


def _join_sums(store: Store, signals: Signals) -> None:
    first, *others = (plan.ledger.sums for plan in store.plans)
    for sums in others:
        first += sums.to(first)
    if store.ranks.size > 1 and Signal.FOUND_INF in signals:
        first.masked_fill_(signals[Signal.FOUND_INF].to(first.device) != 0, math.nan)
    store.ranks.sum_(first)
    for sums in others:
        sums.copy_(first)
