"""Puts a configuration's values into a `tune` command, at the service or at the caller."""

import re
from collections.abc import Collection, Sequence

from trimtab_core.errors import InvalidInputError
from trimtab_core.units import parse_bytes, parse_cores
from trimtab_experiments.workload import Container, Resources
from trimtab_protos.trimtab.optimizer.v1 import Command
from trimtab_search.space import Values

# `${name}` is a shell's own syntax, and reads the variable.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")


def fill(text: str, values: Values) -> str:
    """One pass, so that braces in a value, and all braces that name no parameter, stay."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


def container_for(command: Command, values: Values, switches: Collection[str] = ()) -> Container:
    """The empty value of one of the `switches` is no argument at all."""
    absent = {f"{{{name}}}" for name in switches if not values[name]}
    return Container(
        name="command",
        command=[fill(word, values) for word in command.words if word not in absent],
        variables=[(name, values[name]) for name in as_variables(command, values)],
        resources=resources_of(command, values),
    )


def mentioned_in(command: Command) -> list[str]:
    texts = (*command.words, *server_words(command), command.cpu, command.memory, command.gpus)
    return [name for text in texts for name in _PLACEHOLDER.findall(text)]


def as_variables(command: Command, values: Values) -> list[str]:
    mentioned = mentioned_in(command)
    return [name for name in values if name not in mentioned or reads(command.words, name)]


def reads(words: Sequence[str], name: str) -> bool:
    return any(f"${{{name}}}" in word for word in words)


def server_words(command: Command) -> Sequence[str]:
    return command.server.words if command.server else ()


def resources_of(command: Command, values: Values) -> Resources:
    cpu, memory, gpus = (fill(text, values) for text in (command.cpu, command.memory, command.gpus))
    if gpus and not re.fullmatch(r"[0-9]{1,4}", gpus):
        raise InvalidInputError(f"gpus: {gpus[:60]!r} is not a whole number")
    memory_bytes = parse_bytes(memory, "memory") if memory else 0
    return Resources(
        cores=parse_cores(cpu, "cpu") if cpu else 0,
        memory_bytes=memory_bytes,
        memory_limit_bytes=memory_bytes,
        gpus=int(gpus) if gpus else None,
    )
