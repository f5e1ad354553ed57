"""The interface of an update rule. Shared code asks the rule, and never which optimizer it is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import local
from sgdhess_fused.runtime.devices import scalar_dtype
from sgdhess_fused.update import codes
from sgdhess_fused.update.scalars import GlobalScalar, ParamScalar, state_key

# u divides h by the weight of g, so that weight cannot be zero. This least weight is too small to
# survive rounding. csrc/scalars.h and kernels/update/scalars.py have the same constant.
MIN_GRAD_COEF = 2.0**-50
COMMON_SCALARS = (
    ParamScalar.STEP,
    ParamScalar.STEP_SCALE,
    ParamScalar.LOOKAHEAD_SCALE,
    ParamScalar.CHECKSUM,
)
EXTRAPOLATION_SCALARS = (ParamScalar.PUSH_SCALE, ParamScalar.LARGEST_LR)

Group = Mapping[str, Any]
ParamState = dict[str, Any]  # one parameter's entry in `optimizer.state`
State = dict[Tensor, ParamState]


class RuleKernel(IntEnum):
    """The rules that the fused backends implement. `Rule` in csrc/layout.h has the same values."""

    SGD, NORMALIZED, ADAPTIVE, ADAM = range(4)


def storage_code(state_dtype: torch.dtype | None) -> int:
    """Return the value of `Storage` in csrc/layout.h for moments of this dtype."""
    return 1 if state_dtype == torch.bfloat16 else 2 if state_dtype == torch.int8 else 0


class GroupOptions(NamedTuple):
    """One parameter group's options, in the terms that all rules share."""

    lr: float | Tensor  # a tensor only if reading it would wait for the device
    momentum_coef: float  # the weight of the old momentum in the new one
    grad_coef: float  # the weight of g in the new momentum
    weight_decay: float
    correction: float
    sign: float
    nesterov: float = 0.0
    K: float = 0.0
    w: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    extrapolation: float = 0.0
    extrapolation_beta: float = 0.0
    extrapolation_start: float = 0.0

    def lr_like(self, scalar: Tensor) -> float | Tensor:
        return self.lr.to(scalar).reshape(()) if isinstance(self.lr, Tensor) else self.lr


class TorchCheckpoint(NamedTuple):
    """Describes the torch optimizer whose checkpoints a rule can load."""

    optimizer: str
    option: str  # an option that its parameter groups have and other torch optimizers lack
    state_keys: frozenset[str]


class ParamValues(NamedTuple):
    """One parameter's tensors before a step, in its `real_dtype`, with g and h already clipped."""

    weight: Tensor
    grad: Tensor
    hvp: Tensor
    momentum: Tensor
    second: Tensor | None
    scalars: Tensor  # indexed by `ParamScalar`


class Moments(NamedTuple):
    """A parameter's new moments, before the clip and before anything is written."""

    momentum: Tensor
    second: Tensor  # Adam's v, or the g in Nesterov's direction
    gradient_sum: Tensor  # its part of `GlobalScalar.GRADIENT_SUM`
    lookahead_offset: Tensor  # the offset that the last step added to the weights
    norm: Any = None  # ‖m‖ over all parameters, which is filled in once it is known


class Move(NamedTuple):
    """The step d = scale × direction, and the `shift` that is added to the weights besides."""

    scale: Tensor
    direction: Tensor
    shift: Tensor


class Rule(ABC):
    """An update rule: its options, the layout of its state, and its maths in plain PyTorch.

    A rule is immutable. Its maths keeps scalars on the device, so it branches with `torch.where`.
    """

    kernel: RuleKernel  # Checkpoints identify the rule by this name, in lower case.
    torch_checkpoint: TorchCheckpoint

    momentum_key: str
    second_key: str  # the key of Nesterov's direction g + μm, or of Adam's v
    second_is_variance = False  # If so, the parameter always has it, and it has no sign.
    param_scalars: tuple[ParamScalar, ...] = COMMON_SCALARS
    global_scalars: tuple[GlobalScalar, ...] = ()

    decouples_weight_decay = False
    offers_extrapolation = False  # if so, `param_scalars` includes `EXTRAPOLATION_SCALARS`
    needs_momentum_norm = False
    needs_gradient_norm = False
    starts_from_gradient = False  # whether a parameter's first step sets m = g, so that its c is 0
    coef_state_key: str | None = None  # the key of a state scalar that c depends on

    def __init__(self, state_dtype: torch.dtype | None = None) -> None:
        self.rounds_state = bool(storage_code(state_dtype))
        self.rounded_dtype = state_dtype if self.rounds_state else None
        self.moment_keys = self.momentum_key, self.second_key, "trend"  # in the scales' order

    @abstractmethod
    def read_group(self, group: Group) -> GroupOptions:
        """Check one group's options and put them in the terms that all rules share."""

    def has_momentum(self, state: ParamState) -> bool:
        """Whether the parameter has a momentum. If not, its next step counts as its first."""
        return state.get(self.momentum_key) is not None

    def buffer_dtypes(self, param: Tensor, group: Group, state: ParamState) -> dict[str, Any]:
        """Return the key and dtype of each full-size buffer that `param` needs now."""
        dtype = self.rounded_dtype or real_dtype(param.dtype)
        dtypes = {self.momentum_key: dtype}
        if self.second_is_variance or group.get("nesterov") or self.second_key in state:
            dtypes[self.second_key] = dtype
        if group.get("extrapolation"):
            dtypes["trend"] = dtype
        if group["kahan"] and param.element_size() == 2:
            dtypes["compensation"] = param.dtype
        return dtypes

    def scalars_for_torch_state(self, group: Group) -> ParamState:
        """Return the scalars that state from torch's optimizer lacks. They make d zero."""
        zeros = {state_key(scalar): 0.0 for scalar in (*self.param_scalars, *self.global_scalars)}
        return zeros | {"step": 1.0}

    def is_signed(self, key: str) -> bool:
        return not (self.second_is_variance and key == self.second_key)

    def coded_keys(self, state: ParamState) -> list[str]:
        """Return the keys of the buffers that hold the codes of int8 state."""
        return [k for k in self.moment_keys if getattr(state.get(k), "dtype", None) is torch.int8]

    def scales(self, state: ParamState, key: str) -> Tensor:
        """Return the scales of the codes under `key`."""
        return state["block_scales"][:, self.moment_keys.index(key)]

    def check_codes(self, state: ParamState, name: str) -> None:
        """Raise if user code has separated codes from their scales, or may have cast them."""
        scales, coded = state.get("block_scales"), self.coded_keys(state)
        others = (
            local(state[key]) for key in self.moment_keys if key in state and key not in coded
        )
        # Only zero means the same as a code and as a number.
        may_be_cast = scales is not None and any(map(Tensor.any, others))
        if may_be_cast or not all(codes.fit(state[key], scales) for key in coded):
            raise ValueError(
                f"The moments of {name} do not fit their block_scales. int8 state cannot be sliced "
                "or cast, or multiplied by real numbers. Reset it with `del "
                "optimizer.state[parameter]`, or delete block_scales and give each moment new "
                "values as real numbers."
            )

    def moment(self, state: ParamState, key: str) -> Tensor:
        """Return the buffer under `key`, or a bf16 copy of its values if it holds codes."""
        if (buffer := state[key]).dtype is not torch.int8:
            return buffer
        return codes.decoded(buffer, self.scales(state, key), self.is_signed(key))

    def direction_key(self, state: ParamState) -> str:
        """Return the key of the direction, or of its numerator if the rule has a variance."""
        has_own = self.second_key in state and not self.second_is_variance
        return self.second_key if has_own else self.momentum_key

    def direction_parts(self, state: ParamState) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return what the kernels compute the direction a/(√v + `step_eps`) from.

        That is the buffer a, the buffer v or None, and for codes the scales from a's column on.
        """
        key = self.direction_key(state)
        is_coded = state[key].dtype is torch.int8
        scales = state["block_scales"][:, self.moment_keys.index(key) :] if is_coded else None
        return state[key], state[self.second_key] if self.second_is_variance else None, scales

    def direction(
        self, state: ParamState, dtype: torch.dtype, sqrt_: Callable = Tensor.sqrt_
    ) -> Tensor:
        """Return d / `step_scale`. The result may be one of the state's own buffers."""
        numerator = self.moment(state, self.direction_key(state))
        if not self.second_is_variance:
            return numerator.to(dtype)
        variance = self.moment(state, self.second_key)
        direction = torch.empty_like(numerator, dtype=dtype)
        denominator = sqrt_(local(direction).copy_(local(variance)))
        # Where v is zero there was no step, or user code zeroed v and m/eps would be huge.
        torch.threshold_(denominator, 0, math.inf).add_(state.get("step_eps", 0))
        torch.div(local(numerator), denominator, out=denominator)
        return direction

    def correction_coef(self, group: GroupOptions, state: ParamState) -> Tensor | float:
        """Return the c of u = g + c·h for a parameter that is past its first step."""
        return group.correction * group.momentum_coef / max(group.grad_coef, MIN_GRAD_COEF)

    def correction_options(self, group: GroupOptions) -> object:
        """Return a value that changes only when an option that c depends on does."""
        return self.correction_coef(group, {})

    def rates(
        self, group: GroupOptions, scalars: Tensor, global_scalars: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return this step's learning rate η, and the weight α of g in the momentum."""
        zero = scalars.new_zeros(())
        return zero + group.lr_like(zero), zero + group.grad_coef

    @abstractmethod
    def new_moments(
        self, old: ParamValues, group: GroupOptions, alpha: Tensor, *, grad_is_corrected: bool
    ) -> Moments:
        """Compute the part of a step that does not depend on the global sums."""

    @abstractmethod
    def move(
        self, x: Tensor, new: Moments, group: GroupOptions, scalars: Tensor, as_stored: Callable
    ) -> Move:
        """Compute the rest of the step from the weights `x` and the stored m.

        It completes the new `scalars` in place. `as_stored` takes the new value of the second
        buffer, and returns it as it will be stored.
        """


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the arithmetic on such weights, and by default of their moments."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def squared_norm(tensor: Tensor) -> Tensor:
    return tensor.to(scalar_dtype(tensor.device)).square().sum()


def times(coef: Tensor, value: Tensor) -> Tensor:
    """Return coef × value, which is zero if `coef` is zero even where `value` is infinite."""
    return torch.where(coef == 0, 0, coef * value)
