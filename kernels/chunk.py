"""The walk over one chunk of one tensor, tile by tile."""

import triton.language as tl

from .element import adam_element, momentum_element
from .helper import helper
from .lanes import Tile
from .records import Tensor
from .scalars import Coefficients

CHUNK = tl.constexpr(16384)


@helper
def pointers(
    address: tl.tensor, offsets: tl.tensor, STORED: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    base = address.to(tl.pointer_type(STORED))
    if WHOLE:
        base = tl.multiple_of(base, 16)
    return base + offsets


@helper
def sweep_tiles(
    tensor: Tensor,
    c: Coefficients,
    start: tl.tensor,
    stop: tl.tensor,
    momentum: tl.tensor,
    gradient: tl.tensor,
    SWEEP: tl.constexpr,
    ADAM: tl.constexpr,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    TILE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """WHOLE promises full tiles at 16-byte boundaries. `start` is a multiple of TILE."""
    REAL: tl.constexpr = c.keep.dtype
    lanes = tl.arange(0, TILE)
    number = start // TILE
    while number * TILE < stop:
        offsets = number * TILE + lanes
        tile = Tile(
            pointers(tensor.weight, offsets, WEIGHT, WHOLE),
            pointers(tensor.grad, offsets, GRAD, WHOLE),
            pointers(tensor.hvp, offsets, GRAD, WHOLE),
            pointers(tensor.momentum, offsets, REAL, WHOLE),
            pointers(tensor.second, offsets, REAL, WHOLE),
            pointers(tensor.compensation, offsets, WEIGHT, WHOLE),
            tl.full((), 1, tl.int1) if WHOLE else offsets < stop,
        )
        if ADAM:
            momentum, gradient = adam_element(tile, tensor, c, momentum, gradient, SWEEP)
        else:
            momentum, gradient = momentum_element(tile, tensor, c, momentum, gradient, SWEEP)
        number += 1
    return momentum, gradient


@helper
def sweep_chunk(
    tensor: Tensor,
    c: Coefficients,
    chunk: tl.tensor,
    SWEEP: tl.constexpr,
    ADAM: tl.constexpr,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each lane's two sums of squares.

    Both walks add an element to the same lane, so alignment never changes the order of a sum.
    """
    start = chunk * CHUNK
    stop = tl.minimum(start + CHUNK, tensor.numel)
    addresses = tensor.weight | tensor.grad | tensor.hvp | tensor.momentum
    aligned = (addresses | tensor.second | tensor.compensation) & 15 == 0
    middle = tl.where(aligned, stop // TILE * TILE, start)

    zeros = tl.full((TILE,), 0, tl.float64)
    momentum, gradient = sweep_tiles(
        tensor, c, start, middle, zeros, zeros, SWEEP, ADAM, WEIGHT, GRAD, TILE, True
    )
    return sweep_tiles(
        tensor, c, middle, stop, momentum, gradient, SWEEP, ADAM, WEIGHT, GRAD, TILE, False
    )
