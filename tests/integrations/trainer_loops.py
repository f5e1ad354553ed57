"""The job and every library's loop, for the tests that need all three libraries."""

from loop_accelerate import reset_accelerate, scale_on_cpu, with_accelerate
from loop_hf_trainer import trainer_arguments, with_trainer
from loop_lightning import MixedInModule, PlainModule, fit, with_lightning
from trainer_job import BATCH, BATCHES, WINDOW, Job, by_hand

__all__ = [
    "BATCH",
    "BATCHES",
    "LIBRARIES",
    "WINDOW",
    "Job",
    "MixedInModule",
    "PlainModule",
    "by_hand",
    "fit",
    "reset_accelerate",
    "scale_on_cpu",
    "trainer_arguments",
]

LIBRARIES = {"trainer": with_trainer, "accelerate": with_accelerate, "lightning": with_lightning}
