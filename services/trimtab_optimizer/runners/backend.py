"""The interface between optimizer-service and one way of running trials."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from trimtab_optimizer.benchmarks.log_stores import FolderLogStore, LogStore
from trimtab_optimizer.engine.runner import NodeTuner, Runner
from trimtab_optimizer.secrets.stores import FolderSecretStore, SecretStore
from trimtab_optimizer.settings import OptimizerSettings
from trimtab_optimizer.submissions.applying import Submissions
from trimtab_optimizer.submissions.resources import ClusterResources
from trimtab_runtime.service import Service

_Settings = TypeVar("_Settings", bound=OptimizerSettings)


class Backend(ABC, Generic[_Settings]):
    """Builds a `Runner`, and the other parts of the service that depend on where trials run.

    Only `runner` is required, and is called once, while the service is assembled. The other parts
    suit a service on one machine, unless a subclass replaces them in its constructor.
    """

    # The fields of a subclass become flags and variables of the service.
    settings_type: type[OptimizerSettings] = OptimizerSettings

    def __init__(self, service: Service[_Settings]) -> None:
        self.service = service
        self.settings = service.settings
        self.node_tuner = NodeTuner()
        self.secret_store: SecretStore = FolderSecretStore(self.settings.private_dir)
        self.log_store: LogStore = FolderLogStore(self.settings.raw_logs_dir)
        self.resources: ClusterResources | None = None

    @abstractmethod
    def runner(self) -> Runner: ...

    def start_controllers(self, submissions: Submissions) -> None:
        """Start to take in manifests that do not come through the API.

        Their authors hold no token, so this is not for a runner that would run their commands
        with the service's own rights.
        """
