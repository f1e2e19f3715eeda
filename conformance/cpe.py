"""CPE's manifests: each expands to the expected jobs, names and specs."""

import json
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from conformance import Case
from tests.support.stack import TRIMTAB
from trimtab_manifests.bundle import Bundle
from trimtab_manifests.cpe.profiles import SearchSpace
from trimtab_manifests.gotemplate import Template

Facts = dict[str, Any]


def cases(folder: Path) -> Iterator[Case]:
    root = folder / "manifests" / "cpe"
    listing = root / "expected.json"
    expectations = json.loads(listing.read_bytes()) if listing.exists() else {}
    for file in sorted(root.rglob("*")):
        if file.is_file() and file != listing and file.suffix != ".md":
            name = str(file.relative_to(root))
            yield Case(name, partial(_check, root, file, expectations.get(name, {})))


def _check(root: Path, file: Path, expected: Facts) -> None:
    if other := expected.get("first_job_of"):
        spec = yaml.safe_load(file.read_bytes())["spec"]
        _expect("spec", _plan(root / other)["runs"][0]["spec"], spec)
        return
    plan = _plan(file)
    describe = {"Benchmark": _benchmark, "BenchmarkOperator": _operator, "ConfigMap": _search_space}
    found = describe[plan["kind"]](file, plan)
    for key in expected.keys() - {"source", "note"}:
        if key in ("first_job", "last_job"):
            found[key] = {part: found[key][part] for part in expected[key]}
        _expect(key, found[key], expected[key])


def _plan(file: Path) -> Facts:
    done = subprocess.run(
        [TRIMTAB, "plan", "-f", file, "--json"], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise AssertionError(done.stderr.strip())
    return dict(json.loads(done.stdout)[0])


def _benchmark(file: Path, plan: Facts) -> Facts:
    matrix = Bundle.read(file.read_bytes()).benchmarks[0].matrix
    _expect("different names", len({run["name"] for run in plan["runs"]}), plan["count"])
    return {
        "kind": plan["kind"],
        "dialect": "template" if isinstance(matrix.source, Template) else "location",
        "values": {each["name"]: each["choices"] for each in plan["parameters"]},
        "combinations": plan["space_size"],
        "repetitions": len({run["labels"]["repno"] for run in plan["runs"]}),
        "jobs": plan["count"],
        "first_job": plan["runs"][0],
        "last_job": plan["runs"][-1],
    }


def _operator(file: Path, plan: Facts) -> Facts:
    operator = next(iter(Bundle.read(file.read_bytes()).operators.values()))
    return {
        "kind": plan["kind"],
        "job_api_version": operator.job_api_version,
        "job_kind": operator.job_kind,
        "adaptor": operator.adaptor,
        "install": operator.install,
        "crd_urls": len(operator.crd_urls),
        "yaml_urls": len(operator.yaml_urls),
        "jobs": plan["count"],
    }


def _search_space(file: Path, plan: Facts) -> Facts:
    is_config_map = file.suffix in (".yaml", ".yml", ".json")
    found = SearchSpace(
        Bundle.read(file.read_bytes()).search_space
        if is_config_map
        else {file.name: file.read_text()}
    )
    _expect("parameters", [each["name"] for each in plan["parameters"]], list(found.knobs))
    return {
        "kind": "search-space",
        "parameters": {
            knob.key: {
                "section": knob.section,
                "type": knob.type,
                "points": found.space.dimensions[name].size,
            }
            for name, knob in found.knobs.items()
        },
        "grid_points": found.space.size,
    }


def _expect(what: str, found: object, expected: object) -> None:
    """As JSON, in which 1 is not true."""
    if json.dumps(found, sort_keys=True) != json.dumps(expected, sort_keys=True):
        raise AssertionError(f"{what}: expected {expected}, found {found}")
