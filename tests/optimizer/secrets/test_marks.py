"""Taking the secrets out of an experiment, and putting them back."""

import json

import pytest

from tests.manifests.cpe.manifests import operator
from tests.manifests.morphling.manifests import CLIENT, SERVER, changed, dumped
from trimtab.errors import InvalidInputError
from trimtab_core.masking import Masker
from trimtab_experiments.states import new_experiment
from trimtab_manifests.bundle import Bundle
from trimtab_optimizer.engine.logs import LogWriter
from trimtab_optimizer.secrets.marks import (
    Secrets,
    marks_in,
    masked_operator,
    refuse_marks,
    withhold,
)
from trimtab_protos.trimtab.optimizer.v1 import Command, ExperimentSpec, Parameter


def search(*words, choices=("1",)):
    spec = ExperimentSpec([Parameter("db", list(choices))], command=Command(list(words)))
    return new_experiment("team/search", "Tune", "", spec)


def test_a_manifest_loses_its_secrets_and_gets_exactly_them_back():
    variables = [{"name": "HF_TOKEN", "value": 'a "quoted\\ sesame'}, {"name": "N", "value": "1"}]
    edits = {f"{SERVER}.env": variables, f"{CLIENT}.args": ["--api-key", "sesame: #2"]}
    (manifest,) = Bundle.read(dumped(changed(edits))).experiments
    whole = new_experiment(manifest.name, manifest.kind, "", manifest.spec)
    masked, secrets = withhold(whole, Secrets())
    assert b"sesame" not in bytes(masked)
    assert len(marks_in(masked.spec)) == 2
    assert json.loads(secrets.revealed(masked).spec.manifest) == json.loads(whole.spec.manifest)


def test_choices_that_differ_only_by_their_secrets_stay_apart():
    masked, _ = withhold(search("{db}", choices=["pg://a:one@h", "pg://a:two@h"]), Secrets())
    assert masked.spec.parameters[0].choices == ["pg://a:__SECRET_1__@h", "pg://a:__SECRET_2__@h"]


def test_an_edit_never_gives_a_mark_another_meaning_and_can_be_matched_after_a_loss():
    _, first = withhold(search("--token", "old-1"), Secrets())
    stored, second = withhold(search("--password", "new-2", "--token", "old-1"), first)
    assert second.by_mark == {"__SECRET_1__": "old-1", "__SECRET_2__": "new-2"}
    again, _ = withhold(search("--password", "new-2", "--token", "rotated"), Secrets(), stored)
    assert again.spec.command == stored.spec.command


def test_a_copied_command_is_refused_for_its_marks():
    with pytest.raises(InvalidInputError, match=r"^command: __SECRET_1__ stands for a secret"):
        refuse_marks(withhold(search("--token=old-1"), Secrets())[0])


def test_an_operator_loses_the_secrets_of_its_values_and_urls():
    helm = {"entity": "e", "repoName": "r", "url": "https://me:sesame@charts"}
    helm["valuesYaml"] = "db:\n  password: sesame\n"
    (whole,) = Bundle.read(operator("team/op", deploySpec={"helm": helm})).operators.values()
    assert b"sesame" not in bytes(masked_operator(whole))


async def test_both_ends_of_a_long_log_are_masked():
    class Kept(dict):
        async def put(self, log, key, end, data):
            self[key] = data

    writer = LogWriter(kept := Kept(), "team/trial", "uid")
    writer.masker = Masker(["sesame-42"])
    for number in range(3000):
        writer.write(b"line %d has sesame-42\n" % number * 50)
    await writer.flush()
    head, tail = kept.values()
    assert head.startswith(b"line 0 has ***\n")
    assert tail.endswith(b"line 2999 has ***\n")
    assert b"-42" not in head + tail
