"""What an event says, in a few words."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from trimtab_core.states import Trigger
from trimtab_core.units import format_bytes
from trimtab_present.wording import figure, pairs


def describe_event(event: dict[str, Any]) -> str:
    """The event as one line: its time, type, subject and details."""
    clock, details = "--:--:--", event_details(event)
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        clock = f"{datetime.fromisoformat(event['time']).astimezone():%H:%M:%S}"
    return f"{clock}  {event.get('type')!s:<19} {event.get('subject', '')}  {details}".rstrip()


def event_details(event: dict[str, Any]) -> str:
    """Anyone with a login may have published the event, so any part may be missing."""
    with suppress(LookupError, TypeError, ValueError, AttributeError, OverflowError):
        kind, data = event["type"], event["data"]
        details = _of_a_job(kind, data) or _of_an_experiment(kind, data)
        return details or str(data.get("state", ""))
    return ""


def _of_a_job(kind: str, data: dict[str, Any]) -> str:
    match kind:
        case "job.started":
            return f"run {data['id']}, attempt {data['attempt']}"
        case "job.usage":
            return "; ".join(
                f"{role['role']} {role['cpu_mean_cores']:.2f} cores, "
                f"peak {format_bytes(role['memory_peak_bytes'])}".strip()
                for role in data["usage"]
            )
        case "job.profiling":
            return f"tracing {data['trace_steps']} steps"
        case "job.degraded" if data.get("trigger") == Trigger.MEMORY:
            return "its memory grows"
        case "job.degraded" if data.get("trigger") == Trigger.HANG:
            return "it stands still"
        case "job.degraded":
            step = data["first_step"]
            return f"slower from step {step}" if step else "slow from the start"
        case "job.diagnosed":
            summaries = [each["summary"] for each in data["findings"]]
            return " ".join(summaries or data.get("notes", ())) or "healthy"
        case "job.idle":
            return f"{data['gpus']:g} GPUs are idle" if data["gpus"] else "its cores are idle"
        case "host.suspect":
            return str(data["summary"])
        case "switch.changed":
            on = [switch["name"] for switch in data["switches"] if switch["on"]]
            summary = "all on" if len(on) == len(data["switches"]) else " ".join(on) or "all off"
            return f"{summary}, by {data['changed_by']}"
        case "switch.applied":
            return f"rank {data['rank']}"
    return ""


def _of_an_experiment(kind: str, data: dict[str, Any]) -> str:
    match kind:
        case "trial.started":
            return f"trial {data['number']} {pairs(data['values'])}".strip()
        case "trial.finished":
            reason = f" ({data['reason']})" if data["state"] != "succeeded" else ""
            return f"trial {data['number']} {data['state']}{reason}"
        case "trial.usage":
            cores = sum(each["cpu_cores"] or 0 for each in data["containers"])
            return (
                f"trial {data['number']}, {cores:.2f} cores" if cores else f"trial {data['number']}"
            )
        case "benchmark.measured" if data["reading"].get("invalid"):
            return f"an invalid run is withdrawn, build {data['build']}"
        case "benchmark.measured":
            value = figure(data["reading"]["value"])
            return f"{data['reading']['key']}={value}, build {data['build']}"
        case "benchmark.regressed":
            return f"build {data['build']} is slower than {data['baseline']}"
        case "build.completed":
            return f"build {data['build']}"
    return ""
