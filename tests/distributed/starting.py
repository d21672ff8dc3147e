"""Ranks on 127.0.0.1, started as mlx.launch starts them."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from tests.support import ROOT, start


def free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def ranks(folder, *commands, size=None, env=None, **options):
    """A command is its arguments, or a Python script and then those."""
    hosts = folder / "hosts.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(size or len(commands))]))
    with ExitStack() as running:
        processes = []
        for rank, command in enumerate(commands):
            own = {"env": os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hosts)} | (env or {}), "text": True}
            if "\n" in str(command[0]):
                streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
                process = subprocess.Popen([sys.executable, "-c", *map(str, command)], cwd=ROOT, **own, **streams)
            else:
                process = start(*command, **own, **options)
            processes.append(running.enter_context(process))
            running.callback(process.kill)
        yield processes


def ended(process):
    """Its status, stdout, and the lines of stderr that are not MLX's own."""
    output, errors = process.communicate(timeout=240)
    assert "Traceback" not in errors, errors
    return process.returncode, output, [line for line in errors.splitlines() if not line.startswith("[ring]")]


def together(folder, count, *command):
    """Rank 0's JSON. The others print nothing."""
    with ranks(folder, *[[*command, "-t", "1", "--distributed", "--json"]] * count) as processes:
        (status, output, errors), *workers = map(ended, processes)
    assert (status, workers) == (0, [(0, "", [])] * (count - 1)), errors
    return json.loads(output)
