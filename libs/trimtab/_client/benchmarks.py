"""What only benchmarks have. The methods of experiments apply, watch, stop and delete them."""

from trimtab._client.base import read_pages
from trimtab._client.experiments import SLOW_CALL_SECONDS, AsyncExperiments
from trimtab_core.rpc.discovery import OPTIMIZER
from trimtab_core.terms import BENCHMARK
from trimtab_protos.trimtab.optimizer import v1 as api


class AsyncBenchmarks(AsyncExperiments):
    async def benchmarks(self) -> list[api.Experiment]:
        """Every benchmark, by name, without its jobs."""
        return [each for each in await self.experiments() if each.kind == BENCHMARK]

    async def benchmark_results(self, name: str) -> list[api.BenchmarkResult]:
        """Each combination's values in each build, with their mean and its 95% interval."""
        link = self._links[OPTIMIZER]
        with link.call(api.BenchmarksStub, timeout=SLOW_CALL_SECONDS) as optimizer:
            return (await optimizer.get_results(api.NameRequest(name))).results

    async def announce_builds(
        self, name: str, *builds: str, kind: str = "", wait: bool = False
    ) -> list[api.Experiment]:
        """Run a benchmark's matrix again for each build that is new.

        `name` is a benchmark's, or that of a build configuration of this `kind` ("BuildConfig" by
        default) that benchmarks track. Returns the benchmarks that were told.
        """
        link, request = self._links[OPTIMIZER], api.AnnounceBuildsRequest(name, [*builds], kind)
        with link.call(api.BenchmarksStub, timeout=SLOW_CALL_SECONDS) as optimizer:
            told = (await optimizer.announce_builds(request)).benchmarks
        return [await self.wait_for_experiment(each.name) for each in told] if wait else told

    async def compare(
        self,
        name: str,
        *,
        by: str = "",
        baseline: str = "",
        build: str = "",
        threshold: float | None = None,
    ) -> api.Comparison:
        """Set builds side by side, or with `by="configuration"` the configurations of one.

        By default the latest build is judged against the one before it. A difference is a
        `regression` if it is clearly slower, and by the share `threshold` or more. With a
        `threshold`, the `gaps` also say where the runs are too few to rule one out.
        """
        link, request = self._links[OPTIMIZER], api.CompareRequest(name, by, baseline, build)
        request.threshold = threshold
        with link.call(api.BenchmarksStub, timeout=SLOW_CALL_SECONDS) as optimizer:
            return await optimizer.compare(request)

    async def reparse(self, name: str, parser: str = "") -> api.ReparseReply:
        """Parse a benchmark's raw logs again. A `parser` becomes its parserKey."""
        with self._links[OPTIMIZER].call(api.BenchmarksStub, timeout=None) as optimizer:
            return await optimizer.reparse(api.ReparseRequest(name, parser))

    async def benchmark_operators(self) -> list[api.Operator]:
        request = api.ListOperatorsRequest()
        with self._links[OPTIMIZER].call(api.BenchmarksStub) as optimizer:
            return await read_pages(optimizer.list_operators, request, lambda page: page.operators)

    async def benchmark_operator(self, name: str) -> api.Operator:
        with self._links[OPTIMIZER].call(api.BenchmarksStub) as optimizer:
            return await optimizer.get_operator(api.NameRequest(name))

    async def delete_benchmark_operator(self, name: str) -> api.Operator:
        """Benchmarks that name it go on as they are, until they are applied again."""
        with self._links[OPTIMIZER].call(api.BenchmarksStub) as optimizer:
            return await optimizer.delete_operator(api.NameRequest(name))
