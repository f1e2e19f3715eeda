"""Every version opens what earlier ones stored. tools/store_sample_backup.py adds a sample."""

import json
import os
import shlex
from pathlib import Path

import pytest

from tests.support import sample_home
from tests.support.stack import Stack
from tests.support.waiting import wait_for
from trimtab_brain.settings import BrainSettings
from trimtab_cli.local import programs
from trimtab_collector.settings import CollectorSettings
from trimtab_optimizer.settings import OptimizerSettings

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
