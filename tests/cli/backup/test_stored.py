"""Every version opens what earlier ones stored. tools/store_sample_backup.py adds a sample."""

import json
import os
import shlex
from pathlib import Path

import pytest

from tests.support import planted, sample_home
from tests.support.attribution import fetch
from tests.support.stack import Stack
from tests.support.waiting import wait_for
from trimtab_brain.settings import BrainSettings
from trimtab_cli.local import programs
from trimtab_collector.settings import CollectorSettings
from trimtab_optimizer.settings import OptimizerSettings

pytestmark = pytest.mark.server
STORED = Path(__file__).with_name("stored")


@pytest.fixture
def timeless(tmp_path):
    """A home in which nothing expires, since the samples only get older."""
    wrapper = tmp_path / "bin" / "mongod"
    wrapper.parent.mkdir()
    real = shlex.quote(str(programs.mongod()))
    wrapper.write_text(f'#!/bin/sh\nexec {real} --setParameter=ttlMonitorEnabled=false "$@"\n')
    wrapper.chmod(0o700)
    longest = {
        f"TRIMTAB_{name.upper()}": "3650"
        for settings in (BrainSettings, CollectorSettings, OptimizerSettings)
        for name in settings.model_fields
        if name.endswith("retention_days")
    }
    path = f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}"
    return Stack(tmp_path / "home", PATH=path, **longest)


def holds(now, then):
    """`now`, without the keys that have been added since `then`."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: holds(now[key], then[key]) for key in now if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [holds(*pair) for pair in zip(now, then, strict=True)]
    return now


@pytest.mark.parametrize("version", sorted(f.stem for f in STORED.glob("*.zip")) or ["none"])
def test_a_stored_backup_gives_all_that_it_gave(timeless, version):
    then = json.loads((STORED / f"{version}.json").read_text())
    timeless.cli("restore", STORED / f"{version}.zip")
    with timeless, timeless.client() as client:
        assert holds(sample_home.facts(timeless), then) == then

        def kinds():
            return {e["type"] for e in client.events(since_seconds=3600, follow=False)}

        # NATS starts empty, and gets the events again from the database.
        wait_for(lambda: {"job.ended", "switch.changed", "benchmark.finished"} <= kinds())
        assert client.diagnose(sample_home.JOB).findings
        timeless.cli("run", "--name", sample_home.JOB, "--", "true")
        wait_for(lambda: client.advise(sample_home.JOB).runs == then["advice"][0] + 1)
        assert client.dead_letters() == []


def test_the_three_tokens_of_the_first_release_keep_their_meaning_beside_a_teams(timeless):
    timeless.cli("restore", STORED / "0.1.0.zip")
    for role, digit in (("admin", "a"), ("trainer", "b"), ("reader", "c")):
        (timeless.home / "secrets" / f"{role}-token").write_text(f"{digit * 48}\n")
    then, job = json.loads((STORED / "0.1.0.json").read_text()), sample_home.JOB
    with timeless:
        assert holds(sample_home.facts(timeless), then) == then
        team = {"TRIMTAB_TOKEN": timeless.new_token("viewer", job.partition("/")[0])}
        other = {"TRIMTAB_TOKEN": timeless.new_token("viewer", "other")}
        admin, trainer, reader = ({"TRIMTAB_TOKEN": digit * 48} for digit in "abc")
        assert job in [each["name"] for each in timeless.json("jobs", env=team)]
        assert timeless.json("jobs", env=other) == []
        before = timeless.json("jobs", job, env=admin)
        assert "not recorded" not in timeless.cli("run", "--name", job, "true", env=trainer).stderr
        assert timeless.json("jobs", job, env=admin) != before
        assert "not recorded" in timeless.cli("run", "--name", job, "true", env=reader).stderr
        for env in (trainer, reader):
            timeless.cli("jobs", env=env, status=1)
        # This sends the reader's token.
        assert wait_for(lambda: "cpe_result_val{" in fetch(timeless, "/metrics"))


def test_the_secrets_that_format_1_stored_leave_the_record_and_still_reach_trials(
    timeless, tmp_path
):
    """The sample also has a dead letter, and a job that hung on a line with a secret in it."""
    secrets = planted.SECRETS | {"source": "source-4Np7-badger"}
    sample = STORED / "planted" / "0.1.0.zip"
    assert {kind for _, kind in planted.found_in(planted.members(sample), secrets)} == {*secrets}
    timeless.cli("restore", sample)
    with timeless, timeless.client() as client:
        (hang,) = [f for each in client.diagnoses("planted/hung") for f in each.findings]
        assert hang.stack == ["/tmp/trimtab-sample-job/train.py:8 in <module>"]
        wait_for(lambda: any(b'"hang"' in data for _, data in planted.stream(timeless)))
        client.resume_experiment(planted.SEARCH, trials=3)
        client.resume_experiment(planted.PLAIN_SEARCH, trials=2)
        client.announce_builds(planted.BENCHMARK, "next")
        for name, score in planted.SCORES.items():
            wait_for(lambda name=name: client.experiment(name).counts.succeeded == 2)
            assert {t.metrics["score"] for t in client.experiment(name).trials if t.runs} == {score}
        results = client.benchmark_results(planted.BENCHMARK)
        assert len({result.scenario_id for result in results}) == 1
        timeless.cli("backup", tmp_path / "again.zip")
        kept = planted.members(tmp_path / "again.zip") + planted.stream(timeless)
        assert planted.found_in(kept, secrets) == set()
    # Into the same home, whose experiments keep their secrets.
    timeless.cli("restore", tmp_path / "again.zip", "--replace")
    assert len(list(timeless.home.glob("private/*"))) == len(planted.SCORES)


def test_what_the_first_release_stored_is_allowed_on_top_of_the_default_bound(timeless):
    timeless.cli("restore", STORED / "0.1.0.zip")
    with timeless:
        steps = next(use for use in timeless.json("disk") if use["name"] == "collector_batches")
    assert steps["max_bytes"] - 5 * 2**30 == steps["used_bytes"] > 0
