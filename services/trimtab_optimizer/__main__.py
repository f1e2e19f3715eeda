"""optimizer-service: puts the engine, the kinds of experiment and the APIs on their runners."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

from trimtab_core.rpc.discovery import OPTIMIZER
from trimtab_core.terms import BENCHMARK
from trimtab_experiments.speedups import SPEEDUP
from trimtab_optimizer.api.benchmarks import BenchmarksApi
from trimtab_optimizer.api.callers import CallersApi
from trimtab_optimizer.api.experiments import ExperimentsApi
from trimtab_optimizer.api.speedups import SpeedupsApi
from trimtab_optimizer.api.views import ExperimentViewsApi
from trimtab_optimizer.benchmarks.admission import Admission
from trimtab_optimizer.benchmarks.lifecycle import BenchmarkLifecycle
from trimtab_optimizer.benchmarks.operator_records import OperatorRecords
from trimtab_optimizer.benchmarks.plan import BenchmarkPlan
from trimtab_optimizer.benchmarks.pushgateway import Pushgateway
from trimtab_optimizer.benchmarks.raw_logs import RawLogs
from trimtab_optimizer.compat import suggestion
from trimtab_optimizer.compat.cpe_parser import ParserRoutes
from trimtab_optimizer.compat.morphling_storage import ResultsApi
from trimtab_optimizer.engine.context import Context
from trimtab_optimizer.engine.driver import Driver
from trimtab_optimizer.engine.lifecycle import Lifecycle
from trimtab_optimizer.engine.logs import Logs
from trimtab_optimizer.engine.records import ExperimentRecords, Lease
from trimtab_optimizer.engine.scheduler import Scheduler
from trimtab_optimizer.engine.trials import TrialRecords
from trimtab_optimizer.migrations.format_1 import SecretsMigration
from trimtab_optimizer.runners.caller import CallerRunner
from trimtab_optimizer.runners.registry import BACKENDS, all_settings
from trimtab_optimizer.settings import OptimizerSettings
from trimtab_optimizer.speedup.lifecycle import SpeedupLifecycle
from trimtab_optimizer.speedup.plan import SpeedupPlan
from trimtab_optimizer.submissions.applying import Submissions
from trimtab_optimizer.tuning import heap
from trimtab_optimizer.tuning.at_caller import AtCallerPlan
from trimtab_optimizer.tuning.decisions.search_plan import SearchPlan
from trimtab_optimizer.tuning.history import history_for
from trimtab_optimizer.tuning.lifecycle import SearchLifecycle
from trimtab_runtime.service import Service, run


def assemble(service: Service[OptimizerSettings]) -> None:
    settings, store = service.settings, service.store
    backend = BACKENDS[settings.runner](service)
    secret_store, log_store, resources = backend.secret_store, backend.log_store, backend.resources
    runner = backend.runner()

    trials, logs = TrialRecords(store), Logs(store)
    migrations = [SecretsMigration(secret_store, trials, logs, log_store)]
    records = ExperimentRecords(store, secret_store, migrations, as_resources=resources is not None)
    context = Context(records, trials, logs, runner, backend.node_tuner)
    raw_logs, gateway = RawLogs(settings, log_store), Pushgateway(settings.pushgateway_url)

    at_caller = CallerRunner(store)

    def driver_for(lease: Lease) -> Driver:
        if lease.kind == SPEEDUP:
            return Driver(replace(context, runner=at_caller), lease, SpeedupPlan())
        if lease.kind == BENCHMARK:
            return Driver(context, lease, BenchmarkPlan(lease.caller, raw_logs, gateway))
        history = partial(history_for, context)
        if lease.at_caller:
            plan = AtCallerPlan(lease.caller, history)
            return Driver(replace(context, runner=at_caller), lease, plan)
        return Driver(context, lease, SearchPlan(lease.caller, history))

    scheduler = Scheduler(
        context, service.tasks, driver_for, timedelta(seconds=settings.lease_seconds)
    )
    operators = OperatorRecords(store)
    lifecycle = Lifecycle(context, scheduler)
    searches = SearchLifecycle(lifecycle)
    admission = Admission(context, operators, settings.search_space_dir)
    benchmarks = BenchmarkLifecycle(lifecycle, admission, raw_logs)
    speedups = SpeedupLifecycle(lifecycle)
    submissions = Submissions(lifecycle, searches, benchmarks, operators, resources)

    backend.start_controllers(submissions)
    service.background("scheduler", scheduler.run)
    service.on_stop(scheduler.close)
    service.every(heap.CHECK_SECONDS, "heap", heap.Heap().tidy)
    service.consume("build", {"build.completed": benchmarks.on_build_completed})
    service.consume("job", {"job.deleted": speedups.on_job_deleted})

    service.rpc.add(ExperimentsApi(submissions))
    service.rpc.add(BenchmarksApi(submissions, raw_logs))
    service.rpc.add(SpeedupsApi(speedups))
    service.rpc.add(CallersApi(records, at_caller))
    service.rpc.add(ExperimentViewsApi(context))
    ParserRoutes(raw_logs, gateway, service.tokens).add_to(service.http)
    service.rpc.add(ResultsApi(context.trials))
    suggestion.serve(service)
    for port in {settings.results_port, settings.katib_port} - {settings.grpc_port}:
        service.rpc.also_listen_on(port)


def main() -> None:
    run(OPTIMIZER, all_settings(), assemble)


if __name__ == "__main__":
    main()
