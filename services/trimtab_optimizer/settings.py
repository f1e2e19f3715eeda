"""The settings that belong to no one runner. Each runner adds its own in a subclass."""

from pathlib import Path

from pydantic import Field

from trimtab_core.home import Home
from trimtab_core.rpc.discovery import OPTIMIZER
from trimtab_optimizer.benchmarks.settings import BenchmarkSettings
from trimtab_runtime.settings import Port


class OptimizerSettings(BenchmarkSettings):
    grpc_port: Port = Field(OPTIMIZER.grpc_port, description="The port for gRPC.")
    http_port: Port = Field(OPTIMIZER.http_port, description="The port for health and metrics.")
    results_port: Port = Field(6799, description="The gRPC port that Morphling's clients dial.")
    katib_port: Port = Field(6789, description="The gRPC port that Katib dials.")
    runner: str = "local"
    trial_gpus: str | None = Field(
        None,
        description="The GPUs that trials may have, such as 0,1. If unset, those in "
        "CUDA_VISIBLE_DEVICES, or else all.",
    )
    private_dir: Path = Field(
        default_factory=lambda: Home.find().private,
        description="Where experiments' environments and secrets are kept. Replicas must share it.",
    )
