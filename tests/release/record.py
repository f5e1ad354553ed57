"""Records checkpoints and pickled optimizers with the installed release.

Run `python tests/release/record.py NAME` once for each release. The folder that it writes is
committed and never changed, and test_releases.py checks that the package still opens all of it.
"""

import copy
import io
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh

import sgdhess_fused

LEAN = dict(state_dtype=torch.bfloat16, kahan=False)
LIMITED = dict(max_correction=0.05, max_grad_norm=1.0)
# The class and options of each sample. Those whose names end in "eval" are saved in eval mode.
SAMPLES = {
    "sgd": ("SGDHess", dict(lr=0.1, weight_decay=0.1, max_norm=1.0)),
    "sgd-nesterov": ("SGDHess", dict(lr=0.1, nesterov=True)),
    "sgd-limited": ("SGDHess", dict(lr=0.1, **LIMITED)),
    "sgd-lookahead": ("SGDHess", dict(lr=0.1, lookahead=True)),
    "sgd-lean-eval": ("SGDHess", dict(lr=0.1, lookahead=True, **LEAN)),
    "normalized": ("NormalizedSGDHess", dict(lr=0.1, **LIMITED)),
    "normalized-lookahead": ("NormalizedSGDHess", dict(lr=0.1, lookahead=True)),
    "normalized-lean-eval": ("NormalizedSGDHess", dict(lr=0.1, lookahead=True, **LEAN)),
    "adaptive": ("AdaptiveSGDHess", dict(lr=0.3, max_norm=2.0)),
    "adaptive-limited-lean": ("AdaptiveSGDHess", dict(lr=0.3, **LIMITED, **LEAN)),
    "adam": ("AdamHess", dict(lr=0.1)),
    "adam-limited": ("AdamHess", dict(lr=0.1, **LIMITED)),
    "adam-lookahead": ("AdamHess", dict(lr=0.1, lookahead=True, max_grad_norm=1.0)),
    "adam-eval": ("AdamHess", dict(lr=0.1, lookahead=True)),
    "adam-lean": ("AdamHess", dict(lr=0.1, lookahead=True, **LEAN)),
    "wrapped": ("HessianCorrected", dict(correction=0.3)),
    "wrapped-limited": ("HessianCorrected", dict(max_correction=0.05)),
    "wrapped-lookahead": ("HessianCorrected", dict(lookahead=True)),
    "wrapped-eval": ("HessianCorrected", dict(lookahead=True)),
}
# Releases before 0.2.0 have no extrapolation, and so lack these.
PUSHED = dict(lookahead=True, extrapolation=0.6, extrapolation_beta=0.5, extrapolation_start=1)
SAMPLES |= {"adam-pushed": ("AdamHess", PUSHED), "wrapped-pushed": ("HessianCorrected", PUSHED)}
# They have no int8 state either.
INT8 = dict(PUSHED, state_dtype=torch.int8)
SAMPLES["adam-pushed-int8"] = "AdamHess", dict(INT8, kahan=False)
SAMPLES["wrapped-pushed-int8"] = "HessianCorrected", INT8
FORMS = {
    "nested": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
}


def model_and_optimizer(kind, **options):
    """Two parameter groups, one of float64 weights and one of bfloat16 weights."""
    width = 32 if options.get("state_dtype") is torch.int8 else 2  # Such rows are saved as codes.
    wide, narrow = torch.ones(3, width, dtype=torch.float64), torch.ones(5, dtype=torch.bfloat16)
    options.setdefault("max_correction", None)  # a default limit would outlast the load
    model = nn.ParameterDict({"wide": wide, "narrow": narrow})
    groups = [{"params": [model["wide"]]}, {"params": [model["narrow"]], "correction": 0.5}]
    if kind != "HessianCorrected":
        return model, getattr(sgdhess_fused, kind)(groups, skip_nonfinite=True, **options)
    inner = torch.optim.AdamW(groups[:1], lr=0.1), torch.optim.SGD(groups[1:], 0.1, momentum=0.8)
    return model, sgdhess_fused.HessianCorrected(*inner, **options)


def take_steps(optimizer, seeds):
    """Steps on random gradients and Hessian-vector products, and returns the weights."""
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


def exported(model, optimizer, form):
    parts = get_state_dict(model, optimizer, options=FORMS[form])
    return dict(zip(("model_state_dict", "optim_state_dict"), parts, strict=True))


def record_sample(name):
    """Saves one optimizer in every form after three steps, with the weights two steps later."""
    kind, options = SAMPLES[name]
    model, optimizer = model_and_optimizer(kind, **options)
    if kind != "HessianCorrected":  # one skipped step
        model["wide"].grad = torch.full_like(model["wide"], torch.nan)
        optimizer.step()
    take_steps(optimizer, range(3))
    if name.endswith("eval"):
        optimizer.eval()
    for form in FORMS:
        dcp.save(exported(model, optimizer, form), checkpoint_id=f"{name}/{form}", no_dist=True)
    torch.save(optimizer, f"{name}/pickled.pt")
    plain = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    optimizer.train()
    torch.save(plain | {"weights_later": take_steps(optimizer, [3, 4])}, f"{name}/plain.pt")


def sharded_run(shard):
    """A model whose sizes split unevenly over two ranks, and its optimizer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1)).double()
    shard(model, mesh=init_device_mesh("cpu", (2,)))
    options = dict(lr=0.05, correction=0.3, max_correction=None)
    return model, sgdhess_fused.AdamHess(model.parameters(), **options)


def train_sharded(model, optimizer, seeds):
    for seed in seeds:
        generator = torch.Generator().manual_seed(2 * seed + dist.get_rank())
        data = torch.randn(6, 5, generator=generator, dtype=torch.float64)
        optimizer.correct((model(data[:, :4]) - data[:, 4:]).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [param.detach().full_tensor() for param in model.parameters()]


def record_shard(rank):
    """A checkpoint written under shard(), which releases before 0.2.0 had."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    model, optimizer = sharded_run(sgdhess_fused.shard)
    train_sharded(model, optimizer, range(3))
    dcp.save(exported(model, optimizer, "nested"), checkpoint_id="shard/nested")
    later = train_sharded(model, optimizer, [3, 4])
    if rank == 0:
        torch.save(later, "shard/weights_later.pt")
    dist.destroy_process_group()


def record(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # distributed checkpoints record the path that they were given
        for name in SAMPLES:
            record_sample(name)
        if hasattr(sgdhess_fused, "shard"):
            torch.multiprocessing.spawn(record_shard, nprocs=2)
        with tarfile.open(folder / "samples.tar.xz", "w:xz") as archive:
            for path in filter(Path.is_file, sorted(Path().glob("*/**/*"))):
                member = tarfile.TarInfo(path.as_posix())  # with no owner and no date
                member.size = path.stat().st_size
                archive.addfile(member, io.BytesIO(path.read_bytes()))


if __name__ == "__main__":
    record(Path(__file__).resolve().with_name(sys.argv[1]))
