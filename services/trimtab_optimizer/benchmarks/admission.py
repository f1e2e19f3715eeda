"""Turns a manifest into a benchmark, and refuses one that could not run here."""

import asyncio
from dataclasses import replace
from pathlib import Path

from trimtab_core.errors import InvalidInputError
from trimtab_core.files import exact_text
from trimtab_core.terms import BENCHMARK
from trimtab_experiments.states import new_experiment
from trimtab_experiments.workload import NodeProfile
from trimtab_manifests.bundle import Bundle
from trimtab_manifests.cpe.jobs import benchmark_of, is_plain_job, render_all, workload_of
from trimtab_manifests.cpe.manifest import Manifest, spec_for
from trimtab_manifests.cpe.matrix import PROFILE
from trimtab_manifests.cpe.names import FIRST_BUILD, job_hash, job_name
from trimtab_manifests.cpe.operators import BUILT_IN
from trimtab_manifests.cpe.profiles import AUTO_TUNED, SearchSpace
from trimtab_optimizer.benchmarks.operator_records import OperatorRecords
from trimtab_optimizer.engine.context import Context
from trimtab_protos.trimtab.optimizer import v1 as api

_MOST_CHECKED_COMBINATIONS = 200


class Admission:
    def __init__(self, context: Context, operators: OperatorRecords, search_space: Path) -> None:
        self._context = context
        self._operators = operators
        self._search_space = search_space

    async def admit(
        self, manifest: Manifest, bundle: Bundle, request: api.ApplyRequest
    ) -> api.Experiment:
        """A new benchmark, as yet without a build."""
        profiles = self._checked_profiles(manifest)
        operator = await self._operator(manifest.operator, bundle)
        spec = replace(
            spec_for(manifest), oversubscribe=request.oversubscribe, images=request.images
        )
        experiment = new_experiment(manifest.name, BENCHMARK, request.job, spec)
        experiment.benchmark = api.Benchmark(
            job_api_version=operator.job_api_version,
            job_kind=operator.job_kind,
            adaptor=operator.adaptor,
            tracks=manifest.tracks,
        )
        if AUTO_TUNED in profiles:
            if not manifest.parser:
                raise InvalidInputError(f"spec.parserKey: is required with {AUTO_TUNED}")
            files = bundle.search_space or await asyncio.to_thread(self._shared_search_space)
            SearchSpace(files)
            experiment.benchmark.search_space = files
        caller = request.caller or api.Caller()
        notes = await asyncio.to_thread(self._check_jobs, manifest, experiment, caller)
        experiment.notes = [*manifest.notes, *notes]
        return experiment

    def _checked_profiles(self, manifest: Manifest) -> list[str]:
        matrix, namespace = manifest.matrix, manifest.name.partition("/")[0]
        if matrix.nodes is None:
            return []
        profiles = [name for name in matrix.items[-1].values if matrix.profile({PROFILE: name})]
        for name in profiles:
            self._context.tuner.check(NodeProfile(name, matrix.nodes.selector, namespace=namespace))
        return profiles

    async def _operator(self, name: str, bundle: Bundle) -> api.Operator:
        if operator := bundle.operators.get(name) or await self._operators.find(name):
            return operator
        if name.partition("/")[2] == BUILT_IN.name:
            return BUILT_IN
        raise InvalidInputError(
            f"spec.benchmarkOperator: there is no BenchmarkOperator {name}; apply it first, or "
            f"name `{BUILT_IN.name}` for plain Jobs"
        )

    def _shared_search_space(self) -> dict[str, str]:
        try:
            # A mounted ConfigMap has hidden entries of its own.
            files = [file for file in self._search_space.iterdir() if file.name[0] != "."]
            return {file.name: exact_text(file.read_bytes(), file.name) for file in files}
        except OSError as error:
            raise InvalidInputError(
                f"spec.iterationSpec.nodeSelection: {AUTO_TUNED} needs a search space ({error}); "
                "put its ConfigMap in the same file, or set TRIMTAB_SEARCH_SPACE_DIR"
            ) from None

    def _check_jobs(
        self, manifest: Manifest, experiment: api.Experiment, caller: api.Caller
    ) -> list[str]:
        """Refuses a benchmark of which no job can run. Returns a note if only some cannot."""
        benchmark, matrix = benchmark_of(experiment), manifest.matrix
        plain_jobs = is_plain_job(benchmark.job_api_version, benchmark.job_kind)
        for rendering in render_all(matrix, plain_jobs=plain_jobs):
            if rendering.problem:
                raise InvalidInputError(rendering.problem)
        sample, refusals = matrix.combinations()[:_MOST_CHECKED_COMBINATIONS], []
        for values in sample:
            name = job_name(manifest.name, job_hash(values, FIRST_BUILD, 0))
            trial = api.Trial(name, values=values, benchmark=api.BenchmarkJob(FIRST_BUILD))
            try:
                self._context.runner.check(workload_of(manifest, experiment, trial, caller))
            except InvalidInputError as error:
                refusals.append(error)
        if len(refusals) == len(sample):
            raise refusals[0]
        return [f"some jobs cannot run here: {error}" for error in refusals[:1]]
