"""BenchmarkOperator: which kind of object a benchmark's jobs are, and who runs those."""

import json
from dataclasses import replace

from trimtab_manifests.cpe.adaptors import ADAPTORS, DEFAULT
from trimtab_manifests.cpe.manifest import read_head
from trimtab_manifests.reading.fields import Field
from trimtab_protos.trimtab.optimizer.v1 import Operator

OPERATOR = "BenchmarkOperator"
# The operator of plain Jobs, which every namespace has.
BUILT_IN = Operator("none", "batch/v1", "Job", DEFAULT, "none")


def read_operator(root: Field) -> Operator:
    name, head = read_head(root, OPERATOR)
    spec = root["spec"].required()
    if not (deployment := spec["deploySpec"]):
        deployment.required()
    deployment["namespace"].text()
    if helm := deployment["helm"]:
        for key in ("entity", "repoName", "url"):
            helm[key].required().text()
        for key in ("release", "user", "password", "passwordSecret", "valuesYaml"):
            helm[key].text()
    yaml_urls = _urls(deployment["yaml"])
    return Operator(
        name=name,
        job_api_version=spec["apiVersion"].required().text(),
        job_kind=spec["kind"].required().text(),
        adaptor=adaptor if (adaptor := spec["adaptor"].text()) in ADAPTORS else DEFAULT,
        install="helm" if helm else "yaml" if yaml_urls else "none",
        crd_urls=_urls(spec["crd"]),
        yaml_urls=yaml_urls,
        manifest=json.dumps({**head, "spec": spec.plain(as_text=True)}),
    )


def without_password(operator: Operator) -> Operator:
    document = json.loads(operator.manifest)
    if "password" in (helm := document["spec"]["deploySpec"].get("helm", {})):
        helm["password"] = "(hidden)"
    return replace(operator, manifest=json.dumps(document))


def _urls(source: Field) -> list[str]:
    host = source["host"].required().text() if source.value else ""
    return [host + path for path in source["paths"].texts()]
