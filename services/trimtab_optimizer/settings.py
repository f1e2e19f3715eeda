"""optimizer-service's settings."""

from pydantic import Field

from trimtab._shared.discovery import OPTIMIZER
from trimtab_runtime.settings import Port, ServiceSettings


class OptimizerSettings(ServiceSettings):
    grpc_port: Port = Field(OPTIMIZER.grpc_port, description="The port for gRPC.")
    http_port: Port = Field(OPTIMIZER.http_port, description="The port for health and metrics.")
