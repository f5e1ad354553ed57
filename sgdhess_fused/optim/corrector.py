"""The calls of `correct()` since the last step: what each adds to `.grad`, and which arrived."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.torch_private.autograd import version
from sgdhess_fused.torch_private.optim import profiled
from sgdhess_fused.update.cuda_graphs import is_capturing
from sgdhess_fused.update.displacement import displacements
from sgdhess_fused.update.plan import LEAST_TAKE, Group, Rule
from sgdhess_fused.update.state import SCHEMAS, Entry

Key = tuple[Any, ...]


def fold_key(rule: Rule, group: Group) -> Key:
    """The options that a group's c depends on."""
    if rule is not Rule.ADAPTIVE:
        return (group.correction * group.keep / max(group.take, LEAST_TAKE),)
    lr = (id(group.lr), version(group.lr)) if isinstance(group.lr, Tensor) else group.lr
    return group.correction, lr, group.K, group.w


@dataclass
class Corrections:
    outstanding: set[int] = field(default_factory=set)  # returned, but not yet backpropagated
    keys: list[list[Key]] = field(default_factory=list)  # one for each call that arrived
    squared_norms: list[Tensor] = field(default_factory=list)
    issued: int = 0
    steps: int = 0
    # Parameters known to be past their first step, and to share one η. Learning that waits for the
    # device, so it is remembered for as long as it must stay true.
    alike: dict[int, Tensor] = field(default_factory=dict)

    def forget_arrivals(self) -> None:
        self.keys, self.squared_norms = [], []

    def forget(self) -> None:
        self.outstanding.clear()
        self.forget_arrivals()

    def end_step(self, rule: Rule, groups: Sequence[Group]) -> None:
        self.forget()
        self.steps += 1
        if self.alike and rule is Rule.ADAPTIVE and len({fold_key(rule, g) for g in groups}) > 1:
            self.alike.clear()


class Term:
    """One call of `correct()`: the `Term` of `hessian.correction`."""

    def __init__(
        self,
        corrections: Corrections,
        rule: Rule,
        groups: list[Group],
        members: Sequence[Sequence[Tensor]],
        state: Mapping[Tensor, Entry],
        weight: float,
    ) -> None:
        self.owner: object = corrections
        self.corrections = corrections
        self.rule, self.groups, self.state, self.weight = rule, groups, state, weight
        self.params = [param for params in members for param in params]
        self.group_of = {id(p): number for number, params in enumerate(members) for p in params}
        self.keys = [fold_key(rule, group) for group in groups]
        self.wants_product = weight > 0 and any(g.correction and g.keep for g in groups)
        self.wants_squared_norm = rule is Rule.ADAPTIVE
        self.step = corrections.steps
        self.number = corrections.issued = corrections.issued + 1

    def directions(self, params: Sequence[Tensor], factor: Tensor) -> list[Tensor | None]:
        with profiled("directions"):
            return displacements(SCHEMAS[self.rule], self.state, params, factor)

    def ratios(self, params: Sequence[Tensor]) -> list[Tensor | float]:
        ratios: list[Tensor | float] = []
        for param in params:
            entry = self._entry(param)
            if self.rule is Rule.ADAM:
                ratios.append(self._ratio(param))
            elif "step" not in entry:
                ratios.append(0.0)  # a first step sets m = g
            elif isinstance(ratio := self._ratio(param), Tensor) or ratio:
                # A step that the device skipped leaves the next one to be the first.
                ratios.append(entry["step"].clamp(max=1) * ratio)
            else:
                ratios.append(0.0)
        return ratios

    def common_ratio(self, params: Sequence[Tensor]) -> Tensor | float | None:
        if len({self.keys[self.group_of[id(p)]] for p in params}) > 1:
            return None
        if self.rule is Rule.ADAM:
            return self._ratio(params[0])
        entries = [self._entry(p) for p in params]
        if not any("step" in entry for entry in entries):
            return 0.0
        return self._ratio(params[0]) if self._are_alike(params, entries) else None

    def _entry(self, param: Tensor) -> Entry:
        """Without a momentum the next step is a first one, whatever else the entry holds."""
        entry = self.state.get(param, {})
        return entry if SCHEMAS[self.rule].momentum in entry else {}

    def _are_alike(self, params: Sequence[Tensor], entries: Sequence[Entry]) -> bool:
        # A state that was reset or replaced has another `step` tensor.
        known = self.corrections.alike
        if all(
            id(p) in known and known[id(p)] is e.get("step")
            for p, e in zip(params, entries, strict=True)
        ):
            return True
        if not all("step" in entry for entry in entries) or is_capturing():
            return False
        everyone = {id(p): e for p in self.params if "step" in (e := self._entry(p))}
        scalars = [
            torch.stack([e["step"], e.get("eta", e["step"] * 0)]).to(params[0].device)
            for e in everyone.values()
        ]
        read = dict(zip(everyone, torch.stack(scalars).tolist(), strict=True))
        eta = read[id(params[0])][1]
        known.clear()
        known.update(
            {k: e["step"] for k, e in everyone.items() if read[k][0] > 0 and read[k][1] == eta}
        )
        return all(id(p) in known for p in params)

    def _ratio(self, param: Tensor) -> Tensor | float:
        number = self.group_of[id(param)]
        if self.rule is not Rule.ADAPTIVE:
            return self.weight * self.keys[number][0]
        group, entry = self.groups[number], self.state[param]
        alpha = group.adaptive_rates(entry["eta"], entry["past_squared_norms"])[1]
        return self.weight * group.correction * (1 - alpha) / alpha.clamp(min=LEAST_TAKE)

    def begin_backward(self) -> None:
        if self.step != self.corrections.steps:
            raise RuntimeError(
                "This corrected loss is from before the last step() or load_state_dict(), so its "
                "Hessian term is stale. Call backward() before step()."
            )

    def record(self, squared_norm: Tensor | None) -> None:
        self.corrections.outstanding.discard(self.number)
        self.corrections.keys.append(self.keys)
        if squared_norm is not None:
            self.corrections.squared_norms.append(squared_norm)
