"""What a restore does to the tokens, links and destinations of the home that it replaces."""

import pytest

from tests.support.receiver import Receiver
from tests.support.stack import Stack
from trimtab.errors import UnauthenticatedError

pytestmark = pytest.mark.server


def test_a_restore_gives_back_no_access_that_was_taken_away(tmp_path):
    home, file = Stack(tmp_path / "home"), tmp_path / "home.zip"

    def works(token):
        try:
            with home.client(token=token) as holder:
                holder.jobs()
        except UnauthenticatedError:
            return False
        return True

    with Receiver() as receiver:
        with home, home.client() as admin:
            names = ("kept", "left", "rotated", "leaked")
            old = {name: admin.create_token(name, "viewer", ["lab"]).token for name in names}
            admin.add_destination("lab/hook", receiver.url)
            home.cli("run", "--name", "lab/train", "--", "true")
            withdrawn, shared = (home.json("share", "lab/train")["id"] for _ in range(2))
            home.cli("backup", file)
            home.cli("share", "lab/train", "--withdraw", withdrawn)
            admin.revoke_token("left")
            admin.revoke_token("leaked")
            admin.create_token("leaked", "viewer", ["lab"])
            new = admin.rotate_token("rotated", grace_seconds=0).token

        assert home.cli("restore", file, "--replace").stderr == ""
        with home:
            assert [name for name in names if works(old[name])] == ["kept"]
            assert works(new)
            links = home.cli("share", "lab/train", "--list", "--json").stdout
            assert shared in links
            assert withdrawn not in links
            home.cli("notify", "test", "lab/hook")
            assert [each["kind"] for each in receiver.taken] == ["test"]

    (home.home / "mongodb" / "WiredTiger.turtle").write_text("torn")
    (home.home / "secrets" / "reader-token").write_text("a-token-that-replaced-another")
    told = home.cli("restore", file, "--replace").stderr
    assert "kept, leaked, left, reader-token, rotated" in told
