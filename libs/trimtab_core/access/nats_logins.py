"""The logins of a NATS server that Trimtab starts, and what each may do."""

import json
from collections.abc import Mapping
from pathlib import Path

from trimtab_core.access.credentials import ensure_secret, write_private
from trimtab_core.home import Home
from trimtab_core.rpc.discovery import SERVICES

_OURS = "trimtab"
_STREAM = "TRIMTAB"
_CONSUMER_API = "$JS.API.CONSUMER"
_CONSUMER_VERBS = ("CREATE", "DURABLE.CREATE", "INFO", "DELETE", "MSG.NEXT")
_TOPICS = (
    *("job", "switch", "plan", "metrics", "trial", "experiment", "benchmark"),
    *("build", "attribution"),
)
# The durable consumers of the services, which no outside reader may take from or change.
_OUR_CONSUMERS = [f"trimtab-{each.short_name}-{topic}" for each in SERVICES for topic in _TOPICS]

# The permissions of other programs, by the name that they log in with.
OUTSIDERS = {
    "events": {
        "subscribe": {"allow": ["trimtab.>", "_INBOX.>"]},
        "publish": {
            "allow": [
                "$JS.API.INFO",
                "$JS.API.STREAM.NAMES",
                f"$JS.API.STREAM.INFO.{_STREAM}",
                f"$JS.API.STREAM.MSG.GET.{_STREAM}",
                f"{_CONSUMER_API}.CREATE.{_STREAM}",
                *(f"{_CONSUMER_API}.{verb}.{_STREAM}.>" for verb in _CONSUMER_VERBS),
                f"$JS.ACK.{_STREAM}.>",
                f"$JS.FC.{_STREAM}.>",
            ],
            "deny": [
                f"{prefix}.{_STREAM}.{name}{rest}"
                for name in _OUR_CONSUMERS
                for prefix in (f"{_CONSUMER_API}.*", f"{_CONSUMER_API}.*.*", "$JS.ACK")
                for rest in ("", ".>")
            ],
        },
    },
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
    passwords = {
        user: ensure_secret(home.secrets / f"nats-{user}-password") for user in (_OURS, *OUTSIDERS)
    }
    users: list[dict[str, object]] = [{"user": _OURS, "password": passwords[_OURS]}]
    for user, permissions in OUTSIDERS.items():
        users.append({"user": user, "password": passwords[user], "permissions": permissions})
        url = f"nats://{user}:{passwords[user]}@{outside_address or address}"
        write_private(url_file(home, user), f"{url}\n")
    config = home.secrets / "nats.conf"
    settings = {"listen": address, **(options or {}), "authorization": {"users": users}}
    write_private(config, json.dumps(settings, indent=1))
    return config, f"nats://{_OURS}:{passwords[_OURS]}@{address}"
