"""The decorator of functions that kernels call."""

from collections.abc import Callable
from typing import Any

import triton


def device_function(function: Callable[..., Any]) -> Any:
    """`triton.jit`, less the interpreter's patching of the whole language at every call.

    The kernel's launch has patched it already, and doing so at each call is slow.
    """
    jitted = triton.jit(function)
    return jitted if isinstance(jitted, triton.JITFunction) else jitted.rewrite()
