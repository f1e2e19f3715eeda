"""Services that compose or Kubernetes runs, reached as a user reaches them."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import trimtab
from tests.support import ROOT
from tests.support.stack import TRIMTAB, Shell
from trimtab_core import tls
from trimtab_core.rpc.discovery import SERVICES

IMAGE = "trimtab:dev"
PROCESSES = (*(service.name for service in SERVICES), "trimtab-console")
# How long a dozen processes may take to start on two busy cores.
START_SECONDS = 600
_SHOW_AND_STAY = "import json, os; print(json.dumps(dict(os.environ)), flush=True); input()"


class Connected(Shell):
    """Like `Stack`, in the environment that `trimtab connect` gives."""

    def token(self, role="admin"):
        return (
            Path(self.environment["TRIMTAB_HOME"], "secrets", f"{role}-token").read_text().strip()
        )

    def address(self, name):
        return next(self.environment[s.address_variable] for s in SERVICES if s.name == name)

    def client(self, role="admin", client_type=trimtab.Client):
        addresses = {service.short_name: self.address(service.name) for service in SERVICES}
        files = tls.from_variables(self.environment)
        return client_type(addresses=addresses, token=self.token(role), tls=files)


@contextmanager
def connected(home, *target, **variables):
    command = [TRIMTAB, "connect", *target, "--", sys.executable, "-c", _SHOW_AND_STAY]
    with Shell(TRIMTAB_HOME=str(home), **variables).spawn(*command) as connection:
        given = connection.stdout.readline()
        assert given, "trimtab connect failed; see its standard error"
        yield Connected(**json.loads(given))
        connection.communicate("\n")
        assert connection.returncode == 0


def output_of(*command, stdin=None, check=True, env=None):
    done = subprocess.run(
        list(map(str, command)),
        input=stdin,
        cwd=ROOT,
        env=env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert not (check and done.returncode), (command, done.stdout, done.stderr)
    return done.stdout
