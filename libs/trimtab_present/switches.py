"""A job's trace switches in words: their limits, who follows them, and what a change did."""

from datetime import UTC, datetime

from trimtab_core.switches import SWITCHES
from trimtab_core.units import format_ranks, format_seconds
from trimtab_present.wording import counted
from trimtab_protos.trimtab.switch.v1 import Switch, SwitchState, SwitchStatus


def describe_delivery(status: SwitchStatus) -> str:
    if status.delivery == "no_rank_connected":
        return (
            "No rank connected. A rank takes these switches when it connects, through the SDK "
            "or `trimtab run`."
        )
    sentences = (
        [f"Applied by {format_ranks(status.applied_ranks)}."] if status.applied_ranks else []
    )
    if waiting := status.unanswered_ranks:
        sentence = f"{format_ranks(waiting)} {'has' if len(waiting) == 1 else 'have'} not answered"
        if absent := sorted(set(waiting).difference(status.connected_ranks)):
            which = "" if absent == waiting else f"{format_ranks(absent)} "
            sentence += f" ({which}not connected)"
        sentences.append(f"{sentence.capitalize()}.")
    return " ".join(sentences)


def describe_limits(switch: Switch, since: datetime | None = None) -> str:
    limits = [format_ranks(switch.ranks)] if switch.ranks else []
    if switch.steps:
        limits.append(f"for {counted(switch.steps, 'step')}")
    if switch.expires_at:
        seconds = max(0, (switch.expires_at - (since or datetime.now(UTC))).total_seconds())
        limits.append(f"for {format_seconds(round(seconds, 1))}{'' if since else ' more'}")
    return ", ".join(limits)


def describe_change(state: SwitchState) -> str:
    if state.capture:
        return f"capture of {counted(state.capture.steps, 'step')}"
    settings: dict[str, list[str]] = {}
    for switch in state.switches:
        if switch.revision == state.revision:
            setting = (
                f"on {describe_limits(switch, state.changed_at)}".strip() if switch.on else "off"
            )
            settings.setdefault(setting, []).append(switch.name)
    return "; ".join(
        f"{'all' if len(names) == len(SWITCHES) else ', '.join(names)} {setting}"
        for setting, names in settings.items()
    )
