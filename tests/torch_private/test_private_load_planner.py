"""Pins what torch_private/load_planner.py relies on."""

import inspect

import pytest
import torch
import torch.distributed.checkpoint as dcp

from sgdhess_fused.torch_private.load_planner import adapt_loads

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_an_adapter_drops_flat_keys_and_sees_values(tmp_path, monkeypatch):
    planner, seen = dcp.DefaultLoadPlanner, {}
    # Without the package's own adapter, and undone afterwards.
    monkeypatch.setattr(planner, "create_local_plan", inspect.unwrap(planner.create_local_plan))

    def adapter(wanted, saved):
        assert set(saved) == {"a.tensor", "a.asked", "a.unasked"}
        del wanted["a.absent"]
        return {"a.asked", "a.unasked"}, seen.update

    dcp.save({"a": {"tensor": torch.ones(2), "asked": 1, "unasked": 2}}, checkpoint_id=tmp_path)
    state = {"a": {"tensor": torch.zeros(2), "asked": 0, "absent": 3}}
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(state, checkpoint_id=tmp_path)
    adapt_loads(adapter)
    dcp.load(state, checkpoint_id=tmp_path)
    assert state["a"].pop("tensor").tolist() == [1, 1]
    assert state == {"a": {"asked": 1, "absent": 3}}
    assert seen == {"a.asked": 1, "a.unasked": 2}
