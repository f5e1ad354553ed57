"""Counts the collectives that a rank issues."""

import collections

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

KINDS = ("gather", "scatter", "reduce")  # in an operator's name, the first that is found


class Collectives(TorchDispatchMode):
    """By kind, their `counts` and the `bytes` of their whole tensors.

    It counts above gloo, which makes a reduce-scatter out of an all-reduce.
    """

    def __init__(self):
        super().__init__()
        self.counts, self.bytes = collections.Counter(), collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        if "c10d" in operator.namespace and not name.startswith(("wait", "_wrap")):
            kind = next((kind for kind in KINDS if kind in name), name)
            tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
            self.counts[kind] += 1
            self.bytes[kind] += max((tensor.nbytes for tensor in tensors), default=0)
        return result
