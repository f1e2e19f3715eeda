"""Diagnoses a job from its ranks' dump files."""

import re
from collections.abc import Sequence
from pathlib import Path

from trimtab_analysis.dumps.findings import finding_of
from trimtab_analysis.dumps.job import Job
from trimtab_analysis.dumps.linking import progress_of
from trimtab_analysis.dumps.locating import NUMBER
from trimtab_analysis.dumps.one_job import refuse_other_jobs, went_on
from trimtab_analysis.dumps.reading import MOST_BYTES, MOST_RANKS, Dump, read_dump
from trimtab_analysis.dumps.waits import find_culprits
from trimtab_analysis.opening import content
from trimtab_core.errors import InvalidInputError
from trimtab_core.states import DiagnosisState, Trigger
from trimtab_core.units import format_ranks
from trimtab_protos.trimtab.collector.v1 import Diagnosis

_TAGGED_RANK = re.compile(r"(?<!local_)rank[-_=. ]?(\d+)", re.IGNORECASE)


def diagnose_dumps(files: Sequence[Path]) -> Diagnosis:
    dumps = [_read(rank, file) for rank, file in sorted(_by_rank(files).items())]
    refuse_other_jobs(dumps)
    ranks = progress_of(dumps)
    diagnosis = Diagnosis(trigger=Trigger.HANG, state=DiagnosisState.UNKNOWN)
    if apart := went_on(ranks):
        diagnosis.notes.append(
            f"Rank {apart[0]} completed collectives that rank {apart[1]} had not enqueued when it "
            "was dumped. So the job was still running, or the dumps are of different runs."
        )
    elif hang := find_culprits(ranks):
        diagnosis.state, diagnosis.findings = DiagnosisState.SLOW, [finding_of(hang)]
    elif not any(dump.entries for dump in dumps) and not _are_all_done(dumps):
        diagnosis.notes.append(
            "The dumps hold no operations. Set TORCH_FR_BUFFER_SIZE=2000 before the job starts, "
            "and dump with the collectives included."
        )
    else:
        who = format_ranks([dump.rank for dump in dumps])
        diagnosis.notes.append(f"No recorded operation is unfinished on {who}.")
        if missing := _unheard(dumps, Job(ranks)):
            diagnosis.notes.append(f"There is no dump of {format_ranks(missing)}.")
        else:
            diagnosis.state = DiagnosisState.HEALTHY
    if any(entry.hides_failure for dump in dumps for entry in dump.entries[:1]):
        diagnosis.notes.append(
            "Gloo records no sends or receives, nor who is in a group, so a wait in those, or for "
            "a rank above the last dump's, is not seen."
        )
    return diagnosis


def _are_all_done(dumps: Sequence[Dump]) -> bool:
    statuses = [status for dump in dumps for status in dump.statuses.values()]
    return bool(statuses) and all(each.completed >= each.enqueued for each in statuses)


def _unheard(dumps: Sequence[Dump], job: Job) -> list[int]:
    listed = {id(each.ranks): each.ranks for dump in dumps for each in dump.configs.values()}
    return sorted(job.missing.union(*listed.values()) - job.ranks.keys())


def _by_rank(files: Sequence[Path]) -> dict[int, Path]:
    """A dump does not hold its rank. PyTorch puts that at the end of the file's name."""
    found: dict[int, Path] = {}
    for file, varying in zip(files, _varying_numbers(files), strict=True):
        numbers = (
            _TAGGED_RANK.findall(file.name)
            or varying
            or _TAGGED_RANK.findall(file.parent.name)
            or NUMBER.findall(file.name)
        )
        if not numbers or int(numbers[-1]) >= MOST_RANKS:
            raise InvalidInputError(f"{file}: its name gives no rank; name it like dump_rank_3")
        if (other := found.setdefault(int(numbers[-1]), file)) != file:
            raise InvalidInputError(
                f"{other} and {file}: both are of rank {int(numbers[-1])} by their names; give one "
                "dump for each rank of one job, named like dump_rank_3"
            )
    return found


def _varying_numbers(files: Sequence[Path]) -> list[list[str]]:
    """The numbers in each name, less those that end them all, as a date or the job's id may."""
    numbers = [NUMBER.findall(file.name) for file in files]
    while len(files) > 1 and all(numbers) and len({each[-1] for each in numbers}) == 1:
        numbers = [each[:-1] for each in numbers]
    return numbers


def _read(rank: int, file: Path) -> Dump:
    data = content(file, MOST_BYTES + 1)
    try:
        dump = read_dump(rank, data)
    except InvalidInputError as error:
        raise InvalidInputError(f"{file}: {error}") from None
    for name in {entry.group for entry in dump.entries} & dump.configs.keys():
        if dump.configs[name].ranks and rank not in dump.configs[name].ranks:
            raise InvalidInputError(
                f"{file}: is named for rank {rank}, which is not in its group {name!r}; "
                "end each file's name with its rank in the whole job"
            )
    return dump
