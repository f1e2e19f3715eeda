"""A real llama.cpp server, and a model of random weights that it loads at once."""

import itertools
import json
import os
import shutil
import string
import subprocess
from pathlib import Path

import gguf
import numpy as np

from tests.support.stack import Shell, free_port
from tests.support.tools import require_tool

_WIDTH, _HEADS, _LAYERS = 64, 4, 2


def llama_server():
    """The one on the PATH, and else the one of `.ci/run`."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return shutil.which("llama-server") or require_tool(
        str(cache / "trimtab/llama/bin/llama-server")
    )


def load_alone(server, load):
    """Runs the shell commands of a search's result on a free port. Returns the load's metrics."""
    shell, port = Shell(), free_port()
    server = server.replace("--port 8000", f"--port {port}")
    load = load.replace("127.0.0.1:8000", f"127.0.0.1:{port}")
    assert all(str(port) in line for line in (server, load))
    with (
        shell.spawn("sh", "-c", server, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
        shell.spawn("sh", "-c", f"{load} --json") as client,
    ):
        return json.loads(client.communicate()[0])["metrics"]


def tiny_model(folder):
    """It reads any text, byte by byte, and writes two-letter words without end."""
    kinds = gguf.TokenType
    silent = [("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL)]
    silent += [(f"<0x{byte:02X}>", kinds.BYTE) for byte in range(256)]
    pairs = itertools.product(string.ascii_lowercase, repeat=2)
    tokens = [*silent, *((f"\u2581{a}{b}", kinds.NORMAL) for a, b in pairs)]
    writer = gguf.GGUFWriter(path := Path(folder) / "tiny.gguf", "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_scores([0.0] * len(tokens))

    rng, ones = np.random.default_rng(0), np.ones(_WIDTH, np.float32)

    def weights(rows=_WIDTH):
        return rng.standard_normal((rows, _WIDTH), np.float32)

    # A byte alone is not text, and the end would cut a reply short, so neither is ever likely.
    output = weights(len(tokens))
    output[: len(silent)] = 0
    writer.add_tensor("token_embd.weight", weights(len(tokens)))
    writer.add_tensor("output_norm.weight", ones)
    writer.add_tensor("output.weight", output)
    for layer in range(_LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", weights() / _WIDTH)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
