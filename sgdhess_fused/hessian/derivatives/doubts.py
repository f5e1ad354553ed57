"""What the probes could not vouch for in this torch. On a tested version, there is nothing."""

from collections.abc import Callable
from typing import NamedTuple

from sgdhess_fused.hessian.derivatives.entries import Stage
from sgdhess_fused.hessian.derivatives.graph import Graph


class Doubt(NamedTuple):
    message: str
    concerns: Callable[[Graph], bool]
    stages: Stage = Stage.BEFORE_PRODUCT


refused: list[Doubt] = []
# The types of node whose fast formula is left unused.
dropped: set[str] = set()


def refuse(graph: Graph, stage: Stage) -> None:
    for doubt in refused:
        if stage in doubt.stages and doubt.concerns(graph):
            raise RuntimeError(doubt.message)
