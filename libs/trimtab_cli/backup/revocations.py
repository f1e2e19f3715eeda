"""Keeps a restore from giving back access that has been taken away since the backup."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from pymongo import MongoClient
from pymongo.database import Database

from trimtab_cli.backup.database import connected, own_databases

_ACTIVE = {"revoked_at": None}


def active_tokens(url: str) -> set[str]:
    with connected(url) as client:
        return {name for each in _databases(client) for name in _active_in(each)}


def gives_access(url: str) -> bool:
    with connected(url) as client:
        return any(
            _active_in(each) or each.switch_job_links.find_one() for each in _databases(client)
        )


def carry_over(present_url: str, restored_url: str) -> set[str]:
    """Returns the names of the tokens whose present state is known."""
    known = set()
    with connected(present_url) as source, connected(restored_url) as target:
        for restored in _databases(target):
            present = source[restored.name]
            for token in restored.shared_tokens.find():
                if now := present.shared_tokens.find_one(token["_id"]):
                    restored.shared_tokens.replace_one({"_id": token["_id"]}, _later(token, now))
                    known.add(token["_id"])
            for link in restored.switch_job_links.find():
                had_job = present.collector_jobs.find_one(link["job"])
                if had_job and not present.switch_job_links.find_one(link["_id"]):
                    restored.switch_job_links.delete_one({"_id": link["_id"]})
        target.admin.command("fsync")
    return known


def _later(restored: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    if present["changed_at"] <= restored["changed_at"]:
        return restored
    if present["created_at"] == restored["created_at"]:
        return present
    # It was revoked and made anew, or else the archive is another installation's. The present
    # secret must not open that one's data, so neither secret works.
    return restored | {"revoked_at": restored["revoked_at"] or datetime.now(UTC)}


def _active_in(database: Database[Any]) -> list[str]:
    return database.shared_tokens.distinct("_id", _ACTIVE)


def _databases(client: MongoClient[Any]) -> Iterator[Database[Any]]:
    return (client[name] for name in own_databases(client))
