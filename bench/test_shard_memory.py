"""Each rank's peak memory for an AdamHess step under FSDP2 and under shard().

`pytest bench/test_shard_memory.py -s` prints the figures of docs/performance.md.
"""

import functools

from gloo_ranks import run
from memory import peak_bytes
from sharded_steps import Job
from torch.distributed.tensor import DTensor

SIZE = dict(layers=12, width=256, context=32)


def peak_of_a_step(**job):
    """The most that this rank holds, shards and state included, over the whole weights' size."""
    job = Job(SIZE, rows=1, **job)
    job.step()
    params = list(job.model.parameters())
    state = (tensor for entry in job.optimizer.state.values() for tensor in entry.values())
    shards = [t.to_local() if isinstance(t, DTensor) else t for t in (*params, *state)]
    # The profiler misses what gloo's threads happen to free, which can only overstate a peak.
    peak = sum(tensor.nbytes for tensor in shards) + min(peak_bytes(job.step) for _ in range(3))
    return peak / sum(param.nbytes for param in params)


@functools.cache
def peak(ranks, wrapper, way="exact", checkpointed=True):
    found = max(run(ranks, peak_of_a_step, wrapper=wrapper, way=way, checkpointed=checkpointed))
    print(f"{wrapper}, {way}, {ranks} ranks, checkpointed={checkpointed}: {found:.2f}")
    return found


def test_fsdp2_needs_little_more_than_shard():
    assert peak(4, "fsdp2") <= 1.25 * peak(4, "shard")


def test_peak_memory_falls_with_the_number_of_ranks():
    assert peak(2, "shard") < 0.6 * peak(1, "shard")
    assert peak(4, "shard") < 0.6 * peak(2, "shard")
    assert peak(4, "fsdp2") < 0.65 * peak(2, "fsdp2")  # on one rank it gathers nothing
    for wrapper in ("fsdp2", "shard"):
        # Without checkpoints, every gathered weight stays until the second pass.
        assert peak(4, wrapper) < peak(4, wrapper, checkpointed=False) - 0.5


def test_a_pass_of_its_own_holds_the_whole_product():
    assert peak(4, "fsdp2", "lookahead") < peak(4, "fsdp2") < peak(4, "fsdp2", "limited")
