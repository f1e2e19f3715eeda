"""Gathers what a post-mortem needs, from before the command starts until it has ended."""

import time
import uuid

from trimtab.probe.last_words import ADDRESS_VARIABLE
from trimtab_cli.launch.post_mortem.processes import Processes, Python
from trimtab_cli.launch.post_mortem.stream import ErrorStream
from trimtab_core.switches import is_disabled

# Ranks that outlive a failed command are about to fail too, and the verdict goes below that.
_STRAGGLERS_SECONDS = 2.0


class Evidence:
    """Make it with all signals blocked, before any thread starts and before adopting orphans."""

    def __init__(self) -> None:
        name = "" if is_disabled() else uuid.uuid4().hex
        self.stream = ErrorStream(may_relay=bool(name))
        self.processes = Processes(name or uuid.uuid4().hex)
        # What to add to the command's environment.
        self.variables = {ADDRESS_VARIABLE: name}
        self.pythons: list[Python] = []
        self.output, self.is_cut, self.ended_ns = b"", False, 0

    def start(self) -> None:
        """Call this once the command has started."""
        self.stream.hand_over()
        self.processes.start()

    def close(self, exit_code: int) -> None:
        """Call this once the command has ended. All that it wrote has then been passed on."""
        self.ended_ns = time.perf_counter_ns()
        seconds = _STRAGGLERS_SECONDS if exit_code else 0.0
        self.pythons = self.processes.finish(lambda each: "LOCAL_RANK" in each.variables, seconds)
        self.output, self.is_cut = self.stream.read_end(exit_code)
