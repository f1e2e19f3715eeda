"""brain-service's settings."""

from pydantic import Field, field_validator

from trimtab_brain.compat.dlrover.decisions.options import Options, unknown_keys
from trimtab_core.rpc.discovery import BRAIN
from trimtab_core.units import parse_bytes, parse_cores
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
    brain_options: dict[str, str | float] = Field(
        {}, description="The settings of DLRover's algorithms, as a JSON object."
    )
    metrics_event_seconds: float = Field(
        5, ge=0.1, le=3600, description="How long a job's reports gather into one event."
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

    @field_validator("brain_options")
    @classmethod
    def _check_options(cls, values: dict[str, str | float]) -> dict[str, str | float]:
        if unknown := unknown_keys(values):
            raise ValueError(f"no such setting: {', '.join(unknown)}; docs/brain.md lists them")
        Options().overridden(values)
        return values
