"""MongoDB's profiler, with a log that cannot lose an entry unnoticed."""

import uuid
from contextlib import contextmanager

# The log is capped, by default at 1 MB, and drops its oldest entries when it is full.
_LOG_BYTES = 2**29


@contextmanager
def profiled(database, wanted):
    """Log the operations that match `wanted`. Gives a function that searches those so far."""
    log, marker = database["system.profile"], f"marker_{uuid.uuid4().hex}"
    first = {"ns": f"{database.name}.{marker}"}

    def operations(query=()):
        found = list(log.find({"$nor": [first], **dict(query)}))
        assert log.find_one(first), "the profiler's log has overflowed"
        return found

    log.drop()
    database.create_collection(log.name, capped=True, size=_LOG_BYTES)
    database.command("profile", 1, filter={"$or": [first, wanted]})
    try:
        database[marker].find_one()
        yield operations
    finally:
        database.command("profile", 0, filter="unset")
