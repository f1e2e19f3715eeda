import json
import statistics

import pytest

from tests.cli.load.llm.streams import shared_words
from trimtab_cli.load.llm.prompt_file import read_prompts
from trimtab_cli.load.llm.prompts import OwnPrompts, Prompt, RandomPrompts
from trimtab_core.errors import InvalidInputError

HI = [{"role": "user", "content": "Hi é"}]
LINES = '{"prompt": "Hi é"}\n{"prompt": "Bye", "max_tokens": 3}\n'


def test_lengths_have_the_stated_mean_and_spread_in_every_run():
    first, second = ([RandomPrompts(200, 50, 0.5).prompt(n) for n in range(100)] for _ in "12")
    lengths = [len(prompt.content.split()) for prompt in first]
    assert lengths == [len(prompt.content.split()) for prompt in second]
    assert statistics.mean(lengths) == pytest.approx(200, rel=0.01)
    assert 100 <= min(lengths) < 110 < 290 < max(lengths) <= 300
    assert statistics.mean(prompt.output_tokens for prompt in first) == pytest.approx(50, rel=0.02)
    assert len({prompt.content[:60] for prompt in first + second}) == 200


def test_prompts_share_the_stated_prefix_and_no_more():
    prompts = RandomPrompts(200, 1, spread=0.5, shared_prefix=120, tokens_per_word=2)
    assert shared_words(prompts.prompt(n).content for n in range(20)) == 60


def test_own_prompts_are_new_to_the_cache_after_the_system_prompt():
    system = {"role": "system", "content": "Be brief"}
    own = [Prompt([system, *HI], 1)]
    first, second = (OwnPrompts(own).prompt(0).content for _ in "12")
    assert first[0] == second[0] == system
    assert first[1] != second[1]
    assert first[1]["content"].endswith("\nHi é")
    assert OwnPrompts(own, verbatim=True).prompt(7).content == [system, *HI]


@pytest.fixture
def read(tmp_path):
    def run(content, chat=True):
        file = tmp_path / "prompts.jsonl"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(file, 9, chat=chat)

    return run


@pytest.mark.parametrize(
    "content",
    [
        LINES.strip(),
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\n\ufeff"),
        LINES.replace("\n", ",\n"),
        LINES.replace("3", '"3.0"').replace("prompt", "Prompt"),
        json.dumps([json.loads(line) for line in LINES.splitlines()], indent=2),
    ],
    ids=["no last break", "Windows", "PowerShell", "joined", "commas", "a table's", "an array"],
)
def test_a_file_is_read_however_it_was_saved(read, content):
    assert {(each.content, each.output_tokens) for each in read(content)} == {
        ("Hi é", 9),
        ("Bye", 3),
    }


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ("a\u2028b", Prompt("a\u2028b", 9)),
        ({"text": "Hi", "output_length": 4, "id": 1}, Prompt("Hi", 4)),
        ({"instruction": "Add", "input": "1 1", "output": "2"}, Prompt("Add\n\n1 1", 9)),
        ({"messages": [*HI, {"role": "assistant", "content": "Hello"}]}, Prompt(HI, 9)),
        ({"prompt": HI, "max_tokens": None, "output_tokens": float("nan")}, Prompt(HI, 9)),
        (HI, Prompt(HI, 9)),
        (
            {"conversations": [{"from": "human", "value": "Hi é"}, {"from": "gpt", "value": "Oh"}]},
            Prompt(HI, 9),
        ),
        ({"body": {"messages": HI, "tools": [], "model": "x"}}, Prompt(HI, 9, {"tools": []})),
    ],
)
def test_the_usual_shapes_of_a_line(read, row, prompt):
    assert read(json.dumps(row, ensure_ascii=False)) == [prompt]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        (LINES + "Tell me a story", "line 3: not JSON"),
        (LINES + '{"prompt": "cut', "line 3: not JSON"),
        ("[" * 100_000, "line 1: not JSON"),
        (LINES + '\n{"answer": "4"}', "line 4: no prompt"),
        ('[{"prompt": "a"}, {"prompt": " "}]', "item 2: no prompt"),
        ('{"prompt": "a", "max_tokens": 0}', "line 1: max_tokens must be"),
        ('{"messages": [{"role": "user", "content": 1}]}', "line 1: write each message"),
        (LINES.encode("latin-1"), "line 1: not UTF-8"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_by_its_line(read, content, message):
    with pytest.raises(InvalidInputError, match=f"--prompts: .*{message}"):
        read(content)


def test_messages_need_the_chat_api(read):
    with pytest.raises(InvalidInputError, match="--endpoint"):
        read(json.dumps({"messages": HI}), chat=False)
