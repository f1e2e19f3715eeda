"""Puts what the launcher saw of its command's end into a `PostMortem`, without secrets."""

import os
import re
import signal
from collections import defaultdict
from collections.abc import Sequence

from trimtab.uplink.deaths import CONTROL_SEQUENCE, Reader, last_traceback
from trimtab_cli.launch.command import Command
from trimtab_cli.launch.post_mortem.blame import Blame
from trimtab_cli.launch.post_mortem.death import last_line
from trimtab_cli.launch.post_mortem.evidence import Evidence
from trimtab_cli.launch.post_mortem.processes import Python
from trimtab_cli.launch.post_mortem.ranks import Ranks
from trimtab_cli.launch.post_mortem.stops import Reason, find_stop
from trimtab_cli.launch.spec import Launch
from trimtab_core.masking import Masker, secrets_in
from trimtab_core.usage.oom import memory_limit
from trimtab_protos.trimtab.collector.v1 import (
    Death,
    DeathPart,
    ErrorOutput,
    MemoryAtEnd,
    PostMortem,
)

_OUTPUT_BYTES = 2**16
_ALL_OUTPUT_BYTES = 2**20
_MAX_DEATHS = 64
_FIRST_WORD = re.compile(r"\A[^\n]{0,4000}\n|\A\S*")
# The last lines of a command that gave up, as a shell or a launcher may add some.
_ENDING_CHARACTERS = 6000


def write_post_mortem(
    spec: Launch, command: Command, evidence: Evidence, clock_offset_ns: int, reason: Reason | None
) -> PostMortem:
    """`reason` is Slurm's, if that has sent SIGTERM."""
    pythons, now_ns = evidence.pythons, evidence.ended_ns
    for python in pythons:
        if python.pid == command.pid and not python.has_moved_on:
            python.status = command.status
    secrets = secrets_in(spec.command, os.environ)
    for name, value in evidence.processes.variables - os.environ.items():
        secrets |= secrets_in(environment={name: value})
    masker = Masker(secrets)
    said = _readable(evidence.output, evidence.is_cut, masker)
    blame = Blame(pythons, masker, said, command.exit_code)
    found = blame.deaths()
    if not command.exit_code:
        found = {p: death for p, death in found.items() if death.part == DeathPart.FINISHED}
    limit = spec.memory_limit_bytes or memory_limit()
    report = PostMortem(
        deaths=list(found.values()),
        host_memory=MemoryAtEnd(False, command.meter.peak_memory_bytes, limit),
        over_limit=command.largest_pid is not None,
        outputs=_outputs(pythons, blame.ranks, said, masker),
    )
    if command.exit_code:
        if all(death.part == DeathPart.FINISHED for death in report.deaths):
            report.deaths.append(
                _of_command(command, "" if pythons else said, said, masker, now_ns)
            )
        if command.oom_killed:
            largest = [blame.ranks.of(p) for p in pythons if p.pid == command.largest_pid]
            _mark_oom_kill(report, largest)
    # A job that saves a checkpoint and exits with 0 has been cut short all the same.
    if command.exit_code or (reason is not None and reason.is_final):
        report.stop = find_stop(command.requests, said, os.environ, now_ns, reason)
    report.deaths = sorted(report.deaths, key=lambda d: (d.part, d.time_ns))[:_MAX_DEATHS]
    for each in filter(None, (*report.deaths, report.stop)):
        each.time_ns += clock_offset_ns
    return report


def has_news(report: PostMortem | None) -> bool:
    """Whether it says more than a failed command's own status does."""
    return report is not None and (
        report.stop is not None
        or any(
            each.part != DeathPart.FINISHED
            and (each.rank is not None or each.raised or each.signal)
            for each in report.deaths
        )
    )


def _of_command(command: Command, unread: str, said: str, masker: Masker, now_ns: int) -> Death:
    """`unread` is output that may hold a traceback of a Python that had no probe."""
    reader, death = Reader(masker), Death(time_ns=now_ns)
    if command.status < 0:
        death.signal = -command.status
    else:
        death.exit_code = command.exit_code
    if not death.signal and (printed := last_traceback(unread[-_ENDING_CHARACTERS:])):
        reader.add_exceptions(death, [printed])
    else:
        death.last_words = reader.text(command.start_error or last_line(said))
    return death


def _mark_oom_kill(report: PostMortem, largest_ranks: list[int | None]) -> None:
    """The launcher kills every process at once, and then the largest is the one at fault."""
    killed = [each for each in report.deaths if each.signal == signal.SIGKILL]
    largest = [each for each in killed if each.rank in largest_ranks]
    death = min(largest or killed or report.deaths, key=lambda each: (each.part, each.time_ns))
    for other in report.deaths:
        if other.part == DeathPart.FAULT and (report.over_limit or other.time_ns < death.time_ns):
            other.part = DeathPart.STOPPED
    death.oom_killed, death.part = True, DeathPart.FAULT


def _outputs(
    pythons: Sequence[Python], ranks: Ranks, said: str, masker: Masker
) -> list[ErrorOutput]:
    """A rank's output includes that of its workers and earlier starts, in the order of ending."""
    by_rank: dict[int | None, list[Python]] = defaultdict(list)
    for python in pythons:
        if python.output:
            by_rank[ranks.of(python)].append(python)
    if said:
        by_rank.pop(None, None)
    room = min(_OUTPUT_BYTES, _ALL_OUTPUT_BYTES // (len(by_rank) + 1))
    texts: dict[int | None, str] = {None: said} if said else {}
    for rank, members in by_rank.items():
        texts[rank] = ""
        while members and len(texts[rank]) < room:
            last = members.pop()
            texts[rank] = _readable(last.output, last.is_cut, masker) + texts[rank]
    return [ErrorOutput(rank, _end_of(text, room)) for rank, text in texts.items()]


def _readable(output: bytes, is_cut: bool, masker: Masker) -> str:
    """Of a progress bar, only its last state is kept."""
    text = CONTROL_SEQUENCE.sub("", output.decode(errors="replace"))
    # Half of a secret cannot be recognised, so what the cut went through is dropped.
    text = _FIRST_WORD.sub("", text) if is_cut else text
    return masker.text("\n".join(map(_as_last_shown, text.split("\n"))))


def _as_last_shown(line: str) -> str:
    return next((part for part in reversed(line.split("\r")) if part.strip()), line.rstrip("\r"))


def _end_of(text: str, room: int) -> str:
    data = text.encode()
    return text if len(data) <= room else _FIRST_WORD.sub("", data[-room:].decode(errors="ignore"))
