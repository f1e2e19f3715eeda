"""`trimtab backup` and `trimtab restore`."""

import json
import os
import signal
import stat
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pymongo
import pytest

from tests.support import sample_home
from tests.support.stack import Stack
from tests.support.waiting import wait_for
from trimtab.errors import InvalidInputError
from trimtab_cli.backup import archive, homes
from trimtab_core.home import Home

pytestmark = pytest.mark.server
SAMPLE = max(Path(__file__).with_name("stored").glob("*.zip"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with Stack(tmp_path_factory.mktemp("source"), TRIMTAB_AUTO_TRACE="on", PATH=path) as running:
        sample_home.fill(running)
        yield running


def files_in(folder):
    return {
        str(path.relative_to(folder)): (
            path.readlink() if path.is_symlink() else (path.read_bytes(), path.stat().st_mode)
        )
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


@contextmanager
def writing_in_order(stack):
    """Each number goes to the collection that is dumped first or last, and then to the other."""
    stop = threading.Event()

    def write():
        for number in count():
            for database in ("aaa", "zzz"):
                mongo[database].numbers.insert_one({"_id": number})
            if stop.is_set():
                return

    with pymongo.MongoClient(stack.mongo_url) as mongo, ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        try:
            wait_for(lambda: mongo.zzz.numbers.find_one())
            yield
        finally:
            stop.set()
        writer.result()


def test_a_running_home_round_trips_as_it_was_at_one_moment(source, tmp_path):
    odd = next(source.home.glob("trials/*/*"))
    (odd / os.fsdecode(b"100%\n\xff \\ name")).write_bytes(b"\0")
    (odd / "run.sh").touch(0o755)
    (odd / "latest").symlink_to("model")
    (odd / "data").symlink_to(tmp_path)
    os.mkfifo(odd / "pipe")
    file, before = tmp_path / "home.zip", sample_home.facts(source)
    with writing_in_order(source):
        saved = source.json("backup", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert [path.name for path in tmp_path.iterdir()] == ["home.zip"]

    target = Stack(tmp_path / "new" / "home")
    assert target.json("restore", file) == saved | {"home": str(target.home), "set_aside": None}
    for folder in archive.FOLDERS:
        assert files_in(target.home / folder) == files_in(source.home / folder)
    with target, pymongo.MongoClient(target.mongo_url) as mongo:
        assert sample_home.facts(target) == before
        first, last = (mongo[name].numbers.count_documents({}) for name in ("aaa", "zzz"))
        assert last > 0
        assert first - last in (0, 1)


def test_a_backup_that_is_killed_leaves_the_database_writable(source):
    hold = "from trimtab_cli.backup.database import writes_paused as p\n"
    hold += f"with p({source.mongo_url!r}): print(flush=True); input()"
    with pymongo.MongoClient(source.mongo_url) as mongo:
        with source.spawn(sys.executable, "-c", hold) as holding:
            holding.stdout.readline()
            assert mongo.admin.command("currentOp").get("fsyncLock")
            os.killpg(holding.pid, signal.SIGKILL)
        wait_for(lambda: not mongo.admin.command("currentOp").get("fsyncLock"))
    source.cli("run", "--name", "after/backup", "--", "true")


def test_nothing_is_overwritten_unasked(source, tmp_path):
    (file := tmp_path / "notes.txt").write_text("mine")
    assert "--replace" in source.cli("backup", file, status=1).stderr
    assert file.read_text() == "mine"
    assert "trimtab down" in source.cli("restore", SAMPLE, "--replace", status=1).stderr

    home = Stack(tmp_path / "home")
    restored = home.json("restore", SAMPLE)
    (home.home / "trials" / "newer").write_text("work")
    before = files_in(home.home / "mongodb")
    assert "--replace" in home.cli("restore", SAMPLE, status=1).stderr
    aside = Stack(home.json("restore", SAMPLE, "--replace")["set_aside"])
    assert files_in(aside.home / "mongodb") == before
    assert not (home.home / "trials" / "newer").exists()
    # What was set aside is a home, and one that is stopped can be backed up too.
    saved = aside.json("backup", file, "--replace")
    assert saved["files"] == restored["files"] + 1
    assert saved["documents"] == restored["documents"] > 100
    assert aside.json("status", status=1)["processes"] == {}


def test_what_cannot_be_backed_up_is_said(source, tmp_path):
    file = tmp_path / "home.zip"
    for stack, where, variables, words in [
        (Stack(tmp_path / "none"), file, {}, "has no database"),
        (source, tmp_path / "no" / "such.zip", {}, "a folder that exists"),
        (source, source.home / "trials" / "in.zip", {}, "among what is backed up"),
        (source, file, {"TRIMTAB_HOST": "127.0.0.1"}, "services elsewhere"),
        (source, file, {"TRIMTAB_MONGO_URL": source.mongo_url}, "a MongoDB of your own"),
    ]:
        assert words in stack.cli("backup", where, env=variables, status=2).stderr
    assert list(tmp_path.iterdir()) == []


def repacked(file, change):
    with zipfile.ZipFile(SAMPLE) as whole:
        members = {name: whole.read(name) for name in whole.namelist()}
    change(members)
    with zipfile.ZipFile(file, "w") as edited:
        for name, content in members.items():
            edited.writestr(name, content)


def with_manifest(**fields):
    def change(members):
        members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | fields)

    return change


def with_trial_file_as(*names):
    """In the place of as many others, so that the count is still right."""

    def change(members):
        for name in names:
            members.pop(next(old for old in members if str(old).startswith("raw-logs/")))
            members[name] = b".."

    return change


def link(name):
    member = zipfile.ZipInfo(name)
    member.external_attr = stat.S_IFLNK << 16
    return member


JOBS = "mongodb/trimtab/collector_jobs.bson"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda members: members.pop("manifest.json"), "not a backup"),
        (lambda members: members.update({"manifest.json": b"[]"}), "not a backup"),
        (with_manifest(kind="other"), "not a backup"),
        (with_manifest(format=2), "upgrade Trimtab"),
        (lambda members: members.pop(JOBS), r"damaged \(it has \d+ records of"),
        (lambda members: members.update({JOBS: members[JOBS][:-9]}), "collector_jobs cannot be"),
        (lambda members: members.update({"trials/more": b""}), r"it has \d+ files of"),
        (with_trial_file_as("trials/../../../escaped"), "no place in a home"),
        (with_trial_file_as("trials/%2E%2E/%2E%2E/escaped"), "no place in a home"),
        (with_trial_file_as("run/state.json"), "no place in a home"),
        (with_trial_file_as(link("trials/up"), link("trials/up/escaped")), "no place in a home"),
        (with_trial_file_as(link("trials/up"), "trials/up/escaped"), "one name"),
    ],
)
def test_a_foreign_or_edited_archive_changes_nothing(tmp_path, change, words):
    repacked(file := tmp_path / "edited.zip", change)
    check_refused(file, words)


def test_a_torn_archive_changes_nothing(tmp_path):
    whole, file = SAMPLE.read_bytes(), tmp_path / "torn.zip"
    with zipfile.ZipFile(SAMPLE) as opened:
        inside = opened.getinfo(JOBS).header_offset + 100
    for content, words in [
        (b"", "not a backup"),
        (b"some notes\n", "not a backup"),
        (whole[: len(whole) // 2], "its end is missing"),
        (whole[:-1], "its end is missing"),
        (whole[len(whole) // 2 :], "not a backup"),
        (whole[:inside] + bytes([whole[inside] ^ 1]) + whole[inside + 1 :], "damaged"),
        (whole[:inside] + whole[inside + 50 :], "damaged"),
    ]:
        file.write_bytes(content)
        check_refused(file, words)


def check_refused(file, words):
    home = Home(file.parent / "home")
    (home.root / "mongodb").mkdir(parents=True, exist_ok=True)
    (home.root / "mongodb" / "data").write_text("precious")
    with pytest.raises(InvalidInputError, match=words):
        homes.restore(home, file, replace=True)
    left = {
        name for name in files_in(file.parent) if not name.startswith(("home/run", "home/logs"))
    }
    assert left == {file.name, "home/mongodb/data"}
