"""MongoDB starts on Linux 6.19 or later only if its allocator keeps off per-CPU caches."""

import psutil
import yaml

from tests.support import ROOT
from trimtab_cli.local.suite import mongodb_variables

SAFE = "glibc.pthread.rseq=1"


def test_the_setting_that_mongodbs_tuning_guide_gives_is_overridden():
    inherited = {"GLIBC_TUNABLES": "glibc.pthread.rseq=0", "TZ": "UTC"}
    assert mongodb_variables(inherited) == {
        "GLIBC_TUNABLES": f"glibc.pthread.rseq=0:{SAFE}",
        "TZ": "UTC",
    }


def test_each_way_to_run_trimtab_sets_it(stack):
    assert (
        psutil.Process(stack.process("mongodb")["pid"]).environ()["GLIBC_TUNABLES"].endswith(SAFE)
    )
    compose = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
    assert compose["services"]["mongodb"]["environment"]["GLIBC_TUNABLES"] == SAFE
    server, *_ = yaml.safe_load_all((ROOT / "k8s/servers/mongodb.yaml").read_text())
    variables = server["spec"]["template"]["spec"]["containers"][0]["env"]
    assert {"name": "GLIBC_TUNABLES", "value": SAFE} in variables
