"""`trimtab diagnose`."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, console, print_json, print_table, say, state_cell
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import full_name
from trimtab_core.units import format_ranks, format_seconds
from trimtab_present.wording import ago, counted

if TYPE_CHECKING:
    from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding, TimeSplit

app = typer.Typer()
_RANKS_SHOWN = 16
_WIDEST_TEXT = 100
_PARTS = {
    "compute": "COMPUTE",
    "communication": "TRANSFER",
    "waiting": "WAITING",
    "data_loader": "LOADER",
    "checkpoint": "CHECKPOINT",
    "host_contention": "HOST",
}


@app.command(
    rich_help_panel="Jobs",
    epilog="Example: trimtab diagnose team/train\n\nExample: trimtab diagnose --file traces/",
)
def diagnose(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="JOB",
            help="NAMESPACE/NAME, or a name in `default`.",
            autocompletion=completion.job_names,
        ),
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--file",
            "-f",
            metavar="TRACE...",
            help="Files or a folder instead: a `trace export`, torch.profiler traces, markers or "
            "a CSV table. Needs no service.",
        ),
    ] = None,
    history: Annotated[
        bool, typer.Option("--history", help="List the last 100 inquiries into the job.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Say why a job is slow, on which ranks, and what to do about it."""
    names = names or []
    if files:
        if history:
            raise InvalidInputError("--history: is of a JOB, and a file has none")
        # A shell expands `--file rank-*.json` to one value and then arguments.
        (print_json if as_json else _show)(_from_files([*files, *map(Path, names)]))
        return
    if len(names) != 1:
        raise InvalidInputError("JOB: name one job, or give a trace with --file")
    if names[0].endswith((".json", ".csv", ".gz", "/")) and Path(names[0]).exists():
        raise InvalidInputError(f"JOB: {names[0]} is a file or folder; put --file before it")
    job = full_name(names[0], "JOB")
    with connect() as client:
        if not history:
            (print_json if as_json else _show)(client.diagnose(job))
            return
        client.job(job)  # An unknown job is an error, and not an empty history.
        (print_json if as_json else _show_history)(client.diagnoses(job))


def _from_files(paths: list[Path]) -> "Diagnosis":
    from trimtab_analysis import diagnose_files

    return diagnose_files(paths)


def _show(diagnosis: "Diagnosis") -> None:
    from trimtab_present import verdicts

    say(_headline(diagnosis), "bold")
    for finding in diagnosis.findings:
        say()
        _show_finding(finding)
    if about_the_run := [*diagnosis.notes, *verdicts.whole_run(diagnosis)]:
        say()
        for sentence in about_the_run:
            _say_wrapped(sentence, "")
    # A few traced steps are no guide to a finding that took the whole run to show.
    if diagnosis.splits and (diagnosis.time is None or len(diagnosis.splits) > 1):
        say()
        say("In the traced steps:", "dim")
        blamed = {rank for finding in diagnosis.findings for rank in finding.ranks}
        _show_splits(diagnosis.splits, blamed)


def _headline(diagnosis: "Diagnosis") -> str:
    ranks = f" of {counted(len(diagnosis.splits), 'rank')}" if diagnosis.splits else ""
    subject = diagnosis.job or f"The trace{ranks}"
    pace = ""
    if diagnosis.step_seconds:
        pace = f": {format_seconds(diagnosis.step_seconds)} a step"
        if diagnosis.usual_step_seconds and diagnosis.state != "healthy":
            pace += f", against a usual {format_seconds(diagnosis.usual_step_seconds)}"
    if diagnosis.state == "tracing":
        return f"{subject} is being traced{pace}. Ask again in a few steps."
    if not diagnosis.findings:
        has_evidence = diagnosis.splits or diagnosis.time
        untraced = "" if has_evidence else " Nothing is traced, so this goes by step times."
        if diagnosis.state == "unknown" and diagnosis.time:
            return f"{subject} cannot be judged."
        if not diagnosis.step_seconds and not diagnosis.splits:
            return (
                f"{subject} has reported no steps to judge. `trimtab run` finds those of PyTorch "
                "and JAX in Python 3.10 or later, if the command keeps PYTHONPATH. In any other "
                "loop, put `with trimtab.init().step():` around each step."
            )
        return f"{subject} shows no fault{pace}.{untraced}"
    if diagnosis.findings[0].cause == "hang" and diagnosis.state == "slow":
        return f"{subject} has stopped making steps."
    if not diagnosis.job:
        return f"{subject} is slow in {_steps(diagnosis)}{pace}."
    if diagnosis.state == "slow":
        since = f"since step {diagnosis.first_step:,}" if diagnosis.first_step else "from the start"
        return f"{subject} has been slow {since}{pace}."
    outcome = "It has recovered." if diagnosis.state == "recovered" else "The run has ended."
    return f"{subject} was slow in {_steps(diagnosis)}{pace}. {outcome}"


def _steps(diagnosis: "Diagnosis") -> str:
    if diagnosis.last_step is None:
        return f"steps from {diagnosis.first_step:,}" if diagnosis.first_step else "the first steps"
    return f"steps {max(1, diagnosis.first_step):,} to {diagnosis.last_step:,}"


def _title(finding: "Finding") -> str:
    where = format_ranks(finding.ranks) if finding.ranks else ""
    if finding.stage is not None:
        where = f"stage {finding.stage}"
    cost = "" if finding.cause == "hang" else f"{finding.slowdown:.2f}x slower"
    return ", ".join(filter(None, (finding.cause, where, cost)))


def _show_finding(finding: "Finding") -> None:
    say(_title(finding), "bold yellow")
    _say_wrapped(finding.summary, "  ")
    for sentence in finding.evidence:
        _say_wrapped(sentence, "  - ")
    for place in finding.where:
        say(f"      {place.file}:{place.line} in {place.function}", "dim")
    for frame in finding.stack:
        say(textwrap.indent(frame.rstrip(), "      "), "dim")
    _say_wrapped(finding.advice, "  To do: ")


def _say_wrapped(text: str, lead: str) -> None:
    if not console().is_terminal:
        say(lead + text)
        return
    width = max(40, min(console().width, _WIDEST_TEXT))
    say(textwrap.fill(text, width, initial_indent=lead, subsequent_indent=" " * len(lead)))


def _show_splits(splits: "Sequence[TimeSplit]", blamed: set[int]) -> None:
    """Of many ranks, those at fault and those that the others wait for."""
    shown = sorted(splits, key=lambda split: (split.rank not in blamed, split.waiting))
    shown = sorted(shown[:_RANKS_SHOWN], key=lambda split: split.rank)
    parts = [part for part in _PARTS if any(getattr(split, part) for split in shown)]
    print_table(
        (">RANK", *(f">{_PARTS[part]}" for part in parts), ""),
        (
            (
                str(split.rank),
                *(format_seconds(round(getattr(split, part), 5)) for part in parts),
                "<-" if split.rank in blamed and len(blamed) < len(splits) else "",
            )
            for split in shown
        ),
    )
    if len(splits) > len(shown):
        say(f"and {counted(len(splits) - len(shown), 'more rank')}; --json has them all", "dim")


def _show_history(diagnoses: "list[Diagnosis]") -> None:
    if not diagnoses:
        say("No inquiry yet. Trimtab opens one when a run starts to make steps, or slows down.")
        return
    print_table(
        ("NOTICED", "TRIGGER", "STATE", "WHEN", ">STEP TIME", "FINDINGS"),
        (
            (
                *(ago(each.noticed_at), each.trigger, state_cell(each.state), _steps(each)),
                format_seconds(each.step_seconds) if each.step_seconds else "-",
                "; ".join(map(_title, each.findings)) or "-",
            )
            for each in diagnoses
        ),
    )
