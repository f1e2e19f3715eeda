"""What every part of the engine works with."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from trimtab_core.errors import UnavailableError
from trimtab_optimizer.engine.logs import Logs
from trimtab_optimizer.engine.records import ExperimentRecords
from trimtab_optimizer.engine.runner import NodeTuner, Runner
from trimtab_optimizer.engine.trials import TrialRecords

_P = ParamSpec("_P")
_T = TypeVar("_T")
_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Context:
    experiments: ExperimentRecords
    trials: TrialRecords
    logs: Logs
    runner: Runner
    tuner: NodeTuner


async def patiently(work: Callable[_P, Awaitable[_T]], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Wait out an outage of the store, which is no reason to throw a running trial away."""
    while True:
        with suppress(UnavailableError):
            return await work(*args, **kwargs)
        await asyncio.sleep(_RETRY_SECONDS)
