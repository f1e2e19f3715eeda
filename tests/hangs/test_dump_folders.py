"""Where the Flight Recorder's dumps are kept."""

import json
import os
import tempfile

import pytest

from trimtab.uplink.stalls import Stalls
from trimtab_cli.launch.hangs.dump_folders import KEPT_HANGS, folder_for


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_only_the_user_can_read_a_dump(tmp_path):
    stalls, dump = Stalls(), json.dumps({"entries": [{"pg_id": 0}]})
    stalls.take({"steps": [], "stall": {"dumps": ["", dump]}})
    (folder,) = stalls.save_dumps(folder_for("a"), 3)
    assert (folder / "rank_3.json").read_text() == dump
    assert {each.stat().st_mode & 0o077 for each in tmp_path.rglob("*")} == {0}


def test_only_the_latest_hangs_are_kept(tmp_path):
    names = [str(number) for number in range(KEPT_HANGS + 3)]
    for age, name in enumerate(names):
        os.utime(folder_for(name), (age, age))
    assert {each.name.rpartition("-")[2] for each in tmp_path.iterdir()} == set(names[3:])


def test_a_link_in_the_folders_place_is_refused(tmp_path):
    (tmp_path / "elsewhere").mkdir(mode=0o700)
    (tmp_path / "trimtab-hang-a").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(PermissionError):
        folder_for("a")
