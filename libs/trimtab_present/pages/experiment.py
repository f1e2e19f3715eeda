"""The page of an experiment, which is a search or a benchmark."""

from functools import partial

from trimtab_core.names import full_name
from trimtab_core.rpc.discovery import OPTIMIZER
from trimtab_core.terms import watched_metrics
from trimtab_experiments.states import State
from trimtab_present.charts import benchmark as benchmark_charts
from trimtab_present.charts.experiment import Search
from trimtab_present.pages.client import Fetcher, PageClient
from trimtab_present.pages.render import CALM, LIVE, Page, Query
from trimtab_present.pages.tables import trial_rows
from trimtab_protos.trimtab.optimizer import v1 as api

_MOST_TRENDS = 12
_MOST_MATRIX_ROWS = 500


async def experiment(fetcher: Fetcher, query: Query) -> Page:
    name = full_name(query.get("name", ""), "name")
    found = await fetcher.require(OPTIMIZER, lambda c: c.experiment(name))
    return await (_benchmark if found.benchmark else _search)(fetcher, query, found)


async def _search(fetcher: Fetcher, query: Query, found: api.Experiment) -> Page:
    spec = found.spec or api.ExperimentSpec()
    objective = spec.objectives[0]

    def standing(trial: api.Trial) -> tuple[int, float]:
        """Sorts trials under way first, then the best, the leaders, the rest and the losers."""
        if trial.state != State.SUCCEEDED:
            return 5 if trial.ended_at else 0, 0
        if found.best and trial.name == found.best.name:
            return 1, 0
        value = trial.metrics[objective.metric]
        group = 4 if trial.broken_limits else 2 if trial.stage else 3
        return group, -value if objective.maximize else value

    content = {
        "experiment": found,
        "metrics": watched_metrics(spec),
        "rows": trial_rows(sorted(found.trials, key=standing), query),
        "progress": None,
    }
    if any(each.state == State.SUCCEEDED for each in found.trials):
        importance = await fetcher.ask(OPTIMIZER, lambda c: c.importance(found.name))
        search = Search(found, spec)
        content |= {
            "progress": search.progress(),
            "trade_off": search.trade_off(),
            "importance": importance or api.Importance(),
            "parallel": search.parallel(importance.shares if importance else {}),
        }
    return Page("experiment", found.name, "experiments", refresh_of(fetcher, found), content)


async def _benchmark(fetcher: Fetcher, query: Query, found: api.Experiment) -> Page:
    assert found.benchmark is not None
    results = await fetcher.ask(OPTIMIZER, lambda c: c.benchmark_results(found.name)) or []
    builds = list(dict.fromkeys(result.build for result in results))
    build = query["build"] if query.get("build") in builds else builds[-1] if builds else ""
    comparison = None
    if build in builds[1:]:
        compare = partial(PageClient.compare, name=found.name, by="build", build=build)
        comparison = await fetcher.ask(OPTIMIZER, compare)
    differences = (comparison or api.Comparison()).differences
    matrix = benchmark_charts.matrix([r for r in results if r.build == build], differences)
    slower = sorted(
        (each for each in differences if each.regression), key=lambda each: -abs(each.change or 0)
    )
    # Scenarios that regressed come first.
    regressed = {each.candidate.scenario_id for each in slower if each.candidate}
    scenarios = sorted(
        benchmark_charts.by_scenario(results).items(), key=lambda each: each[0][0] not in regressed
    )
    jobs = sorted(found.trials, key=lambda job: (job.state != State.FAILED, -job.number))
    content = {
        "experiment": found,
        "builds": builds,
        "build": build,
        "comparison": comparison,
        "slower": slower,
        "matrix": matrix[:_MOST_MATRIX_ROWS],
        "matrix_size": len(matrix),
        "trends": [
            (scenario, benchmark_charts.trend(own, builds, build * (scenario in regressed)))
            for (scenario, _), own in scenarios[: _MOST_TRENDS * (len(builds) > 1)]
        ],
        "scenario_count": len(scenarios),
        "metrics": list(dict.fromkeys(result.key for result in results)),
        "rows": trial_rows(jobs, query),
    }
    return Page("benchmark", found.name, "benchmarks", refresh_of(fetcher, found), content)


def refresh_of(fetcher: Fetcher, found: api.Experiment | api.Trial) -> int:
    return CALM if found.ended_at and not fetcher.gaps else LIVE
