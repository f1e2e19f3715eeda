"""The short form of the llama.cpp example, against the real server."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.llama import llama_server, load_alone, tiny_model
from tests.support.stack import TRIMTAB


def test_llama_cpp_is_tuned_and_its_winner_serves_by_itself(stack, tmp_path):
    server = shlex.join([llama_server(), "-m", str(tiny_model(tmp_path)), "-c", "4096"])
    load = "--api openai --concurrency {users} --prompt-tokens 64 --output-tokens 8 --duration 0.5s"
    result = stack.json(
        *("tune", "--serve", f"{server} --port {{port}} -t {{threads}} -np {{slots}} -b {{batch}}"),
        *("--param=threads=1", "--param=slots=2,9999", "--param=batch=64", "--param=users=1,2"),
        *("--where=slots * users < 10000", "--algorithm=grid", "--confirm=0"),
        *("--maximize=output_tokens_per_second", "--limit=ttft_p95_ms<=60000"),
        *("--", TRIMTAB, "load", "http://127.0.0.1:{port}", *load.split()),
    )
    first, second, refused = result["trials"]
    assert [each["runs"][0]["server_reused"] for each in (first, second)] == [False, True]
    assert [each["metrics"]["errors"] for each in (first, second)] == [0, 0]
    # llama.cpp allows far fewer slots.
    assert (refused["values"]["slots"], refused["reason"]) == (9999, "ServiceCrashed")
    front = result["front"]
    assert (front["throughput"], front["latency"]) == ("output_tokens_per_second", "ttft_p95_ms")
    assert result["best"]["number"] in [point["trial"] for point in front["points"]]
    alone = load_alone(result["deploy"], result["load_command"])
    assert (alone["errors"], alone["concurrency"]) == (0, result["best"]["values"]["users"])
    assert 0 < alone["ttft_p95_ms"] <= 60000


@pytest.mark.parametrize(("script", "program"), [("llama_cpp", "llama-server"), ("vllm", "vllm")])
def test_an_example_is_accepted(stack, tmp_path, script, program):
    """The server is a stand-in that writes its arguments down and fails."""
    (tmp_path / program).write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/words; exit 1\n')
    (tmp_path / program).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(TRIMTAB).parent), os.environ["PATH"]])
    words = [ROOT / f"examples/llm/{script}.sh", "a model", "--json", "--max-failures=0"]
    options = {"env": {"PATH": path}, "stderr": subprocess.DEVNULL}
    with stack.spawn(*words, "--oversubscribe", "--cold", **options) as tune:
        result = json.loads(tune.communicate()[0])
    assert result["trials"][0]["reason"] == "ServiceCrashed"
    started = (tmp_path / "words").read_text()
    assert "a model" in started
    assert "{" not in started
