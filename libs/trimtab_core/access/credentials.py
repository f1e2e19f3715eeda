"""The home's folders, tokens and passwords, readable by their owner alone."""

import os
import secrets
from pathlib import Path

from trimtab_core.errors import InvalidInputError
from trimtab_core.home import Home

ROLES = ("admin", "trainer", "reader")
# The file of the key that encrypts the URLs of notifications.
NOTIFICATION_KEY = "notification-key"


def prepare_home(home: Home) -> None:
    try:
        home.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (home.secrets, home.run, home.logs):
            private_folder(folder)
    except OSError as error:
        raise InvalidInputError(
            f"TRIMTAB_HOME: cannot use {home.root} ({error.strerror}); choose a folder of your own"
        ) from error


def private_folder(folder: Path) -> Path:
    folder.mkdir(mode=0o700, exist_ok=True)
    folder.chmod(0o700)
    return folder


def write_private(file: Path, text: str) -> None:
    """Replace the file in one step, so that a reader never sees half of it."""
    draft = file.with_name(f"{file.name}.new")
    with open(draft, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as opened:
        opened.write(text)
    draft.replace(file)


def ensure_tokens(home: Home) -> None:
    for role in ROLES:
        ensure_secret(home.token_file(role))


def ensure_secret(file: Path) -> str:
    if not (file.exists() and file.read_text().strip()):
        write_private(file, f"{secrets.token_hex(24)}\n")
    return file.read_text().strip()
