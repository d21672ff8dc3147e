"""Expected values from llama.cpp."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import gguf
import numpy as np

from tests.support import run_tool, tool

# Its CPU path rounds activations for every type but F32, and keys for a float16 cache.
_EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-ngl", "0", "-dev", "none")
TEXT = "the quick fox and the lazy ox"  # 20 tokens: llama-results can run out of room unless 4 divides the count.


def as_f32(path):
    converted = path.with_suffix(".f32.gguf")
    run_tool("llama-quantize", "--allow-requantize", path, converted, "F32")
    return converted


def llama_cpp_logits(path, text=TEXT):
    """The text's ids, and the logits at each of them."""
    results = path.with_suffix(".results")
    run_tool("llama-results", "-m", path, "-p", text, "-o", results, "-c", "256", *_EXACT)
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    tokens = tensors["tokens"].reshape(-1).tolist()
    return tokens, tensors["logits"].reshape(len(tokens), -1)


@contextmanager
def llama_server(path, *options, log=subprocess.DEVNULL):
    """Yields a function from prompt ids, a count and other fields to llama.cpp's greedy ids. It has a `port`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [tool("llama-server"), "-m", path, "--host", "127.0.0.1", "--port", str(port), "-c", "256", "-np", "1"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, body=None):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", body and json.dumps(body).encode())
        with opener.open(request, timeout=300) as response:
            return json.load(response)

    def greedy(prompt, count, **fields):
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "return_tokens": True, "cache_prompt": False}
        return ask("completion", body | fields)["tokens"]

    greedy.port = port

    with subprocess.Popen([*command, *_EXACT, *options], stdout=log, stderr=log) as server:
        try:
            for _ in range(600):
                try:
                    ask("health")
                    break
                except OSError:
                    assert server.poll() is None, "llama-server did not start"
                    time.sleep(0.1)
            yield greedy
        finally:
            server.kill()
