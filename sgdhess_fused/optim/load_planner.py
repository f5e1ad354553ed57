"""Loads distributed checkpoints whose keys differ from those of the current format."""

import functools
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, Metadata, TensorStorageMetadata

from sgdhess_fused.distributed.dtensor import local, sharded_like
from sgdhess_fused.optim import checkpoint_format, saved_codes
from sgdhess_fused.optim.checkpoint_format import (
    Checkpoint,
    ParamCounts,
    is_placeholder,
    placeholder,
)

# torch joins nested keys with dots: ROOT.param_groups.GROUP.OPTION and ROOT.state.PARAMETER.NAME.
# GROUP is a number, or under flatten_optimizer_state_dict=True the name of each of its parameters.
_OUR_GROUP = re.compile(r"((?:.*\.)?)param_groups\.(.+)\.format_version")
_TORCH_BUFFERS = ("momentum_buffer", "exp_avg", "exp_avg_sq")
_NO_BUFFER = (torch.bool, torch.uint8)  # the dtypes of placeholders and of block scales


class LoadPlanner(DefaultLoadPlanner):
    """A planner for `torch.distributed.checkpoint.load` that also opens older checkpoints.

    torch's default planner fails if the checkpoint lacks a key of the state that it loads into.
    This one also loads checkpoints from version 0.1.0 or earlier, those of torch's optimizers (such
    as AdamW's, loaded into AdamHess), and those saved with another `kahan`, `nesterov`,
    `extrapolation` or `state_dtype`. It treats the model and other optimizers as torch does. Pass
    the loaded state on to `set_state_dict` or `load_state_dict`, which checks and converts it.

    Args:
        flatten_state_dict, flatten_sharded_tensors, allow_partial_load: as in the base class.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> from torch.distributed.checkpoint import state_dict as sd
        >>> from sgdhess_fused import AdamHess, LoadPlanner
        >>> model = torch.nn.Linear(2, 1)
        >>> adamw = torch.optim.AdamW(model.parameters(), lr=0.5)
        >>> _ = dcp.save(sd.get_optimizer_state_dict(model, adamw), checkpoint_id="run")
        >>> optimizer = AdamHess(model.parameters())
        >>> state = sd.get_optimizer_state_dict(model, optimizer)
        >>> dcp.load(state, checkpoint_id="run", planner=LoadPlanner())
        >>> sd.set_optimizer_state_dict(model, optimizer, state)
        >>> optimizer.param_groups[0]["lr"]
        0.5
    """

    def set_up_planner(
        self, state_dict: Checkpoint, metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        """Give each of this package's optimizers in `state_dict` the keys that were saved."""
        super().set_up_planner(state_dict, metadata, is_coordinator)
        self._saved = metadata.state_dict_metadata if metadata else {}
        self._saved_names, self._wanted_names = _by_owner(self._saved), _by_owner(self.mappings)
        unclaimed = [owner for owner in self._saved_names if owner not in self._wanted_names]

        @functools.cache
        def is_all_claimed(root: str) -> bool:
            return not any(owner.startswith(f"{root}state.") for owner in unclaimed)

        for match in filter(None, map(_OUR_GROUP.fullmatch, list(self.mappings))):
            root, group = match[1], match[0].removesuffix("format_version")
            if group + "eval_mode" not in self.mappings or not self._saved_names[group]:
                continue
            is_flattened = group + "params" not in self.mappings
            if is_flattened and ParamCounts(*self.state_dict[group + "param_counts"]).empty_groups:
                raise ValueError(
                    "With flatten_optimizer_state_dict=True, torch cannot load into an optimizer "
                    "that has a group without parameters. Build the optimizer without that group."
                )
            is_wrapper = self.state_dict[group + "rule"] == checkpoint_format.WRAPPER_RULE
            prefix = checkpoint_format.WRAPPER_PREFIX if is_wrapper else ""
            members = [match[2]] if is_flattened else self.state_dict[group + "params"]
            for entry in (f"{root}state.{member}." for member in members):
                # If saved state goes unclaimed, a parameter without any may only have another name.
                if self._saved_names[entry] or not is_all_claimed(root):
                    self._adapt_entry(entry, prefix, is_flattened)
                else:  # the parameter had never had a gradient
                    for name in self._wanted_names[entry]:
                        self._mark_absent(entry + name)
            self._adapt_group(root, group)

    def _adapt_group(self, root: str, group: str) -> None:
        saved, wanted = self._saved_names[group], self._wanted_names[group]
        for name in wanted - saved:
            self._mark_absent(group + name)
        for key in (group + name for name in wanted & saved):  # an lr may be a tensor on one side
            if (empty := self._empty_like_saved(key)) is not None:
                self.state_dict[key] = self._replace(key, empty)
        others = {name: group + name for name in saved - wanted - {"params", "param_names"}}
        counts = {name: root + name for name in ("skips", "dropped_terms")}  # in older formats
        others |= {k: v for k, v in counts.items() if v in self._saved and v not in self.mappings}
        if others:
            # set_state_dict may drop the keys that the optimizer lacks, such as a scheduler's or
            # another optimizer's. So they travel in a dict in place of the rule's name.
            path, options = self.mappings[group + "rule"], self._replace(group + "rule", {})
            for name, key in (others | {"rule": group + "rule"}).items():
                if key in self._saved:
                    self.mappings[key] = (*path, name)
                    self.state_dict[key] = options[name] = self._empty_like_saved(key)

    def _empty_like_saved(self, key: str) -> Tensor | None:
        if isinstance(stored := self._saved[key], TensorStorageMetadata):
            return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")
        return None

    def _adapt_entry(self, entry: str, prefix: str, is_flattened: bool) -> None:
        saved, wanted = self._saved_names[entry], self._wanted_names[entry]
        if dropped := sorted(saved - wanted):
            raise ValueError(
                f"The checkpoint has {entry}{dropped[0]}, and the optimizer's state has no place "
                "for it. Use the optimizer class that saved it. Load into what get_state_dict "
                "returns for a new optimizer without gradients, and freeze parameters afterwards."
            )
        ours = {name: self.state_dict[entry + name] for name in wanted if name.startswith(prefix)}
        buffers = [v for v in ours.values() if isinstance(v, Tensor) and v.dtype not in _NO_BUFFER]
        for name, value in ours.items():
            key, stored = entry + name, self._saved.get(entry + name)
            if stored is None and name not in _TORCH_BUFFERS:  # torch reports a missing moment
                self._mark_absent(key)
            if not (isinstance(stored, TensorStorageMetadata) and isinstance(value, Tensor)):
                continue
            dtype = stored.properties.dtype
            if dtype == torch.bool and not stored.size.numel():
                self.state_dict[key] = self._replace(key, placeholder(value.device))
            elif is_placeholder(value) and is_flattened:
                raise ValueError(
                    f"The checkpoint has {key}, but this optimizer does not. With "
                    "flatten_optimizer_state_dict=True, both must have it. Build the optimizer "
                    "with the `kahan`, `nesterov`, `extrapolation` and `state_dtype` that it was "
                    "saved with."
                )
            elif name == prefix + "block_scales":
                scales = _empty_scales(max(buffers, key=Tensor.dim), key)
                self.state_dict[key] = self._replace(key, scales)
            elif is_placeholder(value) or (value.ndim and value.dtype != dtype):
                # The saved dtype is kept, so that load_state_dict sees what the checkpoint holds.
                like = next((each for each in buffers if each.shape == stored.size), value)
                self.state_dict[key] = self._replace(key, torch.empty_like(like, dtype=dtype))

    def _mark_absent(self, key: str) -> None:
        self._replace(key, placeholder())
        del self.state_dict[key]

    def _replace(self, key: str, value: Any) -> Any:
        """Put `value` into the caller's nested state at the flat `key`, and return it."""
        *path, last = self.mappings[key]
        node: Any = self.original_state_dict
        for part in path:  # torch has turned the parameters' numbers into strings
            node = node[int(part) if isinstance(node, dict) and part not in node else part]
        node[last] = value
        return value


def _empty_scales(buffer: Tensor, key: str) -> Tensor:
    if not saved_codes.has_whole_blocks(buffer):
        raise ValueError(
            f"The checkpoint has int8 state, and this sharding cuts through the blocks of {key}. "
            "Load it with the sharding that saved it into an optimizer with another state_dtype, "
            "and save that."
        )
    shard = local(buffer)
    scales = shard.new_empty(saved_codes.scales_shape(shard), dtype=torch.uint8)
    return sharded_like(buffer, scales, saved_codes.scales_shape(buffer))


def _by_owner(keys: dict[str, Any]) -> defaultdict[str, set[str]]:
    """Group the last parts of flat keys by what precedes them."""
    names = defaultdict(set)
    for key in keys:
        owner, dot, name = key.rpartition(".")
        names[owner + dot].add(name)
    return names
