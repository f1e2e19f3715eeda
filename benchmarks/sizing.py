"""Replays the service's sizing rule on a table of recorded tasks, beside simpler rules.

A task is sized when it is submitted, from the tasks of its kind that had ended by then; with
none, it gets its request. A task that outgrows its memory is run again with double until it
fits. Waste is memory held and not used, over time, and "warm" leaves out tasks with no history.
"""

import argparse
import bisect
import csv
import io
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from trimtab.errors import InvalidInputError
from trimtab_brain.advice.sizing import MIB, REMEMBERED_RUNS, Peak, size_memory
from trimtab_cli.output import print_table, say
from trimtab_core.files import encoding_of


@dataclass(frozen=True)
class Task:
    workflow: str
    task: str
    submit_s: float
    end_s: float
    runtime_s: float
    mem_request_mib: float
    mem_peak_mib: float


@dataclass
class Score:
    waste_gib_hours: float = 0.0
    warm_waste_gib_hours: float = 0.0
    oom_tasks: int = 0

    def add(self, task: Task, allocation_mib: float, *, warm: bool) -> None:
        self.oom_tasks += task.mem_peak_mib > allocation_mib
        wasted_mib = 0.0
        while task.mem_peak_mib > allocation_mib:
            wasted_mib += allocation_mib
            allocation_mib *= 2
        waste = (wasted_mib + allocation_mib - task.mem_peak_mib) / 1024 * task.runtime_s / 3600
        self.waste_gib_hours += waste
        self.warm_waste_gib_hours += waste if warm else 0.0


def _highest(history: Sequence[Peak]) -> float:
    return max(peak.size for peak in history) / MIB


def _p90(history: Sequence[Peak]) -> float:
    return sorted(peak.size for peak in history)[math.ceil(0.9 * len(history)) - 1] / MIB


def _ours(history: Sequence[Peak], request: float) -> float:
    """Peaks of 0 are no evidence, and with no advice a task gets its request."""
    is_measured = any(peak.size for peak in history[-REMEMBERED_RUNS:])
    return size_memory(history).amount / MIB if is_measured else request


OURS = "Trimtab"
# Each gives MiB, from a history that is not empty and the task's request.
RULES: dict[str, Callable[[Sequence[Peak], float], float]] = {
    OURS: _ours,
    "the request": lambda _, request: request,
    "max x 1.5, at least 16 GiB": lambda history, _: max(_highest(history) * 1.5, 16384),
    "max x 1.5, at least 250 MiB": lambda history, _: max(_highest(history) * 1.5, 250),
    "max x 1.2, at least 250 MiB": lambda history, _: max(_highest(history) * 1.2, 250),
    "p90 x 1.15, at least 250 MiB": lambda history, _: max(_p90(history) * 1.15, 250),
    "max x 1.5": lambda history, _: max(_highest(history) * 1.5, 1),
    "p90 x 1.15": lambda history, _: max(_p90(history) * 1.15, 1),
}


def read_tasks(file: Path) -> list[Task]:
    content = file.read_bytes()
    rows = csv.DictReader(
        io.StringIO(content.decode(encoding_of(content), "replace"), newline=None)
    )
    columns = [column.name for column in fields(Task)]
    rows.fieldnames = [name.strip() for name in rows.fieldnames or ()]
    if missing := [name for name in columns if name not in rows.fieldnames]:
        raise InvalidInputError(f"{file}: needs comma-separated columns {', '.join(missing)}")
    tasks = []
    for row in rows:
        try:
            task = Task(row["workflow"], row["task"], *(float(row[name]) for name in columns[2:]))
            if not (0 <= task.mem_peak_mib < math.inf and task.mem_request_mib > 0):
                raise ValueError("the request must be positive, and the peak finite")
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"{file}, line {rows.line_num}: {error}") from None
        tasks.append(task)
    return tasks


def with_history(tasks: Iterable[Task]) -> Iterator[tuple[Task, Sequence[Peak]]]:
    kinds: dict[tuple[str, str], list[Task]] = defaultdict(list)
    for task in sorted(tasks, key=lambda task: task.end_s):
        kinds[task.workflow, task.task].append(task)
    for kind in kinds.values():
        peaks = [Peak(t.mem_peak_mib * MIB, t.end_s - t.runtime_s, t.end_s) for t in kind]
        for task in kind:
            yield task, peaks[: bisect.bisect_left(peaks, task.submit_s, key=lambda p: p.end)]


def replay(tasks: Iterable[Task]) -> dict[str, Score]:
    scores = {name: Score() for name in RULES}
    for task, history in with_history(tasks):
        for name, rule in RULES.items():
            request = task.mem_request_mib
            scores[name].add(
                task, rule(history, request) if history else request, warm=bool(history)
            )
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.sizing", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--workflows", help="Replay only these, separated by commas.")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    try:
        tasks = read_tasks(arguments.file)
    except (OSError, InvalidInputError, csv.Error) as error:
        parser.error(str(error))
    if arguments.workflows:
        tasks = [task for task in tasks if task.workflow in arguments.workflows.split(",")]
    if not tasks:
        parser.error(f"{arguments.file} holds no tasks to replay")
    scores = replay(tasks)
    if arguments.json:
        baselines = {name: asdict(score) for name, score in scores.items() if name != OURS}
        print(json.dumps({**asdict(scores[OURS]), "tasks": len(tasks), "baselines": baselines}))
        return
    say(f"{len(tasks):,} tasks; waste in GiB-hours")
    print_table(
        ("RULE", ">WASTE", ">WARM WASTE", ">OOM TASKS"),
        (
            (name, f"{s.waste_gib_hours:.1f}", f"{s.warm_waste_gib_hours:.2f}", str(s.oom_tasks))
            for name, s in scores.items()
        ),
    )


if __name__ == "__main__":
    main()
