"""The size of the buckets in which DistributedDataParallel adds up gradients."""

from typing import Any

from trimtab.settings.hooks import before_call, when_imported
from trimtab.settings.setting import Effect, Handle, Setting
from trimtab.settings.trainers import line_to_edit, pass_argument, watch_trainers

_PYTORCH_DEFAULT = 25


def install(handle: Handle) -> None:
    def change(arguments: dict[str, Any]) -> None:
        handle.report(arguments.get("bucket_cap_mb") or _PYTORCH_DEFAULT, line_to_edit())
        if handle.wanted is not None:
            arguments["bucket_cap_mb"] = int(handle.wanted)

    watch_trainers()
    when_imported(
        "torch",
        lambda torch: before_call(torch.nn.parallel.DistributedDataParallel, "__init__", change),
    )


SETTING = Setting(
    "bucket_cap_mb",
    "the size of DDP's buckets of gradients",
    takes=range(1, 16385),
    causes=("communication",),
    install=install,
    propose=lambda had, machine: (
        [_PYTORCH_DEFAULT, 100, 5] if float(had) < _PYTORCH_DEFAULT else [100, _PYTORCH_DEFAULT, 5]
    ),
    edit=lambda value, seen: pass_argument(
        seen, "DistributedDataParallel", f"bucket_cap_mb={value}", f"ddp_bucket_cap_mb={value}"
    ),
    effect=Effect.ROUNDING,
)
