"""Keeps ranks from waiting for a collective that another rank will never issue."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sgdhess_fused.distributed.dtensor import Ranks


def use_one_autograd_thread() -> None:
    """From now on, run this thread's backward passes on it, newest node first.

    autograd numbers its nodes by thread, and a GPU's run on a thread of their own. So the order of
    a second backward pass, and of its collectives, would depend on how many nodes each thread had
    made, which differs between ranks. A rank has one device, so the other thread gains it nothing.
    """
    torch.autograd.set_multithreading_enabled(False)


class Agreement:
    """Inside `together`, call `check` before each collective. A rank that raises answers one."""

    def __init__(self, meshes: Sequence[Any]) -> None:
        self._ranks, self._device_type = Ranks(meshes=meshes), meshes[0].device_type
        self._is_open = False

    @contextlib.contextmanager
    def together(self, plan: object, remedy: str) -> Iterator[None]:
        """Run the block if all ranks have one `plan`. If it raises on one, it raises on all."""
        self._is_open, self._remedy = True, remedy
        try:
            self.check(plan)
            yield
            self.check("end")
        except Exception:
            if self._is_open:
                self._exchange(0, has_failed=True, flag=False)
            raise
        finally:
            self._is_open = False

    def check(self, next_step: object, flag: bool = False) -> bool:
        """Raise on all ranks unless their `next_step` reads alike. Returns whether any flags."""
        if not self._is_open:
            return flag
        checksum = zlib.crc32(repr(next_step).encode())
        self._is_open = False  # whatever is raised here, the others know
        differ, has_failed, flag = self._exchange(checksum, has_failed=False, flag=flag)
        if has_failed:
            raise RuntimeError(
                "Another rank could not take the Hessian term, so this one has stopped too. That "
                "rank's error names the cause. Mend it there, or use lookahead=True."
            )
        if differ:
            raise RuntimeError(f"The ranks disagree about this Hessian term. {self._remedy}")
        self._is_open = True
        return flag

    def on_any_rank(self, next_step: object, flags: Sequence[bool]) -> list[bool]:
        """As `check`, for as many flags as `next_step` implies."""
        self.check(next_step)
        return list(map(bool, self._largest(flags) if self._is_open and flags else flags))

    def _exchange(self, checksum: int, *, has_failed: bool, flag: bool) -> tuple[bool, bool, bool]:
        found = self._largest([checksum, -checksum, has_failed, flag])
        return found[0] != -found[1], bool(found[2]), bool(found[3])

    def _largest(self, numbers: Sequence[int]) -> Sequence[int]:
        if self._ranks.size == 1:
            return numbers
        module = torch.get_device_module(self._device_type)
        with module.stream(module.Stream()):  # so that the host waits for no arithmetic
            values = torch.tensor(numbers, dtype=torch.int64, device=self._device_type)
            self._ranks.max_(values)
            return values.tolist()
