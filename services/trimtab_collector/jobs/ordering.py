"""Times that decide which of two events is the later."""

from datetime import UTC, datetime, timedelta

_EPOCH = datetime.fromtimestamp(0, UTC)


def microseconds(time: datetime) -> int:
    """MongoDB's own times stop at milliseconds, within which a program publishes many events."""
    return (time - _EPOCH) // timedelta(microseconds=1)
