"""Each rank's peak memory for an exact AdamHess step under shard().

`pytest bench/test_shard_memory.py -s` prints the figures of docs/performance.md.
"""

import collections

import torch
from gloo_ranks import run
from gpt import GPT
from memory import peak_bytes
from torch import nn
from torch.distributed.tensor import DTensor

from sgdhess_fused import AdamHess, checkpoint, shard

SIZE = dict(layers=12, width=256, context=32)
MEBIBYTE = 2**20


def peak_of_a_step(checkpointed):
    """The weights' whole size, and the most that this rank holds: its shards, state and all."""
    torch.manual_seed(0)
    model = shard(GPT(**SIZE))
    opt = AdamHess(model.parameters(), backend="native")
    ids = torch.randint(256, (1, SIZE["context"]))

    def step():
        opt.correct(model(ids, ids, checkpoint if checkpointed else nn.Module.__call__)).backward()
        opt.step()
        opt.zero_grad()

    step()
    resident = [*model.parameters(), *(t for entry in opt.state.values() for t in entry.values())]
    shards = [t.to_local() if isinstance(t, DTensor) else t for t in resident]
    peak = sum(tensor.nbytes for tensor in shards) + peak_bytes(step)
    return sum(param.nbytes for param in model.parameters()), peak


def test_peak_memory_falls_with_the_number_of_ranks():
    peaks = collections.defaultdict(dict)
    for checkpointed, ranks in [(True, 1), (True, 2), (True, 4), (False, 4)]:
        weights, each = zip(*run(ranks, peak_of_a_step, checkpointed=checkpointed), strict=True)
        peaks[checkpointed][ranks] = max(each)
        print(
            f"{ranks} ranks, checkpointed={checkpointed}: {max(each) / MEBIBYTE:.1f} MiB, "
            f"{max(each) / weights[0]:.2f}× the whole weights' {weights[0] / MEBIBYTE:.1f} MiB"
        )
    assert peaks[True][2] < 0.6 * peaks[True][1]
    assert peaks[True][4] < 0.6 * peaks[True][2]
    # Without checkpoints, autograd keeps every gathered weight.
    assert peaks[True][4] < peaks[False][4] - 0.5 * weights[0]
