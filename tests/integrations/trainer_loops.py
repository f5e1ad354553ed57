"""One small training job, run by a hand-written loop and by each library."""

from dataclasses import dataclass, field

import lightning
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from training import build, flat, network

from sgdhess_fused.integrations.accelerate import Corrector
from sgdhess_fused.integrations.hf_trainer import HessianTrainer
from sgdhess_fused.integrations.lightning import HessianModuleMixin
from sgdhess_fused.integrations.micro_batches import hessian_weight

# An epoch is windows of 4, 4 and 2 micro-batches on each rank.
BATCH, BATCHES, WINDOW, STEPS_AN_EPOCH, EPOCHS = 4, 10, 4, 3, 3
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Regression(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.network = network(dtype)

    def forward(self, x, labels):
        return {"loss": (self.network(x) - labels).square().mean()}


@dataclass
class Job:
    case: str = "plain"
    options: dict = field(default_factory=dict)
    every: int = 1
    clip: float | None = None
    precision: str = "no"
    ranks: int = 1

    @property
    def dtype(self):
        return torch.float64 if self.precision == "no" else torch.float32

    def model(self):
        return Regression(self.dtype)

    def optimizer(self, model):
        optimizer = build(self.case, model.parameters(), **self.options)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def examples(self):
        generator = torch.Generator().manual_seed(1)
        rows = torch.randn(BATCH * BATCHES * self.ranks, 5, generator=generator).to(self.dtype)
        return [{"x": row[:3], "labels": row[3:]} for row in rows]

    def batches(self):
        return DataLoader(self.examples(), BATCH)

    def scaler(self):
        # The first steps overflow.
        return torch.amp.GradScaler("cpu", init_scale=2.0**19, enabled=self.precision == "fp16")


def by_hand(job, library):
    """The weights that `library` should reach, and the number of steps that overflowed."""
    model, scaler, batches = job.model(), job.scaler(), list(job.batches())
    optimizer, schedule = job.optimizer(model)
    half, size, skips = HALF.get(job.precision), WINDOW * job.ranks, 0
    for step in range(EPOCHS * STEPS_AN_EPOCH):
        window = batches[step % STEPS_AN_EPOCH * size :][:size]
        for index, batch in enumerate(window):
            with torch.autocast("cpu", half, enabled=half is not None):
                loss = model(**batch)["loss"]
            if not job.options.get("lookahead"):
                loss = optimizer.correct(loss, hessian_weight(job.every, step, index // job.ranks))
            # Only Hugging Face's Trainer divides a short window by its own length.
            scaler.scale(loss / (len(window) if library == "trainer" else size)).backward()
        scaler.unscale_(optimizer)
        if job.clip:
            nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        skipped = scaler.get_scale() < scale
        skips += skipped
        if not skipped or library == "lightning":  # which never holds a scheduler back
            schedule.step()
        optimizer.zero_grad()
    return flat(model.parameters()), skips


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def scale_on_cpu(accelerator, job):
    """Accelerate sets up fp16 only for a GPU."""
    if job.precision == "fp16":
        accelerator.native_amp, accelerator.scaler = True, job.scaler()


def trainer_arguments(folder, **changes):
    settings = dict(
        output_dir=folder,
        use_cpu=True,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=WINDOW,
        num_train_epochs=EPOCHS,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    return transformers.TrainingArguments(**settings | changes)


def with_trainer(job, folder, resume=False, integrated=True):
    model = job.model()
    arguments = trainer_arguments(
        folder,
        max_grad_norm=job.clip or 0,
        bf16=job.precision == "bf16",
        fp16=job.precision == "fp16",
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="steps",
        save_steps=4,  # within an epoch
    )
    kind = HessianTrainer if integrated else transformers.Trainer
    trainer = kind(
        model,
        arguments,
        train_dataset=job.examples(),
        eval_dataset=job.examples()[:8],
        optimizers=job.optimizer(model),
        **({"correct_every": job.every} if integrated else {}),
    )
    scale_on_cpu(trainer.accelerator, job)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-4") if resume else None)
    return flat(model.parameters())


def with_accelerate(job, folder, resume=False, integrated=True):
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=WINDOW, mixed_precision=job.precision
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
    return flat(model.parameters())


class PlainModule(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.model, self.correct_every = job, job.model(), job.every

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    validation_step = training_step

    def configure_optimizers(self):
        optimizer, schedule = self.job.optimizer(self.model)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class MixedInModule(HessianModuleMixin, PlainModule):
    pass


def fit(module, folder, resume=False, **changes):
    job = module.job
    plugins = {
        "bf16": MixedPrecision("bf16-mixed", "cpu"),
        "fp16": MixedPrecision("16-mixed", "cpu", job.scaler()),
    }
    settings = dict(
        accelerator="cpu",
        devices=job.ranks,
        strategy="ddp" if job.ranks > 1 else "auto",
        plugins=plugins.get(job.precision),
        max_epochs=EPOCHS,
        accumulate_grad_batches=WINDOW,
        gradient_clip_val=job.clip,
        val_check_interval=5,  # also within a window
        use_distributed_sampler=False,
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer = lightning.Trainer(**settings | changes)
    batches = list(job.batches())[trainer.global_rank :: job.ranks]
    loaders = (DataLoader(part, batch_size=None) for part in (batches, batches[:1]))
    trainer.fit(module, *loaders, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    return flat(p.full_tensor() if isinstance(p, DTensor) else p for p in module.parameters())


def with_lightning(job, folder, resume=False, integrated=True):
    return fit((MixedInModule if integrated else PlainModule)(job), folder, resume)


LIBRARIES = {"trainer": with_trainer, "accelerate": with_accelerate, "lightning": with_lightning}
