"""Catches a mixin that is listed after its library's class, where none of its methods run."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from sgdhess_fused.integrations.micro_batches import looks_ahead, unwrapped


def guard_order(
    cls: type, mixin: type, method: str, optimizers_of: Callable[[Any], Iterable[Any]]
) -> None:
    """Have `method`, which the library calls for each batch, raise if `mixin` comes too late.

    It waits until then because look-ahead trains as it should without the mixin.
    """

    def is_too_late(kind: type) -> bool:
        later = kind.__mro__[kind.__mro__.index(mixin) + 1 :]
        return not any(method in vars(base) for base in later)

    if not (hasattr(cls, method) and is_too_late(cls)):
        return
    original = getattr(cls, method)
    if original is vars(mixin).get(method):  # a mixin built on ours, with no library class yet
        return

    @functools.wraps(original)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_too_late(type(self)) and not all(map(_needs_no_mixin, optimizers_of(self))):
            raise RuntimeError(
                f"{type(self).__name__} needs the Hessian term from {mixin.__name__}, which has no "
                "effect because it is listed after the library's class. List it first: "
                f"class {cls.__name__}({mixin.__name__}, ...)."
            )
        return original(self, *args, **kwargs)

    setattr(cls, method, guarded)


def _needs_no_mixin(optimizer: Any) -> bool:
    try:
        return looks_ahead(unwrapped(optimizer))
    except TypeError:
        return False
