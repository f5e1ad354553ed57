"""The element half of the rules, as in csrc/element.h. It knows nothing of indexing.

An operand whose weight is zero is not read. All loads come before the first use of any, so that
they are in flight together.
"""

from typing import NamedTuple

import triton.language as tl

from sgdhess_fused.kernels.device_function import helper
from sgdhess_fused.kernels.update.records import (
    ACCUMULATE,
    ADAPTIVE,
    APPLY,
    MEASURE,
    SINGLE,
    UPDATE,
    Tensor,
)
from sgdhess_fused.kernels.update.scalars import Coefficients
from sgdhess_fused.kernels.update.tile import (
    Squares,
    Tile,
    add_squares,
    load,
    narrow,
    over_root,
    store,
    widen,
)


class Position(NamedTuple):
    """The stored bits of the weights, and of their Kahan compensation if they have one."""

    weight: tl.tensor
    compensation: tl.tensor


@helper
def load_position(tile: Tile, tensor: Tensor, read: tl.tensor, moved: tl.tensor) -> Position:
    weight = load(tile, tile.weight, read | moved)
    compensation = weight
    if weight.dtype.primitive_bitwidth == 16:
        compensation = load(tile, tile.compensation, (tensor.compensation != 0) & moved)
    return Position(weight, compensation)


@helper
def move(tile: Tile, tensor: Tensor, position: Position, delta: tl.tensor) -> None:
    x = widen(position.weight)
    if position.weight.dtype.primitive_bitwidth == 16:
        delta += widen(position.compensation)
    moved = narrow(x + delta, position.weight.dtype)
    store(tile, tile.weight, moved, True)
    if position.weight.dtype.primitive_bitwidth == 16:
        lost = narrow(delta - (widen(moved) - x), moved.dtype)
        store(tile, tile.compensation, lost, tensor.compensation != 0)


@helper
def momentum_element(
    tile: Tile,
    tensor: Tensor,
    c: Coefficients,
    squares: Squares,
    SWEEP: tl.constexpr,
    RULE: tl.constexpr,
    NESTEROV: tl.constexpr,
) -> Squares:
    """SGDHess, NormalizedSGDHess and AdaptiveSGDHess differ only in their coefficients."""
    MIXES: tl.constexpr = SWEEP != APPLY
    STEPS: tl.constexpr = SWEEP != ACCUMULATE and SWEEP != MEASURE
    m_squares, g_squares = squares
    stores_direction = (tensor.second != 0) & NESTEROV
    corrects = (tensor.hvp != 0) & (c.hessian != 0)
    decays = (c.decay != 0) & MIXES
    # The last lead lies along the last direction, so it goes in the sweep that overwrites that.
    retreats = (c.retreat != 0) & (MIXES and SWEEP != MEASURE)

    position = load_position(tile, tensor, decays, retreats | STEPS)
    if MIXES:
        g_bits = load(tile, tile.grad, True)
        h_bits = load(tile, tile.hvp, corrects)
    m = load(tile, tile.momentum, True)
    last_direction = m
    if NESTEROV:
        last_direction = tl.where(stores_direction, load(tile, tile.second, stores_direction), m)
    direction = last_direction

    if MIXES:
        g = c.unscale * widen(g_bits)
        if SWEEP == MEASURE or (RULE == ADAPTIVE and SWEEP != UPDATE):
            g_squares = add_squares(g_squares, g)
        m = c.keep * m + c.take * g
        if corrects:
            m += c.hessian * widen(h_bits)
        if decays:
            x = widen(position.weight)
            m += c.pull * x + c.drift * last_direction
            g += c.decay * x
        if not STEPS:
            m_squares = add_squares(m_squares, m)
        direction = c.ahead_g * g

    if STEPS:
        if SWEEP != SINGLE:
            m = c.clip * m
        direction = tl.where(stores_direction, direction + c.ahead_m * m, m)
        delta = c.stride * direction
        if retreats:
            delta -= c.retreat * last_direction
        move(tile, tensor, position, delta)
    elif retreats:
        move(tile, tensor, position, -c.retreat * last_direction)

    if SWEEP != MEASURE:
        store(tile, tile.momentum, m, (c.clip != 1) | MIXES)
        if stores_direction:
            store(tile, tile.second, direction, True)
    return Squares(m_squares, g_squares)


@helper
def adam_element(
    tile: Tile,
    tensor: Tensor,
    c: Coefficients,
    squares: Squares,
    SWEEP: tl.constexpr,
) -> Squares:
    corrects = (tensor.hvp != 0) & (c.hessian != 0)

    if SWEEP != MEASURE:
        position = load_position(tile, tensor, True, True)
    g_bits = load(tile, tile.grad, True)
    h_bits = load(tile, tile.hvp, corrects)
    last_m = load(tile, tile.momentum, True)
    last_v = load(tile, tile.second, True)

    u = c.unscale * widen(g_bits)
    if corrects:
        u += c.hessian * widen(h_bits)
    m = c.keep * last_m + c.take * u
    v = c.keep_v * last_v + (c.take_v * u) * u

    if SWEEP == MEASURE:
        squares = Squares(add_squares(squares.momentum, m), add_squares(squares.gradient, v))
    else:
        delta = c.stride * over_root(m, v, c.eps)
        iterate = widen(position.weight)
        if c.retreat != 0:
            lead = c.retreat * over_root(last_m, last_v, c.last_eps)
            delta -= lead
            iterate -= lead
        move(tile, tensor, position, delta - c.decay * iterate)
        store(tile, tile.momentum, m, True)
        store(tile, tile.second, v, True)
    return squares
