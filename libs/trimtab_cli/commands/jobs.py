from typing import TYPE_CHECKING, Annotated

import typer

from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, Row, print_json, print_table, say, state_cell
from trimtab_core.states import RunState
from trimtab_core.units import format_bytes, format_seconds
from trimtab_present.wording import ago, elapsed

if TYPE_CHECKING:
    from trimtab_protos.trimtab.collector.v1 import Progress, Run

app = typer.Typer()
_COLUMNS = ("STATE", "STARTED", ">TOOK", ">STEPS", ">STEP TIME", ">CORES", ">PEAK MEMORY")


@app.command(rich_help_panel="Jobs", epilog="Example: trimtab jobs team/train")
def jobs(
    job: Annotated[
        str | None,
        typer.Argument(help="List this job's runs instead.", autocompletion=completion.job_names),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the jobs, each with its latest run."""
    with connect() as client:
        if job is not None:
            runs = client.runs(job)
            if as_json:
                print_json(runs)
            else:
                print_table(("RUN", *_COLUMNS), ((run.id, *_cells(run)) for run in runs))
            return
        found = client.jobs()
    if as_json:
        print_json(found)
    elif found:
        print_table(("JOB", *_COLUMNS), ((each.name, *_cells(each.run)) for each in found))
    else:
        say("No jobs yet. Track one with `trimtab run --name team/job -- COMMAND`.")


def _cells(run: "Run | None") -> Row:
    if run is None or run.started_at is None:
        return ("-",) * len(_COLUMNS)
    detail = ""
    if run.state == RunState.FAILED and run.exit_code is not None:
        detail += f" ({run.exit_code})"
    if run.failure is not None and run.failure.brief:
        detail += f": {run.failure.brief}"
    if run.attempt > 1:
        detail += f", attempt {run.attempt}"
    return (
        state_cell(run.state, detail),
        ago(run.started_at),
        elapsed(run.started_at, run.ended_at),
        f"{run.progress.steps:,}" if run.progress and run.progress.steps else "-",
        _step_time(run.progress),
        f"{max(role.cpu_mean_cores for role in run.usage):.2f}" if run.usage else "-",
        format_bytes(max(role.memory_peak_bytes for role in run.usage)) if run.usage else "-",
    )


def _step_time(progress: "Progress | None") -> str:
    """A run of one step, or from an older SDK, has only a rate that includes its first step."""
    if progress is None or not progress.steps_per_second:
        return "-"
    return format_seconds(progress.step_seconds or 1 / progress.steps_per_second)
