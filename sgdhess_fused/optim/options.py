"""Validates options. The checks run at each step, because schedulers and users rewrite groups."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from math import inf
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

MODE_OPTIONS = ("lookahead", "max_correction")  # HessianCorrected has these too
# The options of AdamHess and HessianCorrected that a group may set, with their defaults.
EXTRAPOLATION = dict(extrapolation=0.0, extrapolation_beta=0.99, extrapolation_start=500)
# The constructors accept these options of torch's at the values that change nothing.
TORCH_ONLY = ("amsgrad", "differentiable", "decoupled_weight_decay")
LIMITS = ("max_norm", "max_grad_norm", "max_correction")
WHOLE_OPTIMIZER = ("max_norm", "max_grad_norm", "backend", "skip_nonfinite", "kahan", *MODE_OPTIONS)
# Options of any optimizer that change its rule, except names that users also give to keys of their
# own, such as rho and alpha.
CHANGES_THE_RULE = frozenset({
    "momentum", "dampening", "nesterov", "max_norm", "K", "w", "betas", "amsgrad", "differentiable",
    "momentum_decay", "centered", "lr_decay", "initial_accumulator_value", "beta2_decay", "etas",
    "step_sizes", "lambd", "ns_steps", "ns_coefficients", "adjust_lr_fn", "extrapolation",
})  # fmt: skip


def plain(value: Any) -> Any:
    """Return `value` in the built-in types that `torch.load(weights_only=True)` accepts.

    This converts NumPy's values and the containers of configuration libraries. Other objects stay
    as they are, among them enums and named tuples, whose type the code that reads them relies on.
    """
    is_builtin = value is None or type(value) in (bool, int, float, str, bytes)
    if is_builtin or isinstance(value, Tensor | Enum) or hasattr(type(value), "_fields"):
        return value
    if isinstance(value, str):
        return "".join(value)  # str() would call the subclass's __str__
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(each) for key, each in value.items()}
    if isinstance(value, Sequence):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return plain(value.tolist()) if hasattr(value, "tolist") else value


def plain_options(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `group` with plain values, in which `betas` is a tuple."""
    options = {k: v if k == "params" else plain(v) for k, v in group.items()}
    for name in ("backend", "state_dtype"):  # a configuration's schema may make these enums
        if isinstance(options.get(name), Enum):
            options[name] = options[name].value
    if isinstance(betas := options.get("betas"), Tensor):
        betas = betas.tolist()
    return options | ({"betas": plain(tuple(betas))} if isinstance(betas, list | tuple) else {})


def state_dtype_name(value: Any) -> str | None:
    """Return the name under which groups and checkpoints hold this `state_dtype`."""
    name = value.value if isinstance(value, Enum) else value
    dtype = vars(torch).get(name.removeprefix("torch."), name) if isinstance(name, str) else name
    if dtype not in (None, torch.float32, torch.bfloat16, torch.int8):
        raise ValueError(
            "state_dtype must be None, torch.float32, torch.bfloat16 or torch.int8, or a name "
            f'such as "bfloat16", not {value!r}.'
        )
    return None if dtype is None else str(dtype).removeprefix("torch.")


def check_state_dtype(name: str | None, params: Sequence[Tensor]) -> None:
    if name == "float32" and any(param.dtype == torch.float64 for param in params):
        raise ValueError(
            "state_dtype=torch.float32 is not offered for float64 parameters. Leave it out."
        )


def number(
    name: str, value: Any, *, positive: bool = False, at_most: float = inf, below: float = inf
) -> float:
    """Return `value` as a float. It must be finite, not negative and within the given bounds."""
    if type(value) is int:
        value = float(value)
    elif type(value) is not float:
        if isinstance(value := plain(value), str):
            raise ValueError(
                f"{name} must be a number, not the string {value!r}. Convert it with float(). "
                "YAML reads 1e-3 as a string, so write 1.0e-3 there."
            )
        is_scalar = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
        if not (is_scalar or isinstance(value, (int, float))):
            raise ValueError(f"{name} must be a number or a tensor of one element, not {value!r}.")
        value = float(value.detach() if isinstance(value, Tensor) else value)
    if (value > 0 if positive else value >= 0) and value <= at_most and value < below:
        return value
    lower = "above 0" if positive else "at least 0"
    upper = f"at most {at_most:g}" if at_most < below else f"below {below:g}"
    upper = "finite" if at_most == below else upper
    raise ValueError(f"{name} must be {lower} and {upper}, not {value}.")


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def learning_rate(group: Mapping[str, Any]) -> float | Tensor:
    lr = group["lr"]
    if isinstance(lr, Tensor):
        if not lr.is_cpu and lr.numel() == 1:
            return lr  # checking it would wait for the device
        if lr.numel() == 1 and lr.is_floating_point():
            lr = lr.item()
    # LinearLR's running product can end just below zero, through rounding.
    is_zero = isinstance(lr, float) and -1e-12 < lr < 0 and "initial_lr" in group
    return 0.0 if is_zero else number("lr", lr)


def shared_options(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `GroupOptions` that every rule has."""
    return {
        "lr": learning_rate(group),
        "weight_decay": number("weight_decay", group["weight_decay"]),
        "correction": number("correction", group["correction"]),
        "sign": -1.0 if flag("maximize", group["maximize"]) else 1.0,
    }


def extrapolation_options(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `GroupOptions` that describe the extrapolation."""
    if not (start := number("extrapolation_start", group["extrapolation_start"])).is_integer():
        raise ValueError(f"extrapolation_start must be a whole number of steps, not {start}.")
    return {
        # From 1 on, the pushes alone would keep the trend from ever decaying.
        "extrapolation": number("extrapolation", group["extrapolation"], below=1),
        "extrapolation_beta": number("extrapolation_beta", group["extrapolation_beta"], below=1),
        "extrapolation_start": start,
    }


def limit(name: str, value: Any) -> float | None:
    """Return `value`, which must be None or a number above 0, and may be infinite."""
    if value is None:
        return None
    if isinstance(value, float | Real) and value == inf:
        return inf
    return number(f"{name} (None turns it off)", value, positive=True)


def defaults_from(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return an optimizer's `defaults`, given the `locals()` that its constructor starts with."""
    others = ("self", "__class__", "params", "clip")
    defaults = plain_options({k: v for k, v in arguments.items() if k not in others})
    backend, foreach, fused = defaults["backend"], defaults["foreach"], defaults["fused"]
    for name in ("foreach", "fused", "capturable"):  # torch's keywords, which only name a backend
        value = defaults.pop(name)
        flag(name, False if value is None else value)
    if foreach and fused:
        raise ValueError("fused=True and foreach=True name different backends. Leave one out.")
    is_unfused = backend in ("foreach", "reference")
    if (foreach and backend not in ("auto", "foreach")) or (fused and is_unfused):
        keyword = "foreach" if foreach else "fused"
        raise ValueError(f"{keyword}=True contradicts backend={backend!r}. Leave one out.")
    return defaults | {"backend": "foreach" if foreach else backend}


def refuse_unknown(
    group: Mapping[str, Any], defaults: Mapping[str, Any], optimizer: str, *, decouples: bool
) -> None:
    """Refuse options that the optimizer lacks. torch would ignore them, as if they worked."""
    for name in CHANGES_THE_RULE.intersection(group):
        if name not in defaults and group[name]:
            raise ValueError(f"{optimizer} has no option {name}={group[name]!r}. Leave it out.")
    decoupled = group.get("decoupled_weight_decay")
    if decoupled not in (None, decouples) and group["weight_decay"]:
        raise ValueError(
            f"{optimizer} has no option decoupled_weight_decay={decoupled}: AdamHess always "
            "decouples the decay, and the other optimizers never do. Leave it out."
        )


def check_whole_optimizer(
    group: Mapping[str, Any], first: Mapping[str, Any], names: Collection[str] = WHOLE_OPTIMIZER
) -> None:
    if group is not first:
        for name in names:
            equal = group.get(name) == first.get(name)
            if not (equal.all() if isinstance(equal, Tensor) else equal):
                raise ValueError(
                    f"{name} must be the same in all parameter groups, but one has "
                    f"{group.get(name)!r} instead of {first.get(name)!r}. Set it in the "
                    "constructor."
                )
        return
    for name in names:
        if name in LIMITS:
            limit(name, group.get(name))
        elif name != "backend":
            flag(name, group[name])
