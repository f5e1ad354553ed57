"""What the update rules do to each element, as in csrc/element.h. chunk.py does the indexing.

An operand whose coefficient is zero is not read. All loads come before the first use of any of
them, so that they are in flight together.
"""

from typing import NamedTuple

import triton.language as tl

from sgdhess_fused.kernels.device_function import device_function
from sgdhess_fused.kernels.update.checksum import add_checksum
from sgdhess_fused.kernels.update.moment import Stored, load_moment, store_moment, value_of
from sgdhess_fused.kernels.update.records import (
    ACCUMULATE,
    ADAPTIVE,
    APPLY,
    MEASURE,
    RECORD_STEP,
    SINGLE,
    UPDATE,
    Tensor,
)
from sgdhess_fused.kernels.update.rounding import (
    MOMENTUM,
    SECOND,
    TREND,
    WEIGHT,
    round_stochastically,
)
from sgdhess_fused.kernels.update.scalars import Coefficients
from sgdhess_fused.kernels.update.tile import (
    Squares,
    Tile,
    add_squares,
    divide_by_root,
    load,
    narrow,
    store,
    widen,
)


class Weights(NamedTuple):
    """The stored bits of the weights, and of their Kahan compensation if they have one."""

    weight: tl.tensor
    compensation: tl.tensor


@device_function
def load_weights(tile: Tile, tensor: Tensor, read: tl.tensor, moved: tl.tensor) -> Weights:
    weight = load(tile, tile.weight, moved | read)
    compensation = weight
    if weight.dtype.primitive_bitwidth == 16:
        compensation = load(tile, tile.compensation, (tensor.compensation != 0) & moved)
    return Weights(weight, compensation)


@device_function
def move(
    tile: Tile, tensor: Tensor, weights: Weights, delta: tl.tensor, NEAREST: tl.constexpr = False
) -> tl.tensor:
    """Add `delta` to the weights, with any Kahan compensation. Return them as they were stored.

    With rounded state and no compensation, 16-bit weights round stochastically, unless NEAREST.
    """
    x = widen(weights.weight)
    if weights.weight.dtype.primitive_bitwidth == 16:
        # A compensation that would round the weight to another value was left by a weight that has
        # since been overwritten, so it is dropped.
        remainder = widen(weights.compensation)
        rounded = widen(narrow(x + (1 - 2**-11) * remainder, weights.weight.dtype))
        delta += tl.where(rounded == x, remainder, 0)
    moved = narrow(x + delta, weights.weight.dtype)
    STOCHASTIC: tl.constexpr = tile.momentum.dtype.element_ty.is_int() and not NEAREST
    if weights.weight.dtype.primitive_bitwidth == 16 and STOCHASTIC:  # noqa: SIM102
        if tensor.compensation == 0:
            moved = round_stochastically(x + delta, tile.random, moved.dtype, WEIGHT)
    store(tile, tile.weight, moved, True)
    if weights.weight.dtype.primitive_bitwidth == 16:
        lost = narrow(delta - (widen(moved) - x), moved.dtype)
        store(tile, tile.compensation, lost, tensor.compensation != 0)
    return widen(moved)


@device_function
def push(
    tile: Tile, tensor: Tensor, c: Coefficients, trend_bits: Stored, change: tl.tensor
) -> tl.tensor:
    """Average the rule's own `change` of the iterate into the trend, and return the new push."""
    trend = c.trend_coef * value_of(trend_bits, change.dtype) + c.trend_step_coef * change
    return c.push_scale * store_moment(tile, tile.trend, trend, tensor.trend != 0, TREND)


@device_function
def momentum_element(
    tile: Tile,
    tensor: Tensor,
    c: Coefficients,
    squares: Squares,
    SWEEP: tl.constexpr,
    RULE: tl.constexpr,
    NESTEROV: tl.constexpr,
) -> Squares:
    """The update of SGDHess, NormalizedSGDHess and AdaptiveSGDHess, given their coefficients."""
    UPDATES_MOMENTUM: tl.constexpr = SWEEP != APPLY
    MOVES_WEIGHTS: tl.constexpr = SWEEP != ACCUMULATE and SWEEP != MEASURE
    m_squares, g_squares = squares
    stores_direction = (tensor.second != 0) & NESTEROV
    reads_hvp = (tensor.hvp != 0) & (c.hvp_coef != 0)
    decays = (c.weight_decay != 0) & UPDATES_MOMENTUM
    # The old look-ahead offset is a multiple of the old direction, so the sweep that overwrites the
    # direction must also subtract the offset.
    undoes_lookahead = (c.last_lookahead_scale != 0) & (UPDATES_MOMENTUM and SWEEP != MEASURE)

    weights = load_weights(tile, tensor, decays, undoes_lookahead | MOVES_WEIGHTS)
    if UPDATES_MOMENTUM:
        g_bits = load(tile, tile.grad, True)
        h_bits = load(tile, tile.hvp, reads_hvp)
    m_bits = load_moment(tile, tile.momentum, True, MOMENTUM)
    if NESTEROV:
        direction_bits = load_moment(tile, tile.second, stores_direction, SECOND)
    m = value_of(m_bits, c.clip.dtype)
    last_direction = m
    if NESTEROV:
        last_direction = tl.where(stores_direction, value_of(direction_bits, m.dtype), m)
    direction = last_direction

    if UPDATES_MOMENTUM:
        g = c.inv_scale * widen(g_bits)
        if SWEEP == MEASURE or (RULE == ADAPTIVE and SWEEP != UPDATE):
            g_squares = add_squares(g_squares, g)
        m = c.momentum_coef * m + c.grad_coef * g
        if reads_hvp:
            m += c.hvp_coef * widen(h_bits)
        if decays:
            x = widen(weights.weight)
            m += c.weight_coef * x + c.decay_hvp_coef * last_direction
            g += c.weight_decay * x
        if not MOVES_WEIGHTS:
            m_squares = add_squares(m_squares, m)
        direction = c.direction_grad_coef * g

    if SWEEP != MEASURE:
        if MOVES_WEIGHTS and SWEEP != SINGLE:
            m = c.clip * m
        m = store_moment(tile, tile.momentum, m, (c.clip != 1) | UPDATES_MOMENTUM, MOMENTUM)
        if stores_direction:
            if MOVES_WEIGHTS:
                direction += c.direction_momentum_coef * m
            m = store_moment(tile, tile.second, direction, True, SECOND)

    if MOVES_WEIGHTS:
        delta = c.step_size * m
        if undoes_lookahead:
            delta -= c.last_lookahead_scale * last_direction
        moved = move(tile, tensor, weights, delta)
        if c.takes_checksum:
            m_squares = add_checksum(m_squares, tile, moved)
    elif undoes_lookahead:
        move(tile, tensor, weights, -c.last_lookahead_scale * last_direction)
    return Squares(m_squares, g_squares)


@device_function
def adam_element(
    tile: Tile,
    tensor: Tensor,
    c: Coefficients,
    squares: Squares,
    SWEEP: tl.constexpr,
    EXTRAPOLATES: tl.constexpr,
) -> Squares:
    reads_hvp = (tensor.hvp != 0) & (c.hvp_coef != 0)

    if SWEEP != MEASURE:
        weights = load_weights(tile, tensor, True, True)
    g_bits = load(tile, tile.grad, True)
    h_bits = load(tile, tile.hvp, reads_hvp)
    m_bits = load_moment(tile, tile.momentum, True, MOMENTUM)
    v_bits = load_moment(tile, tile.second, True, SECOND)
    if EXTRAPOLATES:
        trend_bits = load_moment(tile, tile.trend, tensor.trend != 0, TREND)

    last_m, last_v = value_of(m_bits, c.clip.dtype), value_of(v_bits, c.clip.dtype, False)
    u = c.inv_scale * widen(g_bits)
    if reads_hvp:
        u += c.hvp_coef * widen(h_bits)
    m = c.momentum_coef * last_m + c.grad_coef * u
    v = c.beta2 * last_v + (c.one_minus_beta2 * u) * u

    if SWEEP == MEASURE:
        squares = Squares(add_squares(squares.momentum, m), add_squares(squares.gradient, v))
    else:
        m = store_moment(tile, tile.momentum, m, True, MOMENTUM)
        v = store_moment(tile, tile.second, v, True, SECOND, False)
        direction = divide_by_root(m, v, c.eps)
        delta = c.step_size * direction
        iterate = widen(weights.weight)
        if c.last_lookahead_scale != 0:
            last_direction = tl.where(last_v == 0, 0, divide_by_root(last_m, last_v, c.last_eps))
            lookahead_offset = c.last_lookahead_scale * last_direction
            delta -= lookahead_offset
            iterate -= lookahead_offset
        if EXTRAPOLATES:  # noqa: SIM102 (Triton decides this one as it compiles)
            if tensor.trend != 0:
                change = c.step_scale * direction - c.weight_decay * iterate
                delta += push(tile, tensor, c, trend_bits, change)
        moved = move(tile, tensor, weights, delta - c.weight_decay * iterate)
        if c.takes_checksum:
            squares = Squares(add_checksum(squares.momentum, tile, moved), squares.gradient)
    return squares


@device_function
def gradient_element(tile: Tile, tensor: Tensor, c: Coefficients, squares: Squares) -> Squares:
    """Sum the squares of u = g + c·h and of g."""
    reads_hvp = (tensor.hvp != 0) & (c.hvp_coef != 0)
    g_bits = load(tile, tile.grad, True)
    h_bits = load(tile, tile.hvp, reads_hvp)
    g = c.inv_scale * widen(g_bits)
    g_squares = add_squares(squares.gradient, g)
    u_squares = g_squares
    if reads_hvp:
        u_squares = add_squares(squares.momentum, g + c.hvp_coef * widen(h_bits))
    return Squares(u_squares, g_squares)


@device_function
def wrapper_element(
    tile: Tile,
    tensor: Tensor,
    c: Coefficients,
    squares: Squares,
    SWEEP: tl.constexpr,
    EXTRAPOLATES: tl.constexpr,
) -> Squares:
    """The two sweeps that HessianCorrected runs around another optimizer's step.

    The momentum buffer holds d. For RECORD_STEP, `tile.grad` points to the earlier weights.
    """
    offset_scale = c.step_size if SWEEP == RECORD_STEP else -c.last_lookahead_scale
    moves_weights = offset_scale != 0
    if EXTRAPOLATES:
        moves_weights |= (tensor.trend != 0) & (c.push_scale != 0)
        trend_bits = load_moment(tile, tile.trend, tensor.trend != 0, TREND)
    weights = load_weights(tile, tensor, SWEEP == RECORD_STEP, moves_weights)
    if SWEEP == RECORD_STEP:
        earlier_bits = load(tile, tile.grad, True)
        change = widen(weights.weight) - widen(earlier_bits)
        d = store_moment(tile, tile.momentum, change, True, MOMENTUM)
    else:
        d = value_of(load_moment(tile, tile.momentum, moves_weights, MOMENTUM), offset_scale.dtype)
    delta = offset_scale * d
    if EXTRAPOLATES:  # noqa: SIM102 (Triton decides this one as it compiles)
        if tensor.trend != 0:
            delta += push(tile, tensor, c, trend_bits, change)
    if moves_weights:
        moved = move(tile, tensor, weights, delta)
        if SWEEP == RECORD_STEP:
            squares = Squares(add_checksum(squares.momentum, tile, moved), squares.gradient)
    return squares
