"""The API that searches experiments and benchmarks, and says which parameters matter."""

import asyncio
from collections import OrderedDict

from trimtab_core.errors import InvalidInputError
from trimtab_core.names import full_name
from trimtab_experiments.spec import spec_of
from trimtab_optimizer.engine.context import Context
from trimtab_optimizer.engine.records import TAGS
from trimtab_optimizer.tuning.decisions.importance import importance_of
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_runtime.access import Access, allow, caller

_REMEMBERED_ANSWERS = 100


class ExperimentViewsApi(api.ExperimentViewsBase):
    def __init__(self, context: Context) -> None:
        self._experiments = context.experiments
        self._trials = context.trials
        # An open page asks every few seconds, and the answer changes only with a new result.
        self._importances: OrderedDict[tuple[str, int, str], api.Importance] = OrderedDict()

    @allow(Access.VIEWER, scoped=True)
    async def search_experiments(
        self, message: api.SearchExperimentsRequest
    ) -> api.ListExperimentsReply:
        for tag in message.only:
            if tag not in TAGS:
                raise InvalidInputError(f"only: {tag[:60]!r} is not one of {', '.join(TAGS)}")
        page, token = await self._experiments.search(message, caller().query("_id"))
        for experiment in page:
            spec_of(experiment).manifest = ""
        return api.ListExperimentsReply(page, token)

    @allow(Access.VIEWER, "name")
    async def get_importance(self, message: api.NameRequest) -> api.Importance:
        experiment = await self._experiments.get(full_name(message.name, "name"))
        if experiment.benchmark:
            raise InvalidInputError("name: a benchmark is no search; use `trimtab compare`")
        key = experiment.uid, (experiment.counts or api.TrialCounts()).succeeded, experiment.state
        if key not in self._importances:
            trials = await self._trials.of(experiment.uid)
            spec = spec_of(experiment)
            self._importances[key] = await asyncio.to_thread(importance_of, spec, trials)
            if len(self._importances) > _REMEMBERED_ANSWERS:
                self._importances.popitem(last=False)
        return self._importances[key]
