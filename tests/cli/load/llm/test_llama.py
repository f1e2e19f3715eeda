"""Against a real llama.cpp server, whose own counts say what the prompts were."""

import subprocess

import pytest

from tests.support.llama import llama_server, tiny_model
from tests.support.stack import free_port

pytestmark = pytest.mark.server
LOAD = ("--api", "openai", "--duration", "1s", "--output-tokens", 12, "--wait", "2m", "--json")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    port, model = free_port(), tiny_model(tmp_path_factory.mktemp("model"))
    command = [
        llama_server(),
        "-m",
        model,
        "--port",
        str(port),
        "-t",
        "1",
        "-np",
        "1",
        "-c",
        "2048",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        yield f"http://127.0.0.1:{port}"
        server.kill()


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_the_server_counts_the_stated_tokens_and_caches_only_the_shared_prefix(load, url, endpoint):
    # This tokenizer takes words byte by byte, so a prompt's length varies by a few percent.
    options = (*LOAD, "--endpoint", endpoint, "--prompt-tokens", 1000, "--concurrency", 2)
    alone = load(url, *options)["metrics"]
    shared = load(url, *options, "--shared-prefix", 600)["metrics"]
    for metrics in (alone, shared):
        assert (metrics["errors"], metrics["output_tokens"]) == (0, 12)
        assert metrics["prompt_tokens"] == pytest.approx(1000, rel=0.2)
        assert 0 < metrics["ttft_p50_ms"] <= metrics["e2e_p50_ms"]
    assert alone["cached_tokens"] < 50
    assert shared["cached_tokens"] == pytest.approx(600, rel=0.25)


def test_a_files_prompt_is_cached_only_if_it_is_sent_verbatim(load, url, tmp_path):
    (tmp_path / "prompts").write_text(f'{{"prompt": "{"word " * 100}"}}')
    options = (*LOAD, "--prompts", tmp_path / "prompts", "--concurrency", 1)
    assert load(url, *options, "--verbatim")["metrics"]["cached_tokens"] > 200
    assert load(url, *options)["metrics"]["cached_tokens"] < 50


def test_a_prompt_beyond_the_context_fails_with_the_servers_words(load, url):
    errors = load(url, *LOAD[:-1], "--prompt-tokens", 5000, status=1).stderr
    assert "exceeds the available context" in errors
