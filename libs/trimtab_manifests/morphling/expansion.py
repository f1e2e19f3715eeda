"""What one of Morphling's manifests would run. Needs no service."""

import random
from collections.abc import Iterator
from itertools import islice

from trimtab_experiments.states import trial_name
from trimtab_manifests.morphling.manifest import Manifest
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_search.algorithms import GRID
from trimtab_search.space import Space

_MOST_LISTED_VALUES = 1000


def expand_experiment(manifest: Manifest) -> api.Expansion:
    spec, space = manifest.spec, Space(manifest.spec.parameters)
    experiment = api.Experiment(name=manifest.name, kind=manifest.kind)
    runs = [
        api.PlannedRun(trial_name(experiment, number).partition("/")[2], values)
        for number, values in enumerate(islice(_configurations(spec, space), spec.max_trials), 1)
    ]
    namespace, _, name = manifest.name.partition("/")
    return api.Expansion(
        kind=manifest.kind,
        name=name,
        namespace=namespace,
        count=len(runs),
        runs=runs,
        algorithm=spec.algorithm,
        space_size=int(space.size) if space.size < 2**63 else None,
        parameters=[_listed(parameter, space) for parameter in spec.parameters],
        notes=manifest.notes,
    )


def _configurations(spec: api.ExperimentSpec, space: Space) -> Iterator[dict[str, str]]:
    taken = set()
    if spec.baseline:
        taken.add(space.key(spec.baseline))
        yield spec.baseline
    if spec.algorithm == GRID:
        yield from (each for each in space.grid(as_morphling=True) if space.key(each) not in taken)
        return
    while values := space.draw_new(random.Random(f"{spec.seed}/{len(taken)}"), taken):
        taken.add(space.key(values))
        yield values


def _listed(parameter: api.Parameter, space: Space) -> api.Parameter:
    dimension = space.dimensions[parameter.name]
    if dimension.size > _MOST_LISTED_VALUES:
        return parameter
    choices = [dimension.at(index) for index in range(int(dimension.size))]
    return api.Parameter(parameter.name, choices, category=parameter.category)
