"""The precision in which models compute. Their weights stay as they are."""

import sys
from collections.abc import Callable
from typing import Any

from trimtab.settings.hooks import after_first_step, steps_made, when_imported
from trimtab.settings.models import around_models
from trimtab.settings.setting import NOWHERE, Effect, Handle, Observation, Setting
from trimtab.settings.trainers import line_to_edit, watch_trainers

_IN_JAX = {"tf32": "tensorfloat32", "bf16": "bfloat16"}


def install(handle: Handle) -> None:
    def run(model: Any, call: Callable[[], Any]) -> Any:
        torch, weights = sys.modules["torch"], next(model.parameters())
        device = weights.device.type
        # Accelerate puts its autocast inside the model's `forward`.
        is_mixed = torch.is_autocast_enabled(device) or "_original_forward" in vars(model)
        if is_mixed or weights.dtype != torch.float32:
            if not steps_made():
                handle.refuse("mixed", "the job chooses its own precision", line_to_edit())
            return call()
        if not steps_made():
            handle.report("fp32", line_to_edit())
        if handle.wanted == "tf32":
            torch.set_float32_matmul_precision("high")
        if handle.wanted != "bf16":
            return call()
        with torch.autocast(device, torch.bfloat16):
            result = call()
        # The script's own code goes on in the precision that it was written for.
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda t: t.float() if t.dtype == torch.bfloat16 else t, result
        )

    def hook_jax(jax: Any) -> None:
        if handle.wanted in _IN_JAX:
            jax.config.update("jax_default_matmul_precision", _IN_JAX[handle.wanted])

    def report_jax() -> None:
        if "jax" in sys.modules:
            handle.report("fp32", NOWHERE._replace(via="jax"), weight=-1)

    watch_trainers()
    around_models(run, only_at_first=handle.wanted != "bf16")
    when_imported("jax", hook_jax)
    after_first_step(report_jax)


def edit(value: str, seen: Observation) -> str:
    if seen.via == "jax":
        return f'Call jax.config.update("jax_default_matmul_precision", "{_IN_JAX.get(value)}").'
    if value == "tf32":
        return 'Call torch.set_float32_matmul_precision("high").'
    if seen.via == "transformers":
        return "Pass bf16=True to TrainingArguments."
    return "Run the model within torch.autocast(device, torch.bfloat16)."


SETTING = Setting(
    "precision",
    "bfloat16 or TensorFloat-32 for matrix products",
    takes=("fp32", *_IN_JAX),
    causes=(),
    install=install,
    propose=lambda had, machine: ["bf16", *["tf32"] * machine.has_gpu],
    edit=edit,
    effect=Effect.RISK,
    risk="Lower precision can change the loss, and make training unstable later on.",
)
