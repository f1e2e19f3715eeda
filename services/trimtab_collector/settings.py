"""metrics-collector's settings."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import Field

from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_runtime.settings import Port, ServiceSettings

_PortOrNone = Annotated[int, Field(ge=0, le=65535)]


class CollectorSettings(ServiceSettings):
    grpc_port: Port = Field(COLLECTOR.grpc_port, description="The port for gRPC.")
    http_port: Port = Field(COLLECTOR.http_port, description="The port for health and metrics.")
    lost_after_seconds: float = Field(
        60, ge=1, description="How long a launcher or rank may be silent before it counts as lost."
    )
    usage_event_seconds: float = Field(
        60, ge=1, description="How often a running job's usage is published."
    )
    series_retention_days: float = Field(
        14, ge=0.01, le=3650, description="How long steps, spans, samples and captures are kept."
    )
    history_retention_days: float = Field(
        365, ge=2, le=3650, description="How long a run's charts and diagnoses are kept."
    )
    trace_cool_down_seconds: float = Field(
        30,
        ge=0,
        le=3600,
        description="How long after one automatic trace of a run the next may begin. It doubles "
        "each time, up to an hour.",
    )
    hang_after_seconds: float = Field(
        30, ge=2, le=86400, description="The shortest standstill that counts as a hang."
    )
    reports_per_second: float = Field(
        250,
        gt=0,
        description="Launchers and ranks that would report more often than this, all together, "
        "are asked to pause between reports, for 30 s at most.",
    )
    idle_after_seconds: float = Field(
        60, ge=1, description="How long a job may leave what it holds unused before it is idle."
    )
    idle_event_seconds: float = Field(
        600, ge=1, description="How long a job may be idle before the event job.idle says so."
    )
    gpu_price: str = Field(
        "", description="What a GPU costs for an hour: 2.5, or by host, h100-*=4,2.5."
    )
    core_price: str = Field("", description="What a core costs for an hour, in the same form.")
    currency: str = Field("USD", min_length=1, max_length=16, description="The prices' unit.")
    dcgm_port: _PortOrNone = Field(
        9400, description="Where a node with GPUs has DCGM's exporter, unless it says. 0: nowhere."
    )
    cadvisor_port: _PortOrNone = Field(
        8080, description="Where a node has cAdvisor, unless it says. 0: nowhere."
    )
    discover_job_hosts: bool = Field(
        False, description="Have Prometheus scrape the hosts of running jobs, as it does nodes."
    )
    pod_sample_seconds: float = Field(
        10, ge=1, le=10, description="How often the kubelets are asked what jobs' pods use."
    )
    kubelet_account: str = Field(
        default_factory=lambda: (
            os.environ.get("POD_NAMESPACE", "trimtab-system") + "/kubelet-reader"
        ),
        pattern=r"^[a-z0-9-]+/[a-z0-9.-]+$",
        description="NAMESPACE/NAME of the service account whose tokens the kubelets are shown. "
        "Default: kubelet-reader, in this pod's namespace.",
    )
    webhook_certificate_dir: Path | None = Field(
        None,
        description="Turns on the admission webhook, which gives annotated pods the launcher. "
        "The folder has webhook.crt and webhook.key.",
    )
    webhook_port: Port = Field(8905, description="The port for that webhook.")
    inject_image: str = Field(
        "", description="The image that gives those pods the launcher. Default: the collector's."
    )
    kubelet_ca_file: Path | None = Field(
        None, description="The authority of the kubelets' certificates. Unset, none is checked."
    )
