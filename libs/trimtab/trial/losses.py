"""Finds each step's training loss, so that a risky setting can be shown beside the baseline."""

import math
import sys
import time
from contextlib import suppress
from itertools import islice
from typing import Any

from trimtab.integrations._wrapping import intercept
from trimtab.settings.hooks import when_imported

# Reading a loss from a device waits for the device, so that is done no more often than this.
_READ_SECONDS = 1.0
_MAX_OUTPUTS = 16
_MAX_PARTS = 1024


class Losses:
    """A step's loss is what PyTorch differentiates, or the first scalar that JAX's step returns."""

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._unread: list[tuple[int, list[Any]]] = []
        self._read_at = time.monotonic()
        self._is_scaled = False
        when_imported("torch", self._hook_torch)
        when_imported("trimtab.integrations.jax.loop", self._hook_jax)

    def end_step(self, count: int) -> None:
        if self._parts:
            self._unread.append((count, self._parts))
            self._parts = []

    def take(self, *, is_last: bool) -> list[tuple[int, float]]:
        """The losses that have not been taken yet. Those of accumulated batches are added up."""
        if not (is_last or time.monotonic() - self._read_at > _READ_SECONDS):
            return []
        unread, self._unread, self._read_at = self._unread, [], time.monotonic()
        losses = []
        for count, parts in unread:
            # JAX may have given the array's memory to a later step.
            with suppress(RuntimeError, TypeError):
                losses.append((count, math.fsum(map(float, parts))))
        return losses

    def _note(self, loss: Any) -> None:
        if len(self._parts) < _MAX_PARTS and getattr(loss, "shape", None) in ((), (1,)):
            is_here = loss.device.type == "cpu"
            self._parts.append(loss.item() if is_here else loss.detach())

    def _hook_torch(self, torch: Any) -> None:
        from trimtab.integrations.pytorch.dynamo import bookkeeping, hook

        @bookkeeping
        def on_backward(args: Any, kwargs: Any) -> None:
            if not self._is_scaled and args:
                self._note(args[0])
            self._is_scaled = False

        @bookkeeping
        def on_scale(args: Any, kwargs: Any) -> None:
            if len(args) > 1:
                self._note(args[1])
                self._is_scaled = True

        hook("backward", on_backward, None, torch.autograd)
        hook("scale", on_scale, None, getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler))

    def _hook_jax(self, module: Any) -> None:
        def end_call(original: Any, loop: Any, function: Any, result: Any) -> None:
            if loop.is_step(function) and (loss := _first_scalar(result, 2)) is not None:
                self._parts = [loss]
            original(loop, function, result)

        intercept(module.Loop, "end_call", end_call)


def _first_scalar(value: Any, depth: int) -> Any:
    if isinstance(value, sys.modules["jax"].Array):
        return value if value.shape == () and "float" in value.dtype.name else None
    if isinstance(value, dict):
        return _first_scalar(value.get("loss"), 0)
    items = islice(value, _MAX_OUTPUTS) if depth and type(value) in (tuple, list) else ()
    return next((s for s in (_first_scalar(x, depth - 1) for x in items) if s is not None), None)
