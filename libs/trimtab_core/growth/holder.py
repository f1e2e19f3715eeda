"""What the probe tells the launcher of a container that is taking up memory."""

from collections.abc import Sequence
from typing import NamedTuple


class Holder(NamedTuple):
    # A variable, or such as "Tracker.history".
    name: str
    kind: str
    items: int
    keeps_graphs: bool
    on_gpu: bool
    # It is a deque with a greatest length.
    is_bounded: bool
    # The user's source files, the script first.
    files: Sequence[str]
