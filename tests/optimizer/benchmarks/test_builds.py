"""Builds, their comparison, and the events about them."""

import asyncio
import json
from pathlib import Path

import nats
import pytest

from tests.manifests.cpe.manifests import benchmark, items
from tests.support.waiting import eventually, wait_for
from trimtab.errors import InvalidInputError, NotFoundError

# A build named N scores N, plus a little for the repetition, times the configuration.
SCRIPT = "echo score=$(( ($(TRIMTAB_BUILD) + $(TRIMTAB_REPETITION)) * {{.c}} ))"


def scored(name, **spec):
    iteration = {"configurations": items(c=[1, 2])}
    return benchmark(name, SCRIPT, iteration=iteration, **{"repetition": 3, **spec})


def events(client, name, event_type):
    found = client.events(subject=name, event_type=event_type, since_seconds=600, follow=False)
    return [event["data"] for event in found]


def verdicts(comparison):
    return [each["verdict"] for each in comparison["differences"]]


def test_compare_gates_on_a_slower_build_which_is_also_an_event(cli, client, name):
    def shown(*arguments):
        return json.loads(cli(*arguments, "--json").stdout)

    client.apply(scored(name), builds=["1000"], wait=True)
    first = shown("compare", name)
    assert (first["by"], verdicts(first)) == ("configuration", ["faster"])
    assert verdicts(shown("compare", name, "--baseline", "c=2")) == ["slower"]

    cli("build", name, "1001", "--wait")
    gate = ("compare", name, "--fail-on-regression")
    assert verdicts(shown(*gate, "5%")) == ["no clear difference"] * 2
    assert "more runs would tell" in cli(*gate, "0.1%", status=1).stderr
    cli("build", name, "900", "--wait")
    failed = cli(*gate, "5%", status=1)
    assert "slower" in failed.stdout
    assert "2 regressions of 5% or more" in failed.stderr
    assert verdicts(shown(*gate, "15%")) == ["slower"] * 2
    reverse = shown(*gate, "5%", "--baseline", "900", "--build", "1000")
    assert reverse["differences"][0]["change"] == pytest.approx(100 / 901)
    assert "there is no 'v9'" in cli("compare", name, "--baseline", "v9", status=2).stderr

    wait_for(lambda: len(events(client, name, "benchmark.finished")) == 3)
    (regression,) = events(client, name, "benchmark.regressed")
    assert (regression["build"], regression["baseline"], regression["count"]) == ("900", "1001", 2)
    assert events(client, name, "benchmark.finished")[-1]["best"][0]["mean"] == 1802
    assert [each["regressed"] for each in shown("builds", name)] == [False, False, True]
    assert "slower than the build before" in cli("builds", name).stdout


def test_the_gate_does_not_pass_what_it_could_not_measure(cli, client, name):
    client.apply(scored(name, repetition=1), builds=["10", "5"], wait=True)
    gate = ("compare", name, "--fail-on-regression", "5%")
    assert "raise spec.repetition" in cli(*gate, status=1).stderr
    cli("build", name, "1.broken", "--wait", status=1)
    assert "2 of the jobs of build 1.broken failed" in cli(*gate, status=1).stderr


def test_a_superseded_build_is_never_measured_again(client, name):
    client.apply(scored(name, repetition=1), builds=["1"], wait=True)
    client.announce_builds(name, "2", wait=True)
    (known,) = client.announce_builds(name, "2", "1")
    assert known.state == "succeeded"
    client.apply(scored(name, repetition=2), wait=True)
    counts = [(each.build, len(each.values)) for each in client.benchmark_results(name)]
    assert counts == [("1", 1), ("1", 1), ("2", 2), ("2", 2)]


def test_bad_announcements_change_nothing(client, name):
    client.apply(benchmark(name, repetition=200, interval=600))
    for build in ("a; reboot", "../other", "-rf", ""):
        with pytest.raises(InvalidInputError, match="builds: "):
            client.announce_builds(name, build)
    with pytest.raises(InvalidInputError, match="at most 10,000"):
        client.announce_builds(name, *map(str, range(50)))
    with pytest.raises(NotFoundError, match="no such benchmark"):
        client.announce_builds(f"{name}-other", "v1")
    assert len(client.delete_experiment(name).benchmark.builds) == 1


async def test_the_builds_login_announces_a_tracked_build_and_may_do_nothing_else(
    stack, client, name
):
    config = name.removeprefix("test/")
    client.apply(
        benchmark(name, trackBuildConfigs=[{"name": config, "namespace": "ci"}]), wait=True
    )
    refusals = []

    async def refused(error):
        refusals.append(str(error))

    url = Path(stack.json("status")["builds_url_file"]).read_text().strip()
    connection = await nats.connect(url, inbox_prefix="_BUILDS", error_cb=refused)
    try:
        event = {"id": "1", "type": "build.completed", "subject": f"ci/{config}"}
        payload = json.dumps({**event, "data": {"build": "image-7"}}).encode()
        for _ in range(2):
            await connection.jetstream().publish(f"trimtab.build.completed.ci.{config}", payload)
        await connection.publish(f"trimtab.benchmark.deleted.test.{config}", payload)
        await connection.subscribe("trimtab.>")
        await connection.subscribe("_INBOX.>")
        await eventually(lambda: asyncio.sleep(0, len(refusals) == 3))
    finally:
        await connection.close()
    assert all("permissions violation" in refusal for refusal in refusals)
    wait_for(lambda: len(client.benchmark_results(name)) == 2)
    assert client.resource(name)["status"]["builds"] == ["ci-image-7"]
