"""Accelerate's FSDP2 settings, as an exact step needs them."""

from accelerate import Accelerator

from sgdhess_fused.hessian.checkpoint import checkpoint
from sgdhess_fused.torch_private.distributed import set_wrapped_checkpoints


def replace_checkpointing(accelerator: Accelerator) -> None:
    """The plugin's `activation_checkpointing` is torch's, which saves nothing in an exact step."""
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if plugin is None or not plugin.activation_checkpointing:
        return
    if getattr(plugin, "activation_checkpointing_offload", False):
        raise ValueError(
            "The second-order checkpoint cannot offload. Turn activation_checkpointing_offload "
            "off, or use lookahead=True, which keeps torch's checkpoint."
        )
    for model in accelerator._models:
        set_wrapped_checkpoints(model, checkpoint)
