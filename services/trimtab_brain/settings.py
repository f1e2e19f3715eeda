from datetime import timedelta

from pydantic import Field, field_validator

from trimtab_core.rpc.discovery import BRAIN
from trimtab_core.units import parse_bytes, parse_cores
from trimtab_protos.trimtab.brain.v1 import Caps
from trimtab_runtime.settings import Port, ServiceSettings


class BrainSettings(ServiceSettings):
    grpc_port: Port = Field(BRAIN.grpc_port, description="The port for gRPC.")
    http_port: Port = Field(BRAIN.http_port, description="The port for health and metrics.")
    max_advised_memory: int = Field(
        0, description="The most memory in any advice or plan, such as 64Gi; 0 is no cap."
    )
    max_advised_cpu: float = Field(
        0, description="The most cores in any advice or plan; 0 is no cap."
    )
    history_retention_days: float = Field(
        365, ge=2, le=3650, description="How long an unchanged history, record or plan is kept."
    )

    @field_validator("max_advised_memory", mode="before")
    @classmethod
    def _read_memory(cls, value: object) -> int:
        return 0 if value in (0, "0") else parse_bytes(str(value), "the cap")

    @field_validator("max_advised_cpu", mode="before")
    @classmethod
    def _read_cpu(cls, value: object) -> float:
        return 0 if value in (0, "0") else parse_cores(str(value), "the cap")

    @property
    def caps(self) -> Caps:
        return Caps(memory_bytes=self.max_advised_memory, cpu_cores=self.max_advised_cpu)

    @property
    def retention(self) -> timedelta:
        return timedelta(days=self.history_retention_days)
