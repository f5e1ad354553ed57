"""The Trainer's auto_find_batch_size starts again after running out of memory."""

import pytest
import torch
from loop_accelerate import scale_on_cpu
from trainer_loops import Job, trainer_arguments
from training import flat

from sgdhess_fused.integrations.hf_trainer import HessianTrainer

LARGEST = 3


def limit_memory(model, place, spared):
    """A batch of more than LARGEST rows fails at `place`, once `spared` have gone through."""
    batches, failures = [], []

    def fail(where):
        if where == place:
            failures.append(where)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB.")

    def after_forward(module, args, output):
        batches.append(len(output))
        if len(output) > LARGEST and len(batches) > spared:
            fail("forward")
            output.register_hook(
                lambda _: fail("correct" if torch.is_grad_enabled() else "backward")
            )

    model.network.register_forward_hook(after_forward)
    return failures


def trained(job, folder, batch, place=None, spared=0):
    model = job.model()
    failures = limit_memory(model, place, spared)
    arguments = trainer_arguments(
        folder, per_device_train_batch_size=batch, num_train_epochs=2, auto_find_batch_size=True
    )
    trainer = HessianTrainer(
        model,
        arguments,
        train_dataset=job.examples(),
        optimizers=job.optimizer(model),
        correct_every=job.every,
    )
    scale_on_cpu(trainer.accelerator, job)
    trainer.train()
    assert trainer.state.train_batch_size == LARGEST
    return flat(model.parameters()), failures


@pytest.mark.parametrize("place", ["forward", "correct", "backward"])
@pytest.mark.parametrize(
    ("job", "spared"),
    [(Job(), 0), (Job("adaptive", every=3), 2), (Job(precision="fp16"), 1)],
    ids=["at once", "within a window", "fp16"],
)
def test_it_trains_as_if_it_had_begun_with_the_smaller_batch(job, spared, place, tmp_path):
    weights, failures = trained(job, tmp_path, LARGEST + 2, place, spared)
    assert failures == [place] * 2
    assert torch.equal(weights, trained(job, tmp_path, LARGEST)[0])
