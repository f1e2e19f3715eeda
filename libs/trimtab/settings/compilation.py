"""Compiles the models that the first step trains, with torch.compile."""

import sys
from collections.abc import Callable
from typing import Any

from trimtab.settings.hooks import after_first_step
from trimtab.settings.models import around_models
from trimtab.settings.setting import BOOLEAN, Effect, Handle, Observation, Setting, Site
from trimtab.settings.trainers import line_to_edit, watch_trainers


def install(handle: Handle) -> None:
    models: dict[int, tuple[Any, Site]] = {}

    def note(model: Any, call: Callable[[], Any]) -> Any:
        if sys.modules["torch"].is_grad_enabled() and id(model) not in models:
            models[id(model)] = model, line_to_edit()
        return call()

    def compile_models() -> None:
        for model, site in models.values():
            if any(map(_is_compiled, model.modules())):
                handle.refuse(True, "the job compiles its model itself", site, weight=1)
                continue
            handle.report(False, site)
            if handle.wanted == "true":
                _compile_in_place(model)
        models.clear()

    watch_trainers()
    around_models(note, only_at_first=True)
    after_first_step(compile_models)


def _compile_in_place(model: Any) -> None:
    """The script keeps its own object, so the names in its checkpoints stay as they are.

    `model.compile()` would do, but it skips PyTorch's own classes, such as Sequential.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return model._call_impl(*args, **kwargs)

    model._compiled_call_impl = sys.modules["torch"].compile(call)


def _is_compiled(module: Any) -> bool:
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def edit(value: str, seen: Observation) -> str:
    if seen.via == "transformers":
        return "Pass torch_compile=True to TrainingArguments."
    return "Train torch.compile(model) in place of the model."


SETTING = Setting(
    "compile",
    "torch.compile for the models that are trained",
    takes=BOOLEAN,
    causes=("gpu_idle",),
    install=install,
    propose=lambda had, machine: ["true"],
    edit=edit,
    effect=Effect.RISK,
    risk="Compiling adds to the start-up, happens again for new shapes, rounds differently, and "
    "draws other random numbers.",
)
