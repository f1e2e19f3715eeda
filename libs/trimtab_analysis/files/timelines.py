"""Files in the Trace Event format: our own exports, and torch.profiler's."""

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from trimtab_analysis.files import profiler
from trimtab_analysis.files.opening import MALFORMED, Limits, fault_in, measure, open_text
from trimtab_analysis.files.recording import Recording, Span
from trimtab_analysis.profiles.checking import check_profile
from trimtab_analysis.traces.batches import sdk_label
from trimtab_analysis.traces.spans import STEP
from trimtab_core import switches
from trimtab_core.errors import InvalidInputError
from trimtab_core.files import PROFILES_KEY
from trimtab_protos.native import collector as native

_LIMITS = Limits(bytes=2**29, lines=50_000_000, values=50_000_000, cure="trace fewer steps")


def read(files: Sequence[Path]) -> Recording:
    recording = Recording()
    source: dict[tuple[int, int], Path] = {}
    for position, file in enumerate(files):
        document = _document(file)
        try:
            events = document["traceEvents"]
            _check_events(file, events)
            profiles = document.get(PROFILES_KEY, ())
            if profiles or any(event.get("cat") in switches.SWITCHES for event in events):
                if len(files) > 1:
                    raise InvalidInputError(f"{file}: an export holds every rank; give it alone")
                _add_export(recording, events)
                recording.profiles = [_profile(file, text) for text in profiles]
                continue
            rank = _rank(document, file, position)
            steps, spans = profiler.steps_and_spans(events)
            if not steps:
                raise InvalidInputError(
                    f"{file}: marks no steps; call the profiler's step() after each training step"
                )
            if (other := source.setdefault((rank, steps[0][0]), file)) != file:
                raise InvalidInputError(
                    f"{file}: has the same rank and steps as {other}; give the files of one run"
                )
            recording.add_by_time(rank, steps, spans)
        except MALFORMED as error:
            if isinstance(error, InvalidInputError):
                raise
            raise InvalidInputError(f"{file}: an event is malformed: {error!r:.200}") from None
    return recording


def _document(file: Path) -> dict[str, Any]:
    measure(file, _LIMITS)
    with open_text(file) as text:
        content = text.read()
    try:
        # PyTorch has written control characters into the names of operators.
        document = json.loads(content, strict=False)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{file}: is not whole JSON ({error}); fetch it again") from None
    if isinstance(document, list):
        return {"traceEvents": document}
    if "traceEvents" not in document:
        raise InvalidInputError(
            f"{file}: has no traceEvents; give a file from `trimtab trace export` or torch.profiler"
        )
    return dict(document)


def _check_events(file: Path, events: list[Any]) -> None:
    for number, event in enumerate(events, 1):
        if isinstance(event, dict) and event.get("ph") != "X":
            continue
        # Some profilers quote their times, to keep every digit.
        with suppress(*MALFORMED):
            for name in ("ts", "dur"):
                event[name] = float(event[name])
        if fault := fault_in(event, texts=["name"], numbers=["ts", "dur"]):
            raise InvalidInputError(f"{file}, event {number}: {fault}")


def _profile(file: Path, text: str) -> native.Profile:
    try:
        profile = native.Profile.FromString(base64.b64decode(text))
    except DecodeError:
        raise InvalidInputError(f"{file}: {PROFILES_KEY} is damaged; export it again") from None
    check_profile(profile, f"{file}: {PROFILES_KEY}")
    return profile


def _rank(document: dict[str, Any], file: Path, position: int) -> int:
    if "rank" in document.get("distributedInfo", {}):
        return int(document["distributedInfo"]["rank"])
    named = re.search(r"(?:rank|worker)[-_]?(\d{1,9})", file.name.lower())
    return int(named[1]) if named else position


def _add_export(recording: Recording, events: list[dict[str, Any]]) -> None:
    """Adds the spans of the last attempt that has traced steps."""
    # A thread's work on the host and on the GPU are two tracks that end in the same number.
    threads = {
        event["tid"]: int(event["args"]["name"].rpartition(" ")[2])
        for event in events
        if event.get("name") == "thread_name"
    }
    spans = [event for event in events if event.get("cat") in switches.SWITCHES]
    attempt = max(
        (span["args"].get("attempt", 0) for span in spans if span["cat"] == switches.STEP),
        default=0,
    )
    for span in spans:
        about = span["args"]
        if about.get("attempt", 0) == attempt:
            name = STEP if span["cat"] == switches.STEP else str(span["name"])
            is_collective = span["cat"] == switches.COMMUNICATION
            label = sdk_label(name, is_collective, str(about.get("group", "")))
            start, end = span["ts"] / 1e6, (span["ts"] + span["dur"]) / 1e6
            thread = threads.get(span["tid"], 0)
            recording.add(int(about["rank"]), int(about["step"]), Span(label, start, end, thread))
