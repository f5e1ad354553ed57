"""Questions about the device that both the Hessian term and the update ask."""

import torch


def scalar_dtype(device: torch.device) -> torch.dtype:
    """The dtype of sums and coefficients."""
    return torch.float32 if device.type == "mps" else torch.float64  # Metal has no fp64


def is_capturing() -> bool:
    """Whether a CUDA graph is capturing the current stream, so that nothing may wait for it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
