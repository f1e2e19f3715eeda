"""The parts that optimizer-service has when its runner is Kubernetes."""

from trimtab_core.errors import InvalidInputError
from trimtab_optimizer.benchmarks.lifecycle import BenchmarkLifecycle
from trimtab_optimizer.benchmarks.log_shelves import StoreShelf
from trimtab_optimizer.benchmarks.operator_records import OperatorRecords
from trimtab_optimizer.controller.builds import follow_builds
from trimtab_optimizer.controller.experiments import Controller
from trimtab_optimizer.controller.installs import Installer
from trimtab_optimizer.controller.operators import OperatorController
from trimtab_optimizer.controller.resources import ClusterResources
from trimtab_optimizer.engine.execution import Context
from trimtab_optimizer.runners.backend import Site
from trimtab_optimizer.runners.kubernetes.inventory import Placements
from trimtab_optimizer.runners.kubernetes.runner import KubernetesRunner
from trimtab_optimizer.runners.kubernetes.tuner import ClusterTuner
from trimtab_optimizer.settings import OptimizerSettings
from trimtab_optimizer.submissions.applying import Submissions
from trimtab_runtime.service import Service


def cluster_site(service: Service[OptimizerSettings]) -> Site:
    settings, store, kubernetes = service.settings, service.store, service.kubernetes
    if kubernetes is None:
        raise InvalidInputError("TRIMTAB_RUNNER: kubernetes needs TRIMTAB_KUBERNETES=true as well")
    tuner = ClusterTuner(store, kubernetes, settings)
    placements = Placements(store, kubernetes, tuner.restore)
    results = {"DBNamespace": settings.results_namespace, "DBPort": str(settings.results_port)}

    def take_manifests(
        context: Context,
        submissions: Submissions,
        benchmarks: BenchmarkLifecycle,
        operators: OperatorRecords,
    ) -> None:
        installer = Installer(store, kubernetes, settings)
        service.as_leader(
            "cluster",
            *Controller(kubernetes, context, submissions).work,
            *OperatorController(kubernetes, operators, installer).work,
            follow_builds(kubernetes, benchmarks).run,
        )

    return Site(
        runner=KubernetesRunner(kubernetes, placements, settings, results),
        shelf=StoreShelf(store),
        tuner=tuner,
        custodian=placements,
        resources=ClusterResources(kubernetes),
        take_manifests=take_manifests,
    )
