"""What a trial runs: a `tune` command, or a manifest, with a configuration's values in it."""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace

from trimtab_core import terms
from trimtab_core.errors import InvalidInputError
from trimtab_core.trials import TRIAL_VARIABLE
from trimtab_experiments.command_line import (
    as_variables,
    container_for,
    mentioned_in,
    reads,
    resources_of,
    server_words,
)
from trimtab_experiments.spec import most_at_once, space_of, spec_of
from trimtab_experiments.workload import Container, Pod, Resources, Server, Workload, on_port
from trimtab_manifests.morphling.objects import workload_of
from trimtab_optimizer.tuning.decisions import prices, serving
from trimtab_optimizer.tuning.decisions.placeholders import check_placeholders
from trimtab_parsers import find_parser
from trimtab_protos.trimtab.optimizer.v1 import Caller, Command, Experiment, ExperimentSpec, Trial
from trimtab_search.space import Values, extremes

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def workload_for(
    experiment: Experiment, trial: str, values: Values, caller: Caller, *, may_be_cut: bool = False
) -> Workload:
    """With `may_be_cut`, a client that can is told to end once the trial is hopeless."""
    spec = spec_of(experiment)
    if spec.command is None:
        workload = workload_of(experiment, trial, values)
    else:
        container = container_for(spec.command, values, terms.switches(spec.parameters))
        workload = Workload(trial, experiment.uid, Pod([container]))
        if server := spec.command.server:
            limits = serving.load_limits(spec, container.command) if may_be_cut else []
            variables = [*container.variables, *limits]
            workload = replace(
                workload,
                main=Pod([replace(container, variables=variables, resources=Resources())]),
                server=Server(
                    server_container(spec, values),
                    server.ready,
                    serving.scheme_of(container.command),
                    serving.is_reusable(spec),
                ),
                ready_seconds=server.ready_seconds or serving.READY_SECONDS,
            )
    return replace(
        workload,
        parallel=most_at_once(spec),
        oversubscribe=spec.oversubscribe,
        caller=caller,
        images=spec.images,
    )


def server_container(spec: ExperimentSpec, values: Values) -> Container:
    """Equal for two configurations that differ only in their load."""
    assert spec.command is not None
    assert spec.command.server is not None
    client, words = spec.command, spec.command.server.words
    swapped = replace(client, words=words, server=replace(spec.command.server, words=client.words))
    server = container_for(swapped, values, terms.switches(spec.parameters))

    def is_for_server(name: str) -> bool:
        is_clients = name.startswith(serving.LOAD_VARIABLES) or reads(client.words, name)
        return reads(words, name) or not is_clients

    variables = [(name, value) for name, value in server.variables if is_for_server(name)]
    return replace(server, name="server", variables=variables)


def shell_line(
    command: Command, trial: Trial, directory: str, switches: Collection[str] = ()
) -> str:
    """Runs the trial as its last run did, in the environment of whoever uses the line."""
    container, run = container_for(command, trial.values, switches), trial.runs[-1]
    variables = {"PYTHONUNBUFFERED": "1", **dict(container.variables)}
    if container.resources.gpus is not None:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(run.gpus)
    variables |= {TRIAL_VARIABLE: trial.name, "TRIMTAB_DISABLED": "1"}
    if run.port:
        variables["TRIMTAB_PORT"] = str(run.port)
    pinned = ["taskset", "-c", ",".join(map(str, run.cores))] if command.cpu and run.cores else []
    words = shlex.join([*pinned, *container.command])
    return _line(directory, variables, f'TRIMTAB_TRIAL_DIR="$(mktemp -d)" {words}')


def serving_lines(spec: ExperimentSpec, trial: Trial, directory: str) -> tuple[str, str]:
    """The shell commands that start the trial's server, and that load it."""
    assert spec.command is not None
    server, run = server_container(spec, trial.values), trial.runs[-1]
    client = container_for(spec.command, trial.values, terms.switches(spec.parameters))
    gpus = [] if server.resources.gpus is None else [("CUDA_VISIBLE_DEVICES", ",".join(run.gpus))]
    pinned = ["taskset", "-c", ",".join(map(str, run.cores))] if spec.command.cpu else []
    server = replace(server, variables=[*server.variables, *gpus])

    def line(container: Container, prefix: Sequence[str] = ()) -> str:
        variables = dict(container.variables)
        if any("TRIMTAB_PORT" in word for word in container.command):
            variables["TRIMTAB_PORT"] = str(serving.DEPLOY_PORT)
        words = [*prefix, *on_port(container, serving.DEPLOY_PORT).command]
        return _line(directory, variables, shlex.join(words))

    return line(server, pinned), line(client)


def _line(directory: str, variables: Values, rest: str) -> str:
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join(
        [*([f"cd {shlex.quote(directory)} &&"] if directory else []), *assignments, rest]
    )


def check_command(spec: ExperimentSpec) -> list[str]:
    """Refuses a command that cannot run with the spec's values. Returns notes for the user."""
    command, space = spec.command, space_of(spec)
    if command is None or not command.words or not command.words[0]:
        raise InvalidInputError("command: it is empty; give it after --")
    if any("\0" in word for word in command.words):
        raise InvalidInputError("command: it must not hold a NUL character")
    if command.parser:
        find_parser(command.parser, "parser")
        if spec.early_stopping:
            raise InvalidInputError(
                "early_stopping: a parser gives no intermediate values; drop one of the two"
            )
    largest = space.largest()
    resources = (command.cpu, command.memory, command.gpus)
    names = [*largest, *(["port"] if command.server else [])]
    for words in (server_words(command), command.words, resources):
        check_placeholders(words, names, set(mentioned_in(command)))
    if command.server:
        serving.check_server(spec)
    prices.check_price(spec, space)
    for name, dimension in space.dimensions.items():
        if f"{{{name}}}" in "".join(resources):
            for value in extremes(dimension):
                resources_of(command, {**largest, name: value})
    resources_of(command, spec.baseline or largest)
    variables = as_variables(command, largest)
    for name in variables:
        if not _VARIABLE.fullmatch(name):
            raise InvalidInputError(f"param {name}: the command has no {{{name}}}; put it in")
    return [f"{name} is passed as an environment variable" for name in variables]
