"""Spares a step the checks of options that are the same as at the step before."""

from collections.abc import Callable
from typing import Any

from sgdhess_fused.optim import options
from sgdhess_fused.optim.checkpoint_format import Group
from sgdhess_fused.update.rule import GroupOptions

# What may differ from one step to the next. The learning rate is read at every step.
_LEFT_OUT = dict.fromkeys(("params", "param_names", "lr"))
_IMMUTABLE = frozenset({type(None), bool, int, float, str})


class GroupReader:
    def __init__(self) -> None:
        self._last: tuple[list[Group], list[GroupOptions]] | None = None

    def read(
        self, groups: list[Group], check: Callable[[list[Group]], list[GroupOptions]]
    ) -> list[GroupOptions]:
        """Return `check(groups)`, which must depend on nothing but the groups' options."""
        seen = [{**group, **_LEFT_OUT} for group in groups]
        if self._last is not None and _are_equal(seen, self._last[0]):
            pairs = zip(groups, self._last[1], strict=True)
            return [GroupOptions(options.learning_rate(group), *old[1:]) for group, old in pairs]
        read = check(groups)
        # A list or a tensor could change without ceasing to equal itself.
        is_fixed = all(_is_immutable(value) for group in seen for value in group.values())
        self._last = (seen, read) if is_fixed else None
        return read


def _is_immutable(value: Any) -> bool:
    return _IMMUTABLE.issuperset(map(type, value if type(value) is tuple else [value]))


def _are_equal(groups: list[Group], others: list[Group]) -> bool:
    try:
        return groups == others
    except (RuntimeError, ValueError):  # An option has become a tensor or an array.
        return False
