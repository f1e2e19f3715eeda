"""Reads traces from files, with a module for each format. A file's content tells its format.

Each reader is imported when it is needed, since imports take most of the time on a small file.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from trimtab_analysis.dumps.locating import find_dumps, find_profiler_trace
from trimtab_analysis.folders import nearest
from trimtab_analysis.opening import head
from trimtab_analysis.pricing import analyse
from trimtab_analysis.traces.trace import Trace
from trimtab_analysis.verdict import judge
from trimtab_core.errors import InvalidInputError
from trimtab_core.files import SPEEDSCOPE_SUFFIX
from trimtab_core.states import DiagnosisState, Trigger
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Diagnosis

_Format = Literal["tables", "markers", "timelines"]

_KINDS = (
    "a `trimtab trace export` file, torch.profiler traces, Flight Recorder dumps, a marker folder "
    "or a CSV table"
)
_SUFFIXES = (".json", ".csv", ".tsv")
# A trace of any format has one of these near its start.
_SIGNS = re.compile(r'"(traceEvents|schemaVersion|distributedInfo|Timestamp|ph)"|(?i:op.?type)')


def diagnose_files(paths: Sequence[Path]) -> Diagnosis:
    # Among dumps, a mistyped name would pass for a rank that has left none.
    if absent := next((path for path in paths if not path.exists()), None):
        raise InvalidInputError(f"{absent}: cannot be read: No such file or directory")
    if dumps := find_dumps(paths):
        from trimtab_analysis.dumps.files import diagnose_dumps

        diagnosis = diagnose_dumps(dumps)
        if beside := find_profiler_trace(paths):
            diagnosis.notes.append(
                f"Traces such as {beside} were not read; give them without the dumps."
            )
        return diagnosis
    trace, profiles = _read(paths)
    traced, verdict = analyse(trace), judge(profiles)
    diagnosis = Diagnosis(
        trigger=Trigger.REQUEST,
        findings=verdict.weigh(traced.findings),
        step_seconds=verdict.step_seconds or traced.step_seconds,
        splits=traced.splits,
        gpu_time=[gpu.time for gpu in trace.gpus],
        world_size=trace.world_size,
        notes=list(trace.notes),
    )
    steps = [
        n for each in profiles for s in each.slices if s.steps for n in (s.first_step, s.last_step)
    ]
    steps = steps or trace.steps.tolist() or [0]
    diagnosis.first_step, diagnosis.last_step = min(steps), max(steps)
    is_judged = verdict.watched_seconds if verdict.time else traced.steps
    without_findings = DiagnosisState.HEALTHY if is_judged else DiagnosisState.UNKNOWN
    diagnosis.state = DiagnosisState.SLOW if diagnosis.findings else without_findings
    verdict.describe(diagnosis)
    return diagnosis


def read_trace(paths: Sequence[Path]) -> Trace:
    """One job's trace, from files or folders of one kind."""
    return _read(paths)[0]


def _read(paths: Sequence[Path]) -> tuple[Trace, list[native.Profile]]:
    """The trace, and the profiles, which only an export has."""
    found: dict[_Format, list[Path]] = {}
    # An export's flame graphs lie beside it, and a shell's pattern may take them in.
    for path in [each for each in paths if not each.name.endswith(SPEEDSCOPE_SUFFIX)] or paths:
        for file in _in_folder(path) if path.is_dir() else [path]:
            found.setdefault(_kind(file), []).append(file)
    named = ", ".join(map(str, paths[:3])) + ", ..." * (len(paths) > 3)
    if not found:
        raise InvalidInputError(f"{named}: holds no trace; give {_KINDS}")
    if len(found) > 1:
        kinds = " and ".join(f"{kind} such as {files[0]}" for kind, files in found.items())
        raise InvalidInputError(f"{named}: holds {kinds}; give one kind at a time")
    ((kind, files),) = found.items()
    files = list({file.resolve(): file for file in files}.values())
    profiles: list[native.Profile] = []
    if kind == "tables":
        from trimtab_analysis.files import tables
        from trimtab_analysis.traces import table

        trace = table.lay_out(tables.read(files))
    elif kind == "markers":
        from trimtab_analysis.files import markers

        trace = markers.read(files).trace()
    else:
        from trimtab_analysis.files import timelines

        trace, profiles = timelines.read(files)
    if not trace.seconds.any() and not profiles:
        raise InvalidInputError(
            f"{named}: no whole step is there for every rank; trace a few steps on all ranks at "
            "once, with the switch Step on"
        )
    return trace, profiles


def _kind(file: Path) -> _Format:
    start = head(file)
    if not start:
        raise InvalidInputError(f"{file}: is empty; give {_KINDS}")
    if start.startswith("PAR1"):
        raise InvalidInputError(
            f"{file}: is Parquet; save it as CSV, as with pandas.read_parquet(...).to_csv(...)"
        )
    if start.startswith("PK\x03\x04") or "\0ustar" in start:
        raise InvalidInputError(f"{file}: is a zip or tar archive; unpack it and give the folder")
    if "\0" in start:
        raise InvalidInputError(f"{file}: is not text; give {_KINDS}")
    if start[0] not in "{[":
        return "tables"
    line = start.partition("\n")[0]
    return "markers" if '"Flag"' in line and '"Timestamp"' in line else "timelines"


def _in_folder(folder: Path) -> list[Path]:
    """Passes over what lies beside the traces, such as a table of metrics or a list of labels."""

    def starting(wanted: Callable[[str], object]) -> list[Path]:
        return nearest(
            folder, lambda files: [f for f in files if _may_be_a_trace(f) and wanted(head(f))]
        )

    # If there is no trace, reading the likeliest files tells the user what they lack.
    return starting(_SIGNS.search) or starting(lambda start: start and start[0] != "{")


def _may_be_a_trace(file: Path) -> bool:
    name = file.name.lower().removesuffix(".gz")
    return name.endswith(_SUFFIXES) or name.isdecimal()
