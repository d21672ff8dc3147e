"""Small helpers that tests share."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jsonschema
import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from metal_decode.cli import main

ROOT = Path(__file__).parent.parent


def unavailable(reason):
    """Skip; but CI installs everything, so there a missing tool or file is a failure."""
    if os.environ.get("METAL_DECODE_NO_SKIPS"):
        pytest.fail(reason)
    pytest.skip(reason)


def data_file(name):
    path = Path(os.environ.get("METAL_DECODE_TEST_DATA", ROOT.parent / "shared" / "data"), name)
    if not path.exists():
        unavailable(f"the test data has no {name}; see docs/development.md")
    return path


def tool(name):
    path = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    return path or unavailable(f"{name} is not on the PATH")


def run_tool(name, *arguments):
    command = [tool(name), *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    assert finished.returncode == 0, finished.stderr[-2000:]
    return finished.stdout


def cli(*arguments, stdin=None, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def refusal(*arguments, **options):
    """The one line with which a command refuses bad input. It gives a cause, then a remedy."""
    result = cli(*arguments, status=1, **options)
    lines = result.stderr.splitlines()
    assert [line for line in lines if line.startswith("error: ")] == lines[-1:]
    assert "; " in lines[-1]
    return lines[-1]


def relative_error(got, expected):
    got, expected = np.array(got, np.float64), np.array(expected, np.float64)
    assert got.shape == expected.shape
    return np.abs(got - expected).max() / np.abs(expected).max()


def warning_codes(record):
    return {warning["code"] for warning in record["warnings"]}


def validate(record):
    jsonschema.validate(record, json.loads((ROOT / "metal_decode/results/record.schema.json").read_text()))


def _as_a_user():
    """Heed Ctrl-C even if the tests run in the background, and permissions even if they run as root."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform == "linux" and os.geteuid() == 0:
        drop_from_bounding_set, overrides = 24, (1, 2)
        for capability in overrides:
            ctypes.CDLL(None).prctl(drop_from_bounding_set, capability, 0, 0, 0)


def start(*arguments, **options):
    """A command in a process of its own."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [sys.executable, "-m", "metal_decode", *map(str, arguments)]
    return subprocess.Popen(command, preexec_fn=_as_a_user, **options)


def finish(*arguments, **options):
    """Its status, stdout and stderr, which never holds a traceback."""
    with start(*arguments, text=True, **options) as process:
        output, errors = process.communicate(timeout=300)
    assert "Traceback" not in (errors or "")
    return process.returncode, output, errors


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=ROOT)


def until(condition, seconds=60):
    for _ in range(round(seconds * 100)):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


def assert_ended(pids_file, seconds=2):
    """Wait for the processes that the file lists to end."""

    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    until(lambda: not any(is_running(int(pid)) for pid in pids_file.read_text().split()), seconds)
