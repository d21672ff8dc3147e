"""What programs can rely on, as plain data. To freeze a release:  python -m tests.released.surface > VERSION.json"""

import csv
import inspect
import io
import json
import re
import tempfile
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import patch

import click
from click.testing import CliRunner

import metal_decode
from metal_decode.bench.load_monitor import LoadMonitor
from metal_decode.cli import main
from tests.models import write_endless, write_gguf
from tests.support import start


def _parameter(parameter):
    default = parameter.to_info_dict()["default"]
    given = list(default) if isinstance(default, list | tuple) else [default]
    return {
        "takes": "nothing" if getattr(parameter, "is_flag", False) else parameter.nargs,
        "required": parameter.required,
        "default": ",".join(str(value) for value in given if value is not None),
        "repeatable": ["yes"] * parameter.multiple,
        "choices": list(getattr(parameter.type, "choices", [])),
    }


def commands(model):
    found = {}
    models = {f"models {name}": command for name, command in main.commands["models"].commands.items()}
    for name, command in {"": main, **main.commands, **models}.items():
        arguments = [p for p in command.params if isinstance(p, click.Argument)]
        found[name] = {f"argument {index}": _parameter(p) for index, p in enumerate(arguments)}
        found[name] |= {spelling: _parameter(p) for p in command.params if p not in arguments for spelling in p.opts}
    return found


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        p.name: {
            "position": None if p.kind == p.KEYWORD_ONLY else index,
            "required": p.default is p.empty,
            # A dataclass may gain fields, so only its name is frozen.
            "default": None if p.default is p.empty else repr(p.default).partition("(temp")[0],
        }
        for index, p in enumerate(parameters)
    }


def python_api(model):
    llm = metal_decode.load(model)
    found = {name: _signature(getattr(metal_decode, name)) for name in ("load", "benchmark", "Sampling")}
    for value in (llm, llm.generate("a", max_tokens=1), metal_decode.Sampling()):
        members = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
        found[f"{type(value).__name__} members"] = {
            name: _signature(member) if inspect.ismethod(member) else type(member).__name__
            for name, member in members.items()
        }
    public = {name: getattr(metal_decode, name) for name in metal_decode.__all__}
    errors = {name: value for name, value in public.items() if name.endswith("Error")}
    bases = {name: [base.__name__ for base in error.__mro__] for name, error in errors.items()}
    return found | {"names": list(public), "errors": bases}


def _keys(value, path=""):
    """The path of every key, with the kinds of value found there."""
    if isinstance(value, dict) and not path.endswith(".tensor_types"):
        return {key for name, item in value.items() for key in _keys(item, f"{path}.{name}")}
    if isinstance(value, list):
        return {path, path + "[]"} | {key for item in value for key in _keys(item, path + "[]")}
    return {path} | ({f"{path}: {type(value).__name__}"} if value is not None else set())


def outputs(model):
    def run(*words):
        return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False).stdout

    record, trace = model.with_name("record.json"), model.with_name("wrong.trace")
    trace.write_text("step=0 token=5\nstep=1 token=5\n")
    (text := model.with_name("text")).write_text("the cat sat on the mat " * 4)
    work = ("-n", 2, "-r", 2, "-p", 2, "-t", 1)
    runs = {
        "bench": ("bench", model, *work),
        "compare": ("compare", model, *work, "--peer", "metal-decode", "--rounds", 2, "-o", record),
        "generate": ("generate", model, "-p", "a", "-n", 2),
        "tokenize": ("tokenize", model, "a"),
        "verify": ("verify", model, "--kernels", "reference"),
        "verify --trace": ("verify", model, "--trace", trace),
        "inspect": ("inspect", model),
        "profile": ("profile", model),
        "perplexity": ("perplexity", model, "-f", text, "-c", 16, "--base", model),
        "report": ("report", record, "--baseline", record),
    }
    with patch.object(LoadMonitor, "_conditions", return_value=()):  # A disturbed host leaves the gate's figures null.
        found = {name: sorted(_keys(json.loads(run(*words, "--json")))) for name, words in runs.items()}
    # These depend on the machine and its moment: only their keys are frozen.
    unsteady = (
        ".warnings[].",
        ".host.commit:",
        ".reason:",
        ".host.peak_gb_per_s:",
        ".kernel_ns:",
        ".smallest_slowdown:",
    )
    found = {name: [key for key in keys if not any(part in key for part in unsteady)] for name, keys in found.items()}
    columns = next(csv.reader(io.StringIO(run("report", record, "--format", "csv"))))
    return found | {"csv": sorted(columns)}


def environment(model):
    source = "".join(path.read_text() for path in Path(metal_decode.__file__).parent.rglob("*.py"))
    return {"variables": sorted(set(re.findall(r'"((?:METAL_DECODE|LLAMA|MODEL|OLLAMA)_[A-Z_]+)"', source)))}


def http(model):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "logprobs": True, "top_logprobs": 1}
    text = {"prompt": "a", "max_tokens": 2, "logprobs": 0}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    requests = {
        "health": ("/health", None),
        "models": ("/v1/models", None),
        "chat": ("/v1/chat/completions", chat),
        "chat, streamed": ("/v1/chat/completions", chat | streamed),
        "completion": ("/v1/completions", text),
        "completion, streamed": ("/v1/completions", text | streamed),
        "error": ("/v1/completions", {"prompt": "a", "max_tokens": "many"}),
    }

    def keys(port, path, body):
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            documents = re.findall(r"^(?:data: )?(\{.*)$", connection.getresponse().read().decode(), re.M)
        return sorted(
            key for key in _keys(list(map(json.loads, documents))) if ".top_logprobs[]." not in key or "content" in key
        )

    with start("serve", write_endless(model.with_name("endless.gguf")), "--port", 0, text=True) as server:
        try:
            port = next(int(match[1]) for line in server.stderr if (match := re.search(r":(\d+)/v1", line)))
            return {name: keys(port, *request) for name, request in requests.items()}
        finally:
            server.terminate()


PARTS = {"commands": commands, "python": python_api, "outputs": outputs, "environment": environment, "http": http}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        path = write_gguf(Path(scratch, "tiny.gguf"))
        parts = {name: describe(path) for name, describe in PARTS.items()}
    lines = (
        f' "{part}": {{\n' + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n }"
        for part, entries in parts.items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")
