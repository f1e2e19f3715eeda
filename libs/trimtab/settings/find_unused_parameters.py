"""Whether DistributedDataParallel searches each step's graph for parameters that it did not use."""

from typing import Any

from trimtab.settings.hooks import before_call, when_imported
from trimtab.settings.setting import BOOLEAN, Effect, Handle, Setting
from trimtab.settings.trainers import line_to_edit, pass_argument, watch_trainers

_NAME = "find_unused_parameters"


def install(handle: Handle) -> None:
    def change(arguments: dict[str, Any]) -> None:
        handle.report(bool(arguments.get(_NAME)), line_to_edit())
        if handle.wanted is not None:
            arguments[_NAME] = handle.wanted == "true"

    watch_trainers()
    when_imported(
        "torch",
        lambda torch: before_call(torch.nn.parallel.DistributedDataParallel, "__init__", change),
    )


SETTING = Setting(
    _NAME,
    "DDP's search for unused parameters",
    takes=BOOLEAN,
    causes=("communication",),
    install=install,
    propose=lambda had, machine: ["false"],
    edit=lambda value, seen: pass_argument(
        seen, "DistributedDataParallel", f"{_NAME}={value.title()}", f"ddp_{_NAME}={value.title()}"
    ),
    effect=Effect.RISK,
    risk="The job fails or hangs in the first step that leaves a parameter unused, which may come "
    "long after a trial's end.",
)
