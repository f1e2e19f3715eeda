"""`trimtab status` says which version each process is."""

import subprocess
from importlib.metadata import version

import pymongo

from tests.support.stack import Shell
from trimtab_cli.local import programs
from trimtab_core.rpc.discovery import COLLECTOR


def test_status_has_the_version_of_every_process_here_and_from_afar(stack, tmp_path):
    with pymongo.MongoClient(stack.mongo_url) as mongo:
        mongodb = mongo.server_info()["version"]
    nats = subprocess.check_output([programs.nats_server(), "--version"], text=True)
    servers = {"mongodb": mongodb, "nats": nats.split()[-1].removeprefix("v")}
    processes = stack.json("status")["processes"]
    expected = dict.fromkeys(processes, version("trimtab")) | servers
    assert {name: each["version"] for name, each in processes.items()} == expected
    assert mongodb in stack.cli("status").stdout

    remote = {COLLECTOR.address_variable: stack.address(COLLECTOR.name)}
    afar = Shell(TRIMTAB_HOME=str(tmp_path), TRIMTAB_TOKEN=stack.token(), **remote)
    assert afar.json("status")["versions"] == servers | {COLLECTOR.name: version("trimtab")}
    assert f"mongodb {mongodb} and nats" in afar.cli("status").stdout
