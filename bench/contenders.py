"""The updates that bench/test_update.py times: ours, other libraries', and ours in `_foreach`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from peers import Peer, tensors_in
from torch import Tensor

from sgdhess_fused import AdamHess, AdaptiveSGDHess, NormalizedSGDHess, SGDHess
from sgdhess_fused.update.backends import UNFUSED

LR, MOMENTUM, MAX_NORM, K = 1e-3, 0.9, 1e-2, 5.0  # A clip this tight acts on every step.


@dataclass(frozen=True)
class Case:
    optimizer: type
    options: dict[str, Any] = field(default_factory=dict)
    mode: str = "given"
    # The buffers of each pass over memory, with commas between the passes. Small letters are read
    # and capitals written: g is the gradient, h the Hessian-vector product, m and v the moments,
    # t the trend, w the weights, and x the weights together with their Kahan compensation.
    sweeps: str = "xgh m XM"
    baseline: str = "fused-sgd"


CLIPPED_ADAM = {"lookahead": True, "max_grad_norm": 1.0}
PUSHED = {"extrapolation": 0.6, "extrapolation_start": 0}
LEAN = {"state_dtype": torch.bfloat16, "kahan": False}
INT8 = {"state_dtype": torch.int8, "kahan": False}


CASES = {
    "plain": Case(SGDHess),
    "clipped": Case(SGDHess, {"max_norm": MAX_NORM}, sweeps="ghm M, xm XM"),
    "clip-idle": Case(SGDHess, {"max_norm": 1e9}, sweeps="ghm M, xm X"),
    "clipped-decay": Case(
        SGDHess, {"max_norm": MAX_NORM, "weight_decay": 0.01}, sweeps="wghm M, xm XM"
    ),
    "normalized": Case(NormalizedSGDHess, sweeps="ghm M, xm X"),
    "adaptive": Case(AdaptiveSGDHess, {"K": K}),
    "adaptive-clipped": Case(
        AdaptiveSGDHess, {"K": K, "max_norm": MAX_NORM}, sweeps="ghm M, xm XM"
    ),
    "adaptive-clip-idle": Case(AdaptiveSGDHess, {"K": K, "max_norm": 1e9}, sweeps="ghm M, xm X"),
    "corrected": Case(SGDHess, mode="correct", sweeps="xgm XM"),
    "lookahead": Case(SGDHess, {"lookahead": True}, mode="none", sweeps="xgm XM"),
    "round-trip": Case(SGDHess, {"lookahead": True}, "round-trip", "w, xm X, xm X"),
    "adam-round-trip": Case(
        AdamHess, {"lookahead": True}, "round-trip", "w, xmv X, xmv X", "fused-adamw"
    ),
    "adam": Case(AdamHess, {}, "correct", "xgmv XMV", "fused-adamw"),
    "clipped-adam": Case(AdamHess, CLIPPED_ADAM, "none", "g, xgmv XMV", "clip+fused-adamw"),
    "pushed-adam": Case(
        AdamHess, CLIPPED_ADAM | PUSHED, "none", "g, xgmvt XMVT", "clip+fused-adamw"
    ),
    "lean-adam": Case(AdamHess, CLIPPED_ADAM | LEAN, "none", "g, xgmv XMV", "clip+fused-adamw"),
    "int8-adam": Case(AdamHess, CLIPPED_ADAM | INT8, "none", "g, xgmv XMV", "clip+fused-adamw"),
}


@dataclass
class Update:
    run: Callable[[], object]
    state: Callable[[], list[Tensor]]
    bytes_per_element: int  # the fewest bytes that it must read and write; 0 if unknown
    before: Callable[[], None] = lambda: None  # runs before each update, and is not timed


def _state_of(optimizer: torch.optim.Optimizer) -> Callable[[], list[Tensor]]:
    return lambda: [value for entry in optimizer.state.values() for value in entry.values()]


def ours(case: Case, backend: str, params: list[Tensor], hvps: list[Tensor]) -> Update:
    if case.mode == "round-trip":  # eval() would not move weights that the baseline writes too.
        params, shared = [param.detach().clone().requires_grad_() for param in params], params
        for param, original in zip(params, shared, strict=True):
            param.grad = original.grad
    optimizer = case.optimizer(params, lr=LR, backend=backend, **case.options)
    size = params[0].element_size()
    weight = 4 if size == 2 and case.options.get("kahan", True) else size
    moment = case.options.get("state_dtype", torch.float64 if size == 8 else torch.float32).itemsize
    sizes = dict(w=size, g=size, h=size, x=weight, m=moment, v=moment, t=moment)
    moved = 0 if backend in UNFUSED else sum(sizes.get(c, 0) for c in case.sweeps.lower())
    given = hvps if case.mode == "given" else None
    update = Update(lambda: optimizer.step(hvps=given), _state_of(optimizer), moved)
    if case.mode == "correct":
        # Weight 0 does no autograd work, yet the step treats .grad as corrected.
        loss = torch.zeros((), device=params[0].device, requires_grad=True)
        update.before = lambda: optimizer.correct(loss, weight=0).backward()
    if case.mode == "round-trip":  # This times eval() and train() in place of the step.
        optimizer.step()
        update.run = lambda: (optimizer.eval(), optimizer.train())
    return update


def torchs(name: str, params: list[Tensor]) -> Update:
    """Returns the update of a torch optimizer, for a name like "clip+fused-sgd"."""
    implementation, rule = name.removeprefix("clip+").split("-")
    kind = partial(torch.optim.SGD, momentum=MOMENTUM) if rule == "sgd" else torch.optim.AdamW
    optimizer = kind(params, lr=LR, **{implementation: True})
    clips = name.startswith("clip+")

    def run() -> None:
        if clips:
            torch.nn.utils.clip_grad_norm_(params, 1e9)  # This multiplies the gradients by 1.
        optimizer.step()

    words = (5 if rule == "sgd" else 7) + 3 * clips if implementation == "fused" else 0
    return Update(run, _state_of(optimizer), words * params[0].element_size())


def peer(which: Peer, case: Case, params: list[Tensor]) -> Update:
    """Returns another library's update, after `clip_grad_norm_` if the case clips."""
    optimizer = which.build(params, LR)

    def run() -> None:
        if "max_grad_norm" in case.options:
            torch.nn.utils.clip_grad_norm_(params, 1e9)  # This multiplies the gradients by 1.
        optimizer.step()

    return Update(run, lambda: tensors_in(optimizer.state), 0)


def copy(params: list[Tensor]) -> Update:
    source = params[0].new_ones(sum(p.numel() for p in params))
    target = torch.empty_like(source)
    return Update(lambda: target.copy_(source), list, 2 * source.element_size())


def _norm(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors)).norm()


def _foreach_words(case: Case) -> int:
    """Counts the buffers that the calls in `foreach` read and write, call by call."""
    rule = {SGDHess: 11, NormalizedSGDHess: 12, AdaptiveSGDHess: 16}[case.optimizer]
    return rule + 3 * ("max_norm" in case.options) + 5 * ("weight_decay" in case.options)


def foreach(case: Case, params: list[Tensor], hvps: list[Tensor], compiled: bool) -> Update:
    """Returns `step(hvps=...)` written with torch's `_foreach` operators, from a zero momentum.

    It keeps the momentum in the weights' dtype, so with 16-bit weights it does less work than ours.
    """
    weights, grads = [p.detach() for p in params], [p.grad for p in params]
    momenta = [torch.zeros_like(w) for w in weights]
    past, last, eta, scale = (weights[0].new_zeros((), dtype=torch.float32) for _ in range(4))
    decay = case.options.get("weight_decay", 0)

    def run() -> None:
        if decay:
            torch._foreach_mul_(momenta, 1 + decay * scale)
        torch._foreach_add_(momenta, hvps)
        if case.optimizer is AdaptiveSGDHess:
            rate = LR / (1 + past) ** (1 / 3)
            alpha = torch.where(eta == 0, 1, (2 * K * eta * rate).clamp(max=1))
            torch._foreach_mul_(momenta, 1 - alpha)
            torch._foreach_add_(momenta, torch._foreach_mul(grads, alpha))
            past.add_(last), last.copy_(_norm(grads) ** 2), eta.copy_(rate)
        elif case.optimizer is NormalizedSGDHess:
            torch._foreach_lerp_(momenta, grads, 1 - MOMENTUM)
        else:
            torch._foreach_mul_(momenta, MOMENTUM)
            torch._foreach_add_(momenta, grads)
        if decay:
            torch._foreach_add_(momenta, weights, alpha=decay)
            scale.fill_(-LR)
        if "max_norm" in case.options:
            torch._foreach_mul_(momenta, (MAX_NORM / _norm(momenta)).clamp(max=1))
        if case.optimizer is SGDHess:
            torch._foreach_add_(weights, momenta, alpha=-LR)
        else:
            length = eta if case.optimizer is AdaptiveSGDHess else LR / _norm(momenta)
            torch._foreach_sub_(weights, torch._foreach_mul(momenta, length))

    # At best, a compiler fuses the calls into the same passes as ours.
    words = sum(map(str.isalpha, case.sweeps)) if compiled else _foreach_words(case)
    moved = words * params[0].element_size()
    return Update(torch.compile(run) if compiled else run, lambda: momenta, moved)
