"""Builds the Kubernetes runner, and the other parts that the service has in a cluster."""

from trimtab_core.errors import InvalidInputError
from trimtab_optimizer.benchmarks.log_stores import MongoLogStore
from trimtab_optimizer.controller.builds import follow_builds
from trimtab_optimizer.controller.experiments import ExperimentController
from trimtab_optimizer.controller.installs import Installer
from trimtab_optimizer.controller.operators import OperatorController
from trimtab_optimizer.runners.backend import Backend
from trimtab_optimizer.runners.kubernetes.inventory import Inventory
from trimtab_optimizer.runners.kubernetes.runner import KubernetesRunner
from trimtab_optimizer.runners.kubernetes.settings import ClusterSettings
from trimtab_optimizer.runners.kubernetes.tuner import ClusterTuner
from trimtab_optimizer.secrets.stores import ClusterSecretStore
from trimtab_optimizer.submissions.applying import Submissions
from trimtab_optimizer.submissions.resources import ClusterResources
from trimtab_runtime.service import Service


class KubernetesBackend(Backend[ClusterSettings]):
    settings_type = ClusterSettings

    def __init__(self, service: Service[ClusterSettings]) -> None:
        super().__init__(service)
        if service.kubernetes is None:
            raise InvalidInputError(
                "TRIMTAB_RUNNER: kubernetes needs TRIMTAB_KUBERNETES=true as well"
            )
        self._kubernetes = service.kubernetes
        self.node_tuner: ClusterTuner = ClusterTuner(service.store, self._kubernetes, self.settings)
        self.secret_store = ClusterSecretStore(self._kubernetes, self.settings.results_namespace)
        self.log_store = MongoLogStore(service.store)
        self.resources = ClusterResources(self._kubernetes)

    def runner(self) -> KubernetesRunner:
        inventory = Inventory(self.service.store, self._kubernetes, self.node_tuner.restore)
        return KubernetesRunner(self._kubernetes, inventory, self.settings)

    def start_controllers(self, submissions: Submissions) -> None:
        kubernetes, settings = self._kubernetes, self.settings
        installer = Installer(
            self.service.store, kubernetes, settings.trusted_namespaces, settings.operator_sources
        )
        self.service.as_leader(
            "cluster",
            *ExperimentController(kubernetes, submissions).work,
            *OperatorController(kubernetes, submissions.operators, installer).work,
            follow_builds(kubernetes, submissions.benchmarks).run,
        )
