"""Other libraries' AdamW, which bench/test_update.py times wherever they are installed."""

import importlib
import importlib.util
from typing import NamedTuple

import torch
from torch import Tensor


class Peer(NamedTuple):
    label: str
    module: str
    name: str
    cases: tuple[str, ...]  # those of contenders.py that it is compared with
    devices: tuple[str, ...] = ("cpu", "cuda")
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)

    def obstacle(self, weight: Tensor) -> str | None:
        if weight.device.type not in self.devices or weight.dtype not in self.dtypes:
            return f"{self.label} does not take {weight.dtype} on {weight.device.type}"
        package = self.module.partition(".")[0]
        return None if importlib.util.find_spec(package) else f"{package} is not installed"

    def build(self, params: list[Tensor], lr: float) -> torch.optim.Optimizer:
        return getattr(importlib.import_module(self.module), self.name)(params, lr=lr)


_FULL, _LEAN = ("adam", "clipped-adam"), ("int8-adam",)
PEERS = {
    "deepspeed": Peer(
        "DeepSpeed's CPUAdam", "deepspeed.ops.adam", "DeepSpeedCPUAdam", _FULL, ("cpu",)
    ),
    "apex": Peer("apex's FusedAdam", "apex.optimizers", "FusedAdam", _FULL, ("cuda",)),
    "torchao": Peer("torchao's AdamW8bit", "torchao.optim", "AdamW8bit", _LEAN),
    "bitsandbytes": Peer("bitsandbytes' AdamW8bit", "bitsandbytes.optim", "AdamW8bit", _LEAN),
    "flashoptim": Peer(
        "FlashOptim's AdamW", "flashoptim", "FlashAdamW", _LEAN, ("cuda",), (torch.bfloat16,)
    ),
}


def tensors_in(value: object) -> list[Tensor]:
    """Returns the plain tensors in a state, also those inside a subclass or another object."""
    if type(value) is Tensor:
        return [value]
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    found = (tensor for member in members.values() for tensor in tensors_in(member))
    return list({tensor.data_ptr(): tensor for tensor in found}.values())
