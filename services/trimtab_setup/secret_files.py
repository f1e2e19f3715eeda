"""The secrets of an installation whose servers are the hosts `mongodb` and `nats`."""

import json
from pathlib import Path
from urllib.parse import quote

import bcrypt

from trimtab_core.access import credentials
from trimtab_core.access.nats_logins import configure_nats
from trimtab_core.home import Home

_NATS_PORT = 4222


def make_secrets(home: Home, nats_host_for_outsiders: str) -> None:
    """Fill `home.secrets`. Tokens and passwords are kept, and what derives from them is renewed."""
    credentials.private_folder(home.secrets)
    credentials.ensure_tokens(home)
    credentials.ensure_secret(home.secrets / credentials.NOTIFICATION_KEY)
    _, nats_url = configure_nats(
        home,
        f"nats:{_NATS_PORT}",
        outside_address=f"{nats_host_for_outsiders}:{_NATS_PORT}",
        # The monitoring port takes no login, so only the container's health check may reach it.
        options={"listen": f"0.0.0.0:{_NATS_PORT}", "http": "127.0.0.1:8222"},
    )
    credentials.write_private(home.secrets / "nats-url", nats_url)
    password = quote(credentials.ensure_secret(home.secrets / "mongo-password"), safe="")
    credentials.write_private(
        home.secrets / "mongo-url", f"mongodb://trimtab:{password}@mongodb:27017/?authSource=admin"
    )


def fill_volumes(folder: Path) -> None:
    """NATS and Prometheus each get a copy of their own files, and never see the admin token."""
    home = Home(folder)
    make_secrets(home, "127.0.0.1")
    credentials.write_private(folder / "nats/nats.conf", (home.secrets / "nats.conf").read_text())
    password = credentials.ensure_secret(home.secrets / "prometheus-password")
    for_prometheus = {
        home.token_file("reader").name: home.token_file("reader").read_text(),
        "prometheus-web.yml": _prometheus_login(password),
    }
    for name, text in for_prometheus.items():
        credentials.write_private(folder / "reader" / name, text)
        # Prometheus runs as another user, and no other container mounts this volume.
        (folder / "reader" / name).chmod(0o644)


def _prometheus_login(password: str) -> str:
    """Prometheus takes only bcrypt's hashes, which cover a password's first 72 bytes."""
    hashed = bcrypt.hashpw(password.encode()[:72], bcrypt.gensalt(10))
    return json.dumps({"basic_auth_users": {"trimtab": hashed.decode()}})
