"""Settings that every service has. A flag wins over a `TRIMTAB_*` variable."""

import argparse
import ipaddress
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from trimtab_core.errors import InvalidInputError
from trimtab_core.files import read_secret
from trimtab_core.home import Home
from trimtab_core.tls import Listening, Tls
from trimtab_core.units import parse_bytes

Port = Annotated[int, Field(ge=1, le=65535)]


class ProcessSettings(BaseSettings):
    """The settings of every process, even one without gRPC, a store or the bus."""

    model_config = SettingsConfigDict(
        env_prefix="TRIMTAB_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    listen_host: str = Field("127.0.0.1", description="The address to listen on.")
    http_port: Port = Field(description="The port for HTTP: health and metrics.")
    secrets_dir: Path = Field(
        default_factory=lambda: Home.find().secrets,
        description="The folder with the files admin-token, trainer-token and reader-token.",
    )
    max_message_bytes: int = Field(4 * 2**20, ge=2**16, description="The largest request.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="debug, info, warning or error."
    )
    log_format: Literal["text", "json"] = Field("text", description="text or json.")
    tls_cert_file: Path | None = Field(
        None,
        description="Turns on TLS on every port, with this certificate. The process also shows it "
        "to the services that it calls.",
    )
    tls_key_file: Path | None = Field(None, description="That certificate's private key.")
    tls_ca_file: Path | None = Field(
        None, description="The authority of the other services' certificates, if not a public one."
    )
    tls_client_ca_file: Path | None = Field(
        None, description="Turns on mutual TLS: every caller needs a certificate of this authority."
    )

    @property
    def tls(self) -> Tls | None:
        """The files with which this process calls the services."""
        return _tls(self.tls_ca_file, self.tls_cert_file, self.tls_key_file)

    @property
    def listening(self) -> Listening:
        return Listening(self.tls or Tls(), self.tls_client_ca_file)


class ServiceSettings(ProcessSettings):
    """A service subclasses this to give its ports a default and to add its own settings."""

    grpc_port: Port = Field(description="The port for gRPC.")
    mongo_url: SecretStr = Field(description="MongoDB's connection string.")
    mongo_database: str = Field(
        "trimtab", pattern=r"^[A-Za-z0-9_-]{1,63}$", description="The database to use."
    )
    nats_url: SecretStr = Field(description="NATS's URL, or several separated by commas.")
    nats_ca_file: Path | None = Field(
        None, description="The authority of NATS's certificate, if not a public one."
    )
    nats_cert_file: Path | None = Field(None, description="A certificate to show to NATS.")
    nats_key_file: Path | None = Field(None, description="That certificate's private key.")
    open_compatible_apis: bool = Field(
        False,
        description="Serve the APIs of the replaced systems, health and reflection without a "
        "token on an address other than loopback.",
    )
    kubernetes: bool = Field(
        False,
        description="Work with the cluster that kubectl would use, or else the one that this "
        "pod is in.",
    )
    lease_seconds: float = Field(
        15, ge=3, description="How long a replica may be silent before another takes its work."
    )
    keepalive_seconds: float = Field(30, gt=0, description="How often to ping each connection.")
    keepalive_timeout_seconds: float = Field(
        20, gt=0, description="How long a ping may go unanswered."
    )
    drain_seconds: float = Field(10, ge=0, description="How long calls may finish after SIGTERM.")
    max_calls: int = Field(
        4096, ge=1, description="How many unary calls may be in flight; further ones are shed."
    )
    max_streams: int = Field(
        16384, ge=1, description="How many streams may be open; further ones are shed."
    )
    event_replicas: int = Field(
        1, ge=1, le=5, description="How many servers of a NATS cluster keep the events."
    )
    event_retention_days: float = Field(
        7, ge=0.01, le=3650, description="How long published events are kept."
    )
    max_events_size: int = Field(
        2 * 2**30, description="The bound on the stream of events, in bytes or like 2Gi."
    )
    max_bulk_size: int = Field(
        10 * 2**30,
        description="The bound on steps, spans, samples, captures, profiles and logs together, in "
        "bytes or like 10Gi.",
    )

    @field_validator("max_events_size", "max_bulk_size", mode="before")
    @classmethod
    def _parse_size(cls, size: object) -> int:
        try:
            return parse_bytes(str(size), "")
        except InvalidInputError as error:
            raise ValueError(str(error).removeprefix(": ")) from None

    @field_validator("mongo_url", "nats_url", mode="before")
    @classmethod
    def _strip(cls, url: object) -> object:
        """A Kubernetes Secret that was made from a file ends with that file's line break."""
        return url.strip() if isinstance(url, str) else url

    @field_validator("mongo_url")
    @classmethod
    def _check_mongo_url(cls, url: SecretStr) -> SecretStr:
        if not url.get_secret_value().startswith(("mongodb://", "mongodb+srv://")):
            raise ValueError("must start with mongodb:// or mongodb+srv://")
        _check_login(url.get_secret_value())
        return url

    @field_validator("nats_url")
    @classmethod
    def _check_nats_url(cls, url: SecretStr) -> SecretStr:
        servers = url.get_secret_value().split(",")
        if not all(server.startswith(("nats://", "tls://")) for server in servers):
            raise ValueError("must start with nats:// or tls://")
        for server in servers:
            _check_login(server)
        return url

    @property
    def nats_tls(self) -> Tls | None:
        return _tls(self.nats_ca_file, self.nats_cert_file, self.nats_key_file)

    @property
    def allows_open_apis(self) -> bool:
        # With mutual TLS, no call gets as far as the tokens without a certificate.
        if self.open_compatible_apis or self.tls_client_ca_file:
            return True
        try:
            return ipaddress.ip_address(self.listen_host).is_loopback
        except ValueError:
            return self.listen_host == "localhost"


Settings = TypeVar("Settings", bound=ServiceSettings)
AnySettings = TypeVar("AnySettings", bound=ProcessSettings)


def load_settings(
    settings_type: type[AnySettings], program: str, argv: Sequence[str]
) -> AnySettings:
    parser = argparse.ArgumentParser(
        prog=program,
        description="Each flag is also a variable: --http-port is TRIMTAB_HTTP_PORT.",
        epilog="Set only as variables: "
        + ", ".join(_variable(n) for n, f in settings_type.model_fields.items() if not _is_flag(f)),
        argument_default=argparse.SUPPRESS,
    )
    for name, field in settings_type.model_fields.items():
        if _is_flag(field):
            _add_flag(parser, name, field)
    try:
        return settings_type(**vars(parser.parse_args(argv)), **_secret_files(settings_type))
    except SettingsError as error:
        raise InvalidInputError(f"{error}; write it as JSON") from None
    except ValidationError as error:
        # Pydantic's own text would quote the values, and some are secrets.
        problems = (
            f"{_variable(str(problem['loc'][0]))}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()
        )
        raise InvalidInputError("; ".join(problems)) from None


def _check_login(url: str) -> None:
    """Refuse an unencoded login, as a driver would log part of the password as a host."""
    # An option's value may hold an @ too.
    login = re.split(r"\?\w+=", url.partition("://")[2], maxsplit=1)[0].rpartition("@")[0]
    if re.search(r"[/?#@\[\]]|%(?![0-9a-fA-F]{2})", login):
        raise ValueError("its user name and password must be percent-encoded, as %40 is for @")


def _tls(*files: Path | None) -> Tls | None:
    return Tls(*files) if any(files) else None


def _secret_files(settings_type: type[ProcessSettings]) -> dict[str, Any]:
    """A secret whose variable is unset may be in the file that VARIABLE_FILE names."""
    found = {}
    for name, field in settings_type.model_fields.items():
        variable = _variable(name)
        path = os.environ.get(f"{variable}_FILE")
        if path and field.annotation is SecretStr and not os.environ.get(variable):
            found[name] = read_secret(path, f"{variable}_FILE")
    return found


def _variable(name: str) -> str:
    return f"TRIMTAB_{name.upper()}"


def _is_flag(field: FieldInfo) -> bool:
    """Secrets have no flag, since every user of the machine can read a process's arguments."""
    return "Secret" not in str(field.annotation) and not str(field.annotation).startswith(
        ("dict", "list", "tuple")
    )


def _add_flag(parser: argparse.ArgumentParser, name: str, field: FieldInfo) -> None:
    flag = f"--{name.replace('_', '-')}"
    text = (field.description or "").replace("%", "%%")
    if field.annotation is bool:
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        return
    if not field.is_required() and field.default_factory is None and field.default is not None:
        text += f" Default: {field.default}."
    parser.add_argument(flag, metavar="VALUE", help=text)
