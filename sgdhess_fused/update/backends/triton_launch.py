"""Compiles the Triton kernels and binds them to a device.

The signatures are written out rather than inferred from a first call. So no value, count or address
can cause a recompile, and a launch skips Triton's dispatcher.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from sgdhess_fused.kernels.hessian.displacement import displacement_kernel
from sgdhess_fused.kernels.update.offset import offset_kernel
from sgdhess_fused.kernels.update.sweep import sweep_kernel
from sgdhess_fused.kernels.update.upload import upload_kernel
from sgdhess_fused.update.backends.fused import Format
from sgdhess_fused.update.plan import Sweep
from sgdhess_fused.update.rule import RuleKernel, real_dtype

INTERPRETED = not isinstance(sweep_kernel, triton.JITFunction)
THREADS = 128
TYPES = {
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.bfloat16: tl.uint16,  # kernels/update/tile.py says why.
    torch.float16: tl.float16,
    torch.int8: tl.int8,
}


class Sizes(NamedTuple):
    tile_bytes: int  # the bytes of momentum in one tile
    page_words: int


# Eight 16-bit weights per thread make a 128-bit access. Kernel arguments are limited to 4 KiB.
GPU_SIZES = Sizes(tile_bytes=32 * THREADS, page_words=256)
# The interpreter's cost is per operation rather than per element, so it gets larger tiles.
SIZES = Sizes(tile_bytes=16384, page_words=32) if INTERPRETED else GPU_SIZES


class Kernel(NamedTuple):
    function: Any
    argument_types: tuple[Any, ...]
    constants: tuple[Any, ...] = ()

    def compile(self, target: Any) -> Any:
        names = self.function.arg_names
        types = (*self.argument_types, *["constexpr"] * len(self.constants))
        constants = dict(zip(names[len(self.argument_types) :], self.constants, strict=True))
        source = ASTSource(self.function, dict(zip(names, types, strict=True)), constants)
        options = {
            "num_warps": THREADS // target.warp_size,
            # This fits three programs on a multiprocessor. Without a cap, ptxas chooses to spill.
            "maxnreg": 168,
            # Fused multiply-adds could round differently in the aligned and unaligned loops.
            "enable_fp_fusion": False,
            "enable_reflect_ftz": False,  # This keeps subnormal values.
        }
        return triton.compile(source, target=target, options=options)

    def launcher(self, device: torch.device, programs: int) -> Callable[..., None]:
        """Compile and load the kernel. Call the result with `stream=` while `device` is current."""
        if INTERPRETED:
            return functools.partial(_interpret, self.function[(programs,)], self.constants)
        with torch.cuda.device(device):
            launch = _compiled(self, device)[programs, 1, 1]
        return lambda *arguments, stream: launch(*arguments, *self.constants, stream=stream)


def sweep(
    sweep: Sweep, rule: RuleKernel, format: Format, has_extra: bool, rounded: torch.dtype | None
) -> Kernel:
    weight, grad, real = (TYPES[dtype] for dtype in (*format.value, real_dtype(format.value[0])))
    state = real if rounded is None else TYPES[rounded]
    if sweep is Sweep.GRADIENT:  # It reads only g and h, so the other variants can be shared.
        has_extra, weight, state = False, grad, real
    if sweep is Sweep.TO_ITERATE or (sweep is Sweep.MEASURE and rule is RuleKernel.ADAM):
        has_extra = False  # These never touch the trend.
    tile = SIZES.tile_bytes * 8 // real.primitive_bitwidth
    types = ("*i64", "*fp64", "*fp64", "*fp64", "i32", "i32", "i32", "i32")
    constants = int(sweep), int(rule), has_extra, weight, grad, real, state, tile
    return Kernel(sweep_kernel, types, constants)


def displacement(dtype: torch.dtype, state_dtype: torch.dtype) -> Kernel:
    constants = TYPES[dtype], TYPES[state_dtype], SIZES.tile_bytes // dtype.itemsize
    return Kernel(displacement_kernel, ("*i64", "i32", "*fp64"), constants)


def offset(dtype: torch.dtype, state_dtype: torch.dtype) -> Kernel:
    real = real_dtype(dtype)
    constants = TYPES[dtype], TYPES[real], TYPES[state_dtype], SIZES.tile_bytes // real.itemsize
    return Kernel(offset_kernel, ("*i64", "i32", "*i32", "i32"), constants)


def upload() -> Kernel:
    return Kernel(upload_kernel, ("*i64", "i32", ("i64",) * SIZES.page_words))


@functools.cache
def _compiled(kernel: Kernel, device: torch.device) -> Any:
    """Compile once for each device, because a kernel stays bound to the first that loads it."""
    return kernel.compile(triton.runtime.driver.active.get_current_target())


def _interpret(run: Any, constants: tuple[Any, ...], *arguments: Any, stream: int) -> None:
    import numpy  # Only the interpreter needs NumPy.
    from triton.runtime.interpreter import TensorHandle

    def word(value: int) -> tl.tensor:
        """Make an int64, because the interpreter gives integers from 2³¹ to 2³² too few bytes."""
        return tl.tensor(TensorHandle(numpy.array([value], numpy.int64), tl.int64), tl.int64)

    typed = [tuple(map(word, each)) if isinstance(each, tuple) else each for each in arguments]
    with numpy.errstate(all="ignore"):  # A GPU does not warn of overflows either.
        run(*typed, *constants)
