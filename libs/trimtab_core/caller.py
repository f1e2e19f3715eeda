"""The directory and environment that a local trial takes from whoever submitted it."""

import os
from collections.abc import Mapping
from pathlib import Path

from trimtab_protos.trimtab.optimizer.v1 import Caller

# Trimtab's secrets, and what makes a process a member of the caller's own job.
_WITHHELD = frozenset(
    f"TRIMTAB_{name}"
    for name in (
        *("TOKEN", "TOKEN_FILE", "SECRETS_DIR", "MONGO_URL", "NATS_URL"),
        *("MONGO_URL_FILE", "NATS_URL_FILE", "NATS_CERT_FILE", "NATS_KEY_FILE"),
        *("S3_ACCESS_KEY_ID", "S3_SECRET_ACCESS_KEY", "S3_SECRET_ACCESS_KEY_FILE"),
        *("TLS_CA_FILE", "TLS_CERT_FILE", "TLS_KEY_FILE", "TLS_CLIENT_CA_FILE"),
        *("JOB", "RUN_ID", "LAUNCHER", "LAUNCHER_PROCESS", "ROLE"),
    )
)


def for_trials(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name not in _WITHHELD}


def this_caller() -> Caller:
    entries = [os.fsencode(f"{name}={value}") for name, value in for_trials(os.environ).items()]
    return Caller(directory=bytes(Path.cwd()), environment=entries)


def environment_of(caller: Caller) -> dict[str, str]:
    pairs = (os.fsdecode(entry).partition("=") for entry in caller.environment)
    return for_trials({name: value for name, _, value in pairs if name})
