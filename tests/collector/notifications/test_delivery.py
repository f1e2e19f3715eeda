"""Incidents of real and made-up jobs reach real HTTP receivers."""

import asyncio
import json
import subprocess
import sys
import uuid
import zipfile
from contextlib import ExitStack
from datetime import UTC, datetime

import nats
import pytest

from tests.support import ROOT
from tests.support.backlog import worked_off
from tests.support.receiver import SECRET, Receiver
from tests.support.reports import linked, ranks_of
from tests.support.stack import TRIMTAB, Stack
from tests.support.waiting import wait_for
from trimtab import errors
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.events import Event

COLLECTOR = "metrics-collector"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    settings = {"TRIMTAB_HANG_AFTER_SECONDS": "2", "TRIMTAB_LOG_LEVEL": "debug"}
    with Stack(tmp_path_factory.mktemp("home"), **settings) as running:
        yield running


@pytest.fixture
def team():
    return f"team-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def listen(client, team):
    """Adds a destination, by default the team's, and returns its receiver."""
    with ExitStack() as cleanup:

        def add(name="hook", status=200, scheme="http", namespace=team, **options):
            receiver = cleanup.enter_context(Receiver(status))
            receiver.name = f"{namespace}/{name}"
            client.add_destination(receiver.name, receiver.url.replace("http", scheme), **options)
            cleanup.callback(client.remove_destination, receiver.name)
            return receiver

        yield add


def fail(stack, job, ranks=1):
    async def play():
        with linked(stack, api.ReportsStub) as reports:
            await asyncio.gather(*(each.leave(1) for each in await ranks_of(reports, job, ranks)))

    asyncio.run(play())


def publish(stack, *events):
    async def play():
        connection = await nats.connect(stack.nats_url)
        for event in events:
            await connection.jetstream().publish(event.nats_subject, event.to_json(COLLECTOR))
        await connection.close()

    asyncio.run(play())


def state_of(client, receiver):
    return next(each for each in client.destinations() if each.name == receiver.name)


def all_told(stack, client, receiver):
    """What the receiver has taken, once every event has been handled and nothing waits for it."""
    asyncio.run(worked_off(stack))
    wait_for(lambda: not state_of(client, receiver).waiting)
    return receiver.taken


def test_a_crash_is_told_with_its_line_its_cure_and_a_link(stack, client, team, listen, tmp_path):
    receiver, script = listen(), tmp_path / "train.py"
    script.write_text("def decode():\n    raise ValueError('bad row')\n\ndecode()\n")
    stack.cli("run", "--name", f"{team}/fine", "--", "true")
    stack.cli("run", "--name", f"{team}/train", "--", sys.executable, script, status=1)
    (told,) = all_told(stack, client, receiver)
    assert (told["kind"], told["cause"], told["job"]) == ("failure", "crash", f"{team}/train")
    assert "in decode (train.py:2) with ValueError: bad row" in told["summary"]
    console = stack.address("trimtab-console", "http")
    assert told["link"] == f"http://{console}/job?name={team}%2Ftrain&run={told['run_id']}"
    assert all(part in told["text"] for part in ("Mend that line", told["link"], told["id"]))
    ((path, headers),) = receiver.seen
    assert (path, headers["Idempotency-Key"]) == (f"/{SECRET}", told["id"])


def test_a_hang_that_ends_in_a_kill_is_one_incident(stack, client, team, listen):
    everything, failures = listen(), listen("failures", kinds=["failure"])
    slowdowns = listen("slowdowns", kinds=["slowdown"])
    stuck = (sys.executable, ROOT / "tests/hangs/stuck.py", "sleep")
    command = (TRIMTAB, "run", "--name", f"{team}/stuck", "--", *stuck)
    with stack.spawn(*command, stderr=subprocess.DEVNULL) as launcher:
        (hang,) = everything.wait_for(1)
        assert (hang["kind"], hang["title"]) == ("hang", f"{team}/stuck hangs.")
        launcher.terminate()
        launcher.wait()
    (ended,) = failures.wait_for(1)
    assert (ended["id"], "hung, and its run has ended" in ended["title"]) == (hang["id"], True)
    assert all_told(stack, client, everything) == [hang]
    assert all_told(stack, client, slowdowns) == []


def test_ranks_that_die_together_are_one_incident_for_their_own_team(stack, client, team, listen):
    fail(stack, f"{team}/before")
    own, others = listen(), listen(namespace=f"{team}-2")
    platform = listen(namespace="platform", all_namespaces=True)
    fail(stack, f"{team}/wide", ranks=64)
    for receiver, jobs in ((own, [f"{team}/wide"]), (platform, [f"{team}/wide"]), (others, [])):
        assert [each["job"] for each in all_told(stack, client, receiver)] == jobs


def test_repeated_events_of_one_slowdown_idle_spell_or_host_are_told_once(
    stack, client, team, listen
):
    def slow(diagnosis_id, cause):
        found = [api.Finding(cause, slowdown=1.5, summary="It waits.", id=cause)]
        about = (job, "uid", "run", 1, "sudden", "slow", found)
        return Event.new("job.diagnosed", job, api.Diagnosis(diagnosis_id, *about))

    job, now = f"{team}/train", datetime.now(UTC)
    old = slow("old", "checkpoint")
    own, platform = listen(), listen(namespace="platform", all_namespaces=True)
    idle = api.IdleJob("spell", job, "uid", "run", 1, ["n1"], gpus=8, idle_since=now)
    host = api.SuspectHost(team, "n1", now, "Five jobs died on it.")
    idled = Event.new("job.idle", job, idle)
    accused = [Event.new("host.suspect", f"{each}/n1", host) for each in (team, f"{team}-2")]
    publish(stack, old, slow("first", "data_loader"), idled, *accused)
    own.wait_for(3)
    publish(stack, slow("again", "data_loader"), slow("first", "user_code"), idled, *accused)
    for receiver in (own, platform):
        told = {each["kind"]: each["text"] for each in all_told(stack, client, receiver)}
        assert len(receiver.taken) == 3
        assert "1.50 times as fast" in told["slowdown"]
        assert "8 GPUs" in told["idle_gpu"]
        assert "/fleet" in told["suspect_host"]


@pytest.mark.parametrize("scheme", ["http", "json"])
def test_a_dead_or_slow_destination_delays_no_other_and_is_told_later(
    stack, client, team, listen, scheme
):
    stalled = [listen(f"a{number}", scheme=scheme) for number in range(8)]
    for each in stalled:
        each.answering.clear()
    refusing, broken = listen("b", 503, scheme), listen("c", None, scheme)
    well = listen("d", scheme=scheme)
    fail(stack, f"{team}/train")
    well.wait_for(1)
    wait_for(lambda: "HTTP status 503" in state_of(client, refusing).last_error)
    wait_for(lambda: "could not be reached" in state_of(client, broken).last_error)
    assert state_of(client, refusing).waiting == 1
    assert "HTTP status 503" in stack.cli("notify", "list").stdout
    assert [len(each.seen) for each in stalled] == [1] * 8
    refusing.status = broken.status = 200
    for each in stalled:
        each.answering.set()
    for each in (refusing, broken, *stalled):
        assert each.wait_for(1) == well.taken


def test_a_message_that_is_always_refused_holds_up_no_later_one(stack, team, listen):
    receiver = listen(status=lambda body: 400 if body["job"].endswith("first") else 200)
    fail(stack, f"{team}/first")
    wait_for(lambda: receiver.seen)
    fail(stack, f"{team}/second")
    assert receiver.wait_for(1)[0]["job"] == f"{team}/second"


def test_messages_outlast_outages_and_replicas_send_each_once(stack, client, team, listen):
    receiver = listen(status=500)
    fail(stack, f"{team}/0")
    wait_for(lambda: receiver.seen)
    with stack.without("nats"):
        fail(stack, f"{team}/1")
    stack.kill(COLLECTOR)
    with stack.replica(COLLECTOR):
        receiver.status = 200
        for number in range(2, 12):
            fail(stack, f"{team}/{number}")
        receiver.wait_for(12)
        told = all_told(stack, client, receiver)
    assert sorted(int(each["job"].partition("/")[2]) for each in told) == list(range(12))
    assert receiver.seen[0][1]["Idempotency-Key"] in {each["id"] for each in told}


def test_a_jobs_name_mentions_nobody_in_chat(stack, team, listen):
    mattermost = listen(scheme="mmost")
    fail(stack, f"{team}/@channel <!here> [a](b)")
    text = mattermost.wait_for(1)[0]["text"]
    assert not any(each in text for each in ("@channel", "<!here>", "](b)"))
    assert "@channel" in text.replace("\u200b", "")


def test_a_deleted_job_or_a_replaced_audience_takes_its_messages_along(stack, client, team, listen):
    own, wide = listen(status=500), listen(status=500, namespace="platform", all_namespaces=True)
    fail(stack, f"{team}/train")
    wait_for(lambda: own.seen and wide.seen)
    assert client.add_destination(wide.name, wide.url, replace=True).waiting == 0
    assert client.add_destination(own.name, f"{own.url}2", replace=True).waiting == 1
    client.delete_job(f"{team}/train")
    assert state_of(client, own).waiting == 0


def test_the_commands_and_that_a_url_is_shown_and_kept_nowhere(stack, team, tmp_path):
    name, shown = f"{team}/chat", []

    def notify(*arguments, **options):
        done = stack.cli("notify", *arguments, **options)
        shown.append(done.stdout + done.stderr)
        return shown[-1]

    with Receiver() as receiver:
        notify("add", name, "--on", "hang,failure", input=f"{receiver.url}\r\n")
        assert "--replace" in notify("add", name, input=receiver.url, status=1)
        assert "took the message" in notify("test", name)
        assert receiver.taken[0]["kind"] == "test"
        receiver.status = 302
        assert "HTTP status 302" in notify("test", name, status=1)
        notify("add", name, "--replace", input=receiver.url.replace("http", "json"))
        assert "HTTP status 302" in notify("test", name, status=1)
        assert "url:" in notify("add", "other", input=f"nonsense://{SECRET}", status=2)
        assert "NAME:" in notify("add", receiver.url, input="", status=2)
        assert "kinds:" in notify("add", "other", "--on", "hangs", input=receiver.url, status=2)
    (listed,) = (each for each in json.loads(notify("list", "--json")) if each["name"] == name)
    assert (listed["service"], "302" in listed["last_error"]) == ("JSON", True)
    stack.cli("backup", backup := tmp_path / "backup.zip")
    with zipfile.ZipFile(backup) as archive:
        kept = b"".join(map(archive.read, archive.namelist()))
    assert name.encode() in kept
    assert (stack.home / "private/notification-key").read_bytes().strip() not in kept
    kept += b"".join(each.read_bytes() for each in (stack.home / "logs").iterdir())
    assert SECRET.encode() not in kept + "".join(shown).encode()
    notify("remove", name)
    assert "no such destination" in notify("remove", name, status=2)


def test_a_destination_whose_key_is_lost_says_so_until_it_is_added_again(stack, client, listen):
    receiver = listen()
    (stack.home / "private/notification-key").unlink()
    with pytest.raises(errors.UnavailableError, match="--replace"):
        client.test_destination(receiver.name)
    client.add_destination(receiver.name, receiver.url, replace=True)
    client.test_destination(receiver.name)
    assert len(receiver.taken) == 1
