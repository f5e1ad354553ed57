"""Finds the DistributedDataParallel around an optimizer's parameters, which nothing tells it of."""

import gc
import weakref
from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

NO_TERM_FROM_BACKWARD = (
    "Under DistributedDataParallel, backward() cannot supply the Hessian term, even with "
    "create_graph=True: g is averaged over the ranks but H·d would not be. Use "
    "optimizer.correct(loss).backward(), or lookahead=True with a plain backward()."
)


class LiveDDPs:
    """Every live DistributedDataParallel, those inside the composable `replicate` too."""

    def __init__(self) -> None:
        # Each wrapper, and the ids of the parameters that have `explain_create_graph`'s hook.
        self._live: weakref.WeakKeyDictionary[DistributedDataParallel, set[int]]
        self._live = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._needs_search = True
        register_module_module_registration_hook(self._on_module_registration)

    def search_again(self) -> None:
        """The hook misses wrappers that are older than it, copied or unpickled.

        A search of the heap finds those, but is too slow to repeat at every step.
        """
        self._needs_search = True

    def watch(self, optimizer: Optimizer) -> None:
        """Have wrappers that are built later explain create_graph for its parameters."""
        self._optimizers.add(optimizer)

    def around(self, params: Iterable[Tensor]) -> list[DistributedDataParallel]:
        if self._needs_search:
            for candidate in gc.get_objects():
                if issubclass(type(candidate), DistributedDataParallel):
                    self._live.setdefault(candidate, set())
            self._needs_search = False
        ours = set(map(id, params))
        return [
            wrapper
            for wrapper in self._live
            # One whose constructor raised has no reducer.
            if hasattr(wrapper, "reducer") and not ours.isdisjoint(map(id, wrapper.parameters()))
        ]

    def explain_create_graph(
        self, wrapper: DistributedDataParallel, module: nn.Module, params: Iterable[Tensor]
    ) -> None:
        """DDP's buckets fail on gradients that have a graph, with an error that names no cause."""
        hooked, reference = self._live[wrapper], weakref.ref(wrapper)

        def explain(param: Tensor) -> None:
            has_graph = param.grad is not None and param.grad.requires_grad
            if has_graph and getattr(reference(), "require_backward_grad_sync", False):
                raise RuntimeError(NO_TERM_FROM_BACKWARD)

        wrapped = set(map(id, module.parameters())) - hooked
        for param in params:
            if id(param) in wrapped and param.requires_grad:
                hooked.add(id(param))
                weakref.finalize(wrapper, param.register_post_accumulate_grad_hook(explain).remove)

    def _on_module_registration(
        self, parent: nn.Module, name: str, child: nn.Module | None
    ) -> None:
        if isinstance(parent, DistributedDataParallel) and child is not None:
            self._live.setdefault(parent, set())
            groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
            self.explain_create_graph(parent, child, (p for g in groups for p in g["params"]))


live_ddps = LiveDDPs()
