"""The Benchmarks API: builds, results, comparisons and BenchmarkOperators."""

import asyncio

from trimtab_core.names import full_name
from trimtab_manifests.cpe.results import results_of
from trimtab_optimizer.api.access import require_pods
from trimtab_optimizer.benchmarks.decisions.comparison import compare
from trimtab_optimizer.benchmarks.raw_logs import RawLogs
from trimtab_optimizer.benchmarks.reparsing import reparse
from trimtab_optimizer.submissions.applying import Submissions
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_runtime.access import Access, allow, caller

_OPERATORS_PER_PAGE = 100


class BenchmarksApi(api.BenchmarksBase):
    def __init__(self, submissions: Submissions, logs: RawLogs) -> None:
        self._context = submissions.lifecycle.context
        self._benchmarks = submissions.benchmarks
        self._operators = submissions.operators
        self._logs = logs
        self._submissions = submissions

    @allow(Access.MEMBER, "name")
    async def announce_builds(self, message: api.AnnounceBuildsRequest) -> api.AnnounceBuildsReply:
        require_pods(caller(), has_pods=self._submissions.has_pods)
        name = full_name(message.name, "name")
        started = await self._benchmarks.announce(name, message.kind, message.builds)
        # An admin may have had another team's benchmark track this configuration.
        return api.AnnounceBuildsReply([each for each in started if caller().reaches(each.name)])

    @allow(Access.VIEWER, "name")
    async def get_results(self, message: api.NameRequest) -> api.BenchmarkResults:
        experiment, trials = await self._with_trials(message.name)
        return api.BenchmarkResults(await asyncio.to_thread(results_of, experiment, trials))

    @allow(Access.VIEWER, "name")
    async def compare(self, message: api.CompareRequest) -> api.Comparison:
        return await asyncio.to_thread(compare, *await self._with_trials(message.name), message)

    @allow(Access.MEMBER, "name")
    async def reparse(self, message: api.ReparseRequest) -> api.ReparseReply:
        experiment = await self._benchmarks.get(full_name(message.name, "name"))
        return await reparse(self._context, self._logs, experiment, message.parser)

    @allow(Access.VIEWER, scoped=True)
    async def list_operators(self, message: api.ListOperatorsRequest) -> api.ListOperatorsReply:
        page = await self._operators.page(
            message.page_token, _OPERATORS_PER_PAGE, caller().query("_id")
        )
        token = page[-1].name if len(page) == _OPERATORS_PER_PAGE else ""
        return api.ListOperatorsReply(page, token)

    @allow(Access.VIEWER, "name")
    async def get_operator(self, message: api.NameRequest) -> api.Operator:
        return await self._operators.get(full_name(message.name, "name"))

    async def delete_operator(self, message: api.NameRequest) -> api.Operator:
        return await self._submissions.delete_operator(full_name(message.name, "name"))

    async def _with_trials(self, name: str) -> tuple[api.Experiment, list[api.Trial]]:
        experiment = await self._benchmarks.get(full_name(name, "name"))
        return experiment, await self._context.trials.of(experiment.uid)
