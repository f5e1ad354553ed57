"""The byte counts of the update benchmark, from which the GPU command derives its bounds."""

import contenders
import pytest
import torch
from contenders import CASES
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LENGTH = 1000
pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def operands(dtype):
    x, g, h = torch.randn(3, LENGTH, dtype=dtype).unbind()
    param = x.clone().requires_grad_()
    param.grad = g
    return [param], [h]


def size(*tensors):
    """Bytes an element, scalars aside."""
    buffers = [t for t in tree_leaves(tensors) if torch.is_tensor(t) and t.numel() == LENGTH]
    return sum(buffer.element_size() for buffer in buffers)


class Traffic(TorchDispatchMode):
    moved = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.moved += size(args, args[0] if operator._schema.is_mutable else result)
        return result


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.mode == "given"])
def test_foreach_moves_what_it_claims(name, dtype):
    update = contenders.foreach(CASES[name], *operands(dtype), compiled=False)
    with Traffic() as traffic:
        update.run()
    assert traffic.moved == update.bytes_per_element


@pytest.mark.parametrize("name", ["plain", "adaptive", "corrected", "lookahead", "adam"])
def test_one_sweep_reads_its_operands_and_rewrites_weights_and_state(name, dtype):
    params, hvps = operands(dtype)
    update = contenders.ours(CASES[name], "auto", params, hvps)
    update.before()
    update.run()
    read = size(params[0].grad, hvps if CASES[name].mode == "given" else ())
    assert update.bytes_per_element == read + 2 * size(params, update.state())


@pytest.mark.parametrize("name", ["clipped-adam", "lean-adam", "int8-adam"])
def test_a_clip_reads_the_gradient_once_more(name, dtype):
    params, hvps = operands(dtype)
    update = contenders.ours(CASES[name], "auto", params, hvps)
    update.run()
    assert update.bytes_per_element == 2 * size(params[0].grad, params, update.state())


def test_torchs_fused_optimizers_take_one_sweep(dtype):
    params, _ = operands(dtype)
    for update in (contenders.torchs(name, params) for name in ("fused-sgd", "fused-adamw")):
        update.run()
        assert update.bytes_per_element == size(params[0].grad) + 2 * size(params, update.state())
