"""The settings of benchmarks. Where CPE has a variable for one, that is its default."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, SecretStr

from trimtab_core.home import Home
from trimtab_manifests.cpe.names import check_name
from trimtab_runtime.settings import ServiceSettings


def _url(text: str) -> str:
    if text and not text.startswith(("http://", "https://")):
        raise ValueError("must start with http:// or https://")
    return text.rstrip("/")


def _variable(name: str, default: str = "", scheme: str = "") -> str:
    """CPE's addresses are often written without their scheme."""
    value = os.environ.get(name) or default
    return scheme + value if value and "://" not in value else value


class BenchmarkSettings(ServiceSettings):
    cluster_id: Annotated[str, AfterValidator(partial(check_name, field="the name"))] = Field(
        default_factory=partial(_variable, "CLUSTER_ID", "local"),
        description="This installation's name in the keys of raw logs. Default: local.",
    )
    raw_logs_dir: Path = Field(
        default_factory=lambda: Home.find().root / "raw-logs",
        description="Where benchmarks' raw logs go, unless an S3 bucket takes them.",
    )
    s3_bucket: str = Field(
        default_factory=partial(_variable, "CPE_COS_LOG_RAW_BUCKET"),
        description="The bucket for raw logs.",
    )
    s3_endpoint: Annotated[str, AfterValidator(_url)] = Field(
        default_factory=partial(_variable, "CPE_COS_LOG_SERVICE_ENDPOINT", scheme="https://"),
        description="The URL of the S3-compatible store.",
    )
    s3_region: str = Field("us-east-1", description="The region that requests are signed for.")
    s3_access_key_id: SecretStr = Field(SecretStr(""), description="The store's HMAC key.")
    s3_secret_access_key: SecretStr = Field(SecretStr(""), description="That key's secret.")
    pushgateway_url: Annotated[str, AfterValidator(_url)] = Field(
        default_factory=partial(_variable, "PUSHGATEWAY_URL", scheme="http://"),
        description="A Pushgateway that gets each benchmark job's values.",
    )
    search_space_dir: Path = Field(
        Path("/etc/search-space"),
        description="The search-space files for a benchmark that brings none of its own.",
    )
