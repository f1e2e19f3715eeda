"""Morphling's `api.storage.DB`, where a trial's client saves its result."""

from trimtab_core.errors import InvalidInputError, NotFoundError
from trimtab_core.names import full_name
from trimtab_optimizer.engine.trials import TrialRecords
from trimtab_protos.api import storage as api
from trimtab_runtime.access import Access, allow, caller
from trimtab_runtime.access.admission import require_own_trial

_MAX_PAIRS = 64
_MAX_CHARACTERS = 200


class ResultsApi(api.DbBase):
    def __init__(self, trials: TrialRecords) -> None:
        self._trials = trials

    @allow(Access.TRAINER, scoped=True, tokenless=True, keeps_runs=True)
    async def save_result(self, message: api.SaveResultRequest) -> api.SaveResultReply:
        pairs = [(pair.key, pair.value) for pair in message.results]
        if not 0 < len(pairs) <= _MAX_PAIRS:
            raise InvalidInputError(f"results: give from 1 to {_MAX_PAIRS} pairs")
        if not all(key and max(len(key), len(value)) <= _MAX_CHARACTERS for key, value in pairs):
            raise InvalidInputError(
                f"results: each needs a key, and at most {_MAX_CHARACTERS} characters in both parts"
            )
        await self._trials.save_result(_trial_name(message), pairs)
        return api.SaveResultReply()

    @allow(Access.VIEWER, scoped=True, tokenless=True)
    async def get_result(self, message: api.GetResultRequest) -> api.GetResultReply:
        name = _trial_name(message)
        # Only what was saved through this API, which needs no token, can be read through it.
        if not (pairs := await self._trials.saved_result(name)):
            raise NotFoundError(f"no result has been saved for trial {name}")
        return api.GetResultReply(
            namespace=message.namespace,
            trial_name=message.trial_name,
            results=[api.KeyValue(key, value) for key, value in pairs],
        )


def _trial_name(message: api.SaveResultRequest | api.GetResultRequest) -> str:
    namespace = message.namespace or caller().default_namespace
    name = full_name(f"{namespace}/{message.trial_name}", "trial_name")
    require_own_trial(name)
    return caller().require(name, "trial_name")
