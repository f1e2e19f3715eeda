"""Parses a benchmark's raw logs again."""

import asyncio
import json
from copy import deepcopy
from dataclasses import replace
from functools import partial

from trimtab_core.errors import InvalidInputError, NotFoundError, WrongStateError
from trimtab_experiments import states
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import Ending, Reason, State
from trimtab_manifests.cpe.jobs import benchmark_of, is_searching, job_of, record_of
from trimtab_manifests.cpe.manifest import manifest_of, stored_manifest
from trimtab_optimizer.benchmarks.decisions import announcements, definitions
from trimtab_optimizer.benchmarks.decisions.job_queue import JobQueue
from trimtab_optimizer.benchmarks.plan import summarize
from trimtab_optimizer.benchmarks.raw_logs import RawLogs
from trimtab_optimizer.engine.context import Context
from trimtab_optimizer.engine.events import event_of
from trimtab_parsers import NoResultError, Result, find_parser
from trimtab_protos.trimtab.optimizer.v1 import Experiment, ReparseReply, Trial
from trimtab_runtime.events import Event

_ENDED = (State.SUCCEEDED, State.FAILED, State.STOPPED)


async def reparse(
    context: Context, logs: RawLogs, experiment: Experiment, parser_name: str
) -> ReparseReply:
    """Safe to repeat. A job whose log gives nothing stays as it is, and so do its values."""
    if experiment.state not in _ENDED:
        raise WrongStateError(
            f"benchmark {experiment.name} is {experiment.state}; let it end, or stop it"
        )
    parser_name = parser_name.strip() or manifest_of(experiment).parser
    if not parser_name:
        raise InvalidInputError("parser: the benchmark has no parserKey; name a parser")
    parser, reply = await asyncio.to_thread(find_parser, parser_name), ReparseReply()
    trials = await context.trials.of(experiment.uid)
    wanted, changed = deepcopy(experiment), False
    await asyncio.to_thread(_name_parser, parser_name, trials, wanted)
    for trial in await asyncio.to_thread(_worth_parsing, wanted, trials):
        try:
            result = await asyncio.to_thread(parser, await logs.get(record_of(trial).log_key))
        except (NoResultError, NotFoundError) as error:
            reply.problems[trial.name] = str(error)
            continue
        await context.trials.revise(trial.name, partial(_record, wanted, result))
        changed = True
        if result.invalid:
            reply.problems[trial.name] = announcements.invalid_run(result).message
        else:
            reply.parsed += 1
    if not changed:
        reason = next(iter(reply.problems.values()), "no job has run to its end")
        raise InvalidInputError(f"parser: no log gives a result, so nothing has changed; {reason}")
    trials = await context.trials.of(experiment.uid)
    await context.experiments.change(experiment.name, partial(_settle, parser_name, trials))
    return reply


def _name_parser(parser_name: str, trials: list[Trial], experiment: Experiment) -> None:
    spec = spec_of(experiment)
    if stored_manifest(spec.manifest).parser != parser_name:
        definitions.note_edit(experiment, trials)
        document = json.loads(spec.manifest)
        document["spec"]["parserKey"] = parser_name
        spec.manifest = json.dumps(document)


def _worth_parsing(experiment: Experiment, trials: list[Trial]) -> list[Trial]:
    """The current jobs, and those outdated only by a change of parser and not yet run again."""
    useless = set(definitions.outdated_jobs(experiment, trials, whatever_the_parser=True))
    outdated = set(definitions.outdated_jobs(experiment, trials))
    ranked = sorted(trials, key=lambda trial: trial.number not in outdated)
    chosen = {job_of(trial).key: trial for trial in ranked if trial.number not in useless}
    return list(filter(_ran_to_its_end, chosen.values()))


def _ran_to_its_end(trial: Trial) -> bool:
    unread = (Reason.NO_RESULT, Reason.RUN_INVALID)
    has_exited_well = trial.state == State.SUCCEEDED or trial.reason in unread
    return has_exited_well and bool(record_of(trial).log_key) and not is_searching(trial)


def _record(experiment: Experiment, result: Result, trial: Trial) -> list[Event]:
    job, wanted = record_of(trial), definitions.definitions_of(experiment).find(trial.values)
    assert wanted is not None
    first = (
        each for each in benchmark_of(experiment).first_definitions if each.work == wanted.work
    )
    job.definition = replace(job.definition or next(first, wanted), parser=wanted.parser)
    job.reading = announcements.reading_from(result)
    event = event_of(experiment, announcements.measured(experiment, trial))
    ending = Ending(State.SUCCEEDED, Reason.COMPLETED, "its log was parsed again")
    trial.metrics = announcements.metrics_from(result)
    if result.invalid:
        ending, job.reading, trial.metrics = announcements.invalid_run(result), None, {}
    for run in trial.runs:
        run.metrics = dict(trial.metrics)
    if (trial.state, trial.reason) != (ending.state, ending.reason):
        ended_at = trial.ended_at
        states.end(trial, ending)
        trial.ended_at = ended_at
    return [event]


def _settle(parser_name: str, trials: list[Trial], experiment: Experiment) -> list[Event]:
    _name_parser(parser_name, trials, experiment)
    if experiment.state not in _ENDED:
        return []
    manifest = manifest_of(experiment)
    queue = JobQueue(manifest, experiment, trials)
    summarize(experiment, trials, queue)
    experiment.counts = states.counts_of(trials)
    if experiment.state == State.STOPPED:
        return [event_of(experiment, announcements.outdated(experiment, trials))]
    states.end(experiment, queue.ending(trials))
    owed = announcements.finished(experiment, trials, manifest.regression_threshold)
    return [event_of(experiment, announcement) for announcement in owed]
