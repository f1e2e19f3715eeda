"""Finds `mongod` and `nats-server`, fetching each once into the user's cache if need be."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from trimtab_cli.notices import tell
from trimtab_core.errors import UnavailableError

_MONGODB = "mongodb 8.0.*"
_APT_SECONDS = 300


def is_given(url_variable: str) -> bool:
    """Whether the user has a server of their own, so that ours is not needed."""
    return bool(os.environ.get(url_variable) or os.environ.get(f"{url_variable}_FILE"))


def fetch_missing() -> None:
    """Fetches the servers before the supervisor detaches, so that the user sees the progress."""
    if not is_given("TRIMTAB_MONGO_URL"):
        mongod()
    if not is_given("TRIMTAB_NATS_URL"):
        nats_server()


def mongod() -> Path:
    return _find("mongod", "mongodb-8.0", "bin", _fetch_mongodb)


def nats_server() -> Path:
    return _find("nats-server", "nats-server", "usr/sbin", _fetch_nats)


def _find(program: str, folder_name: str, inside: str, fetch: Callable[[Path], None]) -> Path:
    # Debian puts nats-server in /usr/sbin, which is not on an ordinary user's PATH.
    if found := shutil.which(program) or shutil.which(program, path="/usr/sbin"):
        return Path(found).absolute()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser(), "trimtab")
    folder = cache.absolute() / folder_name
    complete = folder / ".complete"
    if not complete.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / f"{folder_name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                tell(f"fetching {program} into {folder}; this happens once")
                shutil.rmtree(folder, ignore_errors=True)
                fetch(folder)
                complete.touch()
    return folder / inside / program


def _fetch_mongodb(folder: Path) -> None:
    import asyncio

    import rattler

    async def install(downloads: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            [_MONGODB],
            gateway=rattler.Gateway(cache_dir=downloads, show_progress=sys.stderr.isatty()),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, folder, downloads, show_progress=sys.stderr.isatty())

    try:
        with tempfile.TemporaryDirectory(dir=folder.parent) as downloads:
            asyncio.run(install(Path(downloads)))
    except Exception as error:  # rattler's errors share no base class
        raise UnavailableError(
            f"cannot fetch MongoDB from conda-forge: {str(error).strip()}\n"
            "Put mongod on the PATH, or set TRIMTAB_MONGO_URL to a server of yours."
        ) from error


def _fetch_nats(folder: Path) -> None:
    cure = (
        "Install it with `go install github.com/nats-io/nats-server/v2@latest` and put it on the "
        "PATH, or set TRIMTAB_NATS_URL to a server with JetStream."
    )
    if not (shutil.which("apt-get") and shutil.which("dpkg")):
        raise UnavailableError(f"nats-server is not on the PATH. {cure}")
    with tempfile.TemporaryDirectory() as work:

        def run(*command: str | Path) -> None:
            subprocess.run(
                command, cwd=work, check=True, capture_output=True, text=True, timeout=_APT_SECONDS
            )

        try:
            try:
                run("apt-get", "download", "nats-server")
            except subprocess.CalledProcessError:
                # The system's package lists are missing or old, and only root may refresh them.
                Path(work, "lists/partial").mkdir(parents=True)
                private = ("-o", f"Dir::State::Lists={work}/lists", "-o", f"Dir::Cache={work}")
                run("apt-get", *private, "update")
                run("apt-get", *private, "download", "nats-server")
            run("dpkg", "-x", next(Path(work).glob("*.deb")), folder)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            reason = str(error.stderr or error).strip()
            raise UnavailableError(f"cannot fetch nats-server: {reason}\n{cure}") from error
