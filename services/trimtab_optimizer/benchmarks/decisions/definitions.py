"""Which of a benchmark's jobs still describe it after its edits. The others are outdated."""

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from trimtab_experiments.spec import spec_of
from trimtab_manifests.cpe.jobs import benchmark_of, record_of
from trimtab_manifests.cpe.manifest import stored_manifest
from trimtab_manifests.cpe.matrix import Values
from trimtab_manifests.cpe.names import pairs_id
from trimtab_manifests.cpe.paths import typed
from trimtab_manifests.cpe.profiles import AUTO_TUNED
from trimtab_protos.trimtab.optimizer.v1 import Experiment, JobDefinition, Trial


class Definitions:
    """What a benchmark would run for each combination. Each is rendered once, when first asked."""

    def __init__(self, manifest: str, surroundings: str) -> None:
        self._manifest = stored_manifest(manifest)
        self._kind, self._commands, self._search_space = json.loads(surroundings)
        self._values = {item.name: set(item.values) for item in self._manifest.matrix.items}
        self._known: dict[frozenset[tuple[str, str]], JobDefinition] = {}

    def find(self, values: Values) -> JobDefinition | None:
        """None if the benchmark has no such combination."""
        if values.keys() != self._values.keys():
            return None
        if any(value not in self._values[name] for name, value in values.items()):
            return None
        if (key := frozenset(values.items())) not in self._known:
            self._known[key] = self._define(values)
        return self._known[key]

    def _define(self, values: Values) -> JobDefinition:
        manifest, matrix, images = self._manifest, self._manifest.matrix, list[str]()
        spec = _without_images(typed(matrix.spec(values)), images)
        work = [self._kind, spec, list(map(pairs_id, matrix.split(values))), manifest.sequential]
        if matrix.nodes:
            work.append(matrix.nodes.selector)
        if matrix.profile(values) == AUTO_TUNED:
            work += [self._search_space, manifest.tuning_rounds, manifest.minimize]
        # A command stands in for an image with or without its tag.
        commands = {
            name: command
            for name, command in self._commands.items()
            if any(image.startswith(name) for image in images)
        }
        return JobDefinition(_digest(work), _digest([images, commands]), _digest(manifest.parser))


def definitions_of(experiment: Experiment) -> Definitions:
    return _shared_definitions(*source_of(experiment))


def source_of(experiment: Experiment) -> tuple[str, str]:
    """All that a benchmark's definitions follow from."""
    spec, benchmark = spec_of(experiment), benchmark_of(experiment)
    kind = [benchmark.job_api_version, benchmark.job_kind, benchmark.adaptor]
    surroundings = json.dumps([kind, spec.images, benchmark.search_space], sort_keys=True)
    return spec.manifest, surroundings


def note_edit(experiment: Experiment, trials: Sequence[Trial]) -> None:
    """Before the first edit, record what jobs of release 0.1.0 ran, which they do not say."""
    benchmark, definitions = benchmark_of(experiment), definitions_of(experiment)
    if not benchmark.edited:
        found = (definitions.find(t.values) for t in trials if record_of(t).definition is None)
        benchmark.first_definitions = list({each.work: each for each in found if each}.values())
        benchmark.edited = True


def outdated_jobs(
    experiment: Experiment, trials: Sequence[Trial], *, whatever_the_parser: bool = False
) -> list[int]:
    """The numbers of the jobs that ran something other than what the benchmark now asks for."""
    benchmark = benchmark_of(experiment)
    if not benchmark.edited:
        return []
    definitions = definitions_of(experiment)
    first = {each.work: each for each in benchmark.first_definitions}
    programs = {build.name: set(build.programs) for build in benchmark.builds if build.superseded}

    def is_current(trial: Trial) -> bool:
        job = record_of(trial)
        if (wanted := definitions.find(trial.values)) is None:
            return False
        ran = job.definition or first.get(wanted.work)
        if ran is None or ran.work != wanted.work:
            return False
        # Another image is what makes a later build, so an earlier build keeps those that it had.
        allowed = programs.get(job.build, {wanted.program})
        has_program = not allowed or ran.program in allowed
        return has_program and (whatever_the_parser or ran.parser == wanted.parser)

    return [trial.number for trial in trials if not is_current(trial)]


_shared_definitions = lru_cache(maxsize=16)(Definitions)


def _without_images(value: Any, images: list[str]) -> Any:
    """Moves the text of every key `image` to `images`."""
    if isinstance(value, list):
        return [_without_images(item, images) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(image := value.get("image"), str):
        images.append(image)
        value = {**value, "image": ""}
    return {key: _without_images(value[key], images) for key in sorted(value)}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
