"""The interface between optimizer-service and one way of running trials."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from trimtab_optimizer.benchmarks.lifecycle import BenchmarkLifecycle
from trimtab_optimizer.benchmarks.log_stores import FolderLogStore, LogStore
from trimtab_optimizer.benchmarks.operator_records import OperatorRecords
from trimtab_optimizer.engine.context import Context
from trimtab_optimizer.engine.node_tuning import NodeTuner, NoTuning
from trimtab_optimizer.engine.runner import Runner
from trimtab_optimizer.secrets.stores import FolderSecretStore, SecretStore
from trimtab_optimizer.settings import OptimizerSettings
from trimtab_optimizer.submissions.applying import Resources, Submissions
from trimtab_runtime.service import Service

_Settings = TypeVar("_Settings", bound=OptimizerSettings)


class Backend(ABC, Generic[_Settings]):
    """Builds a `Runner`, and the other parts of the service that depend on where trials run.

    Only `runner` is required: the defaults suit a service on one machine. Each method is called
    once, while the service is assembled.
    """

    # The fields of a subclass become flags and variables of the service.
    settings_type: type[OptimizerSettings] = OptimizerSettings

    def __init__(self, service: Service[_Settings]) -> None:
        self.service = service
        self.settings = service.settings

    @abstractmethod
    def runner(self) -> Runner: ...

    def node_tuner(self) -> NodeTuner:
        return NoTuning()

    def secret_store(self) -> SecretStore:
        return FolderSecretStore(self.settings.private_dir)

    def log_store(self) -> LogStore:
        return FolderLogStore(self.settings.raw_logs_dir)

    def resources(self) -> Resources | None:
        return None

    def start_controllers(
        self,
        context: Context,
        submissions: Submissions,
        benchmarks: BenchmarkLifecycle,
        operators: OperatorRecords,
    ) -> None:
        """Start to take in manifests that do not come through the API.

        Their authors hold no token, so this is not for a runner that would run their commands
        with the service's own rights.
        """
