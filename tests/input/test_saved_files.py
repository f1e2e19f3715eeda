"""Each kind of file gives the same result however an editor or a shell saved it."""

import json

import pytest

from tests.analysis.data_parallel import Job
from tests.analysis.test_files import export, gpu_profile, markers, verdict
from tests.support.inline import InlineShell
from tests.support.stack import Shell
from trimtab.errors import InvalidInputError
from trimtab_cli.load.target import read_target
from trimtab_core.files import read_secret
from trimtab_core.switches import switch_values

WAYS = {
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}
SLOW = Job(slow={2: 1.8})


@pytest.fixture(params=WAYS)
def save(request, tmp_path):
    def write(file, text):
        (tmp_path / file).write_bytes(WAYS[request.param](text))
        return tmp_path / file

    return write


def test_a_secret(save):
    assert read_secret(save("token", " s3crét\n\n"), "TRIMTAB_TOKEN_FILE") == "s3crét"


def test_a_secret_in_a_legacy_encoding_is_refused_and_not_quoted(tmp_path):
    (file := tmp_path / "url").write_bytes("s3crét".encode("cp1252"))
    with pytest.raises(InvalidInputError, match=r"^line 1: not UTF-8 text; save URL as UTF-8$"):
        read_secret(file, "URL")


def test_the_mounted_switches(save):
    file = save("profilingSwitch", '{\n"fp": "ON ",\n"Step": "off"}\n')
    assert switch_values(file.read_bytes()) == {"FP": True, "Step": False}


def test_a_search_space(save, tmp_path):
    file = save("SYSCTL.INT", "# for the réseau\nnet.core.somaxconn = 1, 4\n")
    (plan,) = InlineShell(Shell(TRIMTAB_HOME=str(tmp_path))).json("plan", "-f", file)
    assert [(p["name"], p["low"], p["high"]) for p in plan["parameters"]] == [
        ("sysctl/net.core.somaxconn", "1", "4")
    ]


def test_a_json_body_is_sent_as_servers_read_it(save):
    target = read_target("server:80", {}, body_file=save("body.json", '{"text": "é"}\n'))
    assert target.body == '{"text": "é"}\r\n'.encode()
    assert target.headers == (("Content-Type", "application/json"),)


@pytest.mark.parametrize("body", [b"\xff\xfe\x00\xd8", b"\xef\xbb\xbfa,b\n", b"\0\0\0\1"])
def test_any_other_body_is_sent_as_it_is(tmp_path, body):
    (file := tmp_path / "body").write_bytes(body)
    target = read_target("server:80", {}, body_file=file)
    assert (target.body, target.headers) == (body, ())


@pytest.mark.parametrize("write", [export, markers])
def test_a_trace(save, tmp_path, write):
    path = write(SLOW.spans(), tmp_path)
    for file in tmp_path.rglob("*"):
        if file.is_file():
            save(file, file.read_text())
    assert verdict(path) == [("slow_rank", [2])]


def test_profiles_whose_times_are_quoted(save, tmp_path):
    for rank in range(SLOW.ranks):
        profile = json.loads(gpu_profile(SLOW, rank), parse_float=str)
        save(f"{rank}.json", json.dumps(profile, indent=1))
    assert verdict(tmp_path) == [("slow_rank", [2])]
