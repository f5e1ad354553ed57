"""int8 state under FSDP2, with uneven and empty shards, and its checkpoints on other ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_ranks import on_ranks, run
from ranked_training import corrected, flat, mesh, my_share, plain, train, whole
from rules_oracle import PUSHED
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from sgdhess_fused import AdamHess, HessianCorrected, LoadPlanner

pytestmark = pytest.mark.slow

FORMS = {
    "sharded": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True),
}


class Job:
    """Two of its matrices have rows of whole blocks, and the last leaves some rank no row."""

    def __init__(self, kind="adam", state_dtype=torch.int8, lookahead=True):
        torch.manual_seed(0)
        layers = nn.Linear(64, 7), nn.Tanh(), nn.Linear(7, 32), nn.Tanh(), nn.Linear(32, 1)
        self.model = nn.Sequential(*layers)
        if dist.get_world_size() > 1:
            fully_shard(self.model, mesh=mesh())
        options = dict(PUSHED, state_dtype=state_dtype, lookahead=lookahead, max_correction=None)
        if kind == "adam":
            self.opt = AdamHess(self.model.parameters(), 0.01, max_grad_norm=1.0, **options)
        else:
            self.opt = HessianCorrected(torch.optim.AdamW(self.model.parameters(), 0.01), **options)
        self.backward = plain if lookahead else corrected

    def train(self, steps):
        before = flat(self.model.parameters())
        rows = (torch.randn(12, 65, generator=torch.Generator().manual_seed(t)) for t in steps)
        train(self.model, self.opt, my_share([row.split(64, 1) for row in rows]), self.backward)
        return flat(self.model.parameters()) - before

    def export(self, form):
        exported = get_state_dict(self.model, self.opt, options=FORMS[form])
        return dict(zip(("model_state_dict", "optim_state_dict"), exported, strict=True))

    def values(self):
        rule, entries = self.opt.rule, [self.opt._rule_state()[p] for p in self.model.parameters()]
        keys = [key for key in rule.moment_keys if key in entries[0]]
        return [whole(rule.moment(entry, key)).float() for entry in entries for key in keys]


def start(folder, form, **job):
    (job := Job(**job)).train(range(3))
    if form != "full":
        dcp.save(job.export(form), checkpoint_id=folder)
    elif (exported := job.export(form)) and dist.get_rank() == 0:
        torch.save(exported, folder / "full.pt")
    return job.values(), job.train(range(3, 5))


def resume(folder, form, converts=False, **job):
    job = Job(**job)
    if form == "full":
        loaded = torch.load(folder / "full.pt")
    else:
        planner = LoadPlanner() if converts else None
        dcp.load(loaded := job.export(form), checkpoint_id=folder, planner=planner)
    set_state_dict(job.model, job.opt, **loaded, options=FORMS[form])
    return job.values(), job.train(range(3, 5))


def assert_alike(moved, other):
    """Other ranks draw other random bits, so the steps agree only up to the rounding."""
    assert (moved - other).norm() < 0.1 * other.norm()


def trained(**job):
    return Job(**job).train(range(5))


@pytest.mark.parametrize("lookahead", [True, False])
def test_shards_train_as_fp32_state_does(lookahead):
    want = run(1, trained, lookahead=lookahead, state_dtype=None)[0]
    assert_alike(run(3, trained, lookahead=lookahead)[0], want)


@pytest.mark.parametrize(
    ("kind", "form"),
    [("adam", "sharded"), ("adam", "flattened"), ("adam", "full"), ("wrapped", "sharded")],
)
def test_saved_on_two_ranks_resumes_on_one_two_and_three(kind, form, tmp_path):
    saved, moved = run(2, start, folder=tmp_path, form=form, kind=kind)[0]
    for size in (1, 2, 3):
        loaded, later = run(size, resume, folder=tmp_path, form=form, kind=kind)[0]
        for got, want in zip(loaded, saved, strict=True):
            # In other blocks, a value may become one of the small ones, whose codes are coarse.
            is_exact = size == 2 or (want.ndim == 2 and want.shape[1] % 32 == 0)
            torch.testing.assert_close(got, want, rtol=0 if is_exact else 0.13, atol=0)
        assert_alike(later, moved)
        assert size != 2 or torch.equal(later, moved)


@pytest.mark.parametrize(("before", "after"), [(torch.int8, None), (None, torch.int8)], ids=str)
def test_another_state_dtype_on_other_ranks(before, after, tmp_path):
    place = dict(folder=tmp_path, form="sharded")
    saved, moved = run(2, start, state_dtype=before, **place)[0]
    loaded, later = run(3, resume, state_dtype=after, converts=True, **place)[0]
    torch.testing.assert_close(loaded, saved, rtol=0.13 if after else 0, atol=0)
    assert_alike(later, moved)


@pytest.mark.parametrize(("width", "dtype"), [(128, torch.int8), (96, torch.bfloat16)], ids=str)
@on_ranks(2)
def test_codes_are_saved_only_if_no_shard_cuts_a_block(width, dtype):
    values = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    weight = nn.Parameter(distribute_tensor(values, mesh(), [Shard(1)]))
    weight.grad = weight.detach().clone()
    optimizer, other = (AdamHess([weight], lookahead=True, state_dtype=d) for d in ("int8", None))
    optimizer.step()
    checkpoint = optimizer.state_dict()
    assert checkpoint["state"][0]["exp_avg"].dtype is dtype
    other.load_state_dict(checkpoint)
    torch.testing.assert_close(
        whole(other.state[weight]["exp_avg"]), values / 10, rtol=0.26, atol=0
    )
