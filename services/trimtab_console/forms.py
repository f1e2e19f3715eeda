"""The two forms that create an experiment: what they ask for, and which field an error is about."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import yaml

from trimtab_core.errors import AlreadyExistsError, InvalidInputError
from trimtab_core.terms import parse_assignments, parse_limit, parse_parameter
from trimtab_core.units import parse_seconds
from trimtab_present.pages.render import Query
from trimtab_protos.trimtab.optimizer import v1 as api

# The form's field for the first word of a service's message, which is the service's name for it.
_FIELD_FOR = {
    **dict.fromkeys(("param", "parameters"), "parameters"),
    **dict.fromkeys(("objectives", "metric"), "maximize"),
    **dict.fromkeys(("limit", "limits"), "limits"),
    "max_trials": "trials",
    "trial_timeout_seconds": "trial_timeout",
    "image": "images",
}
_PATH = re.compile(r"(?:document (\d{1,3}): )?([\w./\[\]-]+): ")
_LINE = re.compile(r"\bline (\d{1,9})\b")


class FieldError(InvalidInputError):
    def __init__(self, message: str, field: str, line: int | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.line = line


@contextmanager
def errors_at_fields(form: Query) -> Iterator[None]:
    try:
        yield
    except (InvalidInputError, AlreadyExistsError) as error:
        message = str(error)
        word = re.split(r"[: ]", message)[0]
        field = _FIELD_FOR.get(word, word)
        if field in form and field != "manifests":
            if field == "maximize" and not form[field].strip() and form.get("minimize"):
                field = "minimize"
            raise FieldError(message.removeprefix(f"{word}: "), field) from None
        if "manifests" in form:
            raise FieldError(message, "manifests", _line_of(form["manifests"], message)) from None
        raise


def tune_request(form: Query) -> api.TuneRequest:
    def text(field: str) -> str:
        return form.get(field, "").strip()

    def words(field: str) -> list[str]:
        return text(field).replace(",", " ").split()

    try:
        command = shlex.split(text("command").replace("\\\r\n", " ").replace("\\\n", " "))
    except ValueError as error:
        raise InvalidInputError(f"command: {str(error).lower()}; check its quotes") from None
    if not command:
        raise InvalidInputError("command: give the program that each trial runs")
    parameters = _assignments(form, "parameters", "batch=16,32,64")
    if not parameters:
        raise InvalidInputError("parameters: give one or more, such as batch=16,32,64")
    timeout = text("trial_timeout")
    spec = api.ExperimentSpec(
        parameters=[parse_parameter(name, values) for name, values in parameters.items()],
        objectives=[
            *(api.Objective(metric, maximize=True) for metric in words("maximize")),
            *(api.Objective(metric) for metric in words("minimize")),
        ],
        limits=[parse_limit(each, "limits") for each in text("limits").split(",") if each.strip()],
        algorithm=text("algorithm"),
        max_trials=count_in(form, "trials") or 0,
        parallel=count_in(form, "parallel") or 0,
        repeats=count_in(form, "repeats") or 0,
        baseline=_assignments(form, "baseline", "batch=16"),
        trial_timeout_seconds=parse_seconds(timeout, "trial_timeout") if timeout else 0,
        command=api.Command(command, text("cpu"), text("memory"), text("gpus")),
    )
    return api.TuneRequest(text("name"), text("job"), spec, _caller(form))


def apply_request(form: Query) -> api.ApplyRequest:
    return api.ApplyRequest(
        file=form.get("manifests", "").encode(),
        images=_assignments(form, "images", "my/image=python serve.py"),
        caller=_caller(form),
        create_only=True,
    )


def count_in(form: Query, field: str) -> int | None:
    if not (text := form.get(field, "").strip()):
        return None
    if not (re.fullmatch(r"[0-9]{1,9}", text) and int(text)):
        raise InvalidInputError(f"{field}: {text[:60]!r} must be a whole number, 1 or more")
    return int(text)


def _caller(form: Query) -> api.Caller:
    directory = form.get("directory", "").strip()
    if directory and (not directory.startswith("/") or "\0" in directory):
        raise InvalidInputError("directory: give a whole path, starting with /")
    return api.Caller(directory.encode())


def _assignments(form: Query, field: str, example: str) -> dict[str, str]:
    found = parse_assignments(filter(str.strip, form.get(field, "").splitlines()), field, example)
    return {name: value.strip() for name, value in found.items()}


def _line_of(manifests: str, message: str) -> int | None:
    """The line of the field that a message names, or of as much of its path as is there."""
    if line := _LINE.search(message.partition(": ")[0]):
        return int(line[1])
    if (named := _PATH.match(message)) is None:
        return None
    found = None
    with suppress(yaml.YAMLError, RecursionError, IndexError):
        documents = yaml.compose_all(manifests, yaml.SafeLoader)
        node = [each for each in documents if each.value][int(named[1] or 1) - 1]
        for step in re.findall(r"[^.\[\]]+", named[2]):
            if isinstance(node, yaml.MappingNode):
                key, node = [pair for pair in node.value if pair[0].value == step][0]  # noqa: RUF015
                found = key.start_mark.line + 1
            elif isinstance(node, yaml.SequenceNode) and step.isdecimal():
                node = node.value[int(step)]
                found = node.start_mark.line + 1
    return found
