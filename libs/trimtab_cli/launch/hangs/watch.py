"""The launcher's part in a hang: to report a standstill, tell the verdict, and end the job.

While any rank reports progress, this reads nothing.
"""

import asyncio
import functools
import time
from collections.abc import Callable, Collection

from trimtab.uplink.rank import RankLink
from trimtab_cli.launch.command import Command
from trimtab_cli.launch.hangs.dump_folders import folder_for
from trimtab_cli.launch.hangs.failures import add_failures
from trimtab_cli.launch.hangs.node import Node
from trimtab_cli.launch.hangs.ranks import Position
from trimtab_cli.launch.post_mortem.processes import Processes
from trimtab_cli.launch.spec import Launch, OnHang
from trimtab_cli.notices import for_more, tell
from trimtab_core.rpc.pacing import NEWS_AFTER_SECONDS
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Standstill

# A rank that has shown no progress for this long is looked at from outside.
_QUIET_SECONDS = 3.0
# The pause between looks grows from the first to the second while the job is seen to work.
_LOOK_SECONDS = (2.0, 8.0)
# Looking takes at most this share of the time, unless that would make it rarer than the next.
_LOOKING_BUDGET = 0.05
_RAREST_LOOK_SECONDS = 12.0
# If we wake so much too late, we were suspended with the job, and that time does not count.
_SUSPENDED_SECONDS = 3.0
# Whatever the collector says, a node that has moved within this time is not killed.
_KILL_SECONDS = 10.0
_FRAMES_TOLD = 12

_tell_once = functools.cache(tell)


class HangWatch:
    def __init__(
        self,
        spec: Launch,
        command: Command,
        processes: Processes,
        ranks: Callable[[], Collection[RankLink]],
    ) -> None:
        self._spec, self._command, self._processes = spec, command, processes
        self._ranks = ranks
        self._node = Node()
        # By pid. A probe leaves before its process ends, and the process may hang after that.
        self._joined: dict[int, Position] = {}
        self._standstill: Standstill | None = None
        # The collector goes by the probes alone until a launcher has said what it sees.
        self._is_reported = True
        self._told: tuple[str, list[int]] | None = None
        self._is_kill_due = False

    @property
    def has_news(self) -> bool:
        """Whether the node may hang, which must be reported even to a busy collector."""
        still = self._standstill or Standstill()
        is_long = max(still.seconds, still.line_seconds) >= NEWS_AFTER_SECONDS
        return self._told is not None or (is_long and bool(still.ranks))

    async def run(self) -> None:
        """Runs until it is cancelled."""
        pause = _QUIET_SECONDS
        while True:
            wake_at = time.monotonic() + pause
            await asyncio.sleep(pause)
            began, ranks = time.monotonic(), self._ranks()
            for rank in ranks:
                where = rank.placement
                self._joined[rank.pid] = Position(where.rank, where.world_size, rank.has_stepped)
            is_progressing = self._has_progressed(within=max(pause, _QUIET_SECONDS))
            is_unwatched = not (ranks or self._spec.probe)
            if is_progressing or is_unwatched or began - wake_at > _SUSPENDED_SECONDS:
                self._node.forget()
                self._standstill, self._is_kill_due, pause = None, False, _LOOK_SECONDS[0]
                continue
            await self._look()
            shortest, longest = _LOOK_SECONDS
            is_dull = self._node.is_at_work or (self._standstill and not self._standstill.ranks)
            affordable = min((time.monotonic() - began) / _LOOKING_BUDGET, _RAREST_LOOK_SECONDS)
            pause = max(min(2 * pause, longest) if is_dull else shortest, affordable)

    def fill(self, report: native.ReportRequest) -> None:
        standstill = self._standstill
        if standstill and self._has_progressed(within=standstill.line_seconds):
            standstill = None
        is_quiet = any(each.stalls.quiet_seconds > _QUIET_SECONDS for each in self._ranks())
        if standstill is not None or self._is_reported or is_quiet:
            report.standstill.ParseFromString(bytes(standstill or Standstill()))
            report.standstill.SetInParent()
        self._is_reported = standstill is not None
        if is_quiet or self._told or (standstill and standstill.ranks):
            report.wants_alarm = True

    def hear(self, hang: Diagnosis | None) -> None:
        """Takes the collector's answer to a report. It holds the evidence by then."""
        if hang is None:
            if self._told and self._spec.verdict:
                tell("The job has moved on, so the hang is withdrawn.")
            self._told, self._is_kill_due = None, False
            return
        finding = hang.findings[0]
        if self._told != (hang.id, finding.ranks):
            self._told = (hang.id, finding.ranks)
            if self._spec.verdict:
                frames = (f"    {frame}" for frame in finding.stack[-_FRAMES_TOLD:])
                tell(finding.summary, *frames, for_more(hang.job))
        self._save_dumps(hang)
        self._is_kill_due = finding.is_conclusive and self._spec.on_hang == OnHang.KILL

    def _has_progressed(self, *, within: float) -> bool:
        return any(each.stalls.quiet_seconds < within for each in self._ranks())

    async def _look(self) -> None:
        # Only a look that began after the collector's answer can confirm it.
        is_kill_due = self._is_kill_due
        try:
            self._standstill = await asyncio.to_thread(self._node.look, self._joined)
            if self._standstill is not None:
                add_failures(self._standstill, self._processes.all())
        except Exception as error:  # No claim can rest on a look that failed.
            self._node.forget()
            self._standstill = None
            _tell_once(f"cannot look for a hang: {error!r}")
        if self._standstill is None or self._has_progressed(within=_KILL_SECONDS):
            self._is_kill_due = False
        elif is_kill_due and self._is_kill_due and self._standstill.seconds >= _KILL_SECONDS:
            tell("--on-hang kill: the evidence is saved, and the job is being killed.")
            self._command.kill("it ran with --on-hang kill")

    def _save_dumps(self, hang: Diagnosis) -> None:
        ranks = [each for each in self._ranks() if each.stalls.has_unsaved_dumps]
        if not ranks:
            return
        try:
            folder = folder_for(hang.id)
            saved = [each.stalls.save_dumps(folder, each.placement.rank) for each in ranks]
        except OSError as error:
            _tell_once(f"cannot save the Flight Recorder dumps: {error}")
            return
        for each in {path for paths in saved for path in paths}:
            tell(f"This node's Flight Recorder dumps are in {each}")
