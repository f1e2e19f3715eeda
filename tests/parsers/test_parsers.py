import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.parsers.disguises import DISGUISES, NOISE
from tests.parsers.samples import SAMPLES
from trimtab.errors import InvalidInputError
from trimtab_core.result_rows import result_rows
from trimtab_parsers import Labelled, NoResultError, find_parser
from trimtab_parsers.pushgateway import exposition
from trimtab_parsers.registry import BUILT_IN

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def parsed(name, log=None):
    return find_parser(name)(SAMPLES[name][0] if log is None else log)


def test_every_built_in_parser_has_a_sample():
    assert len(BUILT_IN.keys() & SAMPLES.keys()) == len(BUILT_IN) >= 17


@pytest.mark.parametrize("name", SAMPLES)
def test_result_however_the_log_was_saved(name):
    log, key, value = SAMPLES[name]
    result = parsed(name)
    assert (result.key, result.value) == (key, value)
    for how, disguise in DISGUISES.items():
        found = parsed(name, disguise(log))
        assert (found.key, found.value) == (key, value), how
        # The noise has a name=value pair of its own.
        assert found == result or name == "pairs:qps", how


@pytest.mark.parametrize("name", sorted(SAMPLES.keys() - {"default"}))
def test_no_result_has_a_reason(name):
    with pytest.raises(NoResultError, match="the log is empty"):
        parsed(name, b"")
    with pytest.raises(NoResultError, match="the log has"):
        parsed(name, NOISE)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fio", {"slat_usec_avg": 1.5005, "slat_usec_max": 12345, "clat_usec_avg": 2250}),
        ("fio", {"bw_kib_per_sec_avg": 1220 * 1024, "bw_kib_per_sec_per": 99.5}),
        ("fmtrain", {"trainEnd": 1704067210, "total_hours": 0.5}),
        ("iperf3", {"sender_avg_Kbits_ps": 825, "receiver_total_KBytes": 100}),
        ("megatron", {"lm loss": [Labelled({"iteration": "1", "rank": "3"}, 9)]}),
        ("mlperf", {"99.00 percentile latency (ns)": 1200, "target_qps": None}),
        ("stress", {"cpu (usr/sys time) bogo ops/s": 101.01, "vm bogo ops": 50}),
        ("sysbench", {"total_operations_per_sec": 1024.5}),
        ("time", {"milliseconds": Labelled({"user": "250", "sys": "10"}, 61001)}),
        ("tpcc", {"efc": 93.7, "audit": 0}),
    ],
)
def test_other_values(name, expected):
    values = parsed(name).values
    assert {key: values.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "log", "value"),
    [
        ("time", "real 1.25\nuser 0.50\nsys 0.00", 1250),
        ("time", "real\t0m 1.25s\nuser\t0m 0.50s\nsys\t0m 0.00s", 1250),
        ("time", "real\t0m1,250s\nuser\t0m0,500s\nsys\t0m0,000s", 1250),
        ("time", "0.50user 0.00system 1:01.25elapsed 1%CPU", 61250),
        ("time", "0.50user 0.00system 1:00:01elapsed 1%CPU", 3601000),
        ("fio", "  read : io=1024.0KB, bw=2048.0KB/s, iops=512, runt=  500msec", 512),
        ("fio", " read: IOPS=9, BW=1KiB/s\n iops : min=9, avg=9.5\n write: IOPS=1.5k", 1509.5),
        ("sysbench", "  read:  IOPS=640.00 10.00 MiB/s (10.49 MB/s)\n write: IOPS=0 0 MiB/s", 10),
        ("sysbench", "100.00 MB transferred (50.50 MB/sec)", 50.5),
        ("sysbench", "transactions: 100 (9.95 per sec.)\nqueries: 2000 (199.00 per sec.)", 9.95),
        ("iperf3", "[  5] 0.00-1.00 sec 1.00 MBytes 1.00 MBytes/sec receiver", 8.388608),
        ("iperf3", "[5][RX-C] 0.00-1.00 sec 1 GBytes 8.59 Gbits/sec receiver", 8590),
    ],
)
def test_other_versions_and_forms(name, log, value):
    assert parsed(name, log).value == value


@pytest.mark.parametrize(
    ("name", "log", "reason"),
    [
        ("iperf3", "[  5] 0.00-1.20 sec 0.00 Bytes 0.00 bits/sec receiver", "above zero"),
        ("fmtrain", "Beginning training\ntrainloss = 2\ntrainloss = nan", "trainloss is nan"),
        ("osu", "# OSU MPI Latency Test\n# Size Latency (us)\n8 1.5", "size 1048576"),
        ("codait", "=== NoWatson_NLP_Benchmark\ns,n\n1,2", "1 of the 3"),
        ("coremark", "Iterations/Sec : 1e999", "is inf"),
        ("pairs:qps", "qps=5\nqps=1,23,4", "qps=1,23,4, not a finite number"),
        ("pairs:qps", "rps=5", "only for rps"),
        ("jsonl:loss", '{"loss": 1}\n{"loss": NaN}', "loss is 'NaN'"),
        ("jsonl:loss", '{"loss": 1}\n{"loss": null}', "loss is 'null'"),
        ("jsonl:loss", '{"loss": 1}\n{"loss": nan}', "is not JSON"),
        ("jsonl:loss", '{"loss":' + "[" * 100_000, "no JSON line"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_run_is_not_scored(name, log, reason):
    with pytest.raises(NoResultError, match=reason):
        parsed(name, log)


_SCRAPS = st.sampled_from(
    [*"\n\r :=|,()%#-0", "", "nan", "-inf", "1e999", "9" * 400, "٣", "²", "\ud800", "\x1b[", "{\n"]
)


@st.composite
def damaged(draw, log):
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(log)))
        end = start + draw(st.sampled_from([0, 1, 3, 10, 60]))
        log = log[:start] + draw(_SCRAPS | st.text(max_size=5)) + log[end:]
    return log


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
@seeded
@given(data=st.data())
def test_any_log_gives_a_usable_result_or_our_error(name, data):
    others = st.sampled_from([sample[0] for sample in SAMPLES.values()])
    log = data.draw(damaged(SAMPLES[name][0]) | st.binary(max_size=50) | others)
    parser = find_parser(name)
    with contextlib.suppress(NoResultError):
        result = parser(log)
        assert json.dumps(result.value, allow_nan=False)
        assert result_rows(result.text())
        assert exposition(parser.kind, result, 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@settings(seeded, max_examples=400)
@given(st.sampled_from(["", "regex:", "pairs:", "jsonl:"]), damaged(r"(?i)(?P<a>[\d.]{1,9})+"))
def test_any_name_gives_a_parser_or_our_error(kind, rest):
    with contextlib.suppress(InvalidInputError):
        assert find_parser(kind + rest).kind
