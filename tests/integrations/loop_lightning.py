"""The job in Lightning."""

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from trainer_job import EPOCHS, WINDOW
from training import flat

from sgdhess_fused.integrations.lightning import HessianModuleMixin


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
    # Left to find its cluster, it starts MPI wherever mpi4py is installed, which can hang.
    plugins = [LightningEnvironment()] if job.ranks == 1 else []
    if job.precision == "bf16":
        plugins.append(MixedPrecision("bf16-mixed", job.device))
    elif job.precision == "fp16":
        plugins.append(MixedPrecision("16-mixed", job.device, job.scaler()))
    settings = dict(
        accelerator=job.device,
        devices=job.ranks,
        strategy="ddp" if job.ranks > 1 else "auto",
        plugins=plugins,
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
