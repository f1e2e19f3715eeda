"""optimizer-service."""

import re
import ssl
from datetime import timedelta
from functools import partial
from urllib.parse import unquote

from trimtab_core import tls
from trimtab_core.rpc.discovery import OPTIMIZER
from trimtab_core.terms import BENCHMARK
from trimtab_optimizer import heap
from trimtab_optimizer.api.benchmarks import BenchmarksApi
from trimtab_optimizer.api.experiments import ExperimentsApi
from trimtab_optimizer.api.views import ExperimentViewsApi
from trimtab_optimizer.benchmarks.admission import Admission
from trimtab_optimizer.benchmarks.lifecycle import BenchmarkLifecycle
from trimtab_optimizer.benchmarks.log_shelves import FolderShelf
from trimtab_optimizer.benchmarks.node_tuning import NodeTuner, TunedRunner
from trimtab_optimizer.benchmarks.operator_records import OperatorRecords
from trimtab_optimizer.benchmarks.plan import BenchmarkPlan
from trimtab_optimizer.benchmarks.pushgateway import Pushgateway
from trimtab_optimizer.benchmarks.raw_logs import RawLogs
from trimtab_optimizer.compat import suggestion
from trimtab_optimizer.compat.cpe_parser import ParserRoutes
from trimtab_optimizer.compat.morphling_storage import ResultsApi
from trimtab_optimizer.engine.execution import Context
from trimtab_optimizer.engine.logs import Logs
from trimtab_optimizer.engine.plan import Plan
from trimtab_optimizer.engine.records import ExperimentRecords, Lease
from trimtab_optimizer.engine.scheduler import Scheduler
from trimtab_optimizer.engine.trials import TrialRecords
from trimtab_optimizer.private.migration import SecretsMigration
from trimtab_optimizer.private.vaults import ClusterVault, FolderVault, Vault
from trimtab_optimizer.runners.backend import Site
from trimtab_optimizer.runners.docker.engine import Engine
from trimtab_optimizer.runners.docker.runner import DockerRunner
from trimtab_optimizer.runners.kubernetes.backend import cluster_site
from trimtab_optimizer.runners.local.runner import LocalRunner
from trimtab_optimizer.runners.machine.allocation import Capacity, Machine
from trimtab_optimizer.runners.machine.launches import Launcher
from trimtab_optimizer.settings import OptimizerSettings
from trimtab_optimizer.submissions.applying import Submissions
from trimtab_optimizer.tuning.decisions.search_plan import SearchPlan
from trimtab_optimizer.tuning.history import history_for
from trimtab_optimizer.tuning.lifecycle import Lifecycle
from trimtab_runtime.service import Service, run
from trimtab_runtime.tokens import Access


def assemble(service: Service[OptimizerSettings], tuner: NodeTuner | None = None) -> None:
    settings, store = service.settings, service.store
    site = _site(service)
    tuner = tuner or site.tuner
    runner = TunedRunner(site.runner, tuner)
    vault, trials, logs = _vault(service), TrialRecords(store), Logs(store)
    migrations = [SecretsMigration(vault, trials, logs, site.shelf)]
    records = ExperimentRecords(store, vault, migrations, as_resources=site.resources is not None)
    context = Context(records, trials, logs, runner, site.custodian)
    raw_logs, gateway = RawLogs(settings, site.shelf), Pushgateway(settings.pushgateway_url)

    def plan_for(lease: Lease) -> Plan:
        if lease.kind == BENCHMARK:
            return BenchmarkPlan(lease.caller, raw_logs, gateway)
        return SearchPlan(lease.caller, partial(history_for, context))

    scheduler = Scheduler(
        context, service.tasks, plan_for, timedelta(seconds=settings.lease_seconds)
    )
    operators = OperatorRecords(store)
    admission = Admission(operators, runner, tuner, settings.search_space_dir)
    benchmarks = BenchmarkLifecycle(context, scheduler, admission, raw_logs)
    lifecycle = Lifecycle(context, scheduler)
    submissions = Submissions(records, lifecycle, benchmarks, operators, site.resources)
    if site.take_manifests:
        site.take_manifests(context, submissions, benchmarks, operators)
    service.background("scheduler", scheduler.run)
    service.on_stop(scheduler.close)
    service.every(heap.CHECK_SECONDS, "heap", heap.Heap().tidy)
    service.rpc.add(ExperimentsApi(context, lifecycle, benchmarks, submissions))
    service.rpc.add(BenchmarksApi(context, benchmarks, operators, raw_logs, submissions))
    service.rpc.add(ExperimentViewsApi(context))
    service.consume("build", {"build.completed": benchmarks.on_build_completed})
    ParserRoutes(raw_logs, gateway, service.tokens).add_to(service.http)
    service.rpc.add(ResultsApi(context.trials), Access.OPEN)
    suggestion.serve(service)
    for port in {settings.results_port, settings.katib_port} - {settings.grpc_port}:
        service.rpc.also_listen_on(port)


def _site(service: Service[OptimizerSettings]) -> Site:
    shelf = FolderShelf(service.settings.raw_logs_dir)
    match service.settings.runner:
        case "local":
            local = _local_runner(service)
            return Site(local, local.custody, shelf)
        case "docker":
            docker = _docker_runner(service)
            return Site(docker, docker, shelf)
        case "kubernetes":
            return cluster_site(service)


def _vault(service: Service[OptimizerSettings]) -> Vault:
    if service.settings.runner == "kubernetes":
        assert service.kubernetes is not None
        return ClusterVault(service.kubernetes, service.settings.results_namespace)
    return FolderVault(service.settings.private_dir)


def _local_runner(service: Service[OptimizerSettings]) -> LocalRunner:
    settings = service.settings
    urls = [settings.mongo_url.get_secret_value(), settings.nats_url.get_secret_value()]
    secrets = [
        *urls,
        *(service.tokens.of(role) for role in (Access.ADMIN, Access.READER)),
        *(file.read_text().strip() for file in settings.secrets_dir.glob("*-password")),
        settings.s3_secret_access_key.get_secret_value(),
    ]
    passwords = [unquote(found) for url in urls for found in re.findall("//[^:@]*:([^@/]+)@", url)]
    host = "127.0.0.1" if settings.listen_host in ("0.0.0.0", "::") else settings.listen_host
    results = f"{f'[{host}]' if ':' in host else host}:{settings.results_port}"
    return LocalRunner(
        Capacity.of_this_machine(settings.trial_gpus),
        Launcher(settings.images, [*filter(None, secrets)], passwords),
        settings.trials_dir,
        {"TRIMTAB_RESULT_ADDR": results, **tls.as_variables(_tls_for_trials(settings))},
        settings.orphan_seconds,
    )


def _tls_for_trials(settings: OptimizerSettings) -> tls.Tls | None:
    """A trial runs as the service's user. It is told where the key is only if it needs that."""
    if not settings.tls_cert_file:
        return None
    if settings.tls_client_ca_file:
        return settings.tls
    return tls.Tls(settings.tls_ca_file or ssl.get_default_verify_paths().cafile)


def _docker_runner(service: Service[OptimizerSettings]) -> DockerRunner:
    settings = service.settings
    machine = Machine(Capacity.of_this_machine(settings.trial_gpus))
    runner = DockerRunner(Engine(settings.docker_url), machine, settings.docker_network)
    # Hooks run in reverse, so this follows the scheduler's.
    service.on_stop(runner.close)
    return runner


def main() -> None:
    run(OPTIMIZER, OptimizerSettings, assemble)


if __name__ == "__main__":
    main()
