"""Records what a release promises: `python tests/release/record.py NAME`, with it installed.

The folder that it writes is committed and never changed; test_releases.py holds the package to it.
"""

import json
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import sgdhess_fused

OPTIONS = {
    "SGDHess": dict(lr=0.1, nesterov=True, weight_decay=0.1, max_norm=1.0),
    "NormalizedSGDHess": dict(lr=0.1, lookahead=True),
    "AdaptiveSGDHess": dict(lr=0.3, max_norm=2.0),
    "AdamHess": dict(lr=0.1, lookahead=True),
}


def take_steps(optimizer, seeds):
    """On random gradients and products. Returns the weights."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        grads, hvps = (
            [torch.randn(p.shape, generator=generator).to(p) for p in params] for _ in "gh"
        )
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step(hvps=None if optimizer.param_groups[0]["lookahead"] else hvps)
    optimizer.zero_grad()
    return [param.detach().clone() for param in params]


def used_optimizer(name):
    """Two groups and two dtypes, after one skipped step and three real ones."""
    params = [torch.ones(3, 2, dtype=torch.float64), torch.ones(5, dtype=torch.bfloat16)]
    groups = [{"params": params[:1]}, {"params": params[1:], "correction": 0.5}]
    optimizer = getattr(sgdhess_fused, name)(groups, skip_nonfinite=True, **OPTIONS[name])
    params[0].grad = torch.full_like(params[0], torch.nan)
    optimizer.step()
    take_steps(optimizer, range(3))
    return optimizer


def record(folder):
    from public_api import arguments, own_members, public_objects

    folder.mkdir()
    api = public_objects()
    for path, value in list(api.items()):
        members = own_members(value) if isinstance(value, type) else {}
        api |= {f"{path}.{name}": member for name, member in members.items()}
    lines = [f"{json.dumps(path)}: {json.dumps(arguments(api[path]))}" for path in sorted(api)]
    (folder / "api.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

    for name in OPTIONS:
        optimizer = used_optimizer(name)
        sample = {"pickle": pickle.dumps(optimizer), "weights_later": take_steps(optimizer, [3, 4])}
        torch.save(sample, folder / f"{name}.pt")

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    layer = sgdhess_fused.shard(torch.nn.Identity(), init_device_mesh("cpu", (1,)))
    (folder / "other_objects.pickle").write_bytes(pickle.dumps(other_objects(layer)))


def other_objects(sharded_layer):
    schedule = sgdhess_fused.CubeRootSchedule(sgdhess_fused.SGDHess([torch.ones(1)]), C=4.0, K=2.0)
    return sharded_layer, schedule, sgdhess_fused.HvpReport(True, 0.0, ()), sgdhess_fused.checkpoint


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "support"))
    record(Path(__file__).with_name(sys.argv[1]))
