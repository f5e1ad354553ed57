"""`Hessian` and `theory.estimate` under DDP and FSDP2, against one process."""

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import on_ranks
from ranked_training import batches, flat, mesh, network, squared_error
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from sgdhess_fused import Hessian, checkpoint, hvp, theory
from sgdhess_fused.distributed.dtensor import is_sharded

pytestmark = pytest.mark.slow
each_wrapper = pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "fsdp2 checkpoint"])


class Model(torch.nn.Module):
    def __init__(self, call=torch.nn.Module.__call__):
        super().__init__()
        layers, self.call = network(), call
        self.front, self.back = layers[:3], layers[3:]

    def forward(self, x):
        return self.back(self.call(self.front, x))


def wrapped(wrapper):
    if wrapper == "ddp":
        return DistributedDataParallel(Model())
    model = Model(checkpoint) if "checkpoint" in wrapper else Model()
    fully_shard(model.front, mesh=mesh())
    return fully_shard(model, mesh=mesh())


def mine(batch, sizes):
    return tuple(tensor.split(sizes)[dist.get_rank()] for tensor in batch)


def over(model, data):
    return (lambda batch: squared_error(model, batch)), list(model.parameters()), data


@each_wrapper
@pytest.mark.parametrize("form", ["one loss", "uneven batches"])
@on_ranks(2)
def test_products_and_eigenpairs(wrapper, form):
    model, alone, data = wrapped(wrapper), Model(), batches(steps=1 if form == "one loss" else 2)
    params = list(model.parameters())
    if form == "one loss":
        loss = squared_error(model, mine(data[0], 6))
        # After a forward pass, the root module lists its unsharded weights.
        hessian = Hessian(loss, model.parameters())
    else:
        hessian = Hessian(*over(model, [mine(batch, [4, 8]) for batch in data]))
    whole = Hessian(*over(alone, data))
    for power in (1, 2):
        parts = [param.detach().sin() ** power for param in alone.parameters()]
        shards = parts
        if wrapper != "ddp":
            pairs = zip(parts, params, strict=True)
            shards = [distribute_tensor(v, mesh(), p.placements) for v, p in pairs]
        torch.testing.assert_close(flat(hessian @ shards), flat(whole @ parts))
    values, vectors = hessian.eigenpairs(2, tolerance=1e-6)
    want, want_vectors = whole.eigenpairs(2, tolerance=1e-6)
    torch.testing.assert_close(values, want)
    assert (len(vectors) < len(want_vectors)) == (wrapper != "ddp")
    overlap = flat(hessian.unflatten(vectors[:, 0])) @ want_vectors[:, 0]
    assert overlap.abs().item() == pytest.approx(1)
    squared_error(model, data[0]).backward()  # The model can still be trained.
    squared_error(alone, data[0]).backward()
    torch.testing.assert_close(*(flat(p.grad for p in m.parameters()) for m in (model, alone)))


@on_ranks(2)
def test_hvp_averages_over_the_ranks_for_unsharded_weights_too():
    model, alone, (batch,) = wrapped("fsdp2"), Model(), batches(steps=1)
    loss = squared_error(model, mine(batch, 6))
    params = list(model.parameters())
    assert not all(map(is_sharded, params))
    found = hvp(loss, params, map(torch.ones_like, params))
    want = hvp(
        squared_error(alone, batch), alone.parameters(), map(torch.ones_like, alone.parameters())
    )
    torch.testing.assert_close(flat(found), flat(want))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@on_ranks(2)
def test_the_constants_are_those_of_the_ranks_joint_batches(wrapper):
    data = batches(steps=2)
    found = theory.estimate(*over(wrapped(wrapper), [mine(batch, [4, 8]) for batch in data]))
    want = theory.estimate(*over(Model(), data))
    assert found._replace(rho=0) == pytest.approx(want._replace(rho=0), rel=1e-2)
    assert found.rho == pytest.approx(want.rho, rel=0.3)


@on_ranks(2)
def test_ranks_with_different_numbers_of_batches():
    data = batches(steps=3)
    own, vector = data[dist.get_rank() :: 2], torch.ones(len(flat(Model().parameters())))
    found = Hessian(*over(wrapped("ddp"), own)) @ vector
    torch.testing.assert_close(found, Hessian(*over(Model(), data)) @ vector)
    with pytest.raises(RuntimeError, match="same number of batches"):
        Hessian(*over(wrapped("fsdp2"), own)).trace()
