"""Gets a command to the services, starting the local ones if there are no others."""

import trimtab
from trimtab_cli.notices import tell
from trimtab_core.home import Home
from trimtab_core.rpc.discovery import is_configured


def ensure_services(seconds: float | None = None) -> None:
    home = Home.find()
    if is_configured() or (home.state() or {}).get("phase") == "ready":
        return
    from trimtab_cli.local import control
    from trimtab_cli.local.ports import PortChoice

    if not home.is_up():
        tell("starting the local services; `trimtab down` stops them")
    control.start_detached(home, PortChoice.PREFER_DEFAULT, seconds)


def connect() -> "trimtab.Client":
    ensure_services()
    return trimtab.Client()
