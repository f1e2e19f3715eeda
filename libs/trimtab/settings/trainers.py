"""Finds the line to edit where a trainer, and not the script, makes a loader or an optimizer."""

import functools
from typing import Any

from trimtab.settings.hooks import before_call, users_line, when_imported
from trimtab.settings.setting import Observation, Site

_HUGGING_FACE = "transformers"
_LIGHTNING = ("lightning", "pytorch_lightning")

_arguments_line: list[Site] = []


@functools.cache
def watch_trainers() -> None:
    def remember(arguments: dict[str, Any]) -> None:
        # The script calls the `__init__` of a dataclass, whose frame names no library.
        _arguments_line[:] = [users_line()._replace(via=_HUGGING_FACE)]

    when_imported(
        "transformers.training_args",
        lambda module: before_call(module.TrainingArguments, "__post_init__", remember),
    )


def line_to_edit() -> Site:
    site = users_line()
    return _arguments_line[0] if site.via == _HUGGING_FACE and _arguments_line else site


def pass_argument(seen: Observation, call: str, argument: str, to_trainer: str) -> str:
    """The edit for an argument of PyTorch's, which Hugging Face's Trainer knows as `to_trainer`."""
    if seen.via == _HUGGING_FACE:
        return f"Pass {to_trainer} to TrainingArguments."
    if call == "DistributedDataParallel" and seen.via in _LIGHTNING:
        return f"Pass strategy=DDPStrategy({argument}) to the Trainer."
    if call == "DistributedDataParallel" and seen.via == "accelerate":
        return f"Pass kwargs_handlers=[DistributedDataParallelKwargs({argument})] to Accelerator."
    return f"Pass {argument} to {call}."
