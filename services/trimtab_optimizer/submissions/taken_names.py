"""The check behind `create_only`: a file may add things, and may change none."""

import json

from trimtab_core.errors import AlreadyExistsError
from trimtab_manifests.bundle import Bundle
from trimtab_optimizer.benchmarks.operator_records import OperatorRecords
from trimtab_optimizer.engine.records import ExperimentRecords
from trimtab_optimizer.private.parts import masked_operator


async def refuse_taken(
    bundle: Bundle, records: ExperimentRecords, operators: OperatorRecords
) -> None:
    names = [each.name for each in bundle.experiments] + [each.name for each in bundle.benchmarks]
    for name in names:
        if await records.find(name):
            raise taken(name)
    # A benchmark's file often repeats the operator that others use too, which changes nothing.
    for wanted in map(masked_operator, bundle.operators.values()):
        stored = await operators.find(wanted.name)
        if stored and json.loads(stored.manifest) != json.loads(wanted.manifest):
            raise taken(wanted.name)


def taken(name: str) -> AlreadyExistsError:
    return AlreadyExistsError(
        f"metadata.name: {name} exists; choose another name, or edit it with `trimtab apply`"
    )
