"""What the guards rely on that is looked up and not run, and whether torch still has it.

Most of it needs a GPU, a process group or the compiler. tests/hessian/probes/ pins each item.
"""

import enum
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.torch_private import node_types
from sgdhess_fused.torch_private.distributed import ZERO_REDUNDANCY_MODULE


class Reach(enum.Enum):
    """Where a feature may be in use."""

    ANY = enum.auto()
    GPU = enum.auto()  # in a graph with tensors off the CPU
    FUNCTION = enum.auto()  # in a graph with a Python Function of torch's own
    PROCESS_GROUP = enum.auto()


class Feature(NamedTuple):
    operator: str  # as users know it
    reach: Reach
    # Each type of node, with what it must save if it is written in C++.
    rows: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    module: str | None = None  # where its Python is
    words: tuple[str, ...] = ()  # patterns that the module's source must hold

    def missing(self) -> list[str]:
        if self.module is None:
            return [lack for name, saved in self.rows.items() for lack in _lacks(name, saved)]
        # Importing them all would take longer than every other probe together.
        path = Path(torch.__file__).parents[1].joinpath(*self.module.split(".")).with_suffix(".py")
        if not path.is_file():
            return [self.module]
        source = path.read_text(encoding="utf-8")
        lost = [word for word in self.words if not re.search(rf"\b{word}\b", source)]
        return lost + [name for name in self.rows if not _defines(self.module, source, name)]


def _lacks(name: str, saved: tuple[str, ...]) -> list[str]:
    node_class = getattr(torch._C._functions, name, None)
    if node_class is None:
        return [name]
    return [f"{name}'s {each}" for each in saved if not hasattr(node_class, f"_saved_{each}")]


def _defines(module: str, source: str, node_type: str) -> bool:
    name = node_type.removesuffix("Backward")
    if function := getattr(sys.modules.get(module), name, None):
        return getattr(function, "_backward_cls", function).__name__ == node_type
    return f"class {name}(" in source


def function_package(node: Node) -> str | None:
    """The package that defines a Python Function's node. It uses no name that the guards use."""
    for value in vars(type(node)).values():
        if isinstance(value, type) and issubclass(value, torch.autograd.Function):
            return value.__module__.partition(".")[0]
    return None


def gamma_sample(concentration: Tensor) -> Tensor:
    """What `Gamma.rsample` runs, without drawing from torch's generator."""
    return torch._standard_gamma(concentration, torch.Generator().manual_seed(0))


_ATTENTION_SAVES = ("query", "key", "value", "output", "scale", "is_causal", "dropout_p")
_GPU_LAYERS = {"cuDNN's batch_norm": node_types.CUDNN_BATCH_NORM, "rms_norm": node_types.RMS_NORM}
_FSDP = "torch.distributed.fsdp"
FEATURES = [
    Feature(
        "fused attention on a GPU",
        Reach.GPU,
        {
            name: (*_ATTENTION_SAVES, *filter(None, [layout.bias_name]))
            for name, layout in node_types.ATTENTION.items()
            if "ForCpu" not in name
        },
    ),
    Feature("cuDNN's and MIOpen's RNNs", Reach.GPU, dict.fromkeys(node_types.VENDOR_RNN, ())),
    Feature("MPS's LSTM", Reach.GPU, {node_types.MPS_LSTM: ()}),
    Feature("cuDNN's and MIOpen's ctc_loss", Reach.GPU, dict.fromkeys(node_types.VENDOR_CTC, ())),
    Feature(
        "attention kernels called directly",
        Reach.GPU,
        {
            **dict.fromkeys(node_types.RAW_ATTENTION, ()),
            node_types.TOKEN_MAJOR_ATTENTION: node_types.TOKEN_MAJOR_SAVES,
        },
    ),
    Feature(
        "a gradient through a GPU's batch_norm",
        Reach.GPU,
        {n: each.tensors for n, each in node_types.NORM_GRADIENTS.items() if "Native" not in n},
    ),
    Feature("max_unpool", Reach.ANY, dict.fromkeys(node_types.MAX_UNPOOL, ("indices",))),
    Feature("as_strided_scatter", Reach.ANY, {node_types.AS_STRIDED_SCATTER: ()}),
    Feature("std_mean", Reach.ANY, {node_types.STD_MEAN: node_types.STD_MEAN_SAVES}),
    *(Feature(operator, Reach.ANY, rows) for operator, rows in node_types.STABLE.items()),
    *(
        Feature(operator, Reach.GPU, {layer.name: layer.tensors + layer.options})
        for operator, layer in _GPU_LAYERS.items()
    ),
    Feature(
        "torch.compile",
        Reach.FUNCTION,
        dict.fromkeys(node_types.COMPILED, ()),
        "torch._functorch._aot_autograd.runtime_wrappers",
    ),
    Feature(
        "SyncBatchNorm",
        Reach.FUNCTION,
        {node_types.SYNC_BATCH_NORM: ()},
        "torch.nn.modules._functions",
    ),
    Feature(
        "DTensor's from_local and to_local",
        Reach.FUNCTION,
        {node_types.FROM_LOCAL: (), node_types.TO_LOCAL: ()},
        "torch.distributed.tensor._api",
        ("forward_input_device_mesh", "forward_input_placements", "dtensor_spec"),
    ),
    Feature(
        "DTensor's redistribute",
        Reach.FUNCTION,
        {node_types.REDISTRIBUTE: ()},
        "torch.distributed.tensor._redistribute",
    ),
    Feature(
        "FSDP2's backward",
        Reach.FUNCTION,
        {node_types.FSDP2: ()},
        f"{_FSDP}._fully_shard._fsdp_param_group",
    ),
    *(
        Feature(operator, Reach.PROCESS_GROUP, module=module, words=words)
        for operator, module, words in [
            ("FSDP1's marks", f"{_FSDP}._common_utils", ("_fsdp_flattened",)),
            ("FSDP2's modules", "torch.distributed._composable_state", ("_module_state_mapping",)),
            (
                "FSDP2's groups",
                f"{_FSDP}._fully_shard._fsdp_state",
                ("self._fsdp_param_groups?", "self._comm_ctx"),
            ),
            (
                "FSDP2's parameters",
                f"{_FSDP}._fully_shard._fsdp_param_group",
                ("fsdp_params", "sharded_param", "_unsharded_param"),
            ),
            (
                "DDP around tensor parallelism",
                "torch.distributed.tensor.parallel.ddp",
                ("_st_info",),
            ),
            (
                "DistributedDataParallel",
                "torch.nn.parallel.distributed",
                ("self.reducer", "_delay_all_reduce_params", "require_backward_grad_sync"),
            ),
            ("ZeroRedundancyOptimizer", ZERO_REDUNDANCY_MODULE, ("class ZeroRedundancyOptimizer",)),
        ]
    ),
]
