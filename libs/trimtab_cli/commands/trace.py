import re
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.output import (
    JsonOption,
    check_output_file,
    complain,
    note,
    print_json,
    print_table,
    say,
    state_cell,
)
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import escape, full_name
from trimtab_core.switches import MAX_CAPTURE_STEPS, MAX_CHOSEN_RANKS, SWITCHES, switch_names
from trimtab_core.units import format_ranks, parse_seconds
from trimtab_present.wording import ago, counted

if TYPE_CHECKING:
    from trimtab_protos.trimtab.switch.v1 import SwitchStatus

app = typer.Typer()
trace = typer.Typer(no_args_is_help=True)
app.add_typer(
    trace,
    name="trace",
    rich_help_panel="Jobs",
    help="Trace a running job, and fetch the result.",
)

_MAX_STEPS = 10**9

Job = Annotated[
    str,
    typer.Argument(
        help="NAMESPACE/NAME, or a name in `default`.", autocompletion=completion.job_names
    ),
]
Switches = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SWITCH...",
        help=f"Of {', '.join(SWITCHES)}. Default: all five.",
        autocompletion=completion.one_of(*SWITCHES),
    ),
]
Ranks = Annotated[str, typer.Option(metavar="LIST", help="Only these ranks, such as 0,4-7.")]


@trace.command(epilog="Example: trimtab trace on team/train FP DataLoader --steps 20")
def on(
    job: Job,
    switches: Switches = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="Turn off after this, such as 5m.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=_MAX_STEPS, help="Turn off after this many steps."),
    ] = None,
    ranks: Ranks = "",
    as_json: JsonOption = False,
) -> None:
    """Turn switches on, and leave the others as they are."""
    names, chosen = _switch_names(switches), parse_ranks(ranks)
    seconds = None if duration is None else parse_seconds(duration, "--for")
    with connect() as client:
        _show(client.trace_on(job, *names, ranks=chosen, seconds=seconds, steps=steps), as_json)


@trace.command(epilog="Example: trimtab trace off team/train")
def off(job: Job, switches: Switches = None, as_json: JsonOption = False) -> None:
    """Turn switches off."""
    names = _switch_names(switches)
    with connect() as client:
        _show(client.trace_off(job, *names), as_json)


@trace.command(epilog="Example: trimtab trace show team/train")
def show(job: Job, as_json: JsonOption = False) -> None:
    """Show the switches, which ranks follow them, and who changed them."""
    from trimtab_present.switches import describe_change

    with connect() as client:
        status, history = client.trace_status(job), client.trace_history(job)
        run = client.job(job).run if as_json else None
    if as_json:
        spans = run.progress.spans if run and run.progress else 0
        print_json({**_plain(status), "spans": spans, "history": history})
        return
    _show(status, as_json=False)
    if history:
        say()
        rows = (
            (ago(state.changed_at), state.changed_by, describe_change(state))
            for state in history[:10]
        )
        print_table(("CHANGED", "BY", "WHAT"), rows)


@trace.command(epilog="Example: trimtab trace export team/train -o timeline.json")
def export(
    job: Job,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="A .json or .json.gz file.")
    ],
    run: Annotated[str | None, typer.Option(metavar="ID", help="Default: the latest run.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write all ranks' spans as one timeline for Perfetto, and their stacks for speedscope."""
    check_output_file(output)
    with connect() as client:
        result = client.export_trace(job, output, run_id=run)
    if as_json:
        print_json(result)
    else:
        spans = counted(result.spans, "span")
        say(f"Wrote {spans} of {format_ranks(result.ranks)} to {result.file}.")
        say("Open it in https://ui.perfetto.dev")
        if result.profile_file:
            say(f"The sampled stacks are in {result.profile_file}, for https://www.speedscope.app")


@trace.command(epilog="Example: trimtab trace capture team/train --steps 3 --ranks 0,1")
def capture(
    job: Job,
    steps: Annotated[
        int, typer.Option(metavar="N", min=1, max=MAX_CAPTURE_STEPS, help="How many steps.")
    ] = 3,
    ranks: Ranks = "",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FOLDER", help="The folder. Default: a new one here."
        ),
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="How long to wait.")] = "10m",
    as_json: JsonOption = False,
) -> None:
    """Run torch.profiler over the same steps on each rank, and fetch the traces."""
    chosen, seconds = parse_ranks(ranks), parse_seconds(timeout, "--timeout")
    stem = escape(full_name(job).partition("/")[2])[:100]
    folder = output or Path(f"{stem}-{datetime.now().astimezone():%Y%m%d-%H%M%S}")
    if folder.exists() and not folder.is_dir():
        raise InvalidInputError(f"--output: {folder} must be a folder")
    with connect() as client:
        note(f"asking the ranks to profile {counted(steps, 'step')}")
        result = client.capture(job, folder, steps=steps, ranks=chosen, timeout=seconds)
    if as_json:
        print_json(result)
    elif result.files:
        say(f"Steps {result.first_step} to {result.first_step + steps - 1}:")
        for _, file in sorted(result.files.items()):
            say(f"  {file}")
    for rank, error in sorted(result.errors.items()):
        complain(f"rank {rank}: {error}")
    if result.errors:
        raise typer.Exit(1)


def parse_ranks(text: str) -> list[int]:
    ranks: list[int] = []
    for part in filter(None, text.replace(" ", "").split(",")):
        match = re.fullmatch(r"([0-9]{1,7})(?:(?:-|\.\.)([0-9]{1,7}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or len(ranks) + len(span) > MAX_CHOSEN_RANKS:
            raise InvalidInputError(
                f"--ranks: {text!r} must be like 0,4-7, with at most {MAX_CHOSEN_RANKS} ranks"
            )
        ranks += span
    return ranks


def _switch_names(arguments: list[str] | None) -> list[str]:
    return switch_names(word for argument in arguments or () for word in argument.split(","))


def _plain(status: "SwitchStatus") -> dict[str, Any]:
    assert status.state is not None
    values = {switch.name: "on" if switch.on else "off" for switch in status.state.switches}
    return {
        "job": status.state.job,
        "switches": values,
        "delivery": status.delivery,
        "applied_ranks": status.applied_ranks,
        "unanswered_ranks": status.unanswered_ranks,
        "connected_ranks": status.connected_ranks,
        "state": status.state,
    }


def _show(status: "SwitchStatus", as_json: bool) -> None:
    if as_json:
        print_json(_plain(status))
        return
    from trimtab_present.switches import describe_delivery, describe_limits

    assert status.state is not None
    print_table(
        ("SWITCH", "STATE", ""),
        (
            (s.name, state_cell("on" if s.on else "off"), describe_limits(s))
            for s in status.state.switches
        ),
    )
    say()
    say(describe_delivery(status), "" if status.delivery == "applied" else "yellow")
