"""optimizer-service's settings."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from trimtab_core.home import Home
from trimtab_core.rpc.discovery import OPTIMIZER
from trimtab_optimizer.benchmarks.settings import BenchmarkSettings
from trimtab_optimizer.runners.kubernetes.settings import ClusterSettings
from trimtab_runtime.settings import Port


class OptimizerSettings(BenchmarkSettings, ClusterSettings):
    grpc_port: Port = Field(OPTIMIZER.grpc_port, description="The port for gRPC.")
    http_port: Port = Field(OPTIMIZER.http_port, description="The port for health and metrics.")
    results_port: Port = Field(6799, description="The gRPC port that Morphling's clients dial.")
    katib_port: Port = Field(6789, description="The gRPC port that Katib dials.")
    runner: Literal["local", "docker", "kubernetes"] = Field(
        "local", description="Where trials run: local (as processes), docker or kubernetes."
    )
    images: dict[str, str] = Field(
        default_factory=dict, description="A local command for each image, as a JSON object."
    )
    trial_gpus: str | None = Field(
        None,
        description="The GPUs that trials may have, such as 0,1. If unset, those in "
        "CUDA_VISIBLE_DEVICES, or else all.",
    )
    trials_dir: Path = Field(
        default_factory=lambda: Home.find().root / "trials",
        description="Where local trials get their folders.",
    )
    private_dir: Path = Field(
        default_factory=lambda: Home.find().private,
        description="Where experiments' environments and secrets are kept. Replicas must share it.",
    )
    orphan_seconds: float = Field(
        120,
        ge=0,
        allow_inf_nan=False,
        description="How long a local trial goes on after the service has gone, for the next to "
        "take it up.",
    )
    docker_url: str = Field(
        "unix:///var/run/docker.sock",
        pattern=r"^(unix|tcp|https?)://.",
        description="The Docker runner's engine, on this machine.",
    )
    docker_network: str = Field("bridge", description="The network of the Docker runner's trials.")
