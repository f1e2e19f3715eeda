"""What the SDK's own package may rely on."""

import subprocess
import sys

import trimtab


def test_the_sdk_loads_nothing_that_only_the_services_have():
    source = (
        "import sys, trimtab; [getattr(trimtab, n) for n in trimtab.__all__]; print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, check=True
    )
    loaded = set(done.stdout.split())
    assert "trimtab.probe.probe" in loaded
    # grpclib's health and reflection modules clash with grpcio's, which trainers may have.
    assert not loaded & {"grpclib.health", "grpclib.reflection", "trimtab_runtime", "trimtab_cli"}
    assert not loaded & {"motor", "nats", "optuna", "numpy", "torch", "opentelemetry"}


def test_the_two_clients_have_the_same_methods():
    def public(client_type):
        return {name for name in dir(client_type) if not name.startswith("_")}

    assert public(trimtab.Client) == public(trimtab.AsyncClient)
