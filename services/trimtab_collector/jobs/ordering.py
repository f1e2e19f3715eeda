"""Times that decide which of two events is the later."""

from datetime import UTC, datetime, timedelta

_EPOCH = datetime.fromtimestamp(0, UTC)


def microseconds(time: datetime) -> int:
    """Unix microseconds. MongoDB's times stop at milliseconds, too coarse to order events."""
    return (time - _EPOCH) // timedelta(microseconds=1)
