"""Describes a command and the machine that it runs on, as they may be stored."""

import hashlib
import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trimtab_core import proc
from trimtab_core.masking import Masker, secrets_in
from trimtab_core.usage.gpus import gpu_models
from trimtab_protos.trimtab.optimizer.v1 import Site

_MODEL_NAME = re.compile(rb"^model name\s*: (.*)", re.MULTILINE)


def masker_for(command: Sequence[str]) -> Masker:
    return Masker(secrets_in(command, os.environ))


def for_the_record(command: Sequence[str]) -> list[str]:
    """The command as it may be stored."""
    return [as_text(word) for word in masker_for(command).command(command)]


def as_text(text: str) -> str:
    """A message cannot hold the bytes of a name that is not UTF-8."""
    return os.fsencode(text).decode(errors="backslashreplace")


def this_site(command: Sequence[str]) -> Site:
    model = _MODEL_NAME.search(proc.read("/proc/cpuinfo"))
    return Site(
        directory=as_text(str(Path.cwd())),
        script_digest=_digest_of_scripts(command),
        processor=model[1].decode(errors="replace") if model else platform.machine(),
        cores=len(os.sched_getaffinity(0)),
        gpus=sorted(each.name for each in gpu_models().values()),
    )


def _digest_of_scripts(command: Sequence[str]) -> str:
    scripts = []
    for path in (Path(word) for word in command if word.endswith((".py", ".sh"))):
        with suppress(OSError):
            scripts += [path.read_bytes()] if path.is_file() else []
    return hashlib.sha256(b"\0".join(scripts)).hexdigest() if scripts else ""
