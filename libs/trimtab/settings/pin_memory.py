"""Whether a DataLoader puts its batches in page-locked memory, from which a GPU copies faster."""

import sys
from typing import Any

from trimtab.settings.data_state import DataState
from trimtab.settings.loaders import Loader, for_each_loader
from trimtab.settings.setting import BOOLEAN, Handle, Setting
from trimtab.settings.trainers import pass_argument


def install(handle: Handle) -> None:
    def adjust(loader: Any, known: Loader) -> None:
        had = bool(loader.pin_memory)
        if not sys.modules["torch"].cuda.is_initialized():
            known.report(handle, had, "the job uses no GPU")
        elif DataState(loader.dataset, loader.collate_fn).uses_gpu:
            known.report(handle, had, "its batches may be on the GPU already")
        else:
            known.report(handle, had)
            loader.pin_memory = had if handle.wanted is None else handle.wanted == "true"

    for_each_loader(adjust)


SETTING = Setting(
    "pin_memory",
    "page-locked batches, which reach a GPU sooner",
    takes=BOOLEAN,
    causes=("data_loader", "gpu_idle"),
    install=install,
    propose=lambda had, machine: BOOLEAN,
    edit=lambda value, seen: pass_argument(
        seen, "DataLoader", f"pin_memory={value.title()}", f"dataloader_pin_memory={value.title()}"
    ),
)
