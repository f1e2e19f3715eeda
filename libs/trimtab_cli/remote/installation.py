"""What a client needs to know of an installation, as variables."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from trimtab_core.access import credentials
from trimtab_core.access.sign_in import CONSOLE, CONSOLE_PORT, web_url
from trimtab_core.errors import InvalidInputError, UnavailableError
from trimtab_core.home import Home
from trimtab_core.rpc.discovery import SERVICES

# The port that clients use, by process.
PORTS = {service.name: service.grpc_port for service in SERVICES} | {CONSOLE: CONSOLE_PORT}
# These would win over the installation's own tokens.
OVERRIDING_VARIABLES = ("TRIMTAB_TOKEN", "TRIMTAB_TOKEN_FILE")
_TOOL_SECONDS = 60


def variables_for(
    home: Home, addresses: Mapping[str, str], tokens: Mapping[str, str]
) -> dict[str, str]:
    """`addresses` has each process's HOST:PORT, and `tokens` each role's token.

    The tokens are written to files in `home`, since a job would inherit all of them from variables.
    """
    for role, token in tokens.items():
        credentials.write_private(home.token_file(role), f"{token.strip()}\n")
    return {
        "TRIMTAB_HOME": str(home.root),
        **{service.address_variable: addresses[service.name] for service in SERVICES},
        "TRIMTAB_CONSOLE_URL": web_url(addresses[CONSOLE], os.environ),
    }


def home_for(name: str) -> Home:
    """A home inside the user's, whose own tokens stay as they are."""
    own = Home.find()
    credentials.prepare_home(own)
    home = Home(own.root / "connections" / quote(name, safe="")[-200:])
    credentials.prepare_home(home)
    return home


def output_of(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_TOOL_SECONDS, check=False
        )
    except FileNotFoundError:
        raise InvalidInputError(f"{command[0]} is not on the PATH; install it") from None
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"{command[0]} did not answer in {_TOOL_SECONDS} s") from None
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise UnavailableError(f"{command[0]}: {last_line}")
    return done.stdout
