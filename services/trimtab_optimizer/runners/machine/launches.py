"""Turns a container into the words and environment of a local process."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from trimtab_core.access.token_text import RESULT_TOKEN_VARIABLE, holds_a_token
from trimtab_core.caller import environment_of
from trimtab_core.errors import InvalidInputError
from trimtab_experiments.workload import Container, Workload, split_command

_REFERENCE = re.compile(r"\$\$|\$\(([^()]+)\)")
# All that a trial sees of the service's own environment, and only if its caller sent none.
_FALLBACK_VARIABLES = ("PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR")
_MAX_EXPANDED_CHARACTERS = 2**17


@dataclass(frozen=True)
class Launcher:
    # A local command for each image.
    images: Mapping[str, str]
    # A variable that holds one of these reaches no trial, whatever its name.
    secrets: Collection[str] = field(repr=False)
    # A password may be a common word, so it hides a variable only as its value or in a URL.
    passwords: Collection[str] = field(default=(), repr=False)
    # Gives the token with which a trial in a namespace saves its result.
    token_for: Callable[[str], str] | None = None

    def environment(
        self, workload: Workload, container: Container, given: Mapping[str, str]
    ) -> dict[str, str]:
        """The caller's variables, then the container's, and over both those `given`."""
        inherited = environment_of(workload.caller) or {
            name: os.environ[name] for name in _FALLBACK_VARIABLES if name in os.environ
        }
        environment = {"PYTHONUNBUFFERED": "1"} | {
            name: value for name, value in inherited.items() if not self._is_secret(value)
        }
        for name, value in container.variables:
            known = {**environment, **given}
            environment[name] = expand(value, known) if container.image else value
        if workload.service and self.token_for:
            environment[RESULT_TOKEN_VARIABLE] = self.token_for(workload.trial.partition("/")[0])
        # Trials are many and short, and each would otherwise be registered as a job.
        return {**environment, **given, "TRIMTAB_DISABLED": "1"}

    def words(
        self, workload: Workload, container: Container, environment: Mapping[str, str]
    ) -> list[str]:
        if not container.image:
            return [*container.command, *container.arguments, *container.tuned_arguments]
        words = [*container.command, *container.arguments]
        if (mapped := self._command_for(workload, container.image)) is not None:
            # A container's own command names a program in the image, and its arguments are that
            # program's. Without one, they are for the entry point, which is what was mapped.
            words = [*mapped, *(() if container.command else container.arguments)]
        elif not container.command:
            raise InvalidInputError(
                f"container {container.name}: it has no command, and the local runner cannot run "
                f"its image; pass --image '{container.image}=COMMAND', or set TRIMTAB_IMAGES"
            )
        return [expand(word, environment) for word in (*words, *container.tuned_arguments)]

    def check(self, workload: Workload, container: Container, field: str = "command") -> None:
        directory = Path(os.fsdecode(workload.caller.directory) or "/")
        if not directory.is_dir():
            raise InvalidInputError(f"directory: {directory} is not on the service's machine")
        environment = self.environment(workload, container, {})
        program = self.words(workload, container, environment)[0]
        path = os.pathsep.join(str(directory / entry) for entry in os.get_exec_path(environment))
        if "$(" in program or shutil.which(
            directory / program if "/" in program else program, path=path
        ):
            return
        problem = "it is not on the PATH"
        if " " in program:
            problem = "no shell is involved; leave out the quotes, or put sh -c before them"
        elif "/" in program:
            problem = "it is not executable" if (directory / program).exists() else "no such file"
        cure = f"; --image '{container.image}=COMMAND' runs another" if container.image else ""
        subject = f"container {container.name}" if container.image else field
        raise InvalidInputError(f"{subject}: cannot run {program[:200]!r}: {problem}{cure}")

    def _is_secret(self, value: str) -> bool:
        return (
            holds_a_token(value)
            or any(secret in value for secret in self.secrets)
            or any(
                password == value or f":{password}@" in unquote(value)
                for password in self.passwords
            )
        )

    def _command_for(self, workload: Workload, image: str) -> list[str] | None:
        untagged = re.sub(r"(:[^/@]*)?(@.*)?$", "", image, count=1)
        for images in (workload.images, self.images):
            for name in (image, untagged):
                if name in images:
                    return split_command(images[name], f"image {name}")
        return None


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Kubernetes' rule: `$(NAME)` is replaced if it is defined, and `$$` is one `$`."""
    room = _MAX_EXPANDED_CHARACTERS

    def replace(match: re.Match[str]) -> str:
        nonlocal room
        value = variables.get(match[1], match[0]) if match[1] else "$"
        if (room := room - len(value)) < 0:
            raise InvalidInputError(f"{text[:60]!r} expands to more than a process can be given")
        return value

    return _REFERENCE.sub(replace, text)
