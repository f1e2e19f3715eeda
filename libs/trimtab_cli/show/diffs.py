"""A diff of two runs, in the terminal."""

from collections.abc import Callable

from trimtab_cli.output import print_table, say
from trimtab_core.units import format_bytes, format_seconds
from trimtab_present import diffs
from trimtab_present.wording import ago, figure
from trimtab_protos.trimtab.collector.v1 import Diff, RunTotals

_DIFFERENCES_SHOWN = 30
# Each gives nothing where the figure is not known.
_ROWS: dict[str, Callable[[RunTotals], object]] = {
    "Run": lambda run: run.run_id,
    "Started": lambda run: run.started_at and ago(run.started_at),
    "Took": lambda run: run.seconds and format_seconds(run.seconds),
    "Steps timed": lambda run: run.step_seconds and f"{run.steps:,}",
    "Step time": lambda run: run.step_seconds and format_seconds(run.step_seconds),
    "Work a second": lambda run: (
        run.work_per_step and run.step_seconds and figure(run.work_per_step / run.step_seconds)
    ),
    "Goodput": lambda run: run.goodput is not None and f"{run.goodput:.0%}",
    "Peak memory": lambda run: run.memory_peak_bytes and format_bytes(run.memory_peak_bytes),
    "Peak GPU memory": lambda run: (
        run.gpu_memory_peak_bytes and format_bytes(run.gpu_memory_peak_bytes)
    ),
}


def print_diff(diff: Diff) -> None:
    say(diffs.headline(diff), "bold")
    for sentence in diffs.shared(diff):
        say(sentence)
    if diff.changes:
        say()
        _print_changes(diff)
        if diffs.shared(diff):
            say("The first column leaves out the shared change. OLD and NEW include it.", "dim")
    elif diff.slowdown is not None:
        say("No function was seen to gain or lose time by itself.")
    say()
    runs = diff.old or RunTotals(), diff.new or RunTotals()
    rows = ((title, [cell(run) for run in runs]) for title, cell in _ROWS.items())
    print_table(
        ("", "OLD", "NEW"),
        ((title, *(str(each or "-") for each in cells)) for title, cells in rows if any(cells)),
    )
    if diff.differences:
        say()
        say("What differs:", "bold")
        for each in diff.differences[:_DIFFERENCES_SHOWN]:
            say(f"  {diffs.difference(each)}")
        if more := diff.differences[_DIFFERENCES_SHOWN:]:
            say(f"  and {len(more):,} more; --json has them all", "dim")
    if diff.notes:
        say()
        for sentence in diff.notes:
            say(sentence)
    if diff.gate is not None:
        say()
        say(diff.gate.reason, "bold green" if diff.gate.passed else "bold red")


def _print_changes(diff: Diff) -> None:
    print_table(
        (">A STEP", "FUNCTION", "CALLING", ">OLD", ">NEW"),
        (
            (
                diffs.gain(each),
                diffs.place(each),
                each.library_call or "-",
                *(
                    format_seconds(seconds) if seconds else "not seen"
                    for seconds in (each.old_seconds_per_step, each.new_seconds_per_step)
                ),
            )
            for each in diff.changes
        ),
    )
