import dataclasses
import itertools
import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from trimtab_cli import completion
from trimtab_cli.connect import ask_within, ensure_services
from trimtab_cli.launch.spec import Launch, OnHang
from trimtab_cli.notices import tell
from trimtab_core import slurm
from trimtab_core.errors import NotFoundError, TrimtabError
from trimtab_core.names import check_identifier, full_name, split_labels
from trimtab_core.trials import MEASURED_VARIABLE
from trimtab_core.units import format_bytes, parse_bytes, parse_cores

app = typer.Typer()
# The longest that a command waits for services that are starting.
_SERVICES_SECONDS = 20
_ADVICE_SECONDS = 10.0


@app.command(
    rich_help_panel="Jobs",
    context_settings={"allow_interspersed_args": False},
    epilog="Example: trimtab run -- python train.py\n\n"
    "Example: trimtab run --name team/train --memory 8Gi -- python train.py",
)
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
    name: Annotated[
        str | None,
        typer.Option(
            envvar="TRIMTAB_JOB",
            help="NAMESPACE/NAME. Runs of one name share a history. Default: the script's.",
            autocompletion=completion.job_names,
        ),
    ] = None,
    cpu: Annotated[
        str | None, typer.Option(metavar="N", help="The cores requested. Recorded, not enforced.")
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The memory requested, such as 4Gi. Past it, it is killed."
        ),
    ] = None,
    sized: Annotated[
        bool,
        typer.Option("--sized", help="Request what `trimtab advise` says, without a limit."),
    ] = False,
    tuned: Annotated[
        bool,
        typer.Option("--tuned", help="Apply the settings that `trimtab speedup` has proved."),
    ] = False,
    role: Annotated[
        str, typer.Option(help="This launcher's part in the run, such as worker or ps.")
    ] = "",
    labels: Annotated[
        str,
        typer.Option(
            envvar="TRIMTAB_LABELS",
            metavar="A,B",
            help="Labels, such as a team, by which Prometheus can add up use.",
        ),
    ] = "",
    probe: Annotated[
        bool,
        typer.Option(
            "--probe/--no-probe",
            "--torch",
            envvar="TRIMTAB_PROBE",
            help="Watch the steps and stacks of every Python that the command starts.",
        ),
    ] = True,
    verdict: Annotated[
        bool,
        typer.Option(
            envvar="TRIMTAB_VERDICT", help="Say on standard error what holds the job back."
        ),
    ] = True,
    on_hang: Annotated[
        OnHang,
        typer.Option(
            envvar="TRIMTAB_ON_HANG",
            help="With kill, end a job that hangs beyond doubt, so that it can be restarted.",
        ),
    ] = OnHang.REPORT,
    auto_trace: Annotated[
        bool, typer.Option(help="Let Trimtab trace a few steps at the start and when it is slow.")
    ] = True,
) -> None:
    """Run any program, and say what holds it back. Output, signals and status pass through."""
    from trimtab_cli.launch.checkout import find_commit
    from trimtab_cli.launch.launcher import launch

    if MEASURED_VARIABLE in os.environ:
        # This is part of a trial's command. The trial watches it, and it must enter no history.
        os.execvp(command[0], command)
    memory_bytes = parse_bytes(memory, "--memory") if memory else 0
    spec = Launch(
        job=full_name(default_name(command) if name is None else name, "--name"),
        command=command,
        role=check_identifier(role, "--role") if role else "",
        labels=split_labels(labels, "--labels"),
        cpu_cores=parse_cores(cpu, "--cpu") if cpu else 0,
        memory_bytes=memory_bytes,
        memory_limit_bytes=memory_bytes,
        probe=probe,
        auto_trace=auto_trace,
        verdict=verdict,
        on_hang=on_hang,
        commit=find_commit(command),
    )
    try:
        ensure_services(_SERVICES_SECONDS)
    except (TrimtabError, OSError) as error:
        tell(str(error))
    if tuned:
        from trimtab_cli.speedup.tuned import with_proved_settings

        spec = with_proved_settings(spec)
    if Path(command[0]).name == "srun":
        tell("this sees only srun itself; to watch its tasks, run `srun trimtab run -- COMMAND`")
    if sized and slurm.is_on_a_node(os.environ):
        tell("--sized: Slurm has set the size already; `trimtab advise --sbatch` gives its flags")
        sized = False
    ending = launch(_sized(spec) if sized else spec)
    if ending.interrupted:
        # A shell stops a loop only if its command really died of the interrupt.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        os.kill(os.getpid(), signal.SIGINT)
    # Python's own exit would wait for threads, and give status 120 if standard error is full.
    os._exit(ending.exit_code)


def _sized(spec: Launch) -> Launch:
    """Fill in the request from the advice. It is no limit, since earlier runs may be smaller."""
    try:
        reply = ask_within(_ADVICE_SECONDS, lambda c: c.advise(spec.job, command=spec.command))
        roles = reply.roles
    except NotFoundError:
        roles = []
    except (TrimtabError, TimeoutError) as error:
        tell(f"--sized: {str(error) or 'brain-service is slow to answer'}. Running without advice.")
        return spec
    advice = next((each for each in roles if each.role == spec.role), None)
    if advice is None:
        whose = f"the role {spec.role} of {spec.job}" if spec.role else spec.job
        tell(f"--sized: {whose} has no history yet. This run is measured for the next.")
        return spec
    if advice.memory_leak_bytes_per_hour:
        tell(f"--sized: {spec.job} leaked memory, and no size is safe until the leak is mended.")
        return spec
    if advice.memory_bytes is None:
        tell(
            f"--sized: no run of {spec.job} shows what it needs. This one is measured for the next."
        )
        return spec
    cores = spec.cpu_cores or advice.cpu_cores or 0
    memory = spec.memory_bytes or advice.memory_bytes
    tell(
        f"--sized: requesting {f'{cores:g} cores and ' if cores else ''}"
        f"{format_bytes(memory)} of memory"
        + (", held down by a cap" if advice.memory_capped or advice.cpu_capped else "")
        + (", going by runs of other commands" if advice.from_other_commands else "")
    )
    return dataclasses.replace(spec, cpu_cores=cores, memory_bytes=memory)


def default_name(command: list[str]) -> str:
    """Names a job after the script or module in its command, or else after the program."""
    scripts = [Path(word).stem for word in command if word.endswith((".py", ".sh"))]
    modules = [name for flag, name in itertools.pairwise(command) if flag in ("-m", "--module")]
    name = next(iter([*scripts[:1], *modules[-1:], Path(command[0]).name]))
    printable = "".join(each for each in name if each.isprintable() and each != "/")
    return printable[:60].strip() or "job"
