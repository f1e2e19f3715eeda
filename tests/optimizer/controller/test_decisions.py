"""What the controllers decide without a cluster. tests/k8s has the rest."""

import json

import pytest

from tests.optimizer.controller.finished import finished_benchmark
from trimtab.errors import AccessDeniedError, InvalidInputError
from trimtab_optimizer.controller import status
from trimtab_optimizer.controller.helm import read_chart
from trimtab_optimizer.controller.sources import check_source


@pytest.mark.parametrize(("size", "results"), [(3, 3), (100, 100), (1000, 125)])
def test_a_status_stays_small_and_keeps_the_counts_and_the_best(size, results):
    _, experiment, trials = finished_benchmark("large", size)
    shown = status.status_of(experiment, trials)
    assert len(json.dumps(shown)) <= status.MAX_STATUS_BYTES
    assert shown["jobCompleted"] == f"{size}/{size}"
    assert [best["configurations"] for best in shown["bestResults"]] == [{"n": "0"}]
    assert len(shown["results"]) == results
    is_whole = "parseResult" in shown["results"][0]["repetitions"][0]
    assert is_whole == ("truncated" not in shown) == (size == 3)


@pytest.mark.parametrize(
    "url",
    [
        "https://charts.test/team-b/x.yaml",
        "https://charts.test/team/../other/x.yaml",
        "https://charts.test/team/%2e%2e/x.yaml",
        "https://charts.test/team/..\\x.yaml",
        "http://charts.test/team/x.yaml",
        "https://files.test.other.test/x.yaml",
        "https://files.test:8443/x.yaml",
        "https://files.test:secret@other.test/x.yaml",
        "https://files.test/x.yaml\n",
    ],
)
def test_a_url_must_be_plainly_under_an_allowed_source(url):
    allowed = ["https://charts.test/team", "https://files.test/"]
    for good in ("https://charts.test/team", "https://files.test/a/b.yaml"):
        check_source(good, allowed)
    with pytest.raises(AccessDeniedError) as refusal:
        check_source(url, allowed)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("field", ["entity", "release"])
@pytest.mark.parametrize("text", ["--post-renderer=x", "../x"])
def test_no_name_reaches_helm_as_a_flag_or_a_path(field, text):
    with pytest.raises(InvalidInputError, match=field):
        read_chart({"entity": "a", "release": "b", "url": "https://a.test", field: text}, "ns")
