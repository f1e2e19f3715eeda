"""Hugging Face's Accelerate: its saves, its loaders and its share of the optimizer's work.

Steps are left to the integration beneath. Accelerate calls the real optimizer once for all the
batches that it accumulates, through PyTorch's GradScaler or DeepSpeed's engine where it has one.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from trimtab import Job
from trimtab.integrations._marking import enclose, replace

_LOADERS = ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader")
_END = object()


def install(job: Job) -> None:
    accelerator = sys.modules["accelerate.accelerator"].Accelerator
    enclose(accelerator, ("save_state", "save_model", "save"), job.checkpoint)
    enclose(accelerator, ("clip_grad_norm_", "clip_grad_value_"), job.optimizer)
    loaders = sys.modules.get("accelerate.data_loader")
    for name in _LOADERS:
        if loader := getattr(loaders, name, None):
            replace(loader, "__iter__", partial(_timed_batches, job))


def _timed_batches(job: Job, original: Any) -> Callable[..., Any]:
    """These loaders also move each batch to the device, or receive it from the first rank."""

    def iterate(loader: Any) -> Iterator[Any]:
        batches = original(loader)
        while True:
            with job.loading():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch
            del batch  # Or this batch would stay in memory while the next one loads.

    return iterate
