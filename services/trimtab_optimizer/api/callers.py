"""The Callers API: gives orders to a caller that runs its own trials, and takes the results."""

import asyncio
import math
import re
import time

from trimtab_core.errors import InvalidInputError, LimitExceededError
from trimtab_core.names import check_identifier, full_name
from trimtab_optimizer.engine.records import ExperimentRecords
from trimtab_optimizer.runners.caller import CallerRunner
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_runtime.access import Access, allow

_WAIT_SECONDS = 1.0
_POLL_SECONDS = 0.04
_MAX_OUTPUT_BYTES = 256 * 2**10
_MAX_REPORT_BYTES = 256 * 2**10
_WORD = re.compile(r"[\w.:+-]{1,60}")


class CallersApi(api.CallersBase):
    def __init__(self, experiments: ExperimentRecords, runner: CallerRunner) -> None:
        self._experiments = experiments
        self._runner = runner

    @allow(Access.MEMBER, "experiment", recorded=False)
    async def attend(self, message: api.AttendRequest) -> api.AttendReply:
        name = full_name(message.experiment, "experiment")
        caller_id = check_identifier(message.caller_id, "caller_id")
        experiment = await self._experiments.get(name)
        if message.outcome is not None:
            _check(message.outcome)
            order_id = check_identifier(message.order_id, "order_id")
            await self._runner.finish(order_id, caller_id, message.outcome)
        is_busy = bool(message.order_id) and message.outcome is None
        give_up_at = time.monotonic() + (0 if is_busy else _WAIT_SECONDS)
        while experiment.ended_at is None:
            order = await self._runner.claim(experiment.uid, caller_id)
            if order or time.monotonic() >= give_up_at:
                return api.AttendReply(order)
            await asyncio.sleep(_POLL_SECONDS)
            experiment = await self._experiments.get(name)
        return api.AttendReply(has_ended=True)


def _check(outcome: api.RunOutcome) -> None:
    output_bytes = len(outcome.output)
    if output_bytes > _MAX_OUTPUT_BYTES or len(bytes(outcome)) - output_bytes > _MAX_REPORT_BYTES:
        raise LimitExceededError("outcome: send at most 256 KiB of output, and as much of the rest")
    seen = outcome.observations or api.Observations()
    amounts = [outcome.seconds, outcome.cpu_seconds, outcome.memory_peak_bytes]
    figures = [*outcome.metrics.values(), *(each.slowdown for each in seen.findings)]
    if not all(map(math.isfinite, [*amounts, *figures])) or min(amounts) < 0:
        raise InvalidInputError("outcome: every figure must be finite, and no usage negative")
    words = [word for each in seen.settings for word in (each.name, *each.candidates)]
    for word in [*words, *filter(None, [outcome.reason])]:
        if not _WORD.fullmatch(word):
            raise InvalidInputError(
                f"outcome: {word[:70]!r} must be one short word, as a reason, setting or value is"
            )
