"""No token or password in a log, an event, a reply, the process list or a trial's environment."""

import json
import sys
import uuid
from urllib.parse import quote

import grpc
import pytest

from tests.manifests.cpe.manifests import benchmark
from tests.support import raw_grpc
from tests.support.secured import get
from tests.support.waiting import wait_for
from trimtab.errors import InvalidInputError
from trimtab_core.rpc.discovery import SERVICES
from trimtab_protos.trimtab.optimizer.v1 import Experiment
from trimtab_runtime.settings import load_settings
from trimtab_switch.settings import SwitchSettings

# A trial that keeps its environment, and the process list as another user would see it.
RECORDER = """\
import json, os, pathlib, sys, psutil
commands = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
pathlib.Path(sys.argv[1]).write_text(json.dumps([dict(os.environ), commands]))
print("score=1")
"""


def secrets_of(stack):
    files = [*stack.home.glob("secrets/*-token"), *stack.home.glob("secrets/*-password")]
    return {file.name: file.read_text().strip() for file in files} | getattr(stack, "passwords", {})


def leaked(secrets, text):
    return [name for name, secret in secrets.items() if secret[:20] in str(text)]


@pytest.mark.server
@pytest.mark.parametrize("which", ["stack", "secured"])
def test_a_trial_gets_no_secret_under_any_name(request, which, tmp_path):
    stack = request.getfixturevalue(which)
    secrets, seen = secrets_of(stack), tmp_path / "seen"
    secrets["named"] = stack.new_token("viewer")
    assert len(secrets) >= 6
    careless = {f"MY_{number}": secret for number, secret in enumerate(secrets.values())}
    careless |= {
        f"URL_{name}": f"nats://me:{quote(secret, safe='')}@host"
        for name, secret in careless.items()
    }
    careless |= {"TRIMTAB_TOKEN": stack.token(), "TRIMTAB_NATS_URL": stack.nats_url, "OWN": "kept"}
    (script := tmp_path / "recorder.py").write_text(RECORDER)
    tune = ("tune", "--param", "n=1,2", "--trials", 1, "--maximize", "score")
    stack.cli(*tune, "--", sys.executable, script, seen, env=careless)
    environment, commands = json.loads(seen.read_text())
    assert environment["OWN"] == "kept"
    assert leaked(secrets, environment) == []
    assert any("trimtab_optimizer" in (command or ()) for command in commands)
    assert leaked(secrets, commands) == []


def test_nothing_that_the_suite_writes_or_answers_holds_a_secret(secured, name, tmp_path):
    """With logs at debug level, refused calls, failing trials and a restart."""
    secrets = secrets_of(secured) | {what: uuid.uuid4().hex for what in ("variable", "argument")}
    caller = {"CLOUD_KEY": secrets["variable"], "TRIMTAB_TOKEN": secured.token()}
    said = []

    def run(*words, status=0):
        done = secured.cli(*words, env=caller, status=status, cwd=tmp_path)
        said.append((words[0], done.stdout + done.stderr))

    run("run", "--name", name, "--", "true", f"--db=postgres://me:{secrets['argument']}@host/db")
    search = ("--param", "n=0,1", "--maximize", "score")
    check = 'test -n "$CLOUD_KEY" && echo score=1 && exit {n}'
    run("tune", "--name", f"{name}-tune", *search, "--", "sh", "-c", check)
    run("tune", *search, "--", "no-such-program", status=2)
    (tmp_path / "benchmark.yaml").write_bytes(benchmark(f"{name}-bench"))
    run("apply", "-f", "benchmark.yaml", "--wait")
    for role in ("trainer", "reader"):
        said.append((role, secured.cli("get", "pe", env=as_role(secured, role), status=1).stderr))
    secured.kill("optimizer-service")
    for kind, each in (("experiment", f"{name}-tune"), ("benchmark", f"{name}-bench")):
        run("get", kind, each, "--json")
        run("report", each, "-o", f"{kind}.html")
    run("report", name, "-o", "job.html")
    run("export", f"{name}-tune", "-o", "trials.csv")
    for words in (("jobs", "--json"), ("status", "--json"), ("up", "--detach"), ("advise", name)):
        run(*words)
    with secured.client() as client:
        trials = client.experiment(f"{name}-tune").trials
        assert {trial.state for trial in trials} == {"succeeded", "failed"}
        said += [(trial.name, b"".join(client.trial_log(trial.name))) for trial in trials]
        said += [("runs", client.runs(name)), ("dead letters", client.dead_letters())]

        def events():
            found = list(client.events(since_seconds=3600, follow=False))
            ends = {event["type"] for event in found if event["subject"].startswith(name)}
            return {"job.ended", "experiment.finished", "benchmark.finished"} <= ends and found

        said.append(("events", wait_for(events, pause=0.5)))
    said += every_reply_about(secured, [f"{name}-tune", f"{name}-bench", trials[0].name])
    said += every_page_about(secured, name, trials[0].name)
    files = [*secured.home.glob("logs/*"), secured.home / "run/state.json", *tmp_path.iterdir()]
    said += [(file.name, file.read_text()) for file in files]
    assert "serving on" in secured.log("optimizer-service")
    assert [(where, leaked(secrets, text)) for where, text in said if leaked(secrets, text)] == []


def as_role(stack, role):
    return {"TRIMTAB_TOKEN": stack.token(role)}


def every_reply_about(stack, names):
    """The bytes of each reading RPC of the optimizer, asked for these names and for none."""
    names_of = "Experiments", "Benchmarks", "ExperimentViews"
    pool = Experiment.DESCRIPTOR.file.pool
    services = [pool.FindServiceByName(f"trimtab.optimizer.v1.{each}") for each in names_of]
    routes = [
        f"/{each.full_name}/{method.name}"
        for each in services
        for method in each.methods
        if method.name.startswith(("Get", "List", "Read", "Search", "Export", "Compare"))
    ]
    token, replies = [("authorization", f"Bearer {stack.token()}")], []
    with raw_grpc.channel(stack.address("optimizer-service"), stack.client_tls) as channel:
        for route in routes:
            for request in (b"", *(raw_grpc.encode({1: name}) for name in names)):
                try:
                    replies.append((route, list(channel.unary_stream(route)(request, 60, token))))
                except grpc.RpcError as error:
                    replies.append((route, error.details()))
    assert sum(names[0] in str(reply) for _, reply in replies if isinstance(reply, list)) >= 3
    return replies


def every_page_about(stack, name, trial):
    def fetch(process, path):
        address, token = stack.address(process, "http"), f"Bearer {stack.token()}"
        status, text, _ = get(address, path, stack.client_tls, Authorization=token)
        assert status == 200, path
        return path, text

    pages = ["/", f"/job?name={name}", f"/trial?name={trial}", "/events"]
    pages += [f"/experiment?name={name}-tune", f"/benchmark?name={name}-bench"]
    metrics = [fetch(service.name, "/metrics") for service in SERVICES]
    return metrics + [fetch("trimtab-console", page) for page in pages]


def test_a_wrong_password_stays_out_of_the_log(secured):
    wrong = {"password": uuid.uuid4().hex}
    for server, variable in (("mongodb", "TRIMTAB_MONGO_URL"), ("nats", "TRIMTAB_NATS_URL")):
        url = secured.settings[variable].replace(secured.passwords[server][:20], wrong["password"])
        with secured.another_service(**{variable: url}) as refused:
            refused.wait_for_words("authentication failed|authorization violation")
        assert leaked(wrong, refused.log()) == []


@pytest.mark.parametrize("mark", "/?#@[]%")
@pytest.mark.parametrize("server", ["mongo", "nats"])
def test_a_password_that_is_not_escaped_is_refused_and_not_quoted(monkeypatch, server, mark):
    """A driver would take a part of it for a host or a port, and say so in the log."""
    urls = {"mongo": "mongodb://me:{}@127.0.0.1/?appName=a@b", "nats": "nats://me:{}@127.0.0.1"}
    for name, url in urls.items():
        password = f"sesame{mark if name == server else ''}sesame"
        monkeypatch.setenv(f"TRIMTAB_{name.upper()}_URL", url.format(password))
    with pytest.raises(InvalidInputError, match=f"^TRIMTAB_{server.upper()}_URL: .*%") as refusal:
        load_settings(SwitchSettings, "switch-service", [])
    assert "sesame" not in str(refusal.value)
    monkeypatch.setenv(f"TRIMTAB_{server.upper()}_URL", urls[server].format(quote(mark, safe="")))
    load_settings(SwitchSettings, "switch-service", [])
