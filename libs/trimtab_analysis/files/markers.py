"""Marker files, at RUN/RANK/UNIX_SECONDS, as the SDK and MindCluster's workers write them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trimtab_analysis.files.recording import Recording, Span
from trimtab_analysis.opening import MALFORMED, Limits, fault_in, measure, open_text
from trimtab_analysis.traces.batches import sdk_label
from trimtab_analysis.traces.spans import STEP, Label
from trimtab_core.errors import InvalidInputError

_STARTS, _ENDS = (2, 16), (4, 32)
_LONGEST_LINE = 2**16
# Of each rank, the newest files are read, up to about this much.
_ENOUGH_BYTES = 20 * 2**20
_LIMITS = Limits(bytes=2**28, lines=2_000_000, values=20_000_000, cure="keep its end")


def read(files: Sequence[Path]) -> Recording:
    folders: dict[Path, list[Path]] = {}
    for file in sorted(files, key=lambda file: file.name, reverse=True):
        folders.setdefault(file.absolute().parent, []).append(file)
    runs = {folder.parent for folder in folders}
    if len(runs) > 1:
        newest = next(iter(folders)).parent
        raise InvalidInputError(
            f"{newest.parent}: holds {len(runs)} runs; give one, such as the newest, {newest}"
        )
    recording = Recording()
    for folder, own in folders.items():
        if not folder.name.isdecimal() and len(folders) > 1:
            raise InvalidInputError(f"{folder}: a folder of markers must be named for its rank")
        rank = int(folder.name) if folder.name.isdecimal() else 0
        try:
            _add_rank(recording, rank, _newest(own))
        except MALFORMED as error:
            if isinstance(error, InvalidInputError):
                raise
            raise InvalidInputError(f"{folder}: a marker is malformed: {error!r:.200}") from None
        if (stage := _stage(folder / "parallel_group.json")) is not None:
            recording.stages[rank] = stage
    return recording


def _newest(files: list[Path]) -> list[Path]:
    chosen, total = [], 0
    for file in files:
        chosen.append(file)
        if (total := total + measure(file, _LIMITS)) >= _ENOUGH_BYTES:
            break
    return chosen[::-1]


def _records(file: Path) -> Iterator[Any]:
    with open_text(file) as text:
        for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
            try:
                record = json.loads(line)
            except ValueError:
                # The last line may still be being written.
                if line.strip() and (line.endswith("\n") or len(line) == _LONGEST_LINE):
                    raise InvalidInputError(f"{file}, line {number}: is not JSON") from None
                continue
            fault = fault_in(record, numbers=["Flag", "Id", "Timestamp"])
            if not fault and record["Flag"] in _STARTS:
                fault = fault_in(record, texts=["Name"])
            if fault:
                raise InvalidInputError(f"{file}, line {number}: {fault}")
            yield record


def _add_rank(recording: Recording, rank: int, files: list[Path]) -> None:
    begun: dict[tuple[int, int], Any] = {}
    ended: dict[tuple[int, int], int] = {}
    for file in files:
        for record in _records(file):
            key = record["Id"], record.get("SourceKind", 0)
            if record["Flag"] in _STARTS:
                begun[key] = record
            elif record["Flag"] in _ENDS:
                ended[key] = int(record["Timestamp"])
    # A span that is recorded on the host and on the device took the device's time.
    whole = [key for key in begun if key in ended and (key[1] or (key[0], 1) not in ended)]
    has_device = any(source for _, source in whole)
    origin = int(begun[whole[0]]["Timestamp"]) if whole else 0
    steps, spans = [], []
    for key in whole:
        record = begun[key]
        start, end = (int(record["Timestamp"]) - origin) / 1e9, (ended[key] - origin) / 1e9
        thread = (
            0 if has_device else record.get("MsptiObjectId", {}).get("Pt", {}).get("ThreadId", 0)
        )
        name, _, number = record["Name"].partition(" ")
        if record.get("Domain") == "communication":
            call = json.loads(record["Name"])
            label = sdk_label(str(call["opName"]), True, str(call.get("groupName", "")))
            spans.append(Span(label, start, end))
        elif name == STEP:
            steps.append((int(number), Span(Label(STEP), start, end, thread)))
        else:
            spans.append(Span(Label(name), start, end, thread))

    steps.sort(key=lambda step: step[1].start)
    # After a restart, step numbers go back. The last attempt is the one that counts.
    first = max((n for n in range(1, len(steps)) if steps[n][0] <= steps[n - 1][0]), default=0)
    if first:
        spans = [span for span in spans if span.start >= steps[first][1].start]
    recording.add_by_time(rank, steps[first:], spans)


def _stage(file: Path) -> int | None:
    if file.is_file():
        with open_text(file) as text, suppress(*MALFORMED):
            for group in json.loads(text.read(2**24)).values():
                if group["group_name"] == "pp" and 0 <= int(group["group_rank"]) < 2**31:
                    return int(group["group_rank"])
    return None
