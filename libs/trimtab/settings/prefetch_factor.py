"""How many batches each of a DataLoader's workers loads ahead."""

from typing import Any

from trimtab.settings.data_state import DataState
from trimtab.settings.loaders import Loader, for_each_loader
from trimtab.settings.rehearsal import samplers_of
from trimtab.settings.setting import Handle, Setting
from trimtab.settings.trainers import pass_argument


def install(handle: Handle) -> None:
    def adjust(loader: Any, known: Loader) -> None:
        if not loader.num_workers:
            return
        had = loader.prefetch_factor
        # An epoch that is cut short throws away what was loaded ahead.
        if unshareable := DataState(*samplers_of(loader)).unshareable:
            known.report(handle, had, f"its sampler depends on {unshareable}, and would skip more")
            return
        known.report(handle, had)
        loader.prefetch_factor = int(handle.wanted or had)

    for_each_loader(adjust)


SETTING = Setting(
    "prefetch_factor",
    "the batches that each worker loads ahead",
    takes=range(1, 257),
    causes=("data_loader",),
    install=install,
    propose=lambda had, machine: [2 * int(had), 4 * int(had)],
    edit=lambda value, seen: pass_argument(
        seen, "DataLoader", f"prefetch_factor={value}", f"dataloader_prefetch_factor={value}"
    ),
)
