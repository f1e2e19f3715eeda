"""What an edit of the ConfigMap asks for. tests/k8s has it in a cluster."""

import json
from datetime import UTC, datetime

import pytest

from trimtab.errors import InvalidInputError
from trimtab_protos.trimtab.collector.v1 import KubernetesOwner
from trimtab_switch.compat.clusterd import config_map_format as form
from trimtab_switch.decisions import changes

OWNER = KubernetesOwner("batch/v1", "Job", "team", "train", "owner-uid")
FIRST = changes.initial_state("team/train", "job-uid")


def after(state, **values):
    change = changes.Change("test", changes.plain_switches(values))
    return changes.next_state(state, change, datetime.now(UTC))


def written(state):
    return form.brought_up_to(form.empty_for(OWNER), state, OWNER)


def edited(config_map, text):
    return {**config_map, "data": {"profilingSwitch": text}}


def edits(config_map, state, just=True):
    return form.edits_in(config_map, state, was_just_written=just)


def test_what_we_wrote_is_no_edit_however_old_it_is():
    on = after(FIRST, Step=True)
    assert edits(written(on), on) == {}
    assert edits(written(on), after(on, Step=False, FP=True)) == {}
    assert form.brought_up_to(written(on), on, None) == written(on)


def test_an_edit_is_taken_once_and_leaves_other_switches_alone():
    on = after(FIRST, Step=True)
    by_hand = edited(written(on), json.dumps({"Step": "on", "forward": "ON"}))
    assert edits(by_hand, on) == {"FP": True}
    turned_off_again = after(after(on, FP=True), FP=False)
    assert edits(by_hand, turned_off_again) == {}


def test_one_made_beforehand_does_not_undo_a_change():
    made = edited(form.empty_for(OWNER), json.dumps({"Step": "off", "FP": "on"}))
    on = after(FIRST, Step=True)
    assert edits(made, on, just=False) == {"FP": True}
    assert edits(made, on) == {"Step": False, "FP": True}


def test_one_left_by_a_deleted_namesake_is_no_edit():
    left = written(after(changes.initial_state("team/train", "earlier-uid"), Step=True))
    assert edits(left, FIRST) == {}


@pytest.mark.parametrize("text", ["", "[]", '{"Step": true}', '{"Stpe": "on"}', '{"Step": "yes"}'])
def test_a_bad_value_is_put_back_and_quoted_until_the_next_change(text):
    bad = edited(written(FIRST), text)
    with pytest.raises(InvalidInputError) as refusal:
        edits(bad, FIRST)
    mended = form.brought_up_to(bad, FIRST, None, str(refusal.value))
    assert mended["data"] == written(FIRST)["data"]
    assert form.annotations_of(mended)["trimtab/refused"].endswith(f"yours was: {text}")
    on = after(FIRST, Step=True)
    assert form.brought_up_to(mended, on, None) == written(on)
