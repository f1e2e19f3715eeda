"""The expected texts are what Go 1.26's text/template prints for the same data."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab_manifests.gotemplate import Budget, Template, TemplateError
from trimtab_manifests.gotemplate.functions import FUNCTIONS

DATA = {"a": "1", "name": "héllo <w>", "l": ["cpu", "4", ""], "e": ""}
RENDERED = [
    ("{{.a}} {{ .l }} {{.missing}} {{.missing.deeper}}", "1 [cpu 4 ] <no value> <no value>"),
    ('thread{{if ne .a "1"}}s{{end}}', "thread"),
    ('{{ if ne (index .l 1) "0" -}}\n  - x\n{{- end }}', "- x"),
    ("a \n{{- /* a }} comment */ -}}\n b{{-3}}", "ab-3"),
    ("{{if .e}}1{{else if .missing}}2{{else}}3{{end}}", "3"),
    ("{{with .e}}1{{else with .a}}[{{.}}]{{end}}", "[1]"),
    ("{{range $i, $v := .l}}{{$i}}={{$v}}{{$.a}},{{end}}", "0=cpu1,1=41,2=1,"),
    ("{{range .missing}}x{{else}}none{{end}} {{range 3}}{{.}}{{end}}", "none 012"),
    ("{{range 5}}{{if eq . 1}}{{continue}}{{end}}{{if gt . 2}}{{break}}{{end}}{{.}}{{end}}", "02"),
    ("{{range $k, $v := .}}{{$k}} {{end}}", "a e l name "),
    ("{{$x := 1}}{{if true}}{{$x := 2}}{{end}}{{$x}}{{if true}}{{$x = 3}}{{end}}{{$x}}", "13"),
    ('{{.a | printf "%s-%s" "n" | len}}', "3"),
    ('{{or .e .missing "x"}} {{and .a .e 1}} {{or 1 (index .l 9)}} {{not .e}}', "x  1 true"),
    ('{{eq .a "2" "1"}} {{eq .missing "1"}} {{lt "10" "9"}} {{ge 2 2}}', "true false true true"),
    ('{{len .name}} {{index .a 0}} {{index . "a"}} {{slice .l 1 2}}', "10 49 1 [4]"),
    ('{{print 1 2 "a" 3}} {{println .a 2}}', "1 2a3 1 2\n"),
    (
        '{{printf "%05d|%-4s|%.2f|%q|%#x" -42 "a" 1.5 .l 255}}',
        '-0042|a   |1.50|["cpu" "4" ""]|0xff',
    ),
    ('{{printf "%d %s" .a}} {{printf "%[2]s" "a" "b"}}', "%!d(string=1) %!s(MISSING) b"),
    ("{{010}} {{0x1F}} {{1_000}} {{1e3}} {{1234567.0}} {{'a'}}", "8 31 1000 1000 1.234567e+06 97"),
    ('{{"\\u00e9\\xc3\\xa9\\t}}"}}{{`\\n`}}', "éé\t}}\\n"),
    ("{{html .name}} {{js .name}}", "héllo &lt;w&gt; héllo \\u003Cw\\u003E"),
    ("{{urlquery .name}}", "h%C3%A9llo+%3Cw%3E"),
    ('{{define "t"}}[{{.}}]{{end}}{{template "t" .a}}{{block "b" .l}}{{len .}}{{end}}', "[1]3"),
]


@pytest.mark.parametrize(("source", "text"), RENDERED)
def test_renders_as_go_does(source, text):
    assert Template(source).render(DATA) == text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a\n  {{ .a | upper }}", "line 2, column 11: the function upper is not supported"),
        ("{{call .a}}", "line 1, column 3: the function call is not supported"),
        ("{{1i}}", "line 1, column 3: complex numbers are not supported"),
        ("x {{ .a", "line 1, column 3: this {{ is never closed"),
        ("{{if .a}}", "line 1, column 3: this if needs an {{end}}"),
        ("{{end}}", "this end belongs to no if"),
        ("{{ .cpu-limit }}", 'index . "a-b"'),
        ("{{$x}}", "$x is not defined"),
        ("{{break}}", "only inside a range"),
        ("{{eq .a 1}}", 'write "1" for 1'),
        ("{{index .l 3}}", "index 3 is out of range"),
        ("{{range .a}}{{end}}", "cannot range over string"),
        ("{{range .l}}{{.a}}{{end}}", "an item is $.a"),
        ('{{template "t"}}', "no template 't'"),
    ],
)
def test_a_refusal_gives_the_place_and_the_cause(source, message):
    with pytest.raises(TemplateError) as refusal:
        Template(source).render(DATA)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "source",
    [
        "{{range 1000000000}}{{end}}",
        "{{range 1000}}{{range 1000}}{{range 1000}}x{{end}}{{end}}{{end}}",
        '{{$s := "ab"}}{{range 100}}{{$s = print $s $s}}{{end}}',
        '{{define "t"}}{{template "t"}}{{template "t"}}{{end}}{{template "t"}}',
        '{{define "t"}}{{if 1}}{{template "t" ' + "(not " * 45 + "1" + ")" * 45 + "}}{{end}}{{end}}"
        '{{template "t"}}',
        '{{printf "%999999999d" 1}}',
        '{{printf "' + "%9999[1]d" * 1000 + '" 1}}',
        "{{" + "(" * 5000 + "1" + ")" * 5000 + "}}",
        "{{if 0}}" + "{{else if 0}}" * 5000 + "{{end}}",
    ],
    ids=range(9),
)
def test_expansion_without_bound_is_refused(source):
    with pytest.raises(TemplateError, match=r"too many steps|more than|up to"):
        Template(source).render(DATA)


def test_renderings_share_a_budget():
    template, budget = Template("{{range 100}}x{{end}}"), Budget(300)
    assert template.render(DATA, budget) == "x" * 100
    with pytest.raises(TemplateError, match="too many steps"):
        template.render(DATA, budget)


_VALUES = [
    *(".", ".a", ".l", ".e", ".name", ".x", ".a.b", "$", "nil", "true", "0", "1", "-1", "2.5"),
    *("1e999", "0x", "08", "9" * 20, "'a'", "''", '"t"', r'"\xff"', r'"\ud800"', r'"\q"', "`r`"),
    *('"%d"', '"%*s"', '"%[9]q"', '"%c%U"', '"%.3g%x"', '"%"'),
]
_WORDS = [
    *("$x", "$x,", ":=", "=", "|", "(", ")", "/*", "*/", "-", "if", "else", "end", "range"),
    *("with", "define", "template", "block", "break", "continue", *FUNCTIONS, *_VALUES),
]
_ACTIONS = st.lists(st.sampled_from(_WORDS), max_size=5).map(lambda w: "{{" + " ".join(w) + "}}")
_CALLS = st.tuples(
    st.sampled_from(list(FUNCTIONS)), st.lists(st.sampled_from(_VALUES), max_size=3)
).map(lambda call: "{{" + " ".join([call[0], *call[1]]) + "}}")


@pytest.mark.slow
@settings(max_examples=1500)
@given(st.lists(_ACTIONS | _CALLS | st.text("{}-\"'`\\ .$aé\n", max_size=8), max_size=3))
def test_any_template_renders_or_raises_our_error(parts):
    with suppress(TemplateError):
        Template("".join(parts)).render(DATA).encode()
