import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from trimtab.errors import InvalidInputError
from trimtab_core.result_rows import metric_key, result_rows
from trimtab_parsers import Labelled, Result
from trimtab_parsers.pushgateway import exposition, grouping_path

RESULT = Result(
    "ns/day",
    1.5,
    {
        "ns/day": 1.5,
        "ticks": [1.0, 5.0],
        "Latency(us)": [Labelled({"Size": "8"}, 1.0), Labelled({"Size": "8"}, 2.0)],
        "wall-ms": Labelled({"user": 'a"\n', "sys": "B"}, 3.0),
    },
)


def test_parse_result_has_cpes_form():
    result = Result("a", 1, {"b": [Labelled({"Size": "8"}, 2.5)], "a": 1.0})
    assert result.text() == '{"a":1,"b":[{"Labels":{"Size":"8"},"Value":2.5}]}'


def test_long_series_are_thinned_and_keep_their_end():
    points = [Labelled({"step": str(step)}, step) for step in range(5000)]
    result = Result("loss", 4999, {"loss": points, "hours": 2.0, "short": [1.0, 2.0]})
    text = result.text(max_bytes=10_000)
    values = json.loads(text)
    assert 5000 < len(text) <= 10_000
    assert (values["loss"][-1]["Value"], values["hours"], values["short"]) == (4999, 2, [1, 2])
    assert len(json.loads(result.text(None))["loss"]) == 5000


def test_rows_cover_every_kind_of_value_once():
    assert result_rows(RESULT.text()) == [
        ("latency_us", "size_8", 2),
        ("ns_per_day", "", 1.5),
        ("ticks", "0", 1),
        ("ticks", "1", 5),
        ("wall-ms", 'sys_b_user_a"\n', 3),
    ]
    assert metric_key("cpu (real time) bogo ops/s") == "cpu_real_time_bogo_ops_per_s"
    assert metric_key("time_(%") == "time__percent"


def test_rows_leave_out_what_is_no_number():
    assert result_rows("") == []
    assert result_rows('{"a": "x", "b": [null, true, NaN, {"Labels": 1}, [1]], "c": {}}') == []
    with pytest.raises(InvalidInputError, match="parseResult"):
        result_rows("ParserKeyNotFound")


def test_exposition_reads_back():
    families = text_string_to_metric_families(exposition("my-tool", RESULT, 1700000000))
    assert [(s.name, s.labels, s.value) for family in families for s in family.samples] == [
        ("my_tool_ns_per_day_val", {}, 1.5),
        ("my_tool_ticks_min_val", {}, 1),
        ("my_tool_ticks_max_val", {}, 5),
        ("my_tool_ticks_avg_val", {}, 3),
        ("my_tool_latency_us_val", {"Size": "8"}, 2),
        ("my_tool_wall_ms_val", {"user": 'a"\n', "sys": "B"}, 3),
        ("completion_timestamp_seconds", {}, 1700000000),
    ]


def test_grouping_path_keeps_text_as_text():
    assert grouping_path("j-1", "..", "", {"block-size": "a/b"}) == (
        "/metrics/job/j-1/benchmark@base64/Li4=/cluster@base64/=/block_size@base64/YS9i"
    )
    with pytest.raises(InvalidInputError, match="labels: 'job'"):
        grouping_path("j", "b", "c", {"job": "other"})
    with pytest.raises(InvalidInputError, match="job"):
        grouping_path("", "b", "c", {})
