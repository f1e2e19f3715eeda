"""What a benchmark would run. Needs no service."""

from itertools import cycle

from trimtab_core.terms import BENCHMARK
from trimtab_manifests.cpe import names
from trimtab_manifests.cpe.jobs import render_all
from trimtab_manifests.cpe.manifest import Manifest, spec_for
from trimtab_protos.trimtab.optimizer.v1 import Expansion, PlannedRun


def expand_benchmark(manifest: Manifest, *, plain_jobs: bool) -> Expansion:
    """The jobs of the first build, in CPE's order."""
    namespace, _, name = manifest.name.partition("/")
    matrix, runs = manifest.matrix, dict[str, PlannedRun]()
    jobs = (job for each in matrix.rounds([names.FIRST_BUILD]) for job in each)
    renderings = render_all(matrix, plain_jobs=plain_jobs)
    problems = [f"apply would refuse it: {each.problem}" for each in renderings if each.problem]
    for job, (spec, _) in zip(jobs, cycle(renderings), strict=False):
        job_name = names.job_name(name, names.job_hash(*job), runs)
        runs[job_name] = PlannedRun(job_name, dict(job.values), names.job_labels(name, *job), spec)
    stored = spec_for(manifest)
    return Expansion(
        kind=BENCHMARK,
        name=name,
        namespace=namespace,
        count=len(runs),
        runs=list(runs.values()),
        algorithm=stored.algorithm,
        space_size=matrix.size,
        parameters=stored.parameters,
        notes=[*manifest.notes, *problems[:1]],
    )
