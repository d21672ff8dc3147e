"""What users and their programs rely on: the documented example, the public names, and a quick start."""

import itertools
import pkgutil
import re
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import click
import pytest

import metal_decode
from metal_decode.cli import main
from metal_decode.kernels import SETS
from metal_decode.kernels.base import Kernels
from metal_decode.runtime import generation
from tests.support import ROOT, cli, cli_json, validate


@pytest.mark.slow
def test_the_documented_example_runs(smollm2, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert "Paris" in capsys.readouterr().out
    assert names["logits"].shape == (5, 49152)
    validate(names["record"])


def test_every_public_name_exists_and_is_documented():
    for name in metal_decode.__all__:
        assert getattr(metal_decode, name).__name__ == name
        assert f"`{name}" in (ROOT / "docs/python.md").read_text()


def test_the_version_is_the_projects():
    assert metal_decode.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_a_generations_timings_count_its_tokens_and_its_time(native, endless, monkeypatch):
    clock = itertools.count(step=0.25)
    monkeypatch.setattr(generation, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    llm = metal_decode.load(endless, draft="off")
    llm.generate([1, 270, 271, 272], max_tokens=1).read()
    answer = llm.generate([1, 270, 271, 280, 281], max_tokens=4)
    answer.read()
    assert answer.timings == {
        "cache_n": 3,
        **{"prompt_n": 2, "prompt_ms": 250, "prompt_per_token_ms": 125, "prompt_per_second": 8},
        **{"predicted_n": 4, "predicted_ms": 1000, "predicted_per_token_ms": 250, "predicted_per_second": 4},
    }


def test_chat_is_generate_with_the_chat_template(endless):
    options = ("--system", "be brief", "-n", "5")
    expected = cli_json("generate", endless, "--chat", "the dog", *options)
    assert expected["message"]["content"]
    assert (
        cli_json("chat", endless, "the dog", *options)
        == cli_json("chat", endless, *options, stdin="the dog")
        == expected
    )


COMMANDS = {**main.commands, **{f"models {name}": each for name, each in main.commands["models"].commands.items()}}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_documented_under_its_command_and_has_help(name):
    shared, *parts = re.split(r"^## (.*)$", (ROOT / "docs/commands.md").read_text(), flags=re.M)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    text = sections[name.split()[0]]
    text += shared + "".join(sections.get(linked, "") for linked in re.findall(r"\]\(#(\w+)\)", text))
    for option in (parameter for parameter in COMMANDS[name].params if isinstance(parameter, click.Option)):
        assert any(re.search(rf"`{spelling}[` ]", text) for spelling in option.opts), option.opts
        assert re.fullmatch(r"[A-Z0-9].*\.", option.help or ""), option.opts


def test_no_kernel_set_inherits_from_another():
    assert {pkgutil.resolve_name(path).__bases__ for path in SETS.values()} == {(Kernels,)}


def test_help_imports_nothing_heavy():
    script = "import sys, metal_decode.cli; print({'numpy', 'mlx', 'rich', 'gguf'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_bad_usage_exits_with_2(tiny):
    assert "cannot go with" in cli("generate", tiny, "-T", "1", "-p", "a", status=2).stderr
    assert "0,512" in cli("bench", tiny, "-d", "deep", status=2).stderr
