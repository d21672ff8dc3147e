"""What users and their programs rely on: the documented example, the public names, and a quick start."""

import pkgutil
import re
import subprocess
import sys

import metal_decode
from metal_decode.cli import main
from metal_decode.kernels import SETS
from metal_decode.kernels.base import Kernels
from tests.support import ROOT, cli, validate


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


def test_every_option_is_documented():
    manual = (ROOT / "docs/commands.md").read_text()
    for command in main.commands.values():
        for spellings in (parameter.opts for parameter in command.params if parameter.opts[0].startswith("-")):
            assert any(re.search(rf"`{spelling}\b", manual) for spelling in spellings), spellings


def test_no_kernel_set_inherits_from_another():
    assert {pkgutil.resolve_name(path).__bases__ for path in SETS.values()} == {(Kernels,)}


def test_help_imports_nothing_heavy():
    script = "import sys, metal_decode.cli; print({'numpy', 'mlx', 'rich', 'gguf'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_bad_usage_exits_with_2(tiny):
    assert "cannot go with" in cli("generate", tiny, "-T", "1", "-p", "a", status=2).stderr
    assert "0,512" in cli("bench", tiny, "-d", "deep", status=2).stderr
