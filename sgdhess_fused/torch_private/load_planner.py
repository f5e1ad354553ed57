"""A say in what torch.distributed.checkpoint asks of a checkpoint.

Its default planner wants every key of the state that it loads into, and trainers make their own
planners. tests/torch_private/test_private_load_planner.py pins each item.
"""

import functools
import io
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch

# From the flat state, which it may remove keys from, and the checkpoint's keys.
Adapter = Callable[[dict[str, Any], Collection[str]], "Inspection | None"]
# Keys of the checkpoint, not of tensors, and what is to see those of their values read so far.
Inspection = tuple[Collection[str], Callable[[dict[str, Any]], None]]


def adapt_loads(adapter: Adapter) -> None:
    """From now on, if torch.distributed.checkpoint has been imported. For one adapter only."""
    if module := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        _install(module.DefaultLoadPlanner, adapter)


@functools.cache
def _install(planner_class: Any, adapter: Adapter) -> None:
    create_local_plan = planner_class.create_local_plan

    @functools.wraps(create_local_plan)
    def adapted(planner: Any) -> Any:
        vars(planner).pop("load_bytes", None)  # of an earlier load
        if planner.flatten_state_dict and planner.metadata is not None:
            saved = planner.metadata.state_dict_metadata
            if inspection := adapter(planner.state_dict, saved):
                _inspect(planner, *inspection)
        return create_local_plan(planner)

    planner_class.create_local_plan = adapted


def _inspect(planner: Any, keys: Collection[str], see: Callable[[dict[str, Any]], None]) -> None:
    load_bytes, values = planner.load_bytes, {}
    unasked = {key for key in keys if key not in planner.state_dict}
    planner.state_dict.update(dict.fromkeys(unasked))

    def inspected(item: Any, stream: io.BytesIO) -> None:
        if (key := item.dest_index.fqn) in keys:
            values[key] = torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
            see(values)
        if key not in unasked:
            load_bytes(item, stream)

    planner.load_bytes = inspected
