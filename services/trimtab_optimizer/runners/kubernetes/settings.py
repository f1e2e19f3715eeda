"""The settings that hold only with the Kubernetes runner."""

import os
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_settings import NoDecode

from trimtab_optimizer.controller.sources import checked_prefixes
from trimtab_optimizer.settings import OptimizerSettings


def _split(value: object) -> object:
    if isinstance(value, str):
        return tuple(filter(None, map(str.strip, value.split(","))))
    return value


Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]


class ClusterSettings(OptimizerSettings):
    results_namespace: str = Field(
        default_factory=lambda: os.environ.get("POD_NAMESPACE") or "morphling-system",
        description="The namespace of the Service morphling-db-manager. Default: this pod's.",
    )
    pending_seconds: float = Field(
        120,
        gt=0,
        description="How long a pod may find no node, or a node not take its profile, before "
        "the trial fails.",
    )
    job_kinds: Words = Field(
        ("Job.batch", "*.kubeflow.org", "Benchmark.ripsaw.cloudbulldozer.io"),
        description="What a benchmark's jobs may be, each as KIND.GROUP or *.GROUP.",
    )
    trusted_namespaces: Words = Field(
        (), description="The namespaces whose manifests may tune nodes and install operators."
    )
    operator_sources: Annotated[Words, AfterValidator(checked_prefixes)] = Field(
        (), description="The URLs under which operators' files and charts may be."
    )
