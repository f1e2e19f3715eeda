"""Conditions and times as a Kubernetes resource's status has them."""

from datetime import UTC, datetime

from trimtab_protos.trimtab.optimizer.v1 import Condition


def plain_condition(condition: Condition) -> dict[str, str]:
    fields = {
        "type": condition.type,
        "status": str(condition.status),
        "reason": condition.reason,
        "message": condition.message,
        "lastUpdateTime": plain_time(condition.changed_at),
    }
    return {key: value for key, value in fields.items() if value}


def plain_time(time: datetime | None) -> str | None:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if time else None
