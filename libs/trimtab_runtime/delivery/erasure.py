"""Which stored events a deletion takes with it."""

import re
from contextlib import suppress
from dataclasses import dataclass

from trimtab_core.errors import InvalidInputError
from trimtab_runtime.events import SUBJECT_ROOT, Event, name_in

# The topics that are about each kind of thing. A job and an experiment may have the same name.
TOPICS = {
    "job.deleted": ("job", "switch", "plan", "metrics"),
    "experiment.deleted": ("experiment", "trial"),
    "benchmark.deleted": ("benchmark", "trial", "build"),
}
DELETIONS = f"{SUBJECT_ROOT}.*.deleted.*.*"


@dataclass(frozen=True)
class Erasure:
    """The events about a deleted thing, up to its deletion.

    Deletions themselves stay, since consumers act on them. So do the events of a later thing that
    has the same name.
    """

    deletion: Event

    @property
    def about(self) -> str:
        return name_in(self.deletion.nats_subject)

    @property
    def filters(self) -> list[str]:
        return [f"{SUBJECT_ROOT}.{topic}.*.{self.about}" for topic in TOPICS[self.deletion.type]]

    @property
    def subject_pattern(self) -> str:
        topics = "|".join(TOPICS[self.deletion.type])
        return rf"^{SUBJECT_ROOT}\.({topics})\.(?!deleted\.)[^.]+\.{re.escape(self.about)}$"

    def covers(self, payload: bytes) -> bool:
        """Whether a message that one of `filters` has found must be erased."""
        with suppress(InvalidInputError):
            event = Event.from_json(payload, self.deletion.time)
            return event.type not in TOPICS and event.time <= self.deletion.time
        return True
