"""Odd values in every argument and option of the commands that do not run a program."""

import os

from tests.input import odd, stories
from tests.input.playing import fresh, play
from tests.manifests.morphling.manifests import PARAMETER, changed, dumped
from tests.support.stack import Shell

# An argument can hold bytes that are not UTF-8, and cannot hold NUL.
WORDS = [*(text for text in odd.TEXTS if "\0" not in text), os.fsdecode(b"a\xff"), str(2**63)]
# Each `?` is an argument, or an option's value, and is followed by a sound one.
COMMANDS = """
    diagnose ?JOB
    diagnose ?JOB --history
    diagnose --file ?absent
    trace on ?JOB ?FP --for ?1s --ranks ?0
    trace on JOB --steps ?1
    trace off ?JOB ?FP
    trace show ?JOB
    trace export ?JOB --run ?RUN -o ?out.json
    trace capture ?JOB --steps ?1 --ranks ?0 --timeout ?1s
    advise ?JOB --max-memory ?1Gi --max-cpu ?1
    advise JOB --patch --role ?a --container ?a
    report ?JOB --kind ?job --run ?RUN -o ?out.html
    events ?JOB --type ?job --since ?1s --no-follow
    get ?experiment ?EXPERIMENT
    get experiment EXPERIMENT -o ?yaml
    logs ?EXPERIMENT --trial ?1
    export ?EXPERIMENT -o ?out.csv
    pause ?EXPERIMENT
    resume ?absent --trials ?1 --parallel ?1 --max-failures ?1 --timeout ?1s
    stop ?EXPERIMENT
    delete ?job ?absent
    build ?absent ?b --kind ?k
    builds ?absent
    compare ?BENCHMARK --by ?build --baseline ?one --build ?two --fail-on-regression ?5
    reparse ?BENCHMARK --parser ?pairs:score
    plan -f ?absent
    apply -f ?absent --image ?a=b --job ?a --build ?b
    parse --parser ?time ?absent
    tune --param ?x=1 --maximize ?a --limit ?a<1 --baseline ?x=1 --seed ?1 --trials ?1 -- absent
    tune --param x=1 --minimize a --goal ?1 --timeout ?1 --cpu ?1 --memory ?1Gi --gpus ?0 -- absent
    tune --param x=1 --minimize a --name ?a --job ?a --repeats ?1 --algorithm ?grid -- absent
    help ?tune
"""


def test_an_odd_argument_is_taken_or_refused(caller, bystander):
    names = {"RUN": fresh(), "EXPERIMENT": fresh(), "BENCHMARK": fresh()}
    play(caller, stories.job(names["RUN"]))
    play(caller, stories.experiment(names["EXPERIMENT"])[:1])
    play(caller, stories.benchmark(names["BENCHMARK"])[:3])
    known = {key: f"odd/{name}" for key, name in names.items()}
    known |= {"JOB": known["RUN"], "RUN": names["RUN"]}
    cases = [
        (words, place, text)
        for words in map(str.split, COMMANDS.strip().splitlines())
        for place, word in enumerate(words)
        if word[0] == "?"
        for text in WORDS
        # A file is written where it is asked for.
        if not (word.startswith("?out") and "/" in text)
    ]
    for words, place, text in odd.sample(cases, 150):
        arguments = [known.get(word.lstrip("?"), word.lstrip("?")) for word in words]
        arguments[place] = text
        with bystander.watching(f"{arguments!r:.200}"):
            bystander.cli(*arguments, statuses=(0, 1, 2))
    bystander.assert_all_is_well()


def test_a_run_keeps_its_name_role_labels_and_command(odd_stack, bystander):
    for text in ("训练 *.>$x", f"$(touch {odd.CANARY})", ".."):
        options = ("--name", text, "--role", text, "--labels", text)
        odd_stack.cli("run", *options, "--", "true", text, "\x1b[2J\n", cwd=odd_stack.home)
        with odd_stack.client() as client:
            run = client.job(text).run
        assert (run.job, run.labels) == (f"default/{text}", [text])
        assert (run.usage[0].role, run.command) == (text, ["true", text, "\x1b[2J\n"])
        bystander.show_job(text)
    bystander.assert_all_is_well()


def test_a_value_cannot_start_a_row_of_its_own(bystander, tmp_path):
    manifest = changed({f"{PARAMETER}.feasibleSpace.list": ["a\nb", "\u202ec"]})
    (file := tmp_path / "manifest").write_bytes(dumped(manifest))
    rows = bystander.cli("plan", "-f", str(file), statuses=[0]).splitlines()[2:]
    assert [row.split() for row in rows] == [["1", "a\\nb"], ["2", "\\u202ec"]]


def test_a_terminal_that_lacks_a_script_gets_escapes(tmp_path):
    (log := tmp_path / "log").write_text('{"训": 1}', encoding="utf-8")
    shell = Shell(PYTHONIOENCODING="ascii")
    assert "\\u8bad = 1" in shell.cli("parse", "--parser", "jsonl:训", log).stdout
