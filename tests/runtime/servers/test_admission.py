"""Which pods a cluster lets in without a token. tests/k8s has the same with real pods."""

import pytest

from trimtab.errors import UnauthenticatedError
from trimtab_runtime.access.admission import caller_of, trial_admitted

SAVE, FLIP = "/api.storage.DB/SaveResult", "/TrainingDataTrace/ModifyTrainingDataTraceSwitch"


def pod(namespace, trial=None, **spec):
    annotations = {"trimtab/trial": trial} if trial else None
    metadata = {"namespace": namespace, "name": "pod", "annotations": annotations}
    status = {"podIPs": [{"ip": "10.1.2.3"}, {"ip": "fd00::3"}]}
    return caller_of({"metadata": metadata, "spec": spec, "status": status})


def test_a_marked_namespace_may_call_all_and_a_trial_only_report():
    assert trial_admitted([pod("marked")], {"marked"}, FLIP) == ""
    assert trial_admitted([pod("team", "team/a")], {"marked"}, SAVE) == "team/a"


@pytest.mark.parametrize(
    ("callers", "route", "cure"),
    [
        ([pod("team")], SAVE, "kubectl label namespace team trimtab/compatible-apis=true"),
        ([pod("team", "team/a")], FLIP, "namespace team"),
        ([pod("team", "marked/a")], SAVE, "namespace team"),
        ([pod("marked"), pod("team")], FLIP, "namespace team"),
        ([pod("team", "team/a"), pod("team", "team/b")], SAVE, "namespace team"),
        ([], SAVE, "no pod's own"),
    ],
)
def test_any_other_is_told_the_cure(callers, route, cure):
    with pytest.raises(UnauthenticatedError, match=cure):
        trial_admitted(callers, {"marked"}, route)


def test_a_nodes_address_stands_for_no_pod():
    assert pod("marked").addresses == {"10.1.2.3", "fd00::3"}
    assert not pod("marked", hostNetwork=True).addresses
