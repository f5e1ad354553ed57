"""`twice_differentiable()` changes kernels only where it must, and only for the call."""

import pytest
import torch
from hvp_oracles import by_math_attention, curved, distance, drop_in, leaves
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils._python_dispatch import TorchDispatchMode

from sgdhess_fused.hessian.context import is_active, twice_differentiable


def flags():
    return torch.backends.cuda.flash_sdp_enabled(), torch.backends.cudnn.enabled


class FlagsSeen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(flags())
        return func(*args, **(kwargs or {}))


X = torch.ones(1, 2, 3, 4)
ATTENTION = nn.MultiheadAttention(4, 2, dropout=0.1)
NEITHER, NO_FUSED_ATTENTION, NO_CUDNN = set(), {(False, True)}, {(True, False)}


@pytest.mark.parametrize(
    ("call", "changed"),
    [
        (lambda: attend(X, X, X), NEITHER),
        (lambda: attend(X, X, X, dropout_p=0.1), NO_FUSED_ATTENTION),
        (lambda: attend(X, X, X, None, 0.1), NO_FUSED_ATTENTION),
        (lambda: ATTENTION.train()(X[0], X[0], X[0], need_weights=False), NO_FUSED_ATTENTION),
        (lambda: ATTENTION.eval()(X[0], X[0], X[0], need_weights=False), NEITHER),
        (lambda: nn.LSTM(4, 4)(X[0]), NO_CUDNN),
        (lambda: nn.GRU(4, 4)(X[0]), NO_CUDNN),
        (lambda: nn.RNN(4, 4)(X[0]), NO_CUDNN),
        (lambda: nn.RNN(4, 4, nonlinearity="relu")(X[0]), NO_CUDNN),
        (lambda: nn.Conv2d(2, 2, 1)(X), NEITHER),
    ],
)
def test_kernels_ruled_out(call, changed):
    with twice_differentiable(), FlagsSeen() as watch:
        call()
    assert watch.seen - {(True, True)} == changed
    assert flags() == (True, True)


def test_an_error_leaves_nothing_behind():
    with pytest.raises(RuntimeError, match="size"), twice_differentiable():
        attend(X, X.mT, X, dropout_p=0.1)
    assert flags() == (True, True)
    assert not is_active()


def test_nested_and_around_the_backward():
    params = leaves(*[(1, 2, 5, 4)] * 3)

    def loss():
        return curved(attend(attend(*params), *params[1:]))

    want = by_math_attention(loss, params)
    with twice_differentiable():
        assert distance(drop_in(twice_differentiable()(loss), params), want) < 1e-12
        assert distance(drop_in(loss, params), want) < 1e-12
    assert not is_active()
