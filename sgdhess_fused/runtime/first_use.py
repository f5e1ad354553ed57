"""Checks each kernel of the Hessian correction against its formula before its first use."""

import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.runtime import devices
from sgdhess_fused.torch_private.autograd import tree_flatten, tree_map_only

SWITCH = "SGDHESS_FUSED_HESSIAN_KERNELS"
# The error allowed relative to a result's norm, by the least precise dtype among the arguments.
TOLERANCES = {torch.double: 1e-12, torch.float: 1e-4, torch.half: 2.0**-8, torch.bfloat16: 2.0**-5}
TOLERANCES[torch.int8] = TOLERANCES[torch.float]  # The codes of int8 state are decoded exactly.
# Returns random values of a given shape in a given tensor's dtype, or None if the tensor is None.
Draw = Callable[[Sequence[int], Any], Any]
Function = Callable[..., Any]
verdicts: dict[Hashable, bool] = {}


def setting() -> str:
    """Read SWITCH: "0" turns the kernels off, and "interpret" runs them in Triton's interpreter."""
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1", "interpret"):
        raise ValueError(f"{SWITCH} is {value!r}; set it to 0, 1 or interpret.")
    return value


def agrees(
    name: str, key: object, device: torch.device, run: Function, formula: Function, sample: Function
) -> bool:
    """Whether `run` matches `formula` on `sample(draw)`. Each `key` is checked, and warns, once."""
    variant = name, key, device
    if (verdict := verdicts.get(variant)) is not None:
        return verdict
    if device.type == "meta":
        return True
    unused = f"The kernel for {name} is not used on {device}"
    if devices.is_capturing():
        warn(
            f"{unused}: it cannot be checked while a CUDA graph is being captured. Run two steps "
            "before the capture."
        )
        return False
    # A new thread is free of the caller's grad mode, autocast, dispatch modes and tracing.
    with ThreadPoolExecutor(1) as fresh:
        fault = fresh.submit(_fault, device, run, formula, sample).result()
    if fault is not None:
        warn(f"{unused}: {fault}.")
    verdicts[variant] = fault is None
    return fault is None


def warn(cause: str) -> None:
    warnings.warn(
        f"{cause} The package will use ordinary torch operators instead, which give the same "
        f"result but are slower. Set {SWITCH}=0 to do that without this warning.",
        RuntimeWarning,
        stacklevel=2,
    )


def _fault(device: torch.device, run: Function, formula: Function, sample: Function) -> str | None:
    """Return what is wrong with `run`, or None. The formula runs on the CPU in float64."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Sequence[int], like: Tensor | None) -> Tensor | None:
        values = torch.randn(shape, generator=generator, dtype=torch.float32)
        return None if like is None else values.to(like.dtype)

    args = sample(draw)
    exact = tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, args)
    wanted = formula(*exact)
    try:
        found = run(*tree_map_only(Tensor, lambda t: t.to(device), args))
        found = tree_map_only(Tensor, lambda t: t.cpu().double(), found)
    except Exception as error:  # The compiler may fail, or shared memory may be too small.
        return f"{type(error).__name__}: {error}"
    dtypes = (getattr(value, "dtype", None) for value in tree_flatten(args)[0])
    tolerance = max(TOLERANCES[dtype] for dtype in dtypes if dtype in TOLERANCES)
    for got, want in zip(tree_flatten(found)[0], tree_flatten(wanted)[0], strict=True):
        if got is not None and not (got - want).norm() <= tolerance * want.norm():
            return f"it is off from its formula by {(got - want).norm() / want.norm():.1e}"
    return None
