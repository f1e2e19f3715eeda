"""`trimtab logs`, of a job or of trials."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

import trimtab
from trimtab_cli import completion
from trimtab_cli.commands.get import find_trials
from trimtab_cli.connect import connect
from trimtab_cli.kinds import Kind, parse_kind
from trimtab_cli.notices import visible
from trimtab_cli.output import JsonOption, console, note, print_json, say
from trimtab_core.errors import InvalidInputError, NotFoundError, UnavailableError
from trimtab_core.identity import MAX_RANK
from trimtab_core.states import RunState

if TYPE_CHECKING:
    from trimtab_protos.trimtab.collector.v1 import ErrorOutput
    from trimtab_protos.trimtab.optimizer.v1 import Trial

app = typer.Typer()


@app.command(
    rich_help_panel="Jobs",
    epilog="Example: trimtab logs team/train --rank 1\n\n"
    "Example: trimtab logs team/resnet --trial 3",
)
def logs(
    name: Annotated[
        str,
        typer.Argument(
            help="A job, a trial, or an experiment for all its trials.",
            autocompletion=completion.any_names,
        ),
    ],
    name_after_kind: Annotated[str | None, typer.Argument(hidden=True, metavar="")] = None,
    rank: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=MAX_RANK, help="Only this rank of the job."),
    ] = None,
    trial: Annotated[
        int | None, typer.Option(metavar="N", help="Only the experiment's trial of this number.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the trials have ended.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the end of a job's error output, or what trials printed."""
    kind = None if name_after_kind is None else parse_kind(name)
    name = name_after_kind or name
    is_job, is_of_trials = kind == Kind.JOB or rank is not None, trial is not None or follow
    if is_job and is_of_trials:
        raise InvalidInputError("--trial and --follow: are for trials, and not for a job's ranks")
    with connect() as client:
        if is_job:
            _show_job(client, name, rank, as_json)
            return
        try:
            trials = [each for _, each in find_trials(client, name)]
        except (NotFoundError, UnavailableError):
            if kind is not None or trial is not None or not _is_a_job(client, name):
                raise
            _show_job(client, name, None, as_json)
            return
        _show_trials(client, name, trials, trial, follow, as_json)
        if kind is None and not is_of_trials and not as_json and _is_a_job(client, name):
            note(f"A job has this name too: `trimtab logs job {name}` shows its error output.")


def _is_a_job(client: "trimtab.Client", name: str) -> bool:
    try:
        return bool(client.job(name))
    except (NotFoundError, UnavailableError):
        return False


def _show_job(client: "trimtab.Client", name: str, rank: int | None, as_json: bool) -> None:
    outputs = client.error_output(name, rank=rank)
    if as_json:
        print_json(
            [{"name": _title(o), "rank": o.rank, "host": o.host, "log": o.text} for o in outputs]
        )
        return
    if not outputs:
        note(_why_no_output(client, name, rank))
    # The command's output is worth a section only for what the ranks' own lacks.
    of_ranks = {line for o in outputs if o.rank is not None for line in o.text.splitlines()}
    shown = [o for o in outputs if o.rank is not None or set(o.text.splitlines()) - of_ranks]
    for each in shown:
        if len(shown) > 1:
            say(f"==> {_title(each)} <==", "bold")
        _write_log(each.text.removesuffix("\n").encode() + b"\n")


def _why_no_output(client: "trimtab.Client", name: str, rank: int | None) -> str:
    whose = name if rank is None else f"rank {rank} of {name}"
    if client.job(name).state == RunState.RUNNING:
        return f"The error output of {whose} is kept when the run ends."
    if rank is not None and client.error_output(name):
        return (
            f"No error output of {whose} was kept. Its parent may have printed its traceback: "
            "leave out --rank to see the rest."
        )
    return f"No error output of {whose} was kept: it wrote none, or ran without `trimtab run`."


def _title(output: "ErrorOutput") -> str:
    return (
        f"{'the whole command' if output.rank is None else f'rank {output.rank}'} on {output.host}"
    )


def _show_trials(
    client: "trimtab.Client",
    name: str,
    trials: "list[Trial]",
    number: int | None,
    follow: bool,
    as_json: bool,
) -> None:
    names = [each.name for each in trials if number in (None, each.number)]
    if number is not None and not names:
        raise NotFoundError(f"--trial: {name} has no trial {number}; it has {len(trials)}, from 1")
    if as_json:
        texts = (b"".join(client.trial_log(each, follow=follow)) for each in names)
        decoded = (text.decode(errors="replace") for text in texts)
        print_json([{"name": n, "log": log} for n, log in zip(names, decoded, strict=True)])
        return
    for each in names:
        if len(names) > 1:
            say(f"==> {each} <==", "bold")
        for data in client.trial_log(each, follow=follow):
            _write_log(data)


def _write_log(data: bytes) -> None:
    if console().is_terminal:
        from rich.text import Text

        lines = data.decode(errors="replace").replace("\r\n", "\n").split("\n")
        data = "\n".join(visible(Text.from_ansi(line).plain) for line in lines).encode()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
