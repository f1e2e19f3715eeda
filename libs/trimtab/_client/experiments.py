"""Searches, Morphling's experiments, and their trials."""

import asyncio
import json
import os
import time
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trimtab._client.base import AsyncBase, read_pages
from trimtab._client.measured import measure_trials
from trimtab_core.caller import this_caller
from trimtab_core.errors import InvalidInputError, NotFoundError, UnavailableError
from trimtab_core.files import MAX_MANIFEST_BYTES, read_bytes
from trimtab_core.rpc.discovery import OPTIMIZER
from trimtab_core.terms import TRIALS_PER_PAGE, parse_command, parse_limit, parse_parameter
from trimtab_protos.trimtab.optimizer import v1 as api

# How long `watch_experiment` waits for a service that has gone away.
_PATIENCE_SECONDS = 120.0
# Reading one trial by itself costs about as much as this many more in a page.
_TRIALS_WORTH_A_CALL = 4
_RETRY_SECONDS = 0.3
SLOW_CALL_SECONDS = 300.0
_UNDER_WAY = ("running", "paused", "stopping")


class AsyncExperiments(AsyncBase):
    async def tune(
        self,
        command: Sequence[str | os.PathLike[str]],
        params: Mapping[str, str | Iterable[object]],
        *,
        maximize: str | Sequence[str] = (),
        minimize: str | Sequence[str] = (),
        limits: str | Sequence[str] = (),
        trials: int | None = None,
        parallel: int = 1,
        name: str = "",
        job: str = "",
        algorithm: str = "",
        seed: int | None = None,
        baseline: Mapping[str, object] | None = None,
        goal: float | None = None,
        repeats: int = 1,
        warmups: int = 0,
        confirmations: int | None = None,
        parser: str = "",
        early_stopping: bool = False,
        trial_timeout_seconds: float = 0,
        timeout_seconds: float = 0,
        max_failures: int | None = None,
        cpu: str | float = "",
        memory: str = "",
        gpus: str | int = "",
        oversubscribe: bool = False,
        cold_start: bool = False,
        steps: int | None = None,
        unguarded: bool = False,
        where: str | Sequence[str] = (),
        price: str | float = "",
        serve: str | Sequence[str | os.PathLike[str]] | None = None,
        ready: str = "",
        ready_timeout_seconds: float = 0,
        restart: bool = False,
        finish_hopeless: bool = False,
        can_attend: bool = False,
        wait: bool = True,
    ) -> api.Experiment:
        """Search for the values of `params` with which `command` does best, as `trimtab tune` does.

        A parameter is a list of values, or text such as "1..8". Trials run in this process's
        directory and environment. Without `wait`, this returns once the search has been stored.
        `parser` names a reader of the output, as `trimtab parse --parser` does.

        With `steps`, or the metric "steady_throughput", each trial is guarded, measured and
        stopped, and a parameter that names a setting is applied to the job.

        With `serve`, each trial starts that server and `command` loads it; both get `{port}`.
        `where` has conditions on the parameters, and `price` is a configuration's for an hour.

        A member's trials run at the caller, which `trimtab tune` offers with `can_attend`.
        """
        if isinstance(command, str):
            raise InvalidInputError("command: give a list of words; no shell is involved")
        for field, count in (("trials", trials), ("parallel", parallel), ("repeats", repeats)):
            if count is not None and count < 1:
                raise InvalidInputError(f"{field}: {count} must be at least 1")
        server = None
        if serve is not None:
            words = parse_command(serve, "serve") if isinstance(serve, str) else map(str, serve)
            # An empty message would be taken for none, so it is given a word to refuse.
            server = api.Server(list(words) or [""], ready, ready_timeout_seconds, restart)
        elif ready or ready_timeout_seconds or restart:
            raise InvalidInputError("serve: ready and restart are about a server; give its command")
        spec = api.ExperimentSpec(
            parameters=[_parameter(key, values) for key, values in params.items()],
            objectives=[
                *(api.Objective(metric, maximize=True) for metric in _listed(maximize)),
                *(api.Objective(metric) for metric in _listed(minimize)),
            ],
            limits=[parse_limit(text, "limit") for text in _listed(limits)],
            algorithm=algorithm,
            seed=_whole(seed, "seed"),
            max_trials=_whole(trials, "trials") or 0,
            parallel=_whole(parallel, "parallel") or 0,
            repeats=_whole(repeats, "repeats") or 0,
            warmups=_whole(warmups, "warmups") or 0,
            confirmations=_whole(confirmations, "confirmations"),
            baseline={key: str(value) for key, value in (baseline or {}).items()},
            goal=goal,
            early_stopping=early_stopping,
            trial_timeout_seconds=trial_timeout_seconds,
            timeout_seconds=timeout_seconds,
            max_failures=_whole(max_failures, "max_failures"),
            cold_start=cold_start,
            oversubscribe=oversubscribe,
            command=api.Command(
                list(map(str, command)), str(cpu), memory, str(gpus), parser, server
            ),
            where=list(_listed(where)),
            price=str(price),
            finish_hopeless=finish_hopeless,
        )
        measure_trials(spec, _whole(steps, "steps"), unguarded=unguarded)
        with self._links[OPTIMIZER].call(api.ExperimentsStub) as optimizer:
            request = api.TuneRequest(name, job, spec, this_caller(), can_attend)
            started = await optimizer.tune(request)
        if started.at_caller and started.spec:
            # What runs here is what was asked for, and has no masks in place of its secrets.
            started.spec.command, started.spec.parameters = spec.command, spec.parameters
        return await self.wait_for_experiment(started.name) if wait else started

    async def apply(
        self,
        manifests: str | bytes | os.PathLike[str],
        *,
        images: Mapping[str, str] | None = None,
        oversubscribe: bool = False,
        job: str = "",
        builds: Sequence[str] = (),
        wait: bool = False,
    ) -> list[api.Experiment]:
        """Start the experiments and benchmarks in a file, given as its path or as its content.

        `images` has a local command for each image. `builds` are announced to the benchmarks.
        """
        request = api.ApplyRequest(
            _content(manifests), job, oversubscribe, dict(images or {}), this_caller()
        )
        request.builds = list(_listed(builds))
        with self._slow_call() as optimizer:
            started = (await optimizer.apply(request)).experiments
        return [await self.wait_for_experiment(each.name) for each in started] if wait else started

    async def plan(self, manifests: str | bytes | os.PathLike[str]) -> list[api.Expansion]:
        """Check and expand what `apply` would start."""
        with self._slow_call() as optimizer:
            return (await optimizer.plan(api.PlanRequest(_content(manifests)))).expansions

    async def experiments(self) -> list[api.Experiment]:
        """Every experiment and benchmark, by name, without its trials."""
        request = api.ListExperimentsRequest()
        with self._links[OPTIMIZER].call(api.ExperimentsStub) as optimizer:
            return await read_pages(
                optimizer.list_experiments, request, lambda page: page.experiments
            )

    async def experiment(self, name: str) -> api.Experiment:
        """One experiment, with all its trials."""
        return await self._fetch_experiment(name, [], 0)

    async def watch_experiment(self, name: str) -> AsyncGenerator[api.Experiment, None]:
        """The experiment whenever it changes, until it ends. Outlasts a restart."""
        last = await self.experiment(name)
        heard_at = time.monotonic()
        yield last
        while last.state in _UNDER_WAY:
            try:
                now = await self._fetch_changes(last)
                if now.state not in _UNDER_WAY:
                    # The leaders have been measured again since they finished.
                    now = await self.experiment(name)
            except UnavailableError:
                if time.monotonic() - heard_at > _PATIENCE_SECONDS:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if now.uid != last.uid:
                raise NotFoundError(f"experiment {last.name} was deleted")
            heard_at, changed, last = time.monotonic(), now != last, now
            if changed:
                yield last

    async def wait_for_experiment(self, name: str) -> api.Experiment:
        """The experiment, once it has ended."""
        async for experiment in self.watch_experiment(name):
            last = experiment
        return last

    async def trial(self, name: str) -> api.Trial:
        with self._links[OPTIMIZER].call(api.ExperimentsStub) as optimizer:
            return await optimizer.get_trial(api.NameRequest(name))

    async def resource(self, name: str) -> dict[str, Any]:
        """An experiment or a trial as Morphling's or CPE's resource, with its `status`."""
        with self._links[OPTIMIZER].call(api.ExperimentsStub) as optimizer:
            return dict(json.loads((await optimizer.get_resource(api.NameRequest(name))).json))

    async def trial_log(self, name: str, *, follow: bool = False) -> AsyncGenerator[bytes, None]:
        """A trial's output, in pieces. With `follow`, until the trial ends."""
        with self._links[OPTIMIZER].call(api.ExperimentsStub, timeout=None) as optimizer:
            async for chunk in optimizer.read_log(api.ReadLogRequest(name, follow)):
                yield chunk.data

    async def pause_experiment(self, name: str) -> api.Experiment:
        """Let the running trials finish, and start no more."""
        with self._links[OPTIMIZER].call(api.ExperimentsStub) as optimizer:
            return await optimizer.pause_experiment(api.NameRequest(name))

    async def resume_experiment(
        self,
        name: str,
        *,
        trials: int | None = None,
        parallel: int | None = None,
        max_failures: int | None = None,
        timeout_seconds: float | None = None,
    ) -> api.Experiment:
        """Go on with a paused or ended experiment. Each budget that is given is a new total."""
        request = api.ResumeExperimentRequest(
            name,
            _whole(trials, "trials"),
            _whole(parallel, "parallel"),
            _whole(max_failures, "max_failures"),
            timeout_seconds,
            this_caller(),
        )
        with self._links[OPTIMIZER].call(api.ExperimentsStub) as optimizer:
            return await optimizer.resume_experiment(request)

    async def stop_experiment(self, name: str) -> api.Experiment:
        """Kill the running trials, and keep the results so far."""
        with self._slow_call() as optimizer:
            return await optimizer.stop_experiment(api.NameRequest(name))

    async def delete_experiment(self, name: str) -> api.Experiment:
        """Stop an experiment, and forget it with its trials, logs and folders."""
        with self._slow_call() as optimizer:
            return await optimizer.delete_experiment(api.NameRequest(name))

    async def export_experiment(self, name: str, file_format: str = "csv") -> bytes:
        """The trials as "csv", or as "optuna": a SQLite file that optuna-dashboard opens."""
        request = api.ExportExperimentRequest(name, file_format)
        with self._slow_call() as optimizer:
            return (await optimizer.export_experiment(request)).data

    def _slow_call(self) -> AbstractContextManager[api.ExperimentsStub]:
        return self._links[OPTIMIZER].call(api.ExperimentsStub, timeout=SLOW_CALL_SECONDS)

    async def _fetch_changes(self, last: api.Experiment) -> api.Experiment:
        """Reads what has changed. A slow trial is read singly, to spare all the later ones."""
        unsettled = _unsettled_positions(last)
        starts = [*unsettled, len(last.trials)]
        singly = min(range(len(starts)), key=lambda n: n * _TRIALS_WORTH_A_CALL - starts[n])
        now = await self._fetch_experiment(last.name, last.trials[: starts[singly]], last.revision)
        if now.uid == last.uid:
            for position in unsettled[:singly]:
                now.trials[position] = await self.trial(last.trials[position].name)
        return now

    async def _fetch_experiment(
        self, name: str, known: list[api.Trial], known_revision: int
    ) -> api.Experiment:
        with self._links[OPTIMIZER].call(api.ExperimentsStub) as optimizer:
            request = api.GetExperimentRequest(name, len(known), known_revision)
            experiment = await optimizer.get_experiment(request)
            page, trials = experiment.trials, [*known, *experiment.trials]
            while len(page) == TRIALS_PER_PAGE:
                request = api.GetExperimentRequest(name, len(trials))
                page = (await optimizer.get_experiment(request)).trials
                trials += page
        experiment.trials = trials
        return experiment


def _unsettled_positions(experiment: api.Experiment) -> list[int]:
    """The positions of the trials that are under way or due to run again."""
    benchmark = experiment.benchmark or api.Benchmark()
    current = {build.name for build in benchmark.builds if not build.superseded}

    def is_settled(trial: api.Trial) -> bool:
        if trial.state in ("pending", "running") or trial.reason == "Interrupted":
            return False
        if (job := trial.benchmark) is None or job.build not in current:
            return True
        is_searching = job.search is not None and not job.search.is_over
        is_retried = trial.state == "failed" and job.generation < benchmark.generation
        return not (is_searching or is_retried)

    return [n for n, trial in enumerate(experiment.trials) if not is_settled(trial)]


def _parameter(name: str, values: str | Iterable[object]) -> api.Parameter:
    if isinstance(values, str):
        return parse_parameter(name, values)
    if isinstance(values, range) and values and values.step > 0:
        return api.Parameter(name, [], str(values[0]), str(values[-1]), str(values.step))
    if not isinstance(values, Iterable):
        raise InvalidInputError(f"param {name}: give a list of values, or text such as '1..8'")
    return api.Parameter(name, [str(value) for value in values])


def _listed(texts: str | Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _whole(number: int | None, field: str) -> int | None:
    if number is not None and not (isinstance(number, int) and 0 <= number < 2**31):
        raise InvalidInputError(f"{field}: {number!r} must be a whole number from 0 to {2**31 - 1}")
    return number


def _content(manifests: str | bytes | os.PathLike[str]) -> bytes:
    if isinstance(manifests, bytes):
        return manifests
    if isinstance(manifests, str) and ("\n" in manifests or manifests.startswith(("{", "["))):
        return manifests.encode()
    return read_bytes(Path(manifests), "manifests", MAX_MANIFEST_BYTES, "split it")
