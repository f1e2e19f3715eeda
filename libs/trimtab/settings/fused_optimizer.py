"""Whether an optimizer updates all the parameters in one kernel."""

import inspect
from typing import Any

from trimtab.settings.hooks import before_call, when_imported
from trimtab.settings.setting import BOOLEAN, Effect, Handle, Setting
from trimtab.settings.trainers import line_to_edit, pass_argument, watch_trainers

_OPTIMIZERS = ("Adam", "AdamW", "SGD", "Adagrad")


def install(handle: Handle) -> None:
    def change(arguments: dict[str, Any]) -> None:
        # AdamW hands its arguments on to Adam, and by then they have been changed.
        is_first = latest != [id(arguments["self"])]
        latest[:] = [id(arguments["self"])]
        had = bool(arguments.get("fused"))
        if arguments.get("differentiable"):
            handle.refuse(had, "a differentiable optimizer cannot be fused", line_to_edit())
            return
        if is_first:
            handle.report(had, line_to_edit())
        if handle.wanted is not None:
            arguments.update(fused=handle.wanted == "true" or None, foreach=None)

    def hook(torch: Any) -> None:
        for optimizer in (getattr(torch.optim, name) for name in _OPTIMIZERS):
            if "fused" in inspect.signature(optimizer).parameters:
                before_call(optimizer, "__init__", change)

    latest: list[int] = []
    watch_trainers()
    when_imported("torch", hook)


SETTING = Setting(
    "fused_optimizer",
    "one kernel for the whole update of Adam, AdamW, SGD or Adagrad",
    takes=BOOLEAN,
    causes=("gpu_idle",),
    install=install,
    propose=lambda had, machine: ["true"],
    edit=lambda value, seen: pass_argument(
        seen,
        "the optimizer",
        f"fused={value.title()}",
        f'optim="adamw_torch{"_fused" if value == "true" else ""}"',
    ),
    effect=Effect.RISK,
    risk="A fused update rounds differently, and fails on sparse gradients and complex parameters.",
)
