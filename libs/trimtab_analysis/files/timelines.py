"""Files in the Trace Event format: our own exports, and torch.profiler's."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from trimtab_analysis.files import events, profiler, ranks
from trimtab_analysis.files.events import Event
from trimtab_analysis.files.kineto import Gatherer
from trimtab_analysis.files.recording import Recording, Span
from trimtab_analysis.opening import MALFORMED
from trimtab_analysis.profiles.checking import check_profile
from trimtab_analysis.traces.batches import sdk_label
from trimtab_analysis.traces.spans import STEP
from trimtab_analysis.traces.trace import Trace
from trimtab_core import switches
from trimtab_core.errors import InvalidInputError
from trimtab_core.files import PROFILES_KEY
from trimtab_protos.native import collector as native

_OURS = frozenset(switches.SWITCHES)


def read(files: Sequence[Path]) -> tuple[Trace, list[native.Profile]]:
    """The trace, and the profiles, which only an export has."""
    traces = []
    for file in files:
        try:
            sink, about = events.read(file, _Sink)
            profiles = about.get(PROFILES_KEY, ())
            if not profiles and not sink.attempts:
                traces.append(profiler.reduce(file, sink.profiled, about))
            elif len(files) > 1:
                raise InvalidInputError(f"{file}: an export holds every rank; give it alone")
            else:
                exported = sink.attempts[sink.last_with_steps].trace()
                return exported, [_profile(file, text) for text in profiles]
        except InvalidInputError:
            raise
        except MALFORMED as error:
            raise InvalidInputError(f"{file}: is malformed: {error!r:.200}") from None
    return ranks.join(traces), []


class _Sink:
    """Takes a file's events, which show only as they come whether it is an export."""

    def __init__(self) -> None:
        self.profiled = Gatherer()
        self.attempts: defaultdict[int, Recording] = defaultdict(Recording)
        self.last_with_steps = 0
        self._track_names: dict[object, str] = {}

    def __call__(self, event: Event) -> None:
        if (phase := event["ph"]) == "X":
            if event.get("cat") in _OURS:
                self._add_exported(event)
            else:
                self.profiled.add(event)
        elif phase == "M" and event.get("name") == "thread_name":
            self._track_names[event.get("tid")] = event.get("args", {}).get("name", "")

    def _add_exported(self, event: Event) -> None:
        about, switch = event["args"], event["cat"]
        attempt = int(about.get("attempt", 0))
        if switch == switches.STEP:
            self.last_with_steps = max(self.last_with_steps, attempt)
        name = STEP if switch == switches.STEP else str(event["name"])
        label = sdk_label(name, switch == switches.COMMUNICATION, str(about.get("group", "")))
        start, duration = float(event["ts"]), float(event["dur"])
        # A thread's work on the host and on the GPU are two tracks that end in the same number.
        thread = int(self._track_names.get(event["tid"], "0").rpartition(" ")[2])
        span = Span(label, start / 1e6, (start + duration) / 1e6, thread)
        self.attempts[attempt].add(int(about["rank"]), int(about["step"]), span)


def _profile(file: Path, text: str) -> native.Profile:
    try:
        profile = native.Profile.FromString(base64.b64decode(text))
    except DecodeError:
        raise InvalidInputError(f"{file}: {PROFILES_KEY} is damaged; export it again") from None
    check_profile(profile, f"{file}: {PROFILES_KEY}")
    return profile
