"""switch-service's settings."""

from pydantic import Field

from trimtab_core.rpc.discovery import SWITCH
from trimtab_runtime.settings import Port, ServiceSettings


class SwitchSettings(ServiceSettings):
    grpc_port: Port = Field(SWITCH.grpc_port, description="The port for gRPC.")
    http_port: Port = Field(SWITCH.http_port, description="The port for health and metrics.")
