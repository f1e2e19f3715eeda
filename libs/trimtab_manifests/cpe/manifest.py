"""Reads a Benchmark."""

import difflib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from trimtab_core.names import DEFAULT_NAMESPACE, default_namespace
from trimtab_core.terms import BENCHMARK
from trimtab_core.units import parse_seconds
from trimtab_experiments.spec import spec_of
from trimtab_manifests.cpe.items import read_matrix
from trimtab_manifests.cpe.matrix import Matrix
from trimtab_manifests.cpe.names import check_name
from trimtab_manifests.reading.fields import Field, read_labels
from trimtab_parsers import find_parser
from trimtab_protos.trimtab.optimizer.v1 import Experiment, ExperimentSpec, Objective, Parameter
from trimtab_search.algorithms import GRID
from trimtab_search.statistics import parse_threshold

API_VERSION = "cpe.cogadvisor.io/v1"
BUILD_CONFIG = "BuildConfig"
MOST_ROUNDS = 100

_SPEC_FIELDS = (
    *("benchmarkOperator", "benchmarkSpec", "iterationSpec", "repetition", "interval"),
    *("parserKey", "trackBuildConfigs", "sidecar", "trimtab"),
)
_ITERATION_FIELDS = ("iterations", "configurations", "nodeSelection", "sequential", "minimize")
# A pod's name is its benchmark's and 22 more characters, and with `.log` must be a file's name.
_MAX_NAME_CHARACTERS = 200
_MAX_TRACKS = 50
_DEFAULT_MOST_AT_ONCE = 32


@dataclass(frozen=True)
class Manifest:
    # The benchmark and its operator, each as NAMESPACE/NAME.
    name: str
    operator: str
    matrix: Matrix
    # Empty if no result is recorded.
    parser: str
    minimize: bool
    sequential: bool
    parallel: int
    interval_seconds: int
    # The tracked build configurations, each as KIND/NAMESPACE/NAME.
    tracks: list[str]
    job_seconds: float
    tuning_rounds: int
    regression_threshold: float
    # The resource as JSON, which `stored_manifest` reads back.
    text: str
    notes: list[str]


def read_benchmark(root: Field) -> Manifest:
    manifest = _read(root)
    if manifest.parser:
        find_parser(manifest.parser, "spec.parserKey")
    return manifest


def manifest_of(benchmark: Experiment) -> Manifest:
    return stored_manifest(spec_of(benchmark).manifest)


@lru_cache(maxsize=16)
def stored_manifest(text: str) -> Manifest:
    """Does not look the parser up, since the package that brought it may have been removed."""
    return _read(Field(json.loads(text)))


def spec_for(manifest: Manifest) -> ExperimentSpec:
    """The objective has no name until a parser gives the first result."""
    return ExperimentSpec(
        parameters=[
            Parameter(
                item.name,
                list(item.values),
                category="configuration" if item.competes else "iteration",
            )
            for item in manifest.matrix.items
        ],
        objectives=[Objective(maximize=not manifest.minimize)],
        algorithm=GRID,
        parallel=manifest.parallel,
        repeats=1,
        manifest=manifest.text,
    )


def read_head(root: Field, kind: str) -> tuple[str, dict[str, Any]]:
    """The resource's NAMESPACE/NAME, and all of it but its spec and status."""
    field = root["metadata"].required()
    namespace, name = _reference(field, default_namespace.get()).split("/")
    metadata = {"name": name, "namespace": namespace, **read_labels(field)}
    head = {"apiVersion": root["apiVersion"].choice([API_VERSION]), "kind": kind}
    return f"{namespace}/{name}", {**head, "metadata": metadata}


def _read(root: Field) -> Manifest:
    name, head = read_head(root, BENCHMARK)
    spec = root["spec"].required()
    operator, matrix = _reference(spec["benchmarkOperator"].required()), read_matrix(spec)
    iteration = spec["iterationSpec"]
    ours = spec["trimtab"].only("jobTimeout", "parallel", "tuningRounds", "regressionThreshold")
    parallel = min(matrix.size, ours["parallel"].integer(1) or _DEFAULT_MOST_AT_ONCE)
    if (rounds := ours["tuningRounds"].integer(1) or MOST_ROUNDS) > MOST_ROUNDS:
        ours["tuningRounds"].refuse(f"must be at most {MOST_ROUNDS}")
    if len(tracked := spec["trackBuildConfigs"].items()) > _MAX_TRACKS:
        spec["trackBuildConfigs"].refuse(f"give at most {_MAX_TRACKS}")
    sequential = iteration["sequential"].truth() or matrix.nodes is not None
    share = ours["regressionThreshold"]
    return Manifest(
        name=name,
        operator=operator,
        matrix=matrix,
        parser=spec["parserKey"].text().strip(),
        minimize=iteration["minimize"].truth(),
        sequential=sequential,
        parallel=1 if sequential else parallel,
        interval_seconds=spec["interval"].integer() or 0,
        tracks=[f"{each['kind'].text() or BUILD_CONFIG}/{_reference(each)}" for each in tracked],
        job_seconds=parse_seconds(ours["jobTimeout"].text()[:60] or "1h", ours["jobTimeout"].path),
        tuning_rounds=rounds,
        regression_threshold=parse_threshold(share.text()[:60], share.path) if share else 0,
        text=json.dumps({**head, "spec": _plain_spec(spec)}),
        notes=[*_misspellings(spec, _SPEC_FIELDS), *_misspellings(iteration, _ITERATION_FIELDS)],
    )


def _reference(field: Field, default: str = DEFAULT_NAMESPACE) -> str:
    name, namespace = field["name"].required(), field["namespace"]
    check_name(name.text(), name.path, _MAX_NAME_CHARACTERS)
    return f"{check_name(namespace.text() or default, namespace.path)}/{name.text()}"


def _plain_spec(spec: Field) -> dict[str, Any]:
    """CPE's CRD wants text everywhere but in these few fields."""
    plain: dict[str, Any] = spec.plain(as_text=True)
    plain |= {key: spec[key].integer() for key in ("repetition", "interval") if spec[key]}
    plain |= {"sidecar": spec["sidecar"].truth()} if spec["sidecar"] else {}
    for key in ("sequential", "minimize"):
        if flag := spec["iterationSpec"][key]:
            plain["iterationSpec"][key] = flag.truth()
    return plain


def _misspellings(field: Field, known: tuple[str, ...]) -> Iterator[str]:
    """Notes on misspelt fields. None is refused, as CPE's own samples have unknown fields."""
    for key, value in field.entries():
        if key not in known and (close := difflib.get_close_matches(key[:100], known, 1, 0.75)):
            yield f"{value.path} is ignored; did you mean {close[0]}?"
        elif key in _ITERATION_FIELDS and key not in known:
            yield f"{value.path} is ignored; it belongs in spec.iterationSpec"
