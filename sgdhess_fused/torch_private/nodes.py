"""Private attributes of autograd nodes that the corrected loss reads."""

from typing import Any

import torch


def receives_float16(node: Any) -> bool:
    return any(metadata.dtype == torch.float16 for metadata in node._input_metadata)
