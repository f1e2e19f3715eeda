"""Finds the models that a script calls, for the settings that change how a model runs."""

from collections.abc import Callable
from typing import Any

from trimtab.settings.hooks import steps_made, when_imported


def around_models(run: Callable[[Any, Callable[[], Any]], Any], *, only_at_first: bool) -> None:
    """Turns each outermost call of a module with parameters into `run(module, call)`.

    With `only_at_first`, the hook leaves once the first step has ended, and costs nothing more.
    """

    def hook(torch: Any) -> None:
        from trimtab.integrations.pytorch.dynamo import is_dynamo_tracing, transparent

        original = torch.nn.Module.__call__
        is_inside = False

        @transparent
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            if is_dynamo_tracing() or is_inside:
                return original(self, *args, **kwargs)
            if only_at_first and steps_made():
                if torch.nn.Module.__call__ is call:
                    torch.nn.Module.__call__ = original
                return original(self, *args, **kwargs)
            if next(self.parameters(), None) is None:
                return original(self, *args, **kwargs)
            is_inside = True
            try:
                return transparent(run)(self, lambda: original(self, *args, **kwargs))
            finally:
                is_inside = False

        torch.nn.Module.__call__ = call

    when_imported("torch", hook)
