"""Reaches the services in a cluster through `kubectl port-forward`."""

import base64
import json
import os
import signal
from contextlib import closing
from pathlib import Path

from trimtab_cli.local.child import Child
from trimtab_cli.local.ports import HOST, PortChoice, Ports
from trimtab_cli.local.suite import Program
from trimtab_cli.remote.installation import PORTS, home_for, output_of, variables_for
from trimtab_core.access.credentials import ROLES
from trimtab_core.errors import UnavailableError

_SECRET = "trimtab-secrets"
_START_SECONDS = 90


class Tunnels:
    """A forward ends with the pod that it leads to, so call `keep_open` now and then."""

    def __init__(self, namespace: str, context: str | None) -> None:
        # Fixed now, or a forward that is opened again could take the tokens to another cluster.
        context = context or output_of(["kubectl", "config", "current-context"]).strip()
        self._kubectl = ["kubectl", f"--context={context}", f"--namespace={namespace}"]
        self._namespace = namespace
        self._home = home_for(f"kubernetes-{context}-{namespace}")
        self._ports = Ports(PortChoice.FREE)
        self._forwards: list[Child] = []

    def open(self) -> dict[str, str]:
        """Returns the variables with which a client uses the forwards."""
        tokens = self._tokens()
        addresses = {}
        for process, port in PORTS.items():
            local = self._ports.reserve(port, process)
            addresses[process] = f"{HOST}:{local}"
            words = ["port-forward", f"--address={HOST}", f"service/{process}", f"{local}:{port}"]
            program = Program(f"forward-to-{process}", [*self._kubectl, *words], _environment())
            self._forwards.append(Child(program, self._home.logs))
            self._forwards[-1].start()
        for forward, address in zip(self._forwards, addresses.values(), strict=True):
            if not forward.wait_until_listening(address, _START_SECONDS):
                raise UnavailableError(
                    f"{forward.program.name} did not open; `kubectl -n {self._namespace} get "
                    f"pods` shows whether its pods are ready. {forward.log_tail()}"
                )
        return variables_for(self._home, addresses, tokens)

    def keep_open(self) -> None:
        for forward in self._forwards:
            forward.keep_running()

    def close(self) -> None:
        with closing(self._ports):
            for forward in self._forwards:
                forward.send_signal(signal.SIGTERM)

    def _tokens(self) -> dict[str, str]:
        secret = output_of(
            [*self._kubectl, "get", "secret", _SECRET, "--ignore-not-found", "-ojson"]
        )
        data = json.loads(secret or "{}").get("data", {})
        if not all(f"{role}-token" in data for role in ROLES):
            raise UnavailableError(
                f"there are no tokens in the Secret {self._namespace}/{_SECRET}; run "
                "`kubectl apply -k k8s` and wait for the pods, or give another --namespace"
            )
        return {role: base64.b64decode(data[f"{role}-token"]).decode() for role in ROLES}


def _environment() -> dict[str, str]:
    """Makes KUBECONFIG absolute: kubectl runs in the root folder, and would not find it."""
    files = filter(None, os.environ.get("KUBECONFIG", "").split(os.pathsep))
    return {**os.environ, "KUBECONFIG": os.pathsep.join(str(Path(f).absolute()) for f in files)}
