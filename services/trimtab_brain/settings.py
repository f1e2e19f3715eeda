"""brain-service's settings."""

from pydantic import Field

from trimtab._shared.discovery import BRAIN
from trimtab_runtime.settings import Port, ServiceSettings


class BrainSettings(ServiceSettings):
    grpc_port: Port = Field(BRAIN.grpc_port, description="The port for gRPC.")
    http_port: Port = Field(BRAIN.http_port, description="The port for health and metrics.")
