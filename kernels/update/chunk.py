"""The loop over one chunk of one tensor, a tile at a time."""

import triton.language as tl

from sgdhess_fused.kernels.device_function import device_function
from sgdhess_fused.kernels.update.element import (
    adam_element,
    gradient_element,
    momentum_element,
    wrapper_element,
)
from sgdhess_fused.kernels.update.moment import scale_pointers
from sgdhess_fused.kernels.update.records import ADAM, GRADIENT, TO_ITERATE, Tensor
from sgdhess_fused.kernels.update.rounding import scramble
from sgdhess_fused.kernels.update.scalars import Coefficients
from sgdhess_fused.kernels.update.tile import Squares, Tile

CHUNK = tl.constexpr(16384)


@device_function
def pointers(
    address: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    TYPE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    first = address.to(tl.pointer_type(TYPE)) + start
    if WHOLE:
        first = tl.multiple_of(first, 16)
    return first + offsets


@device_function
def sweep_tile(
    tensor: Tensor,
    c: Coefficients,
    squares: Squares,
    start: tl.tensor,
    stop: tl.tensor,
    SWEEP: tl.constexpr,
    RULE: tl.constexpr,
    EXTRA: tl.constexpr,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> Squares:
    """Process one tile. If WHOLE is set, the caller guarantees a full, 16-byte aligned tile."""
    offsets = tl.arange(0, 4 * squares.momentum.shape[0])
    indices = start.to(tl.uint32) + offsets.to(tl.uint32)
    tile = Tile(
        pointers(tensor.weight, start, offsets, WEIGHT, WHOLE),
        pointers(tensor.grad, start, offsets, GRAD, WHOLE),
        pointers(tensor.hvp, start, offsets, GRAD, WHOLE),
        pointers(tensor.momentum, start, offsets, STATE, WHOLE),
        pointers(tensor.second, start, offsets, STATE, WHOLE),
        pointers(tensor.compensation, start, offsets, WEIGHT, WHOLE),
        pointers(tensor.trend, start, offsets, STATE, WHOLE),
        scale_pointers(tensor.block_scales, start, offsets),
        indices,
        scramble(c.seed + indices) if STATE.is_int() else c.seed,
        tl.full((), 1, tl.int1) if WHOLE else offsets < (stop - start).to(tl.int32),
    )
    if SWEEP == GRADIENT:
        squares = gradient_element(tile, tensor, c, squares)
    elif SWEEP >= TO_ITERATE:
        squares = wrapper_element(tile, tensor, c, squares, SWEEP, EXTRA)
    elif RULE == ADAM:
        squares = adam_element(tile, tensor, c, squares, SWEEP, EXTRA)
    else:
        squares = momentum_element(tile, tensor, c, squares, SWEEP, RULE, EXTRA)
    return squares


@device_function
def halves(squares: Squares) -> tuple[Squares, Squares]:
    """Split the partial sums into those of a tile's first half and those of its second."""
    HALF: tl.constexpr = squares.momentum.shape[0] // 2
    momentum = tl.split(tl.permute(tl.reshape(squares.momentum, (2, HALF)), (1, 0)))
    gradient = tl.split(tl.permute(tl.reshape(squares.gradient, (2, HALF)), (1, 0)))
    return Squares(momentum[0], gradient[0]), Squares(momentum[1], gradient[1])


@device_function
def sweep_chunk(
    tensor: Tensor,
    c: Coefficients,
    chunk: tl.tensor,
    SWEEP: tl.constexpr,
    RULE: tl.constexpr,
    EXTRA: tl.constexpr,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    TILE: tl.constexpr,
) -> Squares:
    start = chunk * CHUNK
    stop = tl.minimum(start + CHUNK, tensor.numel)
    addresses = tensor.weight | tensor.grad | tensor.hvp | tensor.momentum
    aligned = (addresses | tensor.second | tensor.compensation | tensor.trend) & 15 == 0

    zeros = tl.full((TILE // 4,), 0, tl.float64)
    squares = Squares(zeros, zeros)
    while aligned & (start + TILE <= stop):
        squares = sweep_tile(
            tensor, c, squares, start, stop, SWEEP, RULE, EXTRA, WEIGHT, GRAD, STATE, True
        )
        start += TILE

    # The remaining elements are accessed one by one. That needs more registers, so it is done half
    # a tile at a time. Each element is still added to the same partial sum, so alignment never
    # changes the order of a sum.
    this, other = halves(squares)
    while start < stop:
        this = sweep_tile(
            tensor, c, this, start, stop, SWEEP, RULE, EXTRA, WEIGHT, GRAD, STATE, False
        )
        this, other = other, this
        start += TILE // 2
    return Squares(this.momentum + other.momentum, this.gradient + other.gradient)
