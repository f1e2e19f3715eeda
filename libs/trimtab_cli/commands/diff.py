from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, complain, note, print_json
from trimtab_core.errors import InvalidInputError, WrongStateError
from trimtab_core.names import full_name

if TYPE_CHECKING:
    from trimtab_protos.trimtab.collector.v1 import Diff

app = typer.Typer()


@app.command(
    rich_help_panel="Jobs",
    epilog="Example: trimtab diff team/train\n\n"
    "Example: trimtab diff team/train --save baseline.json\n\n"
    "Example: trimtab diff baseline.json team/train --fail-on-slowdown 10%",
)
def diff(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="[OLD.json] JOB",
            help="A job, to compare its last two runs. With a saved file before it, its last run "
            "is compared with that. Two saved files need no service.",
            autocompletion=completion.job_names,
        ),
    ],
    runs: Annotated[
        str | None,
        typer.Option(
            metavar="OLD,NEW",
            help="Other runs, by the starts of their ids. With a file or --save, give one.",
        ),
    ] = None,
    fail_on_slowdown: Annotated[
        str | None,
        typer.Option(
            metavar="10%",
            help="Exit with 1 if the slowdown, less what all functions share, is over this.",
        ),
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Compare nothing, and save the last run's summary."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say what changed between two runs: speed, functions, memory, commit and packages."""
    from trimtab_cli.show.diffs import print_diff
    from trimtab_search.statistics import parse_threshold

    if len(names) > 2:
        raise InvalidInputError("JOB: name one job, a saved file and a job, or two saved files")
    if save is not None:
        if len(names) > 1 or fail_on_slowdown is not None:
            raise InvalidInputError("--save: takes one job, and compares nothing")
        _save(full_name(names[0], "JOB"), _run_ids(runs, 1)[0], save, as_json=as_json)
        return
    threshold = None
    if fail_on_slowdown is not None:
        threshold = parse_threshold(fail_on_slowdown, "--fail-on-slowdown")
    found = _compare(names, runs, threshold)
    (print_json if as_json else print_diff)(found)
    if found.gate is not None and as_json:
        (note if found.gate.passed else complain)(found.gate.reason)
    if found.gate is not None and not found.gate.passed:
        raise typer.Exit(1)


def _compare(names: list[str], runs: str | None, threshold: float | None) -> "Diff":
    last = names[-1]
    if len(names) == 1:
        if _is_a_file(last) and Path(last).is_file():
            raise InvalidInputError(f"JOB: {last} is a file; name a job or another file after it")
        job, (old_run, new_run) = full_name(last, "JOB"), _run_ids(runs, 2)
        with connect() as client:
            return client.diff(job, old=old_run, new=new_run, fail_on_slowdown=threshold)
    from trimtab_analysis.diff import diff_runs, read_summary

    if not _is_a_file(first := names[0]) and first != "-" and not Path(first).exists():
        raise InvalidInputError(
            f"OLD.json: there is no file {first}; to compare with another job, save its run with "
            "`trimtab diff JOB --save FILE`, and for two runs of one job, give --runs OLD,NEW"
        )
    old = read_summary(Path(first))
    if _is_a_file(last):
        if runs is not None:
            raise InvalidInputError("--runs: chooses among a job's runs, and a file holds one")
        return diff_runs(old, read_summary(Path(last)), threshold)
    job, (new_run,) = full_name(last, "JOB"), _run_ids(runs, 1)
    with connect() as client:
        return client.diff(job, old=old, new=new_run, fail_on_slowdown=threshold)


def _save(job: str, run: str, file: Path, *, as_json: bool) -> None:
    from trimtab_analysis.diff import write_summary

    if str(file) == "-" or file.is_dir() or not file.parent.is_dir():
        raise InvalidInputError(f"--save: {file} must be a file in a folder that exists")
    with connect() as client:
        summary = client.run_summary(job, run)
    assert summary.totals is not None
    if not summary.blocks:
        raise WrongStateError(
            f"--save: run {summary.totals.run_id} made too few steps to compare with, so {file} is "
            "left as it was; save a run with a few seconds of steps"
        )
    write_summary(summary, file)
    if as_json:
        print_json(summary.totals)
    note(f"saved run {summary.totals.run_id} ({summary.totals.state}) to {file}")


def _is_a_file(name: str) -> bool:
    """A job is often named for its script, so a file of the same name does not make it one."""
    return name.lower().endswith(".json") or name.startswith(("/", "./", "../"))


def _run_ids(runs: str | None, count: int) -> list[str]:
    """Empty ids stand for the defaults."""
    if runs is None:
        return [""] * count
    ids = [each.strip() for each in runs.split(",")]
    if len(ids) != count or not all(ids):
        wanted = "two runs' ids, as OLD,NEW" if count == 2 else "one run's id here"
        raise InvalidInputError(f"--runs: give {wanted}; `trimtab jobs JOB` lists them")
    return ids
