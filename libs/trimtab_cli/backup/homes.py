"""Backs a home up and restores it. Either takes effect at its end, or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from trimtab_cli.backup import archive, database, revocations
from trimtab_cli.local import programs
from trimtab_cli.local.child import Child
from trimtab_cli.local.suite import MONGODB, NATS, mongodb, socket_url
from trimtab_cli.local.supervisor import START_SECONDS, stop_children, taken_over
from trimtab_core.access import credentials
from trimtab_core.errors import (
    AlreadyExistsError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    WrongStateError,
)
from trimtab_core.home import Home
from trimtab_core.rpc.discovery import is_configured

# The database last: a restore that is cut short among these leaves none, and can be repeated.
_RESTORED = (*archive.FOLDERS, MONGODB)


class Restored(NamedTuple):
    contents: archive.Contents
    # The folder to which the home's earlier data has moved, if it had any.
    aside: Path | None
    # The tokens that work as at the backup, though they may have been revoked or replaced since.
    doubtful_tokens: list[str]


def back_up(home: Home, file: Path, *, replace: bool) -> archive.Contents:
    state = home.state()
    _require_own_database(is_elsewhere=state is not None and MONGODB not in state["processes"])
    if not _holds_something(home.root / MONGODB):
        raise NotFoundError(f"TRIMTAB_HOME: {home.root} has no database to back up")
    _check_destination(home, file, replace)
    credentials.prepare_home(home)
    with tempfile.TemporaryDirectory(prefix=".trimtab-backup-", dir=file.parent) as folder:
        dump, draft = Path(folder, archive.DUMP), Path(folder, "draft")
        with ExitStack() as cleanup:
            if state:
                url = socket_url(state["processes"][MONGODB]["address"])
                cleanup.enter_context(database.writes_paused(url))
            else:
                held = cleanup.enter_context(taken_over(home))
                url = cleanup.enter_context(_mongod(home, home.logs, held))
            documents = database.dump(url, dump)
        # After the database, so that the files that it names are there.
        draft.touch(0o600)
        contents = archive.write(draft, dump, documents, home.root)
        _check_destination(home, file, replace)
        draft.replace(file)
    return contents


def restore(home: Home, file: Path, *, replace: bool) -> Restored:
    _require_own_database()
    contents = archive.read_contents(file)
    if home.is_up():
        raise WrongStateError(f"the services of {home.root} are running; `trimtab down` stops them")
    credentials.prepare_home(home)
    with taken_over(home) as held:
        has_data = any(_holds_something(home.root / name) for name in _own_folders(home))
        if has_data and not replace:
            raise AlreadyExistsError(
                f"{home.root} already holds data; pass --replace to set that aside, or choose "
                "another TRIMTAB_HOME"
            )
        with _draft_of(home) as draft:
            archive.unpack(file, draft.root)
            dump = credentials.private_folder(draft.root / archive.DUMP).rename(draft.root / "dump")
            with _mongod(draft, home.logs, held) as url:
                try:
                    documents = database.load(url, dump)
                except database.BadDumpError as error:
                    raise archive.damaged(file, error) from None
                if documents != contents.documents:
                    count = f"it has {documents} records of {contents.documents}"
                    raise archive.damaged(file, count)
                _carry_over_private(home, draft, database.experiment_uids(url))
                doubtful = _carry_over_revocations(home, url, held) | _replaced_tokens(home, draft)
            aside = _set_aside(home) if has_data else None
            for name in (home.private.name, *_RESTORED):
                if (draft.root / name).exists():
                    credentials.private_folder(draft.root / name).replace(home.root / name)
    return Restored(contents, aside, sorted(doubtful))


def _own_folders(home: Home) -> tuple[str, ...]:
    return (NATS, home.private.name, *_RESTORED)


def _carry_over_private(home: Home, draft: Home, uids: set[str]) -> None:
    """Keeps the secrets of restored experiments and destinations, since no archive has any."""
    for file in home.private.glob("*"):
        if file.name in uids or file.name == credentials.NOTIFICATION_KEY:
            shutil.copy2(file, credentials.private_folder(draft.private))


def _carry_over_revocations(home: Home, url: str, held: int) -> set[str]:
    """Returns the restored tokens of which the home's own database says nothing."""
    known = set[str]()
    if _holds_something(home.root / MONGODB) and revocations.gives_access(url):
        # A database that no longer opens is a common reason to restore.
        with suppress(UnavailableError), _mongod(home, home.logs, held) as present:
            known = revocations.carry_over(present, url)
    return revocations.active_tokens(url) - known


def _replaced_tokens(home: Home, draft: Home) -> set[str]:
    """Those of the home's three tokens for which the archive has another secret."""
    pairs = ((home.token_file(role), draft.token_file(role)) for role in credentials.ROLES)
    return {
        own.name
        for own, restored in pairs
        if own.exists() and restored.exists() and own.read_bytes() != restored.read_bytes()
    }


def _require_own_database(*, is_elsewhere: bool = False) -> None:
    if is_elsewhere or programs.is_given("TRIMTAB_MONGO_URL"):
        raise InvalidInputError(
            "TRIMTAB_MONGO_URL: the data is in a MongoDB of your own; use that server's tools"
        )
    if is_configured():
        raise InvalidInputError(
            "TRIMTAB_HOST or TRIMTAB_*_ADDR names services elsewhere, and backups are of a home "
            "on this machine; unset it, or use MongoDB's tools there"
        )


def _check_destination(home: Home, file: Path, replace: bool) -> None:
    if file.is_dir() or not file.parent.is_dir():
        raise InvalidInputError(f"FILE: {file} must be a file in a folder that exists")
    if any(file.resolve().is_relative_to((home.root / name).resolve()) for name in _RESTORED):
        raise InvalidInputError(f"FILE: {file} is among what is backed up; choose another folder")
    if os.path.lexists(file) and not (replace and file.is_file()):
        raise AlreadyExistsError(f"{file} exists; choose another name, or pass --replace")


def _holds_something(folder: Path) -> bool:
    return folder.is_symlink() or (folder.is_dir() and any(folder.iterdir()))


@contextmanager
def _draft_of(home: Home) -> Iterator[Home]:
    """A scratch home inside `home`, so that its folders move into place without being copied."""
    draft = Home(home.root / "restoring")
    shutil.rmtree(draft.root, ignore_errors=True)  # What a restore that was killed has left.
    try:
        credentials.private_folder(draft.root)
        credentials.private_folder(draft.run)
        yield draft
    finally:
        shutil.rmtree(draft.root, ignore_errors=True)


def _set_aside(home: Home) -> Path:
    """Moves the data, with NATS's events about it, to a new folder that is a home itself."""
    prefix = f"replaced-{datetime.now(UTC):%Y%m%d-%H%M%S}-"
    aside = Path(tempfile.mkdtemp(prefix=prefix, dir=home.root))
    for name in reversed(_own_folders(home)):
        if os.path.lexists(home.root / name):
            (home.root / name).rename(aside / name)
    return aside


@contextmanager
def _mongod(home: Home, logs: Path, held: int) -> Iterator[str]:
    with ExitStack() as cleanup:
        program, url = mongodb(home, cleanup)
        server = Child(program, logs, held)
        server.start()
        cleanup.callback(stop_children, [server])
        if not server.wait_until_listening(program.addresses["address"], START_SECONDS):
            raise UnavailableError(
                f"MongoDB did not start. From {server.log_file}:\n{server.log_tail()}"
            )
        yield url
