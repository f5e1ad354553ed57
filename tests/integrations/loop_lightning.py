"""The job in Lightning."""

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from trainer_job import EPOCHS, WINDOW, whole

from sgdhess_fused.integrations.lightning import HessianModuleMixin


class PlainModule(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.model, self.correct_every = job, job.model(), job.every

    def configure_model(self):
        if self.job.fsdp2:
            for unit in (self.model.network[0], self.model):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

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
    strategy = "ddp" if job.ranks > 1 else "auto"
    if job.fsdp2:
        strategy = ModelParallelStrategy(job.ranks, 1, job.fsdp2 == "SHARDED")
    settings = dict(
        accelerator=job.device,
        devices=job.ranks,
        strategy=strategy,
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
    return whole(module.parameters())


def with_lightning(job, folder, resume=False, integrated=True):
    return fit((MixedInModule if integrated else PlainModule)(job), folder, resume)
