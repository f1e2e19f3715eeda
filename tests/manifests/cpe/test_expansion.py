import json
from collections import defaultdict
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.manifests.cpe.manifests import benchmark, items, job_spec, operator
from trimtab.errors import InvalidInputError
from trimtab_manifests.bundle import Bundle
from trimtab_manifests.cpe import names
from trimtab_manifests.cpe.manifest import stored_manifest

OTHER_KIND = {"name": "ripsaw"}
NODES = {
    "location": ".nodeSelector",
    "values": ["default", "fast"],
    "selector": {"matchLabels": {"ibm.com/zone": "1"}},
}


def plan(file):
    return Bundle.read(file).expand()[0]


def specs(spec, **iteration):
    file = benchmark("b", benchmarkSpec=spec, benchmarkOperator=OTHER_KIND, iteration=iteration)
    return [json.loads(run.spec) for run in plan(file).runs]


def test_jobs_have_upstreams_names_labels_and_order():
    iteration = {"iterations": items(maxprime=[3000])}
    assert plan(benchmark("sysbench", iteration=iteration)).runs[0].name == (
        "sysbench-cpeh-4087439416"
    )
    iteration = {"configurations": items(c=["x", "/y z"]), "iterations": items(i=[1, 2])}
    runs = plan(benchmark("b", iteration=iteration, repetition=2)).runs
    assert [run.values["i"] + run.values["c"] for run in runs] == ["1x", "2x", "1/y z", "2/y z"] * 2
    assert runs[-1].labels == {
        "cpe-benchmark": "b",
        "cpe-jobhash": runs[-1].name.removeprefix("b-cpeh-"),
        "build": "init",
        "repno": "1",
        "i": "2",
        "c": "y-z",
    }


def test_two_jobs_of_one_hash_get_different_names():
    seen = {}
    for value in map("{:x}".format, range(0, 10**15, 9_999_999_967)):
        for candidate in (value, value[::-1], value.upper() + "x"):
            twin = seen.setdefault(names.job_hash({"v": candidate}, "init", 0), candidate)
            if twin != candidate:
                iteration = {"iterations": items(v=[twin, candidate])}
                first, second = plan(benchmark("b", iteration=iteration)).runs
                assert second.name == f"{first.name}-2"
                return
    pytest.fail("no two values had one hash")


def test_interleaving_gives_every_combination_and_build_the_same_mean_position():
    file = benchmark("b", iteration={"configurations": items(c="xyz")}, repetition=4)
    positions = defaultdict(list)
    for position, job in enumerate(Bundle.read(file).benchmarks[0].matrix.interleaved("AB")):
        assert job.run == position // 6
        positions[job.build, job.values["c"]].append(position)
    assert [sum(each) for each in positions.values()] == [46] * 6


def test_a_template_gets_lists_and_ignores_locations():
    pair = {"name": "pair", "values": ["a;1"], "location": ".elsewhere"}
    spec = "x: {{ index .pair 0 }}\ny: {{ index .pair 1 }}\nz: {{ .unknown }}\nt: 1:30"
    assert specs(spec, iterations=[pair]) == [{"x": "a", "y": 1, "z": "<no value>", "t": "1:30"}]


def test_the_location_dialect_also_runs_the_value_that_is_there():
    pair = {"name": "pair", "location": ".p;.q", "values": ["2;b;extra", "nil", "3"]}
    assert specs("p: 1\nq: a\nformat: '{{.Id}}'", iterations=[pair]) == [
        {"p": p, "q": q, "format": "{{.Id}}"} for p, q in [(2, "b"), (1, "a"), (3, "a"), (1, "a")]
    ]


def test_one_missing_path_leaves_every_item_without_a_baseline():
    listed = [{"name": "p", "location": ".p", "values": ["2"]}, {"name": "q", "location": ".q"}]
    assert specs("p: 1", iterations=listed) == [{"p": 2}]


def test_node_selection_writes_the_labels_and_each_profile_but_default():
    zone = {"ibm.com/zone": "1"}
    assert specs("p: 1", nodeSelection=NODES) == [
        {"p": 1, "nodeSelector": zone},
        {"p": 1, "nodeSelector": {**zone, "profile": "fast"}},
    ]
    iteration = {"nodeSelection": NODES, "iterations": [{"name": "p", "location": ".p"}]}
    file = benchmark("b", benchmarkSpec="p: 1", benchmarkOperator=OTHER_KIND, iteration=iteration)
    assert plan(file).parameters[-1].choices == ["default", "fast", "nil"]
    assert Bundle.read(file).benchmarks[0].parallel == 1


def test_unknown_fields_are_kept_and_a_likely_slip_is_pointed_out():
    file = benchmark("b", exportDst=["prometheus"], repetitions=3, minimize=True, interval=5)
    (manifest,) = Bundle.read(file).benchmarks
    assert sorted(manifest.notes) == [
        "spec.minimize is ignored; it belongs in spec.iterationSpec",
        "spec.repetitions is ignored; did you mean repetition?",
    ]
    assert json.loads(manifest.text)["spec"]["exportDst"] == ["prometheus"]
    assert stored_manifest(manifest.text).text == manifest.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"benchmarkOperator": None}, "spec.benchmarkOperator: is required"),
        ({"benchmarkSpec": {"a": 1}}, "spec.benchmarkSpec: must be YAML in a string"),
        ({"benchmarkSpec": "a: {{ upper .x }}"}, "spec.benchmarkSpec: line 1, column 7"),
        ({"benchmarkSpec": "{{if false}}a: 1{{end}}"}, "spec.benchmarkSpec: it is empty"),
        ({"parserKey": "sysbenhc"}, "spec.parserKey: there is no parser"),
        ({"repetition": -1}, "spec.repetition: '-1' must be a whole number"),
        ({"trimtab": {"timeout": "1s"}}, "spec.trimtab.timeout: unknown field"),
        ({"trackBuildConfigs": [{}]}, "spec.trackBuildConfigs[0].name: is required"),
        ({"iteration": {"iterations": items(a=[])}}, "iterations[0].values: must not be empty"),
        (
            {"iteration": {"iterations": items(a=[1]), "configurations": items(a=[2])}},
            "iterations[0].name: a names two items",
        ),
        (
            {
                "benchmarkSpec": job_spec("true") + "x: {{ .a }}",
                "iteration": {"iterations": items(a=["fine", "[open"])},
            },
            "spec.benchmarkSpec, with a=[open: line",
        ),
        (
            {"iteration": {"iterations": items(a=range(1000), b=range(1000), c=range(1000))}},
            "make 1,000,000,000 jobs, and a benchmark has at most 10,000",
        ),
        ({"repetition": 10**9}, "make 1,000,000,000 jobs"),
        ({"script": "{{range 9999}}{{range 9999}}{{end}}{{end}}"}, "too many steps"),
        ({"script": "x" * 100_000, "repetition": 10_000}, "the specs of all jobs"),
    ],
)
def test_a_refusal_names_the_field(changes, message):
    with pytest.raises(InvalidInputError) as refusal:
        plan(benchmark("b", **changes))
    assert message in str(refusal.value)


def test_a_spec_that_is_no_job_is_still_shown_with_a_warning():
    found = plan(benchmark("b", benchmarkSpec="a: 1"))
    assert found.notes == ["apply would refuse it: spec.benchmarkSpec.template: is required"]
    assert json.loads(found.runs[0].spec) == {"a": 1}


def test_a_name_that_could_leave_the_folder_of_logs_is_refused():
    with pytest.raises(InvalidInputError, match=r"metadata\.name"):
        plan(benchmark(".."))


def test_one_file_may_hold_every_kind():
    space = {"kind": "ConfigMap", "metadata": {"name": "s"}, "data": {"vm.set": "a=x,y"}}
    file = b"---\n".join([operator("a/mpi"), benchmark("b"), yaml.safe_dump(space).encode()])
    assert [(each.kind, each.count) for each in Bundle.read(file).expand()] == [
        ("BenchmarkOperator", 0),
        ("Benchmark", 1),
        ("ConfigMap", 0),
    ]
    with pytest.raises(InvalidInputError, match=r"document 2: metadata\.name: an earlier"):
        Bundle.read(b"---\n".join([benchmark("b")] * 2))


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


_JUNK = st.sampled_from([None, "", "x", ".a[", "{{", "é\n", -1, 1.5, True, [], [[]], {}, {"a": []}])


def _whole_documents():
    listed = [{"name": "a", "values": ["1"], "location": ".backoffLimit"}]
    nodes = {**NODES, "selector": {"matchExpressions": [{"key": "k", "operator": "Exists"}]}}
    whole = benchmark(
        "b",
        iteration={"iterations": listed, "nodeSelection": nodes, "minimize": True},
        trackBuildConfigs=[{"name": "c", "kind": "K"}],
        trimtab={"jobTimeout": "1s", "regressionThreshold": "1%"},
    )
    helm = {"entity": "e", "repoName": "r", "url": "u", "password": "p"}
    other = operator("a/b", crd={"host": "h", "paths": ["/p"]}, deploySpec={"helm": helm})
    return [json.dumps(yaml.safe_load(file)) for file in (whole, whole, other)]


@pytest.mark.slow
@settings(max_examples=400)
@given(st.sampled_from(_whole_documents()), st.data())
def test_any_damage_to_a_manifest_raises_only_our_error(whole, data):
    document = json.loads(whole)
    holder, key = data.draw(st.sampled_from(list(_places(document))))
    holder[key] = data.draw(_JUNK)
    with suppress(InvalidInputError):
        plan(yaml.dump(document, Dumper=yaml.CSafeDumper).encode())


def test_an_escaped_apostrophe_is_read_as_gos_yaml_reads_it():
    spec = r"""
é: "it\'s \\' \\\' \" {{ .v }}"
single: 'a\''b'
plain: a\'b  # "\'
block: |
  "\'"
"""
    expected = {"é": "it's \\' \\' \" 'x", "single": "a\\'b", "plain": "a\\'b", "block": '"\\\'"\n'}
    assert specs(spec, iterations=items(v=["\\'x"])) == [expected]


@pytest.mark.parametrize(
    ("script", "location", "complaint"),
    [
        ("{{ .access }} {{ .Access }}", "", "'Access'; did you mean {{ .access }}?"),
        ('{{ if eq .acess "a" }}-s{{ end }}', "", "'acess'"),
        ('{{ with .access }}{{ index $ "block-size" }}{{ end }}', "", "'block-size'; list it"),
        ('{{ if eq .access "b" }}{{ .size }}{{ end }}', "", "'size'"),
        ("run {access}", "", "{access} is left as it is; write {{ .access }}"),
        ("run {{ .acess }}", ".mode", "'acess'"),
        ("docker inspect -f {{.Id}}", ".mode", ""),
        ("{{ .access }} ${access} awk {print} f'{access}'", "", ""),
    ],
)
def test_a_placeholder_that_no_item_fills_is_named(script, location, complaint):
    item = {"name": "access", "values": ["a", "b"], "location": location}
    notes = plan(benchmark("b", script, iteration={"iterations": [item]})).notes
    assert [complaint in note for note in notes] == [True] * bool(complaint)
