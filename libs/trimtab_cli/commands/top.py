import time
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from trimtab_cli import output
from trimtab_cli.connect import connect
from trimtab_cli.notices import visible
from trimtab_cli.output import JsonOption, Row, Styled, print_json, print_table, say
from trimtab_core.errors import UnavailableError
from trimtab_core.states import RunState
from trimtab_core.units import format_bytes, format_seconds
from trimtab_present.wording import elapsed

if TYPE_CHECKING:
    import trimtab
    from trimtab_protos.trimtab.collector.v1 import JobUse, NodeUse, Use

app = typer.Typer()
stdout = output.console()
_Table = tuple[list[str], list[Row]]

_REFRESH_SECONDS = 2.0
_NOTHING = "Nothing is running. Track a job with `trimtab run --name team/job -- COMMAND`."
_JOB_COLUMNS = (
    *("JOB", "STATE", ">AGE", ">CORES", ">MEMORY"),
    *(">GPUS BUSY", ">GPU MEMORY", ">STEP", ">STEPS/S"),
)
_NODE_COLUMNS = ("NODE", ">JOBS", ">CORES", ">MEMORY", ">GPUS BUSY", ">GPU MEMORY")


@app.command(rich_help_panel="Jobs", epilog="Example: trimtab top --once")
def top(
    once: Annotated[bool, typer.Option("--once", help="Print once, even in a terminal.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what running jobs and trials use now, and which are idle.

    A figure after a slash is what the job asked for or holds, or what the node has.
    """
    with connect() as client:
        use = client.use()
        if as_json:
            print_json(use)
        elif stdout.is_terminal and not once:
            _follow(client, use)
        else:
            if not use.jobs:
                say(_NOTHING)
            for index, (headers, rows) in enumerate(_tables(use)):
                if index:
                    say()
                print_table(headers, rows)


def _follow(client: "trimtab.Client", use: "Use") -> None:
    hint = Text("Ctrl-C to leave", "dim")
    try:
        with Live(_screen(use, hint), console=stdout, auto_refresh=False) as live:
            while True:
                time.sleep(_REFRESH_SECONDS)
                try:
                    use, status = client.use(), hint
                except UnavailableError as error:
                    status = Text(visible(f"Out of date: {error}"), "red")
                live.update(_screen(use, status), refresh=True)
    except KeyboardInterrupt:
        return


def _screen(use: "Use", status: Text) -> Group:
    """Cuts the tables to the terminal's height. If both are long, the nodes get a third of it."""
    shown: list[RenderableType] = [status] if use.jobs else [status, Text(_NOTHING)]
    # Each table also takes a blank line, its header, and a line to say what was left out.
    room = max(2, stdout.height - len(shown) - 7)
    for_nodes = min(len(use.nodes), max(1, room // 3, room - len(use.jobs)))
    for headers, rows in _tables(use):
        limit = for_nodes if headers[0] == _NODE_COLUMNS[0] else room - for_nodes
        shown += [Text(), output.make_table(headers, rows[:limit])]
        if len(rows) > limit:
            shown.append(Text(f"{len(rows) - limit} more; --once shows all", "dim"))
    return Group(*shown)


def _precedence(job: "JobUse") -> tuple[bool, bool, float, float]:
    return job.silent, job.idle, job.gpus_busy or 0, round(job.cpu_cores or 0, 1)


def _tables(use: "Use") -> list[_Table]:
    """What needs a look comes first, then the busiest. Columns that nothing fills are left out."""
    jobs = sorted(use.jobs, key=_precedence, reverse=True)
    tables: list[_Table] = []
    for headers, rows in (
        (_JOB_COLUMNS, [_job_cells(job) for job in jobs]),
        (_NODE_COLUMNS, [_node_cells(node) for node in use.nodes]),
    ):
        if kept := [i for i in range(len(headers)) if any(row[i] != "-" for row in rows)]:
            tables.append(([headers[i] for i in kept], [[row[i] for i in kept] for row in rows]))
    return tables


def _job_cells(job: "JobUse") -> Row:
    asked, state = job.requested, output.state_cell(RunState.RUNNING)
    if job.silent:
        state = Styled("silent", "red")
    elif job.idle:
        state = Styled(f"idle {format_seconds(round(job.idle_seconds))}", "yellow")
    return [
        job.name,
        state,
        elapsed(job.started_at),
        _number(job.cpu_cores, asked.cpu_cores if asked else 0),
        _size(job.memory_bytes, asked.memory_bytes if asked else 0),
        _number(job.gpus_busy, job.gpus or (asked.gpus if asked else 0)),
        _size(job.gpu_memory_bytes),
        "-" if job.step_seconds is None else format_seconds(job.step_seconds),
        "-" if job.steps_per_second is None else f"{job.steps_per_second:,.2f}",
    ]


def _node_cells(node: "NodeUse") -> Row:
    has = node.capacity
    gpus = max(has.gpus if has else 0, round(node.gpus))
    return [
        node.name,
        str(len(node.jobs)),
        _number(node.cpu_cores, has.cpu_cores if has else 0),
        _size(node.memory_bytes, has.memory_bytes if has else 0),
        _number(node.gpus_busy if gpus else None, gpus),
        _size(node.gpu_memory_bytes if node.gpus else None),
    ]


def _number(used: float | None, whole: float) -> str:
    return ("-" if used is None else f"{used:.2f}") + (f" / {round(whole, 2):g}" if whole else "")


def _size(used: int | None, whole: int = 0) -> str:
    of = f" / {format_bytes(whole)}" if whole else ""
    return ("-" if used is None else format_bytes(used)) + of
