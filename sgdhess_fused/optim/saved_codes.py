"""The two forms in which a checkpoint holds int8 state.

torch.distributed.checkpoint can load a tensor on any number of ranks only if its global shape and
meaning do not depend on the sharding. A block of codes does depend on it, unless it lies within one
row. So a parameter whose rows consist of whole blocks is saved as codes and scales, without a copy.
That covers the large matrices of most models. Any other is saved in bf16, which holds every code's
value exactly.
"""

from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import is_sharded, local, shard_count, sharded_like
from sgdhess_fused.update.codes import BLOCK, SCALES_PER_BLOCK
from sgdhess_fused.update.rule import ParamState, Rule
from sgdhess_fused.update.state import buffer_mismatch, making_state


def scales_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape in which the scales of a tensor's codes are saved."""
    return *tensor.shape[:-1], tensor.shape[-1] // BLOCK, SCALES_PER_BLOCK


def has_whole_blocks(tensor: Any) -> bool:
    """Whether each row of each shard consists of whole blocks."""
    if tensor.ndim < 2 or not tensor.numel():
        return False
    return tensor.shape[-1] % (BLOCK * shard_count(tensor, along=tensor.ndim - 1)) == 0


@making_state()
def to_save(rule: Rule, entry: ParamState, param: Tensor) -> ParamState:
    """Return a parameter's state in the form for a checkpoint."""
    rule.check_codes(entry, "a parameter")
    if "block_scales" not in entry:
        return entry
    coded = rule.coded_keys(entry)
    as_codes = all(_is_like(entry[key], param) for key in entry.keys() & rule.moment_keys)
    if as_codes and has_whole_blocks(param):
        scales = entry["block_scales"].view(scales_shape(local(param)))
        return entry | {"block_scales": sharded_like(param, scales, scales_shape(param))}
    rest = {key: value for key, value in entry.items() if key != "block_scales"}
    return rest | {key: rule.moment(entry, key) for key in coded}


def _is_like(codes: Tensor, param: Tensor) -> bool:
    is_rowwise = codes.dtype is torch.int8 and codes.is_contiguous()
    return is_rowwise and not buffer_mismatch(codes, param, may_be_coded=True)


def from_saved(rule: Rule, entry: ParamState, param: Tensor, name: str) -> ParamState:
    """Return a checkpoint's entry with any codes and scales as an optimizer holds them."""
    coded, scales = rule.coded_keys(entry), entry.get("block_scales")
    if not coded and scales is None:
        return entry
    is_whole = (
        len(coded) == len(entry.keys() & rule.moment_keys)
        and has_whole_blocks(param)
        and getattr(scales, "dtype", None) is torch.uint8
        and is_sharded(scales) == is_sharded(param)
        and local(scales).shape == scales_shape(local(param))
    )
    if not is_whole:
        raise ValueError(
            f"The checkpoint's int8 codes and block_scales for {name} do not fit together. That "
            "happens if torch has cast the state while loading it across state dtypes, or if the "
            "sharding cuts through a block of 32 elements. Pass planner=LoadPlanner() to dcp.load, "
            "or load into an optimizer with the state_dtype and the sharding of the saved run."
        )
    codes = {key: entry[key].contiguous() for key in coded}
    return entry | codes | {"block_scales": local(scales).reshape(-1, SCALES_PER_BLOCK)}
