"""The Docker runner's settings, and how the service builds it."""

from pydantic import Field

from trimtab_optimizer.runners.backend import Backend
from trimtab_optimizer.runners.docker.engine import Engine
from trimtab_optimizer.runners.docker.runner import DockerRunner
from trimtab_optimizer.runners.machine.allocation import Capacity, Machine
from trimtab_optimizer.settings import OptimizerSettings


class DockerSettings(OptimizerSettings):
    docker_url: str = Field(
        "unix:///var/run/docker.sock",
        pattern=r"^(unix|tcp|https?)://.",
        description="The Docker runner's engine, on this machine.",
    )
    docker_network: str = Field("bridge", description="The network of the Docker runner's trials.")


class DockerBackend(Backend[DockerSettings]):
    settings_type = DockerSettings

    def runner(self) -> DockerRunner:
        settings = self.settings
        machine = Machine(Capacity.of_this_machine(settings.trial_gpus))
        runner = DockerRunner(Engine(settings.docker_url), machine, settings.docker_network)
        # Stop hooks run in reverse order, so this one runs after the scheduler has stopped.
        self.service.on_stop(runner.close)
        return runner
