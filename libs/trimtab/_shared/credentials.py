"""The home's tokens and NATS logins, readable by their owner alone."""

import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from trimtab._shared.home import Home
from trimtab.errors import InvalidInputError

ROLES = ("admin", "trainer", "reader")
_STREAM = "TRIMTAB"
_CONSUMER_VERBS = ("CREATE", "DURABLE.CREATE", "INFO", "DELETE", "MSG.NEXT")
_TOPICS = (
    *("job", "switch", "plan", "metrics", "trial", "experiment", "benchmark"),
    *("build", "attribution"),
)
# The durable consumers of the services, which no outside reader may take from or change.
_OUR_CONSUMERS = [
    f"trimtab-{service}-{topic}"
    for service in ("switch", "brain", "optimizer", "collector")
    for topic in _TOPICS
]


def prepare_home(home: Home) -> None:
    try:
        home.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (home.secrets, home.run, home.logs):
            private_folder(folder)
    except OSError as error:
        raise InvalidInputError(
            f"TRIMTAB_HOME: cannot use {home.root} ({error.strerror}); choose a folder of your own"
        ) from error


def private_folder(folder: Path) -> Path:
    folder.mkdir(mode=0o700, exist_ok=True)
    folder.chmod(0o700)
    return folder


def write_private(file: Path, text: str) -> None:
    """Replace the file in one step, so that a reader never sees half of it."""
    draft = file.with_name(f"{file.name}.new")
    with open(draft, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as opened:
        opened.write(text)
    draft.replace(file)


def ensure_tokens(home: Home) -> None:
    for role in ROLES:
        ensure_secret(home.token_file(role))


def events_url_file(home: Home) -> Path:
    return home.secrets / "nats-events-url"


def builds_url_file(home: Home) -> Path:
    return home.secrets / "nats-builds-url"


def attributions_url_file(home: Home) -> Path:
    return home.secrets / "nats-attributions-url"


def configure_nats(
    home: Home, address: str, *, outside_address: str = "", options: Mapping[str, str] | None = None
) -> tuple[Path, str]:
    """Write the server's configuration and the outsiders' URLs. Returns the first, and ours.

    `outside_address` is for outsiders who cannot dial `address`. `options` are the server's.
    """
    outside_address = outside_address or address
    own = ensure_secret(home.secrets / "nats-trimtab-password")
    reader = ensure_secret(home.secrets / "nats-events-password")
    builder = ensure_secret(home.secrets / "nats-builds-password")
    scheduler = ensure_secret(home.secrets / "nats-attributions-password")
    consumer_api = "$JS.API.CONSUMER"
    reading = {
        "subscribe": {"allow": ["trimtab.>", "_INBOX.>"]},
        "publish": {
            "allow": [
                "$JS.API.INFO",
                "$JS.API.STREAM.NAMES",
                f"$JS.API.STREAM.INFO.{_STREAM}",
                f"$JS.API.STREAM.MSG.GET.{_STREAM}",
                f"{consumer_api}.CREATE.{_STREAM}",
                *(
                    f"{prefix}.{_STREAM}.>"
                    for prefix in (
                        *(f"{consumer_api}.{verb}" for verb in _CONSUMER_VERBS),
                        "$JS.ACK",
                        "$JS.FC",
                    )
                ),
            ],
            "deny": [
                f"{prefix}.{_STREAM}.{name}{rest}"
                for name in _OUR_CONSUMERS
                for prefix in (f"{consumer_api}.*", f"{consumer_api}.*.*", "$JS.ACK")
                for rest in ("", ".>")
            ],
        },
    }
    announcing = {
        "publish": {"allow": ["trimtab.build.completed.*.*"]},
        # Not _INBOX, where the readers' events arrive.
        "subscribe": {"allow": ["_BUILDS.>"]},
    }
    attributing = {
        "publish": {"allow": ["trimtab.attribution.*.*.*"]},
        "subscribe": {"allow": ["_ATTRIBUTIONS.>"]},
    }
    users = [
        {"user": "trimtab", "password": own},
        {"user": "events", "password": reader, "permissions": reading},
        {"user": "builds", "password": builder, "permissions": announcing},
        {"user": "attributions", "password": scheduler, "permissions": attributing},
    ]
    config = home.secrets / "nats.conf"
    write_private(
        config,
        json.dumps(
            {"listen": address, **(options or {}), "authorization": {"users": users}}, indent=1
        ),
    )
    write_private(events_url_file(home), f"nats://events:{reader}@{outside_address}\n")
    write_private(builds_url_file(home), f"nats://builds:{builder}@{outside_address}\n")
    write_private(
        attributions_url_file(home), f"nats://attributions:{scheduler}@{outside_address}\n"
    )
    return config, f"nats://trimtab:{own}@{address}"


def ensure_secret(file: Path) -> str:
    if not (file.exists() and file.read_text().strip()):
        write_private(file, f"{secrets.token_hex(24)}\n")
    return file.read_text().strip()
