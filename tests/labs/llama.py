"""A real llama.cpp server on the CPU. Its model is made here: one layer of random weights."""

import random
import struct
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.labs.support import free_port, require, wait_until

PROGRAMS = Path(__file__).parents[2] / ".labs/llama/bin"
_WIDTH, _ALIGNMENT = 32, 32
_UINT32, _INT32, _FLOAT32, _STRING, _ARRAY = 4, 5, 6, 8, 9  # GGUF's types.
_UNKNOWN, _CONTROL, _BYTE = 2, 3, 6  # Its kinds of token.


class LlamaServer:
    def __init__(self, folder):
        require("llama-server", path=PROGRAMS)
        self.folder, self.port = folder, free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._http = httpx.Client(base_url=f"http://{self.address}", timeout=60, trust_env=False)
        (folder / "tiny.gguf").write_bytes(tiny_model())

    def start(self):
        """Also after `stop`, on the same port. Its counters then begin again."""
        options = f"--model tiny.gguf --metrics --port {self.port} --threads 1 --ctx-size 1024"
        with (self.folder / "llama.log").open("ab") as log:
            command = [PROGRAMS / "llama-server", *options.split()]
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        wait_until(self._ready, "llama-server", seconds=60)

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def complete(self, prompt, tokens):
        """The reply's `usage`, as OpenAI's API has it."""
        # A random model writes bytes that are no text, so it is held to one letter.
        body = {"prompt": prompt, "max_tokens": tokens, "logit_bias": {str(3 + ord("a")): 100}}
        return self._http.post("/v1/completions", json=body).raise_for_status().json()["usage"]

    def _ready(self):
        assert self._process.poll() is None, (self.folder / "llama.log").read_text()[-2000:]
        try:
            return self._http.get("/health").is_success
        except httpx.TransportError:
            return False


def tiny_model():
    """A Llama in the GGUF format, with a token for each byte."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    sizes = {"context_length": 1024, "embedding_length": _WIDTH, "feed_forward_length": _WIDTH}
    sizes |= {"block_count": 1, "attention.head_count": 1}
    facts = {
        "general.architecture": _value(_STRING, "llama"),
        **{f"llama.{name}": _value(_UINT32, size) for name, size in sizes.items()},
        "llama.attention.layer_norm_rms_epsilon": _value(_FLOAT32, 1e-5),
        "tokenizer.ggml.model": _value(_STRING, "llama"),
        "tokenizer.ggml.tokens": _array(_STRING, tokens),
        "tokenizer.ggml.scores": _array(_FLOAT32, [0] * len(tokens)),
        "tokenizer.ggml.token_type": _array(_INT32, [_UNKNOWN, _CONTROL, _CONTROL, *[_BYTE] * 256]),
    }
    square = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()
    shapes = {"token_embd": (_WIDTH, len(tokens))}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (_WIDTH,))
    shapes |= {f"blk.0.{name}": (_WIDTH, _WIDTH) for name in square}
    head = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(facts))
    head += b"".join(_plain(_STRING, name) + value for name, value in facts.items())
    weights, chance = b"", random.Random(1)
    for name, shape in shapes.items():
        head += _plain(_STRING, f"{name}.weight")
        head += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, len(weights))
        count = shape[0] * (shape[1] if shape[1:] else 1)
        weights += struct.pack(f"<{count}f", *(chance.gauss(0, 0.02) for _ in range(count)))
    return head + bytes(-len(head) % _ALIGNMENT) + weights


def _plain(kind, value):
    if kind == _STRING:
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack({_UINT32: "<I", _INT32: "<i", _FLOAT32: "<f"}[kind], value)


def _value(kind, value):
    return struct.pack("<I", kind) + _plain(kind, value)


def _array(kind, values):
    return struct.pack("<IIQ", _ARRAY, kind, len(values)) + b"".join(
        _plain(kind, v) for v in values
    )


@pytest.fixture
def llama(tmp_path):
    server = LlamaServer(tmp_path)
    server.start()
    yield server
    server.stop()
