"""The job in a loop written with Accelerate."""

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from trainer_job import EPOCHS, WINDOW
from training import flat

from sgdhess_fused.integrations.accelerate import Corrector


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def scale_on_cpu(accelerator, job):
    """Accelerate sets up fp16 only for a GPU, and there with another first scale than the job's."""
    if job.precision == "fp16":
        accelerator.native_amp, accelerator.scaler = True, job.scaler()


def with_accelerate(job, folder, resume=False, integrated=True):
    accelerator = Accelerator(
        cpu=job.device == "cpu", gradient_accumulation_steps=WINDOW, mixed_precision=job.precision
    )
    scale_on_cpu(accelerator, job)
    model = job.model()
    optimizer, schedule = job.optimizer(model)
    model, optimizer, batches = accelerator.prepare(model, optimizer, job.batches())
    accelerator.register_for_checkpointing(schedule)  # if prepared, it would step once a rank
    correct = Corrector(accelerator, optimizer, correct_every=job.every) if integrated else None
    if resume:
        accelerator.load_state(folder / "first-epoch")
    for epoch in range(1 if resume else 0, EPOCHS):
        for batch in batches:
            with accelerator.accumulate(model):
                loss = model(**batch)["loss"]
                accelerator.backward(correct(loss) if correct else loss)
                if accelerator.sync_gradients and job.clip:
                    accelerator.clip_grad_norm_(model.parameters(), job.clip)
                optimizer.step()
                if accelerator.sync_gradients and not optimizer.step_was_skipped:
                    schedule.step()
                optimizer.zero_grad()
        if correct:
            with torch.no_grad():
                correct(model(**batch)["loss"])
        if epoch == 0:
            accelerator.save_state(folder / "first-epoch")
    optimizer.eval()
    return flat(model.parameters())
