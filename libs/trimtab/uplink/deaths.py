"""Turns a process's notes and printed tracebacks into the parts of a `Death`, without secrets."""

import os
import posixpath
import re
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trimtab.probe.exits import Note, Stack, main_package
from trimtab.probe.frames import OUR_FOLDERS
from trimtab_core import proc
from trimtab_core.masking import Masker, secrets_in
from trimtab_core.usage.oom import memory_limit
from trimtab_protos.trimtab.collector.v1 import (
    Death,
    DeathPart,
    MemoryAtEnd,
    Place,
    PostMortem,
    Raised,
)

MAX_PLACES = 12
MAX_TEXT = 1000
# Colours may split a secret, and mean nothing outside the terminal.
CONTROL_SEQUENCE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]|\0")

_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python3[.\dt]*/|/\.cache/|/torchinductor_"
    r"|\A<(?!ipython|stdin)|/bin/(torchrun|accelerate|deepspeed|fabric)\Z"
)
# Python's own tracebacks have the second comma, and faulthandler's lack it.
_FRAME = re.compile(r'File "([^"\n]{1,1000})", line (\d{1,9}),? in (\S{1,200})')
_TRACEBACK = "Traceback (most recent call last):"
_RANK_PREFIX = re.compile(r"^\[\w{1,20}\]: ?", re.MULTILINE)
_EXCEPTION_LINE = re.compile(r"^(?:\w+\.)*([A-Za-z_]\w*)(?::[ ]?|$)", re.MULTILINE)
_ANONYMOUS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<lambda>")
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+")

_OF_COLLECTIVES = re.compile(
    r"gloo|nccl|c10d|Dist(Backend|Network|Store)Error|Rendezvous|TCPStore|coordination.service"
    r"|JAX distributed|MPI_ERR|monitoredBarrier",
    re.IGNORECASE,
)
_PEER_IS_GONE = re.compile(
    r"(closed|reset) by (remote )?peer|Connection (closed|reset|was likely closed|refused)"
    r"|Broken pipe|Socket (unexpectedly )?closed|remote process exited|ncclRemoteError"
    r"|communicator was aborted|timed out|(operation|socket|wait) timeout"
    r"|failed to recv|RendezvousC(onnection|losed)Error"
    r"|heartbeat|another task died|failed to pass",
    re.IGNORECASE,
)


def lost_a_peer(text: str) -> bool:
    """Whether an error says that a collective or a rendezvous broke, or was waited for in vain."""
    return bool(_OF_COLLECTIVES.search(text) and _PEER_IS_GONE.search(text))


@dataclass(frozen=True)
class Reader:
    masker: Masker
    # The process's working directory, and the package that it ran with `python -m`.
    folder: str = ""
    package: str = ""

    def add_exceptions(self, death: Death, chain: Sequence[Note]) -> None:
        """`chain` is as `exits.chain_of` gives it. The user's line is that of its last cause."""
        if any(lost_a_peer(f"{each['type']}: {each['message']}") for each in chain):
            death.part = DeathPart.VICTIM
        for link in chain:
            if link["is_cause"]:
                death.raised += self.exceptions(link)
            elif death.earlier is None:
                death.earlier = self.exceptions(link)[-1]
        for each in death.raised:
            inner = [place for place in each.where if place not in death.where]
            # A cause shares its outer frames with what it led to, and may share them all.
            death.where = _distinct([*each.where[:1], *inner, *death.where])

    def exceptions(self, link: Note) -> list[Raised]:
        """An exception, and the original if its message holds another process's traceback."""
        own, _, quoted = link["message"].partition(_TRACEBACK)
        own = own.removesuffix("Original ").strip().strip('"')
        # torch.compile does not run the user's line, and so can only quote it.
        own, _, compiled = own.partition("from user code:")
        stack = [*printed_frames(compiled)[::-1], *link["stack"]]
        found = Raised(self.text(link["type"]), self.text(own), self.places(stack))
        if not (quoted and (original := last_traceback(link["message"]))):
            return [found]
        # A pool wraps its worker's traceback in an exception that has nothing else.
        return [found] * bool(own) + self.exceptions(original)

    def places(self, stack: Stack) -> list[Place]:
        """The user's frames. A comprehension or a lambda counts as the function around it."""
        if any(file.endswith("/multiprocessing/spawn.py") for _, file, _, _ in stack):
            stack = [frame for frame in stack if frame[1] != "<string>"]
        own = [frame for frame in stack if self._is_users(frame[1], frame[3])]
        places, name = [], ("", "")
        for function, file, line, _ in reversed(own):
            if function not in _ANONYMOUS or file != name[1]:
                name = resumed[1] if (resumed := _RESUMED.fullmatch(function)) else function, file
            path = file if file.startswith("<") else posixpath.join(self.folder, file)
            places.append(Place(self.text(name[0]), self.text(posixpath.normpath(path)), line))
        return _distinct(places[::-1])

    def text(self, text: str) -> str:
        masked = self.masker.text(CONTROL_SEQUENCE.sub("", text).strip())
        masked = masked.encode(errors="backslashreplace").decode()
        return masked if len(masked) <= MAX_TEXT else f"{masked[: MAX_TEXT - 3]}..."

    def _is_users(self, file: str, module: str) -> bool:
        if file.startswith(OUR_FOLDERS):
            return False
        if file == "<string>":
            return module == "__main__"
        is_main = self.package not in ("", "torch") and module.partition(".")[0] == self.package
        return (is_main and "-packages/" in file) or not _LIBRARY.search(file)


def own_post_mortem(ending: Note, rank: int, clock_offset_ns: int) -> PostMortem:
    """Of this process, which has no launcher. `ending` is from `exit_status.how_it_is_ending`."""
    # The job's own thread may delete a variable meanwhile, which would break a plain copy.
    environment = {name: os.environ.get(name, "") for name in os.environ}
    reader = Reader(Masker(secrets_in(sys.orig_argv, environment)), package=main_package())
    now_ns = time.perf_counter_ns() + clock_offset_ns
    death = Death(rank=rank, time_ns=now_ns, exit_code=ending["status"])
    reader.add_exceptions(death, ending["chain"])
    death.where = death.where or reader.places(ending["stack"])
    ourselves = proc.read_process(os.getpid())
    memory = MemoryAtEnd(False, ourselves.peak_resident_bytes if ourselves else 0, memory_limit())
    return PostMortem([death], host_memory=memory)


def last_traceback(text: str) -> Note | None:
    """The last exception that `text` has a traceback of, as a link of `exits.chain_of`."""
    _, has_one, rest = _RANK_PREFIX.sub("", text).rpartition(_TRACEBACK)
    line = _EXCEPTION_LINE.search(rest) if has_one else None
    if line is None:
        return None
    message = rest[line.end() :].partition("\n\n")[0].rstrip().removesuffix('"""')
    stack = printed_frames(rest[: line.start()])[::-1]
    return {"type": line[1], "message": message, "stack": stack, "is_cause": True}


def printed_frames(text: str) -> Stack:
    return [(function, file, int(line), "") for file, line, function in _FRAME.findall(text)]


def _distinct(places: Iterable[Place]) -> list[Place]:
    return list({(each.file, each.line): each for each in places}.values())[:MAX_PLACES]
