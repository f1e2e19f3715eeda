"""What the SDK's own package may rely on."""

import re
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


def test_the_sdk_has_no_pattern_that_python_3_10_cannot_compile(capsys):
    for name in trimtab.__all__:
        getattr(trimtab, name)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("trimtab", "trimtab_core"):
            for value in vars(module).values():
                if isinstance(value, re.Pattern):
                    re.compile(value.pattern, value.flags | re.DEBUG)
    parsed = set(capsys.readouterr().out.split())
    assert "MAX_REPEAT" in parsed
    assert not parsed & {"POSSESSIVE_REPEAT", "ATOMIC_GROUP"}
