"""Checks of parameters, gradients and Hessian-vector products that run before a step."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import local
from sgdhess_fused.update.plan import Operands
from sgdhess_fused.update.strides import axes, is_dense

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
Namer = Callable[[int], str]


def namer(groups: Sequence[Mapping[str, Any]]) -> Namer:
    """Return a function that describes a parameter for an error message, given its index."""
    starts = list(accumulate((len(group["params"]) for group in groups), initial=0))

    def name(index: int) -> str:
        number = bisect_right(starts, index) - 1
        group, index = groups[number], index - starts[number]
        if "param_names" in group:
            return f"parameter {group['param_names'][index]!r}"
        return f"parameter {index} of group {number}"

    return name


def check_layout_and_dtype(tensor: Tensor, what: str) -> None:
    if tensor.layout != torch.strided:
        raise RuntimeError(
            f"Sparse tensors are not supported, and {what} has layout {tensor.layout}. Make it "
            "dense; for nn.Embedding, pass sparse=False."
        )
    if tensor.is_complex():
        raise ValueError(
            f"Complex tensors are not supported, and {what} is {tensor.dtype}. Keep a real "
            "parameter and call torch.view_as_complex in the forward pass."
        )
    if tensor.dtype not in DTYPES:
        raise ValueError(f"The dtype of {what} is {tensor.dtype}; convert it to one of {DTYPES}.")


def check_listed_once(params: Sequence[Tensor], name: Namer) -> None:
    seen: dict[int, int] = {}
    for index, param in enumerate(params):
        if (earlier := seen.setdefault(id(param), index)) != index:
            raise ValueError(
                f"A tensor was given twice: {name(index)} is a duplicate of {name(earlier)}. "
                "List tied weights once."
            )


def refuse_duplicates_in(group: dict[str, Any]) -> None:
    """Refuse a tensor that is listed twice within one group, which torch only warns about."""
    if not isinstance(group.get("params"), Tensor | set | None):
        listed = group["params"] = list(group["params"])
        params = [entry[1] if isinstance(entry, tuple) else entry for entry in listed]
        check_listed_once(params, lambda index: f"parameter {index}")


def check_memory(params: Mapping[int, Tensor], name: Namer) -> None:
    """Refuse parameters that have no memory, or whose memory a step would write twice."""
    spans = []
    for index, param in params.items():
        weight = local(param)
        if weight.is_meta:
            raise ValueError(f"There is no data in {name(index)}. Move it off the meta device.")
        extent = 1
        for stride, size in () if weight.is_contiguous() else axes(weight):
            if stride < extent:
                raise ValueError(
                    f"The elements of {name(index)} overlap in memory, as after expand(). Clone it."
                )
            extent += stride * (size - 1)
        if weight.numel() and (start := weight.data_ptr()):
            # Tensors with gaps may interleave, like two columns, so only their starts are compared.
            size = weight.nbytes if is_dense(weight) else weight.element_size()
            spans.append((str(weight.device), start, start + size, index))
    for (device, _, end, a), (other_device, start, _, b) in pairwise(sorted(spans)):
        if device == other_device and start < end:
            raise ValueError(
                f"A tensor was given twice: {name(a)} and {name(b)} share memory. Tie weights by "
                "sharing one Parameter, and list it once."
            )


def check_operand(operand: Any, param: Tensor, what: str) -> None:
    if not isinstance(operand, Tensor):
        raise TypeError(f"Expected a tensor or None as {what}, not {type(operand).__name__}.")
    check_layout_and_dtype(operand, what)
    for trait, got, wanted in (
        ("shape", tuple(operand.shape), tuple(param.shape)),
        ("device", operand.device, param.device),
        ("device mesh", getattr(operand, "device_mesh", None), getattr(param, "device_mesh", None)),
    ):
        if got != wanted:
            raise ValueError(f"The {trait} of {what} is {got}, but it must be {wanted}.")


def check_operands(params: Sequence[Tensor], grads: Operands, hvps: Operands, name: Namer) -> None:
    for index, (param, grad, hvp) in enumerate(zip(params, grads, hvps, strict=True)):
        if grad is not None:
            check_layout_and_dtype(param, name(index))
            check_operand(grad, param, f"the gradient of {name(index)}")
        if hvp is not None:
            check_operand(hvp, param, f"hvps[{index}] (for {name(index)})")


def listed_hvps(hvps: Iterable[Tensor | None], count: int) -> list[Tensor | None]:
    if isinstance(hvps, (Tensor, dict)) or not hasattr(hvps, "__iter__"):
        raise TypeError(f"hvps must be a list of tensors, not a {type(hvps).__name__}.")
    listed = list(hvps)
    if len(listed) != count:
        raise ValueError(
            f"hvps has length {len(listed)}, but the optimizer has {count} parameters. Give an "
            "entry for each, in the order of displacements(), with None for zero."
        )
    return listed
