"""Hugging Face's Accelerate: its saves, its loaders and its share of the optimizer's work.

Steps are left to the integration beneath. Accelerate calls the real optimizer once for all the
batches that it accumulates, through PyTorch's GradScaler or DeepSpeed's engine where it has one.
"""

import sys

from trimtab import Job
from trimtab.integrations._wrapping import enclose, intercept

_LOADERS = ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader")


def install(job: Job) -> None:
    accelerator = sys.modules["accelerate.accelerator"].Accelerator
    enclose(accelerator, ("save_state", "save_model", "save"), job.checkpoint)
    enclose(accelerator, ("clip_grad_norm_", "clip_grad_value_"), job.optimizer)
    loaders = sys.modules.get("accelerate.data_loader")
    # These also move each batch to the device, or receive it from the first rank.
    for name in _LOADERS:
        loader = getattr(loaders, name, None)
        intercept(loader, "__iter__", lambda original, self: job.iterate(original(self)))
