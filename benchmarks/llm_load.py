"""How true `trimtab load --api openai` measures, and what it costs beside AIPerf.

It always loads a server with known delays. With --aiperf, both clients load that server, and with
--llama-server and --gguf they also take turns at a real one. Install AIPerf in an environment of
its own. The figures mean nothing on a busy machine.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import psutil

from tests.support.stack import TRIMTAB, free_port
from tests.support.waiting import wait_for

_TTFT, _ITL, _TOKENS = 0.2, 0.02, 128
_REAL_STREAMS, _REAL_PROMPT_TOKENS, _REAL_OUTPUT_TOKENS = 2, 32, 16
_POLL_SECONDS = 0.5

Figures = dict[str, float]


@contextmanager
def _serving(command: Sequence[object], port: int) -> Iterator[str]:
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_for(lambda: _tokens_served(url) >= 0, ignoring=(OSError,))
            yield url
        finally:
            server.kill()


def _tokens_served(url: str) -> float:
    with build_opener(ProxyHandler({})).open(f"{url}/metrics") as reply:
        return float(re.findall(rb"(?m)^llamacpp:tokens_predicted_total (\S+)", reply.read())[0])


def _watch(command: Sequence[object], url: str) -> tuple[str, float]:
    """Run a client. Returns its output, and the microseconds of CPU that it took for a token.

    Only the time while tokens flow is counted, which leaves out AIPerf's long start.
    """
    used: dict[int, float] = {}
    samples: dict[float, float] = {}
    before = _tokens_served(url)
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "OPENAI_API_KEY": ""}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        client = psutil.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=environment
        )
        while client.poll() is None:
            tokens = _tokens_served(url)
            with suppress(psutil.NoSuchProcess):
                for process in (client, *client.children(recursive=True)):
                    used[process.pid] = sum(process.cpu_times()[:2])
                if tokens > before:
                    samples.setdefault(tokens, sum(used.values()))
            time.sleep(_POLL_SECONDS)
        output.seek(0)
        errors.seek(0)
        if client.returncode:
            sys.exit(f"{command[0]} failed:\n{output.read()[-2000:]}{errors.read()[-2000:]}")
        # The last sample may hold the work of writing a report.
        first, *_, last, _ = samples
        return output.read(), 1e6 * (samples[last] - samples[first]) / (last - first)


def _ours(url: str, prompt_tokens: float, output_tokens: int, *options: object) -> Figures:
    lengths = ("--prompt-tokens", round(prompt_tokens), "--output-tokens", output_tokens)
    command = (TRIMTAB, "load", url, "--api", "openai", "--model", "m", "--json")
    output, cpu = _watch([*command, *lengths, *options], url)
    return {**json.loads(output)["metrics"], "cpu_us_per_token": cpu}


def _theirs(
    arguments: argparse.Namespace, url: str, streams: int, output_tokens: int, waves: int
) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "url": url,
            "model": "m",
            "tokenizer": arguments.tokenizer,
            "endpoint-type": "chat",
            "concurrency": streams,
            "warmup-request-count": streams,
            "request-count": waves * streams,
            "num-dataset-entries": (waves + 1) * streams,
            "isl": _REAL_PROMPT_TOKENS,
            "osl": output_tokens,
            "extra-inputs": "ignore_eos:true",
            # With one seed, the prefix cache would answer every run but the first.
            "random-seed": time.time_ns() % 2**31,
            "workers-max": 1,
            "record-processors": 1,
            "ui": "none",
            "artifact-dir": folder,
        }
        flags = ("streaming", "use-server-token-count", "no-gpu-telemetry", "no-server-metrics")
        words = [word for name, value in options.items() for word in (f"--{name}", value)]
        _, cpu = _watch([arguments.aiperf, "profile", *words, *(f"--{f}" for f in flags)], url)
        result = json.loads((Path(folder) / "profile_export_aiperf.json").read_text())
    return {
        "ttft_mean_ms": result["time_to_first_token"]["avg"],
        "itl_mean_ms": result["inter_token_latency"]["avg"],
        "output_tokens_per_second": result["output_token_throughput"]["avg"],
        "cpu_us_per_token": cpu,
        "prompt_tokens": result["input_sequence_length"]["avg"],
        "errors": waves * streams - result["request_count"]["avg"],
    }


def known_delays(arguments: argparse.Namespace) -> dict[str, Figures]:
    """Each figure is a ratio to the truth, but for the CPU and the counts."""
    e2e = _TTFT + (_TOKENS - 1) * _ITL
    truth = {
        **{f"ttft_{kind}_ms": _TTFT * 1000 for kind in ("mean", "p50", "p99")},
        **{f"itl_{kind}_ms": _ITL * 1000 for kind in ("mean", "p50", "p99")},
        "e2e_p50_ms": e2e * 1000,
        "output_tokens_per_second": arguments.streams * _TOKENS / e2e,
    }
    port, streams = free_port(), arguments.streams
    command = (sys.executable, "-m", "benchmarks.harness.timed_llm", port, _TTFT, _ITL)
    with _serving(command, port) as url:
        load = (url, 256, _TOKENS, "--duration", arguments.seconds)
        runs = {
            "closed loop": _ours(*load, "--concurrency", streams),
            "open loop": _ours(*load, "--rate", streams / e2e),
        }
        if arguments.aiperf:
            runs["AIPerf"] = _theirs(arguments, url, streams, _TOKENS, waves=3)
    return {
        name: {key: round(run[key] / true, 4) for key, true in truth.items() if key in run}
        | {key: round(run[key]) for key in ("cpu_us_per_token", "errors")}
        for name, run in runs.items()
    }


def real_server(arguments: argparse.Namespace) -> dict[str, dict[str, str]]:
    """Each figure is the mean of the rounds, and their range."""
    port = free_port()
    command = (arguments.llama_server, "-m", arguments.gguf, "--port", port, "--metrics")
    runs: dict[str, list[Figures]] = {"AIPerf": [], "Trimtab": []}
    with _serving((*command, "-t", 1, "-np", _REAL_STREAMS, "-c", 1024), port) as url:
        for _ in range(arguments.rounds):
            peer = _theirs(arguments, url, _REAL_STREAMS, _REAL_OUTPUT_TOKENS, waves=5)
            load = ("--concurrency", _REAL_STREAMS, "--duration", arguments.seconds)
            runs["AIPerf"].append(peer)
            # AIPerf's lengths leave out the chat template, and ours take it in.
            runs["Trimtab"].append(_ours(url, peer["prompt_tokens"], _REAL_OUTPUT_TOKENS, *load))
    return {
        name: {key: _spread([run[key] for run in done]) for key in peer}
        for name, done in runs.items()
    }


def _spread(values: Sequence[float]) -> str:
    return f"{statistics.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256, help="0 skips the known delays")
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--aiperf", help="the program")
    parser.add_argument("--llama-server", help="the program")
    parser.add_argument("--gguf", help="the model for --llama-server")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.llama_server and not (arguments.aiperf and arguments.gguf):
        parser.error("--llama-server needs --aiperf and --gguf")
    figures: dict[str, dict[str, Any]] = {}
    if arguments.streams:
        figures["known delays"] = known_delays(arguments)
    if arguments.llama_server:
        figures["llama.cpp"] = real_server(arguments)
    if arguments.json:
        print(json.dumps(figures, indent=2))
        return
    for server, clients in figures.items():
        for client, values in clients.items():
            print(f"{server}, {client}:", *(f"\n  {key}: {each}" for key, each in values.items()))


if __name__ == "__main__":
    main()
