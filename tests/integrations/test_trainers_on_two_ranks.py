"""Each library on two gloo ranks, against one process's hand-written loop.

Run as a script, this file trains: it forks the ranks once the slow imports are done.
"""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from trainer_loops import LIBRARIES, Job, MixedInModule, by_hand, fit, reset_accelerate
from training import assert_identical, assert_same_weights
from two_processes import free_port, python

pytestmark = pytest.mark.slow

JOBS = {"part": Job("adam", every=3, clip=0.3, ranks=2), "adaptive": Job("adaptive", ranks=2)}
LOOKAHEAD = Job(options={"lookahead": True}, ranks=2)


class FullySharded(MixedInModule):
    def configure_model(self):
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])


def under_fsdp2(job, folder):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    options = dict(callbacks=None, enable_checkpointing=False, limit_val_batches=0)
    return fit(FullySharded(job), folder, strategy=strategy, **options)


def train_on_rank(rank, port, folder):
    launcher = dict(RANK=rank, LOCAL_RANK=rank, GROUP_RANK=0, WORLD_SIZE=2, LOCAL_WORLD_SIZE=2)
    launcher |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, TORCHELASTIC_RUN_ID="test")
    os.environ.update({name: str(value) for name, value in launcher.items()})
    results = {}
    for library, run in LIBRARIES.items():
        for name, job in JOBS.items():
            results[library, name] = run(job, folder / library / name)
            reset_accelerate()
    results["fsdp2", "lookahead"] = under_fsdp2(LOOKAHEAD, folder)
    with pytest.raises(RuntimeError) as refusal:
        under_fsdp2(Job(ranks=2), folder)
    results["fsdp2", "exact"] = str(refusal.value)
    torch.save(results, folder / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    python(__file__, folder)
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("library", LIBRARIES)
def test_ddp(ranks, library, name):
    first, second = (results[library, name] for results in ranks)
    assert_identical(first, second)
    assert_same_weights(first, by_hand(JOBS[name], library)[0])


def test_lightnings_fsdp2_needs_lookahead(ranks):
    for results in ranks:
        assert_same_weights(results["fsdp2", "lookahead"], by_hand(LOOKAHEAD, "lightning")[0])
        assert "FSDP2" in results["fsdp2", "exact"]
        assert "lookahead=True" in results["fsdp2", "exact"]


if __name__ == "__main__":
    gc.freeze()
    arguments = (free_port(), Path(sys.argv[1]))
    torch.multiprocessing.start_processes(train_on_rank, arguments, nprocs=2, start_method="fork")
