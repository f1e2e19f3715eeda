"""Secrets in a command, a URL and the environment reach the trials, and nothing that is kept."""

import json
import stat
from functools import partial

import pytest

from tests.support import planted
from tests.support.inline import InlineShell
from tests.support.planted import BENCHMARK, JOB, PLAIN_SEARCH, SCORES, SEARCH, SECRETS, found_in
from tests.support.secured import get
from tests.support.stack import Stack
from tests.support.waiting import wait_for
from trimtab_core.rpc.discovery import SERVICES

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("planted"), TRIMTAB_LOG_LEVEL="debug") as stack:
        stack.printed = planted.plant(stack)
        yield stack


def scores(client, name):
    return {t.metrics["score"] for t in client.experiment(name).trials if t.state == "succeeded"}


def test_trials_get_the_secrets_and_nothing_that_is_kept_or_shown_has_them(home, tmp_path):
    home.kill("optimizer-service")
    places = [("the commands' output", text) for text in home.printed]
    with home.client() as client:
        client.resume_experiment(SEARCH, trials=3)
        wait_for(lambda: client.experiment(SEARCH).counts.succeeded == 2)
        assert {name: scores(client, name) for name in SCORES} == {
            name: {score} for name, score in SCORES.items()
        }
        trials = [trial for name in SCORES for trial in client.experiment(name).trials]
        logs = [(trial.name, b"".join(client.trial_log(trial.name))) for trial in trials]
        assert b"given *** postgres://me:***@db/runs ***\n" in logs[0][1]
        places += [*logs, *((name, client.experiment(name)) for name in SCORES)]
        assert "--api-key=***" in client.runs(JOB)[0].command

    shell = InlineShell(home)
    for number, name in enumerate((JOB, SEARCH, BENCHMARK)):
        shell.cli("report", name, "-o", tmp_path / f"{number}.html")
    shell.cli("export", SEARCH, "-o", tmp_path / "trials.csv")
    places += planted.files(tmp_path)
    words = ("--param", "n=1", "--maximize", "x", "--", f"none --token {SECRETS['flag']}")
    places.append(("a refusal", home.cli("tune", *words, status=2).stderr))
    pages = ["/", f"/job?name={JOB}", f"/experiment?name={SEARCH}", f"/benchmark?name={BENCHMARK}"]
    pages = [("trimtab-console", p) for p in (*pages, *(f"/trial?name={t.name}" for t in trials))]
    for process, path in [*pages, *((service.name, "/metrics") for service in SERVICES)]:
        token = f"Bearer {home.token()}"
        status, text, _ = get(home.address(process, "http"), path, None, Authorization=token)
        assert status == 200, path
        places.append((path, text))

    home.cli("backup", tmp_path / "backup.zip")
    places += planted.members(tmp_path / "backup.zip") + planted.documents(home)
    assert len(events := planted.stream(home)) > 10
    others = [each for each in home.home.iterdir() if each.name != "private"]
    assert found_in([*places, *events, *planted.files(*others)]) == set()
    private = [home.home / "private", *(home.home / "private").iterdir()]
    assert [stat.S_IMODE(each.stat().st_mode) for each in private] == [0o700] + [0o600] * 3


def test_a_restored_experiment_waits_for_its_secrets_and_says_how_to_give_them(home, tmp_path):
    home.cli("backup", tmp_path / "backup.zip")
    elsewhere = Stack(tmp_path / "home")
    elsewhere.cli("restore", tmp_path / "backup.zip")
    with elsewhere, elsewhere.client() as client:
        caller = planted.caller_of(elsewhere)
        client.announce_builds(BENCHMARK, "next")
        wait_for(lambda: client.experiment(BENCHMARK).state == "paused")
        assert "`trimtab apply`" in client.experiment(BENCHMARK).message
        assert len(client.experiment(BENCHMARK).trials) == 1
        planted.apply(caller, "--wait")

        refusal = caller.cli("resume", SEARCH, "--trials", 4, status=1).stderr
        assert f"`trimtab tune` with --name {SEARCH}" in " ".join(refusal.split())
        planted.tune(caller, SEARCH, 4)
        planted.tune(caller, SEARCH, 5, status=1)
        caller.cli("resume", PLAIN_SEARCH, "--trials", 2)

        for name, trials in ((BENCHMARK, 2), (SEARCH, 3), (PLAIN_SEARCH, 2)):
            wait_for(lambda n=name, t=trials: client.experiment(n).counts.succeeded == t)
            assert scores(client, name) == {SCORES[name]}


def test_a_deletion_takes_the_events_and_the_secrets_but_spares_a_namesake(home):
    def types(name):
        ending = "." + name.replace("/", ".")
        in_stream = {
            json.loads(data)["type"] for at, data in planted.stream(home) if at.endswith(ending)
        }
        in_store = {
            (collection, b".deleted." in data)
            for collection, data in planted.documents(home)
            if collection.endswith(("_events", "_dead_letters")) and ending.encode() in data
        }
        return in_stream, in_store

    # Each look reads the whole store and stream.
    settles = partial(wait_for, pause=0.5)
    with home.client() as client:
        home.cli("run", "--name", SEARCH, "--", "true")
        client.trace_on(JOB, "FP")
        planted.publish(home, "job.started", JOB, {"attempt": "one"})
        settles(lambda: len(client.dead_letters()) == 2 and "switch.changed" in types(JOB)[0])
        client.delete_job(JOB)
        for name in SCORES:
            client.delete_experiment(name)
        settles(lambda: types(JOB) == ({"job.deleted"}, {("collector_events", True)}))
        settles(lambda: types(BENCHMARK) == ({"benchmark.deleted"}, {("optimizer_events", True)}))
        of_the_job = {"job.started", "job.usage", "job.ended"}
        settles(lambda: types(SEARCH)[0] == {"experiment.deleted", *of_the_job})
        assert types(SEARCH)[1] == {("optimizer_events", True), ("collector_events", False)}
        assert list((home.home / "private").iterdir()) == []
