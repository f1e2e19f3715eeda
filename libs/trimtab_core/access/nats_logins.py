"""The logins of a NATS server that Trimtab starts, and what each may do."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from trimtab_core.access.credentials import ensure_secret, write_private
from trimtab_core.errors import InvalidInputError
from trimtab_core.home import Home

_OURS = "trimtab"
_STREAM = "TRIMTAB"
_CONSUMER_API = "$JS.API.CONSUMER"
_CONSUMER_VERBS = ("CREATE", "DURABLE.CREATE", "INFO", "DELETE", "MSG.NEXT")
_CONSUMERS_VARIABLE = "TRIMTAB_EVENT_CONSUMERS"


def _reader(*consumers: str) -> dict[str, object]:
    """May read every event, and use the durable consumers of these names and no other.

    It may make no consumer without a name in the subject, since such a request can name any
    consumer in its body.
    """
    about_a_consumer = [f"{_CONSUMER_API}.{verb}" for verb in _CONSUMER_VERBS]
    return {
        "subscribe": {"allow": ["trimtab.>", "_INBOX.>"]},
        "publish": {
            "allow": [
                "$JS.API.INFO",
                "$JS.API.STREAM.NAMES",
                f"$JS.API.STREAM.INFO.{_STREAM}",
                f"$JS.API.STREAM.MSG.GET.{_STREAM}",
                *(
                    f"{prefix}.{_STREAM}.{name}{rest}"
                    for name in consumers
                    for prefix in (*about_a_consumer, "$JS.ACK", "$JS.FC")
                    for rest in ("", ".>")
                ),
            ]
        },
    }


# The permissions of other programs, by the name that they log in with.
OUTSIDERS: dict[str, Mapping[str, object]] = {
    # `example` is the consumer of examples/consume_events.py.
    "events": _reader("events", "example"),
    "builds": {
        "publish": {"allow": ["trimtab.build.completed.*.*"]},
        # Not _INBOX, where the readers' events arrive.
        "subscribe": {"allow": ["_BUILDS.>"]},
    },
    "attributions": {
        "publish": {"allow": ["trimtab.attribution.*.*.*"]},
        "subscribe": {"allow": ["_ATTRIBUTIONS.>"]},
    },
}


def url_file(home: Home, outsider: str) -> Path:
    return home.secrets / f"nats-{outsider}-url"


def configure_nats(
    home: Home, address: str, *, outside_address: str = "", options: Mapping[str, str] | None = None
) -> tuple[Path, str]:
    """Write the server's configuration and the outsiders' URLs. Returns the first, and our URL.

    `outside_address` is for outsiders who cannot dial `address`. `options` are the server's.
    """
    outsiders = OUTSIDERS | {f"events-{name}": _reader(name) for name in _named_consumers()}
    passwords = {
        user: ensure_secret(home.secrets / f"nats-{user}-password") for user in (_OURS, *outsiders)
    }
    users: list[dict[str, object]] = [{"user": _OURS, "password": passwords[_OURS]}]
    for user, permissions in outsiders.items():
        users.append({"user": user, "password": passwords[user], "permissions": permissions})
        url = f"nats://{user}:{passwords[user]}@{outside_address or address}"
        write_private(url_file(home, user), f"{url}\n")
    config = home.secrets / "nats.conf"
    settings = {"listen": address, **(options or {}), "authorization": {"users": users}}
    write_private(config, json.dumps(settings, indent=1))
    return config, f"nats://{_OURS}:{passwords[_OURS]}@{address}"


def _named_consumers() -> list[str]:
    """The durable consumers that the operator has asked for, each of which gets its own login."""
    names = os.environ.get(_CONSUMERS_VARIABLE, "").replace(",", " ").split()
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) or name.startswith(f"{_OURS}-"):
            raise InvalidInputError(
                f"{_CONSUMERS_VARIABLE}: {name[:80]!r} cannot name a consumer; use up to 64 "
                f"letters, digits, - and _, and do not begin with {_OURS}-"
            )
    return names
