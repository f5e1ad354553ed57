"""Runs the probes, and turns each failure into the narrowest refusal that is safe."""

import functools
import re
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist

from sgdhess_fused.hessian.derivatives import doubts
from sgdhess_fused.hessian.derivatives.doubts import Doubt
from sgdhess_fused.hessian.derivatives.entries import Fast, Stage
from sgdhess_fused.hessian.derivatives.graph import Graph
from sgdhess_fused.hessian.derivatives.registry import OTHER_FUNCTIONS, REGISTRY
from sgdhess_fused.hessian.probes import trial
from sgdhess_fused.hessian.probes.cases import BASICS, CASES, Case
from sgdhess_fused.torch_private import features
from sgdhess_fused.torch_private.features import Feature, Reach

TESTED_VERSIONS = ("2.11", "2.13", "2.14")
# The package's own rows. Those that users add later are theirs to check.
ROWS = frozenset(REGISTRY)
_FAST = {row for row in ROWS if any(isinstance(entry, Fast) for entry in REGISTRY[row])}
_ONLY_FAST = {row for row in ROWS if all(isinstance(entry, Fast) for entry in REGISTRY[row])}
_OURS = __name__.partition(".")[0]
_LOCK = threading.Lock()


class Verdict(NamedTuple):
    operator: str
    fault: str | None = None
    doubt: Doubt | None = None  # what is refused for it
    dropped: frozenset[str] = frozenset()  # or the fast formulas that are left unused


def is_tested() -> bool:
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", torch.__version__)
    return release is not None and release[1] in TESTED_VERSIONS


def check_guards() -> None:
    """Call before an exact term. It raises if none can be had; `registry.prepare` does the rest."""
    _adopt_verdicts(str(torch.__version__), ROWS.difference(REGISTRY))
    if doubts.refused:
        doubts.refuse(Graph([]), Stage.LOSS)


def run_probes() -> list[Verdict]:
    """A verdict on each guard. The refusals that are in force stay as they are."""
    with _LOCK, warnings.catch_warnings(), ThreadPoolExecutor(1) as fresh:
        warnings.simplefilter("ignore")
        refused, dropped = doubts.refused, doubts.dropped
        doubts.refused, doubts.dropped = [], set()
        try:
            # Grad mode, autocast, the default device, modes and tracing all belong to a thread.
            return fresh.submit(_verdicts).result()
        finally:
            fresh.shutdown()
            doubts.refused, doubts.dropped = refused, dropped


@functools.lru_cache(maxsize=1)
def _adopt_verdicts(version: str, lost_rows: frozenset[str]) -> None:
    verdicts = [] if is_tested() and not lost_rows else run_probes()
    doubts.refused = [verdict.doubt for verdict in verdicts if verdict.doubt]
    doubts.dropped = {name for verdict in verdicts for name in verdict.dropped}
    if slow := [f"{v.operator} ({v.fault})" for v in verdicts if v.dropped]:
        warnings.warn(
            f"On torch {version}, the fast second derivative failed its check for "
            f"{', '.join(slow)}. torch's own is used in its place, which is slower.",
            RuntimeWarning,
            stacklevel=3,
        )


def _verdicts() -> list[Verdict]:
    prints = {case: trial.footprint(case) for case in (*CASES, BASICS)}
    # The basics come last, by when any fast formula that would spoil them has been dropped.
    outcomes = {case: _outcome(case, prints[case]) for case in prints}
    vouched = {name for case in prints if not outcomes[case][1] for name in prints[case].every}
    verdicts = []
    for case, (verdict, stages) in outcomes.items():
        if stages:
            concerns = _concerns(case, prints[case], vouched)
            verdict = verdict._replace(doubt=Doubt(_message(verdict), concerns, stages))
        verdicts.append(verdict)
    probed = {row for case in prints for row in case.rows}
    probed.update(row for feature in features.FEATURES for row in feature.rows)
    unprobed = [Feature(row, Reach.ANY, {row: ()}) for row in sorted(ROWS - probed)]
    return verdicts + [_inspected(feature, vouched) for feature in features.FEATURES + unprobed]


def _outcome(case: Case, footprint: trial.Footprint) -> tuple[Verdict, Stage]:
    """The verdict so far, and the stages at which the case's nodes must be refused."""
    may_refuse = case is not BASICS and not _is_only_fast(case)
    verdict = Verdict(case.operator)
    fault = trial.fault(case, trial.by_correct, may_refuse=may_refuse)
    if fault and (fast := frozenset(footprint.own & _FAST)):
        doubts.dropped |= fast
        verdict = Verdict(case.operator, fault, dropped=fast)
        fault = trial.fault(case, trial.by_correct, may_refuse=may_refuse)
    # A row may guard more than its case shows, so it has to be reached as well.
    is_reached = OTHER_FUNCTIONS in case.rows or not footprint.every.isdisjoint(case.rows)
    if not (fault or _is_only_fast(case) or (is_reached and REGISTRY.keys() >= set(case.rows))):
        fault = f"its node is not {' or '.join(case.rows)}"
    if fault:
        return Verdict(case.operator, fault), Stage.BEFORE_PRODUCT
    if fault := trial.fault(case, trial.by_drop_in, may_refuse=may_refuse):
        return verdict._replace(fault=f"after create_graph=True, {fault}"), Stage.DROP_IN
    return verdict, Stage(0)


def _is_only_fast(case: Case) -> bool:
    """If so, torch's own second derivative is right, and a rename costs only time."""
    return _ONLY_FAST.issuperset(case.rows)


def _concerns(case: Case, footprint: trial.Footprint, vouched: set[str]) -> Callable[[Graph], bool]:
    if case is BASICS:
        return lambda graph: True
    if not footprint.own:  # the case could not be built, so its node may have any name
        return _holding_unvouched(Reach.ANY, vouched)
    names = footprint.own | (footprint.gradient - vouched)
    if OTHER_FUNCTIONS in case.rows:  # each has a name of its own
        return lambda graph: any(
            name in names or features.function_package(nodes[0]) not in (None, _OURS)
            for name, nodes in graph.by_type.items()
        )
    return lambda graph: not names.isdisjoint(graph.by_type)


def _inspected(feature: Feature, vouched: set[str]) -> Verdict:
    lost = [row for row in feature.rows if row not in REGISTRY]
    missing = lost or feature.missing()
    if not missing:
        return Verdict(feature.operator)
    verdict = Verdict(feature.operator, f"{', '.join(missing)} not found")
    if feature.rows and _ONLY_FAST.issuperset(feature.rows):
        return verdict._replace(dropped=frozenset(feature.rows))
    concerns = _holding_unvouched(feature.reach, vouched)
    return verdict._replace(doubt=Doubt(_message(verdict, may_hold=True), concerns))


def _holding_unvouched(reach: Reach, vouched: set[str]) -> Callable[[Graph], bool]:
    """For a node whose present name cannot be learnt: the graphs that could hold it."""

    def concerns(graph: Graph) -> bool:
        if reach is Reach.PROCESS_GROUP:
            return dist.is_available() and dist.is_initialized()
        if reach is Reach.GPU and all(t.is_cpu for t in (*graph.outputs, *graph.leaves)):
            return False
        others = (nodes[0] for name, nodes in graph.by_type.items() if name not in vouched)
        packages = set(map(features.function_package, others)) - {_OURS}
        return "torch" in packages if reach is Reach.FUNCTION else bool(packages)

    return concerns


def _message(verdict: Verdict, may_hold: bool = False) -> str:
    return (
        f"On torch {torch.__version__}, sgdhess_fused's check of {verdict.operator} failed "
        f"({verdict.fault}), so it cannot vouch for the Hessian term of a loss that "
        f"{'may use' if may_hold else 'uses'} it. Use a tested version of torch "
        f"({', '.join(TESTED_VERSIONS)}), or `lookahead=True`, which needs no second derivative."
    )
