"""The fused step: its plan, state and device scalars, and the backends that run it."""
