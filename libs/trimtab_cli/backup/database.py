"""Copies the documents of a home's own MongoDB out and in. The services rebuild their indexes."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import bson
from bson.errors import BSONError
from bson.raw_bson import DEFAULT_RAW_BSON_OPTIONS
from pymongo import MongoClient, errors

from trimtab_core.errors import UnavailableError

_SERVERS_OWN = ("admin", "config", "local")
_BATCH_BYTES = 8 * 2**20
_PAUSED = b"paused\n"


class BadDumpError(Exception):
    """A file holds something other than a collection's documents."""


def dump(url: str, folder: Path) -> int:
    """Returns the number of documents."""
    documents = 0
    with connected(url) as client:
        for name in own_databases(client):
            (folder / name).mkdir(parents=True)
            database = client.get_database(name, DEFAULT_RAW_BSON_OPTIONS)
            for collection in database.list_collection_names():
                with (folder / name / f"{collection}.bson").open("wb") as output:
                    for document in database[collection].find():
                        output.write(document.raw)
                        documents += 1
    return documents


def load(url: str, folder: Path) -> int:
    """Returns the number of documents."""
    documents = 0
    with connected(url) as client:
        for file in sorted(folder.glob("*/*.bson")):
            where = f"{file.parent.name}.{file.stem}"
            if file.parent.name in _SERVERS_OWN:
                raise BadDumpError(f"{where} is not Trimtab's")
            try:
                for batch in _batches(file):
                    client[file.parent.name][file.stem].insert_many(batch)
                    documents += len(batch)
            except (BSONError, errors.BulkWriteError, errors.InvalidName) as error:
                raise BadDumpError(f"{where} cannot be read") from error
        client.admin.command("fsync")
    return documents


def experiment_uids(url: str) -> set[str]:
    with connected(url) as client:
        return {
            str(uid)
            for name in own_databases(client)
            for uid in client[name]["optimizer_experiments"].distinct("uid")
        }


def own_databases(client: MongoClient[Any]) -> list[str]:
    return sorted({*client.list_database_names()} - {*_SERVERS_OWN})


@contextmanager
def writes_paused(url: str) -> Iterator[None]:
    """For the block, the data stays as a crash would leave it, from which the services recover.

    MongoDB keeps such a lock after its owner has gone. So a process of its own holds it, and lets
    go when its input ends, which happens however this process ends.
    """
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, url],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as holder:
        assert holder.stdout is not None
        if (said := holder.stdout.readline()) != _PAUSED:
            raise UnavailableError(said.decode().strip() or "MongoDB's writes cannot be paused")
        yield
    if holder.returncode:
        raise UnavailableError("MongoDB was restarted during the backup; try again")


def _hold_lock(url: str) -> None:
    with connected(url) as client:
        client.admin.command("fsync", lock=True)
        try:
            sys.stdout.buffer.write(_PAUSED)
            sys.stdout.flush()
            sys.stdin.read()
        finally:
            client.admin.command("fsyncUnlock")


def _batches(file: Path) -> Iterator[list[Any]]:
    batch, size = [], 0
    with file.open("rb") as source:
        for document in bson.decode_file_iter(source, DEFAULT_RAW_BSON_OPTIONS):
            batch.append(document)
            if (size := size + len(document.raw)) > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


@contextmanager
def connected(url: str) -> Iterator[MongoClient[Any]]:
    try:
        # A read that was tried again after a restart would see a later state than the others.
        with MongoClient[Any](url, appname="trimtab backup", retryReads=False) as client:
            yield client
    except errors.PyMongoError as error:
        raise UnavailableError(f"MongoDB cannot do this now: {str(error)[:300]}") from error


if __name__ == "__main__":
    try:
        _hold_lock(sys.argv[1])
    except UnavailableError as failure:
        sys.stdout.buffer.write(f"{failure}\n".encode())
        sys.exit(1)
