"""One job of a benchmark: as a Kubernetes object, and as what a runner is given."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trimtab_core.errors import InvalidInputError
from trimtab_experiments.spec import spec_of
from trimtab_experiments.workload import Container, NodeProfile, Pod, Workload
from trimtab_manifests.cpe.manifest import Manifest
from trimtab_manifests.cpe.matrix import SPEC_FIELD, Job, Matrix, Values
from trimtab_manifests.cpe.names import job_labels, pairs_id
from trimtab_manifests.cpe.operators import BUILT_IN
from trimtab_manifests.cpe.paths import typed
from trimtab_manifests.cpe.placeholders import unfilled_placeholder
from trimtab_manifests.cpe.profiles import tuned_object
from trimtab_manifests.gotemplate import Budget
from trimtab_manifests.reading.fields import Field
from trimtab_manifests.reading.owners import with_uid
from trimtab_manifests.reading.pods import read_job
from trimtab_protos.trimtab.optimizer.v1 import Benchmark, BenchmarkJob, Caller, Experiment, Trial

JOB_VARIABLES = ("TRIMTAB_BUILD", "TRIMTAB_REPETITION")

_SHARED_STEPS = 500_000
_STEPS_PER_COMBINATION = 500
_MAX_TOTAL_CHARACTERS = 2**25


def benchmark_of(experiment: Experiment) -> Benchmark:
    assert experiment.benchmark is not None
    return experiment.benchmark


def record_of(trial: Trial) -> BenchmarkJob:
    assert trial.benchmark is not None
    return trial.benchmark


def job_of(trial: Trial) -> Job:
    return Job(trial.values, record_of(trial).build, record_of(trial).run)


def current_builds(benchmark: Benchmark) -> list[str]:
    return [build.name for build in benchmark.builds if not build.superseded]


def current_jobs(experiment: Experiment, trials: Sequence[Trial]) -> list[Trial]:
    """The jobs that no edit has outdated, according to the benchmark's stored list."""
    outdated = set(benchmark_of(experiment).outdated_jobs)
    return [trial for trial in trials if trial.number not in outdated]


def is_searching(trial: Trial) -> bool:
    search = record_of(trial).search
    return search is not None and not search.is_over


class Rendering(NamedTuple):
    # The job's spec as JSON.
    spec: str
    # Why it must not run: a placeholder that no item fills, or it is not the Job that it should be.
    problem: str


def render_all(matrix: Matrix, *, plain_jobs: bool) -> list[Rendering]:
    """Render every combination. Refuses one that gives no spec, and too large a matrix."""
    budget, total = Budget(_SHARED_STEPS + _STEPS_PER_COMBINATION * matrix.size), 0
    renderings, asked = [], set[str]()
    for number, values in enumerate(matrix.combinations(), 1):
        spec, problem = matrix.spec(values, budget, asked), ""
        try:
            if plain_jobs:
                _pod(spec, values, {})
        except InvalidInputError as error:
            problem = str(error)
        total += len(text := json.dumps(typed(spec)))
        if total / number * matrix.size * matrix.repetitions > _MAX_TOTAL_CHARACTERS:
            raise InvalidInputError(
                f"{SPEC_FIELD}: the specs of all jobs would have over {_MAX_TOTAL_CHARACTERS:,} "
                "characters; shorten it, or run fewer jobs"
            )
        renderings.append(Rendering(text, problem))
    unfilled = unfilled_placeholder(matrix, asked)
    return [each._replace(problem=unfilled or each.problem) for each in renderings]


def workload_of(
    manifest: Manifest, experiment: Experiment, trial: Trial, caller: Caller
) -> Workload:
    benchmark, job, matrix = benchmark_of(experiment), job_of(trial), manifest.matrix
    namespace, _, name = trial.name.partition("/")
    spec, pod, seconds = matrix.spec(job.values), Pod([]), None
    if is_plain_job(benchmark.job_api_version, benchmark.job_kind):
        facts = {"metadata.namespace": namespace, "metadata.name": record_of(trial).pod}
        pod = _for_job(_pod(spec, job.values, facts), job, Field(spec))
        seconds = Field(spec)["activeDeadlineSeconds"].integer(1)
    labels = job_labels(manifest.name.partition("/")[2], *job)
    as_object = {
        "apiVersion": benchmark.job_api_version,
        "kind": benchmark.job_kind,
        "metadata": {"name": name, "namespace": namespace, "labels": labels},
        "spec": typed(spec),
    }
    profile, search = None, record_of(trial).search
    if matrix.nodes and (profile_name := matrix.profile(job.values)):
        tuned = tuned_object(search.profile) if search is not None else None
        profile = NodeProfile(profile_name, matrix.nodes.selector, tuned, namespace, experiment.uid)
    return Workload(
        trial.name,
        experiment.uid,
        pod,
        objects=[as_object],
        owner=with_uid(json.loads(manifest.text), experiment.uid),
        adaptor=benchmark.adaptor,
        parallel=manifest.parallel,
        oversubscribe=spec_of(experiment).oversubscribe,
        caller=caller,
        images=spec_of(experiment).images,
        timeout_seconds=seconds or manifest.job_seconds,
        profile=profile,
    )


def is_plain_job(api_version: str, kind: str) -> bool:
    return (api_version, kind) == (BUILT_IN.job_api_version, BUILT_IN.job_kind)


def _pod(spec: dict[str, Any], values: Values, facts: dict[str, str]) -> Pod:
    field = Field(spec, SPEC_FIELD)
    try:
        field["activeDeadlineSeconds"].integer(1)
        return read_job(field, facts)
    except InvalidInputError as error:
        where = f" (with {pairs_id(values)[:200]})" if values else ""
        raise InvalidInputError(f"{error}{where}") from None


def _for_job(pod: Pod, job: Job, spec: Field) -> Pod:
    variables = list(zip(JOB_VARIABLES, (job.build, str(job.run)), strict=True))
    wishes = [key for key in ("parallelism", "completions") if spec[key].value not in (None, "1")]
    wishes += [key for key in ("nodeSelector", "affinity") if spec["template"]["spec"][key].value]

    def completed(container: Container) -> Container:
        return replace(
            container,
            variables=[*variables, *container.variables],
            cluster_only=[*container.cluster_only, *wishes],
        )

    return replace(
        pod,
        containers=list(map(completed, pod.containers)),
        init_containers=list(map(completed, pod.init_containers)),
    )
