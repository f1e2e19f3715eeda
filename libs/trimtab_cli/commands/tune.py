import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, note
from trimtab_core.errors import InvalidInputError
from trimtab_core.trials import STEADY_THROUGHPUT
from trimtab_core.units import parse_seconds
from trimtab_search.algorithms import NAMES

if TYPE_CHECKING:
    from trimtab_protos.trimtab.optimizer.v1 import Experiment

app = typer.Typer()


def _option(panel: str, text: str, metavar: str | None = None, *flags: str) -> Any:
    return typer.Option(
        *flags, help=text, metavar=metavar, rich_help_panel=panel, show_default=False
    )


_SEARCH, _BUDGET, _MEASURING, _RESOURCES = "Search", "Budget", "Measuring", "Resources"
_SERVING = "Serving"
_ALGORITHMS = f"{NAMES[0]} (the default), {', '.join(NAMES[1:-1])} or {NAMES[-1]}."


@app.command(
    rich_help_panel="Experiments",
    context_settings={"allow_interspersed_args": False},
    epilog="Example: trimtab tune --param batch=16,32,64 --param threads=1..8 --maximize qps "
    "--limit 'p99_ms<=50' --trials 20 --parallel 2 -- python bench.py {batch} {threads}\n\n"
    "Example: trimtab tune --param num_workers=0,2,4 --param threads=1,2 --steps 100 "
    "-- python train.py\n\n"
    "Example: trimtab tune --serve 'llama-server -m m.gguf --port {port} -np {slots}' "
    "--param slots=1,2,4 --maximize output_tokens_per_second "
    "-- trimtab load http://127.0.0.1:{port} --api openai --concurrency 4",
)
def tune(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND...",
            help="What a trial runs. {NAME} becomes the parameter's value. It prints its metrics "
            "as name=value, name: value or JSON.",
        ),
    ],
    param: Annotated[
        list[str],
        _option(
            _SEARCH,
            "A list (16,32,64), a range (1..8, 0..1:0.25, 0.1..0.9, 1e-5..1e-1:log), "
            "or a flag and nothing (--fast,).",
            "NAME=VALUES",
        ),
    ],
    maximize: Annotated[list[str] | None, _option(_SEARCH, "What to raise.", "METRIC")] = None,
    minimize: Annotated[list[str] | None, _option(_SEARCH, "What to lower.", "METRIC")] = None,
    limit: Annotated[
        list[str] | None, _option(_SEARCH, "What a winner must meet: 'p99_ms<=50'.", "LIMIT")
    ] = None,
    where: Annotated[
        list[str] | None,
        _option(_SEARCH, "What every configuration must meet: 'tokens >= 2 * seqs'.", "RULE"),
    ] = None,
    price: Annotated[
        str,
        _option(
            _SEARCH,
            "What a configuration costs for an hour: 3.2, or '2.5 * gpus'. It adds the metrics "
            "price and METRIC_per_price.",
            "PRICE",
        ),
    ] = "",
    baseline: Annotated[
        list[str] | None,
        _option(_SEARCH, "Today's configuration, to show the gain over it.", "NAME=VALUE,..."),
    ] = None,
    algorithm: Annotated[str, _option(_SEARCH, _ALGORITHMS, "NAME")] = "",
    seed: Annotated[int | None, _option(_SEARCH, "Makes the choices repeatable.", "N")] = None,
    cold: Annotated[
        bool, _option(_SEARCH, "Learn nothing from earlier experiments.", None, "--cold")
    ] = False,
    trials: Annotated[int | None, _option(_BUDGET, "How many to run. Default: 20.", "N")] = None,
    parallel: Annotated[int, _option(_BUDGET, "How many run at once. Default: 1.", "N")] = 1,
    goal: Annotated[float | None, _option(_BUDGET, "End when this is reached.", "VALUE")] = None,
    timeout: Annotated[str, _option(_BUDGET, "For the search, such as 2h.", "TIME")] = "",
    trial_timeout: Annotated[str, _option(_BUDGET, "For one run, such as 90s.", "TIME")] = "",
    max_failures: Annotated[
        int | None, _option(_BUDGET, "Give up when more trials than this fail.", "N")
    ] = None,
    early_stop: Annotated[
        bool | None,
        _option(
            _BUDGET,
            "Also stop trials whose early values are poor, or not even those that cannot win.",
            None,
            "--early-stop/--no-early-stop",
        ),
    ] = None,
    serve: Annotated[
        str | None,
        _option(
            _SERVING,
            "A server to start for each trial, on {port}. The command after -- loads it.",
            "'COMMAND'",
        ),
    ] = None,
    ready: Annotated[
        str,
        _option(
            _SERVING, "A path that answers once it is ready, or tcp. Default: /health.", "PATH"
        ),
    ] = "",
    ready_timeout: Annotated[
        str, _option(_SERVING, "How long it may take to be ready. Default: 20m.", "TIME")
    ] = "",
    restart: Annotated[
        bool,
        _option(_SERVING, "Start it anew even when only the load changes.", None, "--restart"),
    ] = False,
    steps: Annotated[
        int | None,
        _option(
            _MEASURING,
            "Stop each trial of a training job after N steps, and measure steady_throughput. "
            "Parameters may then name settings, such as num_workers.",
            "N",
        ),
    ] = None,
    unguarded: Annotated[
        bool,
        _option(_MEASURING, "Let such trials write the job's files for real.", None, "--unguarded"),
    ] = False,
    repeats: Annotated[int, _option(_MEASURING, "Runs of each trial. Default: 1.", "N")] = 1,
    warmups: Annotated[int, _option(_MEASURING, "Unmeasured runs before those.", "N")] = 0,
    confirm: Annotated[
        int | None,
        _option(
            _MEASURING,
            "Run-off runs of each leader. Default: 2. With 0, no winner is confirmed.",
            "N",
        ),
    ] = None,
    parser: Annotated[
        str,
        _option(_MEASURING, "Reads a tool's report, as in `trimtab parse`: fio, iperf3.", "NAME"),
    ] = "",
    cpu: Annotated[str, _option(_RESOURCES, "Cores for each trial, or {NAME}.", "N")] = "",
    memory: Annotated[str, _option(_RESOURCES, "Past it, a trial is killed: 4Gi.", "SIZE")] = "",
    gpus: Annotated[str, _option(_RESOURCES, "GPUs for each trial.", "N")] = "",
    oversubscribe: Annotated[
        bool,
        _option(_RESOURCES, "Run even what the machine is too small for.", None, "--oversubscribe"),
    ] = False,
    name: Annotated[str, typer.Option(help="The experiment's NAMESPACE/NAME.")] = "",
    job: completion.JobOption = "",
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Start it and return.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Find the configuration with which a command does best."""
    from trimtab_cli.show.progress import follow_to_the_end, print_results
    from trimtab_cli.tune_here import running_trials
    from trimtab_core.terms import parse_assignments

    params = parse_assignments(param, "--param", "batch=16,32,64")
    parts = [part for text in baseline or () for part in _baseline_parts(text)]
    if not (maximize or minimize):
        if steps is None:
            raise InvalidInputError("give --maximize METRIC or --minimize METRIC")
        maximize = [STEADY_THROUGHPUT]
    with connect() as client:
        started = client.tune(
            command,
            params,
            maximize=maximize or (),
            minimize=minimize or (),
            limits=limit or (),
            trials=trials,
            parallel=parallel,
            name=name,
            job=job,
            algorithm=algorithm,
            seed=seed,
            baseline=parse_assignments(parts, "--baseline", "batch=16,threads=1"),
            goal=goal,
            repeats=repeats,
            warmups=warmups,
            confirmations=confirm,
            parser=parser,
            early_stopping=bool(early_stop),
            finish_hopeless=early_stop is False,
            where=where or (),
            price=price,
            serve=serve,
            ready=ready,
            ready_timeout_seconds=_seconds(ready_timeout, "--ready-timeout"),
            restart=restart,
            trial_timeout_seconds=_seconds(trial_timeout, "--trial-timeout"),
            timeout_seconds=_seconds(timeout, "--timeout"),
            max_failures=max_failures,
            cpu=cpu,
            memory=memory,
            gpus=gpus,
            oversubscribe=oversubscribe,
            cold_start=cold,
            steps=steps,
            unguarded=unguarded,
            can_attend=not detach,
            wait=False,
        )
        _tell_of_measuring(started, command)
        if detach:
            print_results([started], as_json=as_json)
            return
        note(f"started experiment {started.name}")
        with running_trials(started):
            follow_to_the_end(client, [started.name], as_json=as_json, stop_on_interrupt=True)


def _seconds(text: str, option: str) -> float:
    return parse_seconds(text, option) if text else 0


def _tell_of_measuring(started: "Experiment", command: list[str]) -> None:
    from trimtab.settings import SETTINGS, settings_among
    from trimtab_cli.trial.guard import NOT_HELD_BACK
    from trimtab_core.trials import SUPERVISOR_MODULE

    assert started.spec is not None
    assert started.spec.command is not None
    names = settings_among((each.name for each in started.spec.parameters), command)
    if SUPERVISOR_MODULE in started.spec.command.words[:4]:
        note(f"trials cannot hold back {'; '.join(NOT_HELD_BACK)}")
        for name in (each for each in names if SETTINGS[each].risk):
            note(f"{name}: {SETTINGS[name].risk}")
    elif names and not started.spec.command.server:
        note(f"to have Trimtab apply {', '.join(names)} to a training job, add --steps N")


def _baseline_parts(text: str) -> list[str]:
    """A comma begins the next assignment only if a name and `=` follow it."""
    from trimtab_core.terms import split_list

    parts: list[str] = []
    for piece in split_list(text, "--baseline"):
        if parts and not re.match(r"[^=\[({]+=", piece):
            parts[-1] += f",{piece}"
        else:
            parts.append(piece)
    return [part.replace("\\,", ",") for part in parts]
