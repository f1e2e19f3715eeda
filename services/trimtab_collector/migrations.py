"""Migrations from format 1, which held commands unmasked and hangs' stacks with their source."""

from trimtab_core.frame_text import frame_without_source, sentence_without_source
from trimtab_core.masking import Masker, mask_text
from trimtab_core.states import CauseName
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Stall
from trimtab_protos.trimtab.optimizer.v1 import BenchmarkMeasured
from trimtab_runtime.delivery.scrubbing import with_scrubbed_outbox
from trimtab_runtime.store import Document


def scrub_run(stored: Document) -> Document:
    return with_scrubbed_outbox(stored | {"command": Masker().command(stored["command"])})


def scrub_diagnoses(stored: Document) -> Document:
    for active in stored["inquiries"].values():
        active["diagnosis"] = _diagnosis(active["diagnosis"])
    return with_scrubbed_outbox(stored | {"past": list(map(_diagnosis, stored["past"]))})


def scrub_status(stored: Document) -> Document:
    if "stall" not in stored:
        return stored
    stall = Stall.parse(stored["stall"])
    stall.stack = list(map(frame_without_source, stall.stack))
    return stored | {"stall": bytes(stall)}


def scrub_result(stored: Document) -> Document:
    result = BenchmarkMeasured.parse(stored["data"])
    result.scenario_id, result.config_id = map(mask_text, (result.scenario_id, result.config_id))
    if result.reading:
        result.reading.parse_result = Masker().json(result.reading.parse_result)
    return stored | {"data": bytes(result)}


def _diagnosis(encoded: bytes) -> bytes:
    diagnosis = Diagnosis.parse(encoded)
    for finding in diagnosis.findings:
        if finding.cause == CauseName.HANG:
            finding.stack = list(map(frame_without_source, finding.stack))
            finding.evidence = list(map(sentence_without_source, finding.evidence))
    return bytes(diagnosis)
