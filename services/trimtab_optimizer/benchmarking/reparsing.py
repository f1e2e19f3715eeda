"""Parses a benchmark's raw logs again."""

import asyncio
import json
from collections import Counter
from functools import partial

from trimtab.errors import InvalidInputError, NotFoundError, WrongStateError
from trimtab_optimizer.benchmarking.plan import summarize
from trimtab_optimizer.benchmarking.raw_logs import RawLogs
from trimtab_optimizer.cpe import announcements
from trimtab_optimizer.cpe.agenda import Agenda, is_searching
from trimtab_optimizer.cpe.jobs import record_of
from trimtab_optimizer.cpe.manifest import stored_manifest
from trimtab_optimizer.engine import states
from trimtab_optimizer.engine.events import event_of
from trimtab_optimizer.engine.execution import Context
from trimtab_optimizer.engine.plan import Ending
from trimtab_optimizer.experiments.spec import spec_of
from trimtab_optimizer.parsers import NoResultError, Result, find_parser
from trimtab_protos.trimtab.optimizer.v1 import Experiment, ReparseReply, Trial, TrialCounts
from trimtab_runtime.events import Event

_ENDED = (states.SUCCEEDED, states.FAILED, states.STOPPED)
_BEST_OF_MANY = "it is auto-tuned, so its result is the best of many runs and not that of one log"


async def reparse(
    context: Context, logs: RawLogs, experiment: Experiment, parser_name: str
) -> ReparseReply:
    """Safe to repeat. A job whose log gives nothing keeps whatever result it has."""
    if experiment.state not in _ENDED:
        raise WrongStateError(
            f"benchmark {experiment.name} is {experiment.state}; let it end, or stop it"
        )
    parser_name = parser_name.strip() or stored_manifest(spec_of(experiment).manifest).parser
    if not parser_name:
        raise InvalidInputError("parser: the benchmark has no parserKey; name a parser")
    parser, reply = await asyncio.to_thread(find_parser, parser_name), ReparseReply()
    for trial in filter(_ran_to_its_end, await context.trials.of(experiment.uid)):
        if record_of(trial).search is not None and record_of(trial).reading is not None:
            reply.problems[trial.name] = _BEST_OF_MANY
            continue
        try:
            result = await asyncio.to_thread(parser, await logs.get(record_of(trial).log_key))
        except (NoResultError, NotFoundError) as error:
            reply.problems[trial.name] = str(error)
        else:
            await context.trials.revise(trial.name, partial(_record, experiment, result))
            reply.parsed += 1
    if not reply.parsed:
        reason = next(iter(reply.problems.values()), "no job has run to its end")
        raise InvalidInputError(f"parser: no log gives a result, so nothing has changed; {reason}")
    trials = await context.trials.of(experiment.uid)
    await context.experiments.change(experiment.name, partial(_settle, parser_name, trials))
    return reply


def _ran_to_its_end(trial: Trial) -> bool:
    has_exited_well = trial.state == states.SUCCEEDED or trial.reason == announcements.NO_RESULT
    return has_exited_well and bool(record_of(trial).log_key) and not is_searching(trial)


def _record(experiment: Experiment, result: Result, trial: Trial) -> list[Event]:
    record_of(trial).reading = announcements.reading_from(result)
    trial.metrics = announcements.metrics_from(result)
    for run in trial.runs:
        run.metrics = dict(trial.metrics)
    if trial.state != states.SUCCEEDED:
        ended_at = trial.ended_at
        states.end(trial, Ending(states.SUCCEEDED, "Completed", "its log was parsed again"))
        trial.ended_at = ended_at
    return [event_of(experiment, announcements.measured(experiment, trial))]


def _settle(parser_name: str, trials: list[Trial], experiment: Experiment) -> list[Event]:
    spec = spec_of(experiment)
    document = json.loads(spec.manifest)
    document["spec"]["parserKey"] = parser_name
    spec.manifest = json.dumps(document)
    if experiment.state not in _ENDED:
        return []
    manifest = stored_manifest(spec.manifest)
    agenda = Agenda(manifest, experiment, trials)
    summarize(experiment, trials, agenda)
    experiment.counts = TrialCounts(**Counter(trial.state for trial in trials))
    if experiment.state == states.STOPPED:
        return []
    states.end(experiment, agenda.ending(trials))
    owed = announcements.finished(experiment, trials, manifest.regression_threshold)
    return [event_of(experiment, announcement) for announcement in owed]
