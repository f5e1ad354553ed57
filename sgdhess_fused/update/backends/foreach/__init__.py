"""torch's multi-tensor operators, on any device, with no compiler.

The scalars are worked out on the host, so the device needs no float64, and a step waits for it.
"""

from sgdhess_fused.update.backends.foreach.runner import Runner
from sgdhess_fused.update.backends.reference import why_unavailable

__all__ = ["Runner", "why_unavailable"]
