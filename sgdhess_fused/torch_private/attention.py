"""A way to the attention inside `multi_head_attention_forward`, which no mode sees.

tests/torch_private/test_private_attention.py pins it.
"""

import types
from collections.abc import Callable
from typing import Any

from torch.nn import functional


def multi_head_attention_on(attention: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of torch's function that calls `attention` for `scaled_dot_product_attention`."""
    original = functional.multi_head_attention_forward
    names = original.__globals__ | {"scaled_dot_product_attention": attention}
    copy = types.FunctionType(original.__code__, names, argdefs=original.__defaults__)
    copy.__kwdefaults__ = original.__kwdefaults__
    return copy
