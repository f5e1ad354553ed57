"""`HessianCorrected.state`: its optimizers' and its own, as the one mapping that torch expects."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sgdhess_fused.update.rule import ParamState

PREFIX = "corrected_"  # of the wrapper's own keys


def joined(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> ParamState:
    return {**theirs, **{PREFIX + key: value for key, value in ours.items()}}


def split(entry: Mapping[str, Any]) -> tuple[ParamState, ParamState]:
    theirs = {key: value for key, value in entry.items() if not _is_ours(key)}
    return theirs, {k.removeprefix(PREFIX): v for k, v in entry.items() if _is_ours(k)}


def _is_ours(key: object) -> bool:
    return isinstance(key, str) and key.startswith(PREFIX)


class JoinedEntry(MutableMapping[str, Any]):
    def __init__(self, theirs: ParamState, ours: ParamState) -> None:
        self._theirs, self._ours = theirs, ours

    def _place(self, key: str) -> tuple[ParamState, str]:
        return (self._ours, key.removeprefix(PREFIX)) if _is_ours(key) else (self._theirs, key)

    def __getitem__(self, key: str) -> Any:
        entry, key = self._place(key)
        return entry[key]

    def __setitem__(self, key: str, value: Any) -> None:
        entry, key = self._place(key)
        entry[key] = value

    def __delitem__(self, key: str) -> None:
        entry, key = self._place(key)
        del entry[key]

    def __iter__(self) -> Iterator[str]:
        return iter(joined(self._theirs, self._ours))

    def __len__(self) -> int:
        return len(self._theirs) + len(self._ours)

    def __repr__(self) -> str:
        return repr(dict(self))


class JoinedState(MutableMapping[Tensor, Any]):
    def __init__(self, optimizers: Sequence[Optimizer], ours: dict[Tensor, ParamState]) -> None:
        self._states, self._ours = [each.state for each in optimizers], ours
        self._state_of = {
            param: each.state
            for each in optimizers
            for group in each.param_groups
            for param in group["params"]
        }

    def _theirs(self, param: Tensor) -> dict[Tensor, ParamState]:
        """A parameter that was taken out of its group may still have state."""
        holders = (state for state in self._states if param in state)
        return self._state_of[param] if param in self._state_of else next(holders, self._states[-1])

    def __getitem__(self, param: Tensor) -> JoinedEntry:
        theirs = self._theirs(param).setdefault(param, {})
        return JoinedEntry(theirs, self._ours.setdefault(param, {}))

    def __setitem__(self, param: Tensor, entry: Mapping[str, Any]) -> None:
        self._theirs(param)[param], self._ours[param] = split(entry)

    def __delitem__(self, param: Tensor) -> None:
        if param not in self:
            raise KeyError(param)
        for state in (*self._states, self._ours):
            state.pop(param, None)

    def __contains__(self, param: object) -> bool:
        return any(param in state for state in (*self._states, self._ours))

    def __iter__(self) -> Iterator[Tensor]:
        keys = (key for state in (*self._states, self._ours) for key in state)
        return iter(dict.fromkeys(key for key in keys if isinstance(key, Tensor)))

    def __len__(self) -> int:
        return sum(1 for _ in self)
