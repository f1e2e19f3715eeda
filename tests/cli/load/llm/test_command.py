"""`trimtab load --api openai` against real sockets. No bound needs a quick machine."""

import json
import statistics

import pytest

from tests.cli.load.llm.streams import DONE, delta, event, shared_words, text, usage
from tests.cli.load.test_command import printed_metrics
from trimtab_cli.load.llm.endpoint import read_endpoint
from trimtab_cli.load.target import Target

pytestmark = pytest.mark.server
BRIEFLY = ("--api", "openai", "--concurrency", 2, "--duration", "0.2s")
KEY = "plain-words"
PROBES = 4


def response(status, body):
    """The server closes the connection after it and does not say so, as llama.cpp does."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(content), content)


def prompt_of(request):
    return request.get("prompt") or request["messages"][-1]["content"]


def tokens_in(request):
    """A template of 30 tokens, and a tokenizer that needs two for each word."""
    return 30 + 2 * len(prompt_of(request).split())


@pytest.fixture
def llm(server, monkeypatch):
    """`llm.refuse` gets a request's JSON, and may return a response in place of the stream."""

    def respond(number):
        request = server.requests[number - 1]
        if request.method == "GET":
            return response(200, {"data": server.models})
        asked = json.loads(request.body)
        server.asked.append(asked)
        tokens = asked.get("max_tokens") or asked["max_completion_tokens"]
        stream = (text("a") if "prompt" in asked else delta(content="a")) * tokens
        ending = usage(tokens, tokens_in(asked)) if "stream_options" in asked else b""
        return server.refuse(asked) or response(200, stream + ending + DONE)

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    server.respond, server.refuse, server.asked = respond, lambda asked: None, []
    server.models = [{"id": "base"}, {"id": "adapter", "parent": "base"}]
    return server


def test_prompts_have_the_stated_lengths_and_no_run_repeats_one(load, llm):
    lengths = ("--prompt-tokens", 300, "--output-tokens", 9, "--shared-prefix", 100)
    done = load(llm.url, *BRIEFLY, *lengths, "--body", '{"temperature": 0}')
    metrics = printed_metrics(done.stdout)
    assert next(iter(metrics)) == "output_tokens_per_second"
    assert 0 < metrics["ttft_p50_ms"] <= metrics["ttft_p99_ms"] <= metrics["e2e_p99_ms"]
    assert (metrics["prompt_tokens"], metrics["output_tokens"], metrics["errors"]) == (300, 9, 0)
    assert not printed_metrics(done.stderr)
    timed = llm.asked[PROBES:]
    assert statistics.mean(map(tokens_in, timed)) == 300
    assert shared_words(map(prompt_of, timed)) in (50, 51)
    assert {(r["model"], r["ignore_eos"], r["temperature"]) for r in timed} == {("base", True, 0)}
    load(llm.url, *BRIEFLY, *lengths)
    assert len({prompt_of(each) for each in llm.asked}) == len(llm.asked)


@pytest.mark.parametrize(
    ("typed", "options", "path"),
    [
        ("v1/", (), "/v1/chat/completions"),
        ("team/v1/completions?a=b", (), "/team/v1/completions?a=b"),
        ("team", ("--endpoint", "completions"), "/team/v1/completions"),
    ],
)
def test_the_url_is_taken_as_people_type_it(load, llm, typed, options, path):
    load(llm.address + "/" + typed, *BRIEFLY, "--model", "m", *options)
    assert {request.path for request in llm.requests} == {path}
    assert {"messages" in asked for asked in llm.asked} == {"chat" in path}


def test_fields_that_the_server_refuses_are_left_out(load, llm):
    def refuse(asked):
        if "ignore_eos" in asked:
            return response(422, {"detail": "Unexpected fields in the request: {'ignore_eos'}"})
        if "max_tokens" in asked:
            return response(400, {"error": {"message": "Unsupported: use max_completion_tokens"}})
        return response(400, b"bad request") if "stream_options" in asked else None

    llm.refuse = refuse
    result = load(llm.url, *BRIEFLY, "--output-tokens", 7, "--json")
    assert (result["metrics"]["errors"], result["metrics"]["output_tokens"]) == (0, 7)
    assert "no usage" in result["caveats"][0]


def test_it_waits_for_a_model_to_load_and_sends_the_users_prompts(load, llm, tmp_path):
    llm.refuse = lambda asked: len(llm.asked) < 8 and response(503, {"error": "Loading model"})
    (tmp_path / "p.jsonl").write_text('{"prompt": "Why?", "max_tokens": 6}\n')
    result = load(llm.url, *BRIEFLY, "--prompts", tmp_path / "p.jsonl", "--json")
    assert (result["metrics"]["errors"], result["metrics"]["output_tokens"]) == (0, 6)
    assert prompt_of(llm.asked[-1]).endswith("\nWhy?")
    assert "ignore_eos" not in llm.asked[-1]


def test_failed_streams_are_counted_and_the_key_is_never_shown(load, llm):
    failed = response(200, delta(content="a") + event(error={"message": f"{KEY} is tired"}) + DONE)
    llm.refuse = lambda asked: len(llm.asked) > PROBES and asked is llm.asked[PROBES] and failed
    result = load(llm.url, *BRIEFLY, "--json", OPENAI_API_KEY=KEY)
    assert {request.headers["Authorization"] for request in llm.requests} == {f"Bearer {KEY}"}
    assert result["errors"] == {"error in the reply": 1}
    assert result["error_messages"] == {"error in the reply": "*** is tired"}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (response(401, {"error": f"{KEY} is wrong"}), "HTTP 401: *** is wrong; the key in the"),
        (response(400, {"message": "too long"}), "HTTP 400: too long; check"),
        (response(200, delta(content="a")), "stream cut short"),
    ],
    ids=["key", "request", "stream"],
)
def test_what_waiting_cannot_cure_fails_at_once(load, llm, reply, message):
    llm.refuse = lambda asked: reply
    assert message in load(llm.url, *BRIEFLY, "--api-key-env", "K", status=1, K=KEY).stderr


@pytest.mark.parametrize(
    ("url", "variable", "is_sent"),
    [
        ("http://127.0.0.2:8000", "", True),
        ("http://LocalHost:8000", "", True),
        ("http://[::1]:8000", "", True),
        ("http://0.0.0.0:8000", "", True),
        ("https://llm.example", "", True),
        ("http://llm.example", "OPENAI_API_KEY", True),
        ("http://llm.example", "", False),
        ("http://localhost.example", "", False),
        ("http://192.0.2.7:8000", "", False),
    ],
)
def test_a_key_crosses_a_network_in_the_clear_only_if_it_is_named(url, variable, is_sent):
    """This only builds the request, and sends nothing."""
    environment = {"OPENAI_API_KEY": KEY}
    found = read_endpoint(Target(url), environment, kind="", model="", key_variable=variable)
    assert (KEY in repr(found.target.headers)) == is_sent
    assert ("add --api-key-env OPENAI_API_KEY" in found.key_cure) != is_sent


def test_the_servers_reason_for_failing_some_requests_is_shown(load, llm):
    refusal = response(400, {"error": "The context is full."})
    llm.refuse = lambda asked: len(llm.asked) > PROBES and asked is llm.asked[PROBES] and refusal
    assert "Errors: 1 x HTTP 400 (The context is full)." in load(llm.url, *BRIEFLY).stdout


def test_a_url_with_no_list_of_models_is_blamed_and_not_the_model(load, llm):
    llm.respond = lambda number: 404
    assert "URL: no model is listed there (HTTP 404)" in load(llm.url, *BRIEFLY, status=2).stderr


def test_a_request_that_hangs_is_a_timeout_and_counts_as_latency(load, llm):
    llm.refuse = lambda asked: len(llm.asked) == PROBES + 1 and llm.hang()
    options = ("--concurrency", 1, "--duration", "0.1s", "--timeout", "4s", "--json")
    result = load(llm.url, "--api", "openai", *options)
    assert result["errors"] == {"timeout": 1}
    assert result["metrics"]["ttft_p99_ms"] > 3900


def test_a_rate_beyond_the_client_ends_and_shows_how_late_it_was(load, llm):
    options = ("--rate", 10**6, "--duration", "0.5s", "--connections", 8, "--timeout", "4s")
    metrics = load(llm.url, "--api", "openai", *options, "--json")["metrics"]
    assert metrics["within_limit"] == 0
    assert metrics["ttft_p99_ms"] > 100


def test_one_of_several_models_is_not_guessed(load, llm):
    llm.models = [{"id": "a"}, {"id": "b"}]
    assert (
        "--model: name the model; the server lists a, b" in load(llm.url, *BRIEFLY, status=2).stderr
    )


@pytest.mark.parametrize(
    "options",
    [
        ("--concurrency", 2),
        ("--api", "grpc"),
        ("--rate", 1, *BRIEFLY),
        ("--ttft-limit", 500, *BRIEFLY),
        ("--shared-prefix", 256, *BRIEFLY),
        ("--spread", "nan", *BRIEFLY),
        ("--body", '{"stream": false}', *BRIEFLY),
        ("--api-key-env", KEY, *BRIEFLY),
        ("--api-key-env", "PATH", "-H", "Authorization: Basic b25l", *BRIEFLY),
    ],
    ids=lambda options: options[0],
)
def test_bad_options_are_refused_by_name(load, llm, options):
    errors = load(llm.url, *options, status=2).stderr
    assert f"trimtab: {options[0]}: " in errors
    assert KEY not in errors
    assert not llm.requests
