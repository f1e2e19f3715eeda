"""Whether a DataLoader keeps its workers from one epoch to the next."""

from typing import Any

from trimtab.settings.loaders import Loader, for_each_loader
from trimtab.settings.setting import BOOLEAN, Effect, Handle, Setting
from trimtab.settings.trainers import pass_argument


def install(handle: Handle) -> None:
    def adjust(loader: Any, known: Loader) -> None:
        if loader.num_workers:
            known.report(handle, bool(loader.persistent_workers))
            if handle.wanted is not None:
                # A loader refuses the plain assignment, which is harmless before its first epoch.
                vars(loader)["persistent_workers"] = handle.wanted == "true"

    for_each_loader(adjust)


SETTING = Setting(
    "persistent_workers",
    "keeping a DataLoader's workers between epochs",
    takes=BOOLEAN,
    causes=("data_loader",),
    install=install,
    propose=lambda had, machine: ["true"],
    edit=lambda value, seen: pass_argument(
        seen,
        "DataLoader",
        f"persistent_workers={value.title()}",
        f"dataloader_persistent_workers={value.title()}",
    ),
    effect=Effect.RISK,
    risk="Workers that are kept miss what the script changes in its data set between epochs, "
    "such as a call of set_epoch.",
)
