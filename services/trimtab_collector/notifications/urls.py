"""Encrypts destinations' URLs, with a key that is in neither the database nor a backup."""

import base64
import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from trimtab_core.access.credentials import NOTIFICATION_KEY, private_folder
from trimtab_core.errors import WrongStateError
from trimtab_core.files import read_secret


class UrlCipher:
    """The key is in the folder of secrets if that has one. Otherwise it is made in `private`."""

    def __init__(self, secrets_dir: Path, private: Path) -> None:
        self._given, self._own = secrets_dir / NOTIFICATION_KEY, private / NOTIFICATION_KEY

    def encrypt(self, url: str) -> bytes:
        if not (self._given.exists() or self._own.exists()):
            self._make_key()
        return self._fernet().encrypt(url.encode())

    def decrypt(self, encrypted: bytes) -> str | None:
        """None if the key is gone or is another, as after a restore into another home."""
        with suppress(InvalidToken):
            if self._given.exists() or self._own.exists():
                return self._fernet().decrypt(encrypted).decode()
        return None

    def _fernet(self) -> Fernet:
        secret = read_secret(self._given if self._given.exists() else self._own, NOTIFICATION_KEY)
        return Fernet(base64.urlsafe_b64encode(hashlib.sha256(secret.encode()).digest()))

    def _make_key(self) -> None:
        """Of two replicas that make one at once, the first wins, as a link replaces no file."""
        try:
            with tempfile.NamedTemporaryFile("w", dir=private_folder(self._own.parent)) as draft:
                print(secrets.token_hex(24), file=draft, flush=True)
                os.fsync(draft.fileno())
                with suppress(FileExistsError):
                    self._own.hardlink_to(draft.name)
        except OSError as error:
            raise WrongStateError(
                f"the collector cannot write {self._own} ({error.strerror}); put a long random "
                f"secret in {self._given} for every replica"
            ) from error
