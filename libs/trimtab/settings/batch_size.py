"""The samples in each of a DataLoader's batches."""

from typing import Any

from trimtab.settings.hooks import before_call, steps_made, when_imported
from trimtab.settings.setting import Effect, Handle, Setting
from trimtab.settings.trainers import line_to_edit, pass_argument, watch_trainers


def install(handle: Handle) -> None:
    made = 0

    # This is set as the loader is made, since schedules are worked out from the loader's length.
    def change(arguments: dict[str, Any]) -> None:
        nonlocal made
        had = arguments.get("batch_size", 1)
        if had is None or arguments.get("batch_sampler") is not None:
            return
        # Scripts make their training loader first, and frameworks copy it afterwards.
        made += 1
        if not steps_made():
            handle.report(had, line_to_edit(), weight=-made)
        if handle.wanted is not None:
            arguments["batch_size"] = int(handle.wanted)

    watch_trainers()
    when_imported(
        "torch", lambda torch: before_call(torch.utils.data.DataLoader, "__init__", change)
    )


SETTING = Setting(
    "batch_size",
    "the samples in each batch of a DataLoader",
    takes=range(1, 2**20 + 1),
    causes=("gpu_idle", "communication"),
    install=install,
    propose=lambda had, machine: [2 * int(had), 4 * int(had)],
    edit=lambda value, seen: pass_argument(
        seen, "DataLoader", f"batch_size={value}", f"per_device_train_batch_size={value}"
    ),
    effect=Effect.RISK,
    risk="Another batch size changes what the model learns, and may need another learning rate.",
)
