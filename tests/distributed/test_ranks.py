"""Two and three processes, against one."""

import json
import os
import pty
import re
import signal
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from tests import families
from tests.distributed.starting import ended, free_ports, ranks, together
from tests.models import BLOCKY, write_endless
from tests.server.running import CHAT, TEXT, Client, serving
from tests.support import cli, cli_json, data_file, refusal, tool, validate

pytestmark = pytest.mark.usefixtures("native")
QUICK = {"METAL_DECODE_RANK_TIMEOUT": "5"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_endless(
        tmp_path_factory.mktemp("ranks") / "m.gguf", replace(BLOCKY, layers=4, intermediate_size=256), "Q8_0"
    )


def patched(*lines):
    return "\n".join([*lines, "from metal_decode.cli import main", "main()"])


@pytest.mark.slow
@pytest.mark.parametrize(("count", "sampling"), [(2, []), (3, ["--temp", "4", "--seed", "1", "--draft", "off"])])
def test_the_tokens_and_their_logprobs_are_those_of_one_process(path, tmp_path, count, sampling):
    command = ["generate", path, "the fox " * 40, "-n", "100", "--logprobs", "2", *sampling]
    got, expected = together(tmp_path, count, *command), cli_json(*command)
    assert (got["tokens"], got["logprobs"]) == (expected["tokens"], expected["logprobs"])
    assert (got["accepted"] > 0) == (not sampling)


def port_of(process):
    return int(next(found[1] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:(\d+)", line))))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("llama", 3), ("qwen35moe", 2), ("deep gemma4", 3), ("gpt-oss", 2)])
def test_a_server_shares_passes_and_reuses_prefixes_as_one_process_does(path, tmp_path, name, count):
    model = path if name == "llama" else families.write(name, tmp_path / "m.gguf", "Q8_0")
    document, fields = (
        np.random.default_rng(0).integers(260, 300, 400).tolist(),
        {"ignore_eos": True, "logprobs": 1, "max_tokens": 30},
    )
    prompts = [document, [[*document, 270], [*document, 280], [1, 2]], [*document[:200], 5], [*document[:200], 6]]

    def answers(client):
        found = [client.ask(TEXT, fields | {"prompt": prompt})[1] for prompt in prompts]
        return [each["choices"] for each in found], found[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving(model) as alone:
        expected, _ = answers(alone)
    with ranks(tmp_path, *[["serve", model, "--port", "0", "-t", "1", "--distributed"]] * count) as processes:
        got, cached = answers(Client(port_of(processes[0])))
        for each in reversed(processes):  # As a terminal's Ctrl-C does.
            each.send_signal(signal.SIGINT)
        assert [ended(each)[0] for each in processes] == [0] * count
    assert (got, cached >= 180) == (expected, True)


@pytest.mark.slow
def test_verify_checks_the_split_model_against_reference(path, tmp_path):
    got, expected = together(tmp_path, 2, "verify", path, "-n", "32"), cli_json("verify", path, "-n", "32")
    assert (got["passed"], got["parts"]) == (True, expected["parts"])


@pytest.mark.slow
def test_bench_reports_each_rank_and_is_compared_with_no_single_machine(path, tmp_path):
    work = ["bench", path, "-n", "4", "-r", "3", "-p", "8", "-d", "0,16", "--width", "1,2"]
    validate(record := together(tmp_path, 3, *work))
    for arm in record["arms"]:
        assert sum(rank["layers"] for rank in arm["ranks"]) == 4
        assert min(min(rank["peak_memory_bytes"], rank["device_ms"]) for rank in arm["ranks"]) > 0
        assert arm["device_ms"] == pytest.approx(sum(rank["device_ms"] for rank in arm["ranks"]))
        assert 0 < arm["wire_ms"] <= arm["orchestration_ms"]
        assert {"swiglu Q8_0+Q8_0", "rank 2: swiglu Q8_0+Q8_0"} <= {check["name"] for check in arm["checks"]}
    (split := tmp_path / "split.json").write_text(json.dumps(record))
    cli(*work, "-t", "1", "-o", tmp_path / "one.json")
    assert "ranks" in refusal("report", split, "--baseline", tmp_path / "one.json")
    assert "on the wire" in cli("report", split).stdout
    row = json.loads(data_file("llama-bench/conda-9222-cpu.json").read_text())[0]
    same = {"model_size": record["model"]["tensor_bytes"], "model_n_params": record["model"]["parameters"]}
    row |= same | {"model_filename": "m.gguf", "n_threads": 1, "n_gen": 4, "n_prompt": 0}
    (tmp_path / "peer.json").write_text(json.dumps([row]))
    assert cli_json("report", split, tmp_path / "peer.json")["records"][0]["comparisons"] == []
    assert cli_json("report", tmp_path / "one.json", tmp_path / "peer.json")["records"][0]["comparisons"]


@pytest.mark.slow
def test_a_rank_whose_check_fails_voids_the_bench(path, tmp_path):
    command = ["bench", path, "-n", "2", "-t", "1", "--distributed"]
    strict = patched("from metal_decode.kernels.cpu import CpuKernels", "CpuKernels.tolerance = 0")
    with ranks(tmp_path, command, [strict, *command]) as processes:
        (status, output, errors), _ = map(ended, processes)
    assert (status, output, errors[-1].startswith("error: rank 1: the cpu kernels failed their check")) == (1, "", True)


@pytest.mark.slow
def test_a_model_that_fits_only_in_parts_runs(path, tmp_path):
    small = patched(
        "from metal_decode.utils import machine", f"machine.memory_bytes = lambda: {int(path.stat().st_size * 0.8)}"
    )
    with ranks(tmp_path, *[[small, "generate", path, "a", "-n", "2", "--distributed"]] * 2) as processes:
        assert [ended(each)[0] for each in processes] == [0, 0]
    with ranks(tmp_path, [small, "generate", path, "a", "-n", "2"]) as (alone,):
        assert "--distributed" in ended(alone)[2][-1]


@pytest.mark.slow
def test_the_portable_kernels_do_not_mix_with_the_other_instruction_sets(path, tmp_path):
    command = ["generate", path, "a", "-n", "2", "--distributed"]
    portable = [patched("import os", "os.environ['METAL_DECODE_CPU_ISA'] = 'portable'"), *command]
    with ranks(tmp_path, command, portable) as processes:
        (status, output, errors), _ = map(ended, processes)
    assert (status, output) == (1, "")
    assert errors[-1].startswith("error: rank 1 would run the portable kernels, which round unlike rank 0's")
    with ranks(tmp_path, portable, portable) as processes:
        assert [ended(each)[0] for each in processes] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("what", ["file", "missing", "option", "command", "version"])
def test_a_mismatch_is_one_line(path, endless, tmp_path, what):
    command = ["generate", path, "a", "-n", "2", "--distributed"]
    older = patched("from importlib import metadata", "metadata.version = lambda name: '0.0'")
    other, named = {
        "file": ([command[0], endless, *command[2:]], "rank 2 has another model file (endless.gguf"),
        "missing": ([command[0], "gone.gguf", *command[2:]], "rank 2: "),
        "option": ([*command, "--temp", "1"], "rank 2 was given other options than rank 0 (--temp)"),
        "command": (["verify", path, "--distributed"], "the command"),
        "version": ([older, *command], "rank 2 runs version metal-decode 0.0"),
    }[what]
    with ranks(tmp_path, command, command, other) as processes:
        statuses, outputs, errors = zip(*map(ended, processes), strict=True)
    ((line,), *rest) = errors
    assert (statuses, set(outputs), rest) == ((1, 1, 1), {""}, [[], []])
    assert line.startswith("error: ")
    assert named in line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "victim", "count", "named"),
    [
        (signal.SIGKILL, 1, 2, "has died"),
        (signal.SIGKILL, 1, 3, "has died"),
        (signal.SIGKILL, 0, 3, "has died"),
        (signal.SIGTERM, 2, 3, "was interrupted"),
        (signal.SIGSTOP, 1, 3, "has stalled"),
        (signal.SIGSTOP, 0, 3, "has stalled"),
    ],
)
def test_a_rank_that_dies_or_stalls_ends_the_others_by_name(path, tmp_path, number, victim, count, named):
    with ranks(tmp_path, *[["generate", path, "a", "-t", "1", "--distributed"]] * count, env=QUICK) as processes:
        assert processes[0].stdout.read(20)
        processes.pop(victim).send_signal(number)
        for status, _, errors in map(ended, processes):
            (line,) = (line for line in errors if line.startswith("error: "))
            assert (status, line.startswith(f"error: rank {victim} {named}")) == (1, True)


@pytest.mark.slow
def test_an_idle_server_outlasts_the_timeout_and_still_notices_a_death(path, tmp_path):
    with ranks(tmp_path, *[["serve", path, "--port", "0", "-t", "1", "--distributed"]] * 2, env=QUICK) as (
        first,
        second,
    ):
        client = Client(port_of(first))
        with pytest.raises(subprocess.TimeoutExpired):
            first.wait(6)
        assert client.ask(CHAT, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2})[0] == 200
        second.kill()
        status, _, errors = ended(first)
    assert (status, sum(line.startswith("error: rank 1 has died") for line in errors)) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["pass", "reserve"])
def test_a_task_that_hangs_is_a_stall_though_its_process_lives(path, tmp_path, task):
    hangs = patched(
        "import time",
        "from metal_decode.distributed import transport, worker",
        f"transport._PASS_TIMEOUTS, worker.PipelineWorker.on_{task} = 0.2, lambda *given: time.sleep(999)",
    )
    command = ["generate", path, "a", "--distributed"]
    with ranks(tmp_path, command, [hangs, *command], env=QUICK) as processes:
        for status, _, errors in map(ended, processes):
            assert (status, any(line.startswith("error: rank 1 has stalled, though") for line in errors)) == (
                1,
                True,
            )


@pytest.mark.slow
def test_a_damaged_message_is_never_used(path, tmp_path):
    garbles = patched("import zlib", "crc = zlib.crc32", "zlib.crc32 = lambda data: crc(data) + (b'pass' in data)")
    command = ["generate", path, "a", "-n", "3", "--distributed"]
    with ranks(tmp_path, command, [garbles, *command]) as processes:
        status, output, errors = ended(processes[0])
    assert (status, output, any("arrived damaged" in line for line in errors)) == (1, "", True)


@pytest.mark.slow
def test_ctrl_c_ends_every_rank_and_blames_none(path, tmp_path):
    with ranks(tmp_path, *[["generate", path, "a", "-t", "1", "--distributed"]] * 2) as processes:
        assert processes[0].stdout.read(20)
        for each in processes:
            each.send_signal(signal.SIGINT)
        (status, _, errors), other = map(ended, processes)
    assert (status, errors[-1], other) == (130, "Interrupted.", (130, "", []))


@pytest.mark.parametrize("file", [[], ["-f", "-"]])
def test_a_terminal_from_ssh_is_not_taken_for_the_prompt(path, tmp_path, file):
    keyboard, terminal = pty.openpty()
    with ranks(tmp_path, *[["generate", path, *file, "-n", "1", "--distributed"]] * 2, stdin=terminal) as processes:
        assert ended(processes[0])[2][-1].startswith("error: mlx.launch never ends")
    os.close(keyboard)
    os.close(terminal)


def test_a_rank_that_never_starts_is_not_awaited_for_ever(path, tmp_path):
    brief = patched("from metal_decode.distributed import transport", "transport._START_TIMEOUTS = 0.01")
    with ranks(tmp_path, [brief, "generate", path, "a", "--distributed"], size=2) as (alone,):
        status, _, (line,) = ended(alone)
    assert (status != 0, line.startswith("error: not every rank started")) == (True, True)


def test_without_a_launcher_it_says_how_to_start(path):
    assert "mlx.launch -n 2" in refusal("generate", path, "a", "--distributed")


@pytest.mark.slow
@pytest.mark.parametrize("prompt", [["the fox"], []], ids=["given", "piped"])
def test_under_mlx_launch_only_rank_0_prints_and_a_piped_prompt_is_refused(path, prompt):
    command = ["generate", str(path), *prompt, "-n", "9", "-t", "1"]
    launch = [
        tool("mlx.launch"),
        "-n",
        "2",
        "-p",
        str(free_ports(1)[0]),
        "--",
        tool("metal-decode"),
        *command,
        "--distributed",
    ]
    done = subprocess.run(launch, input="unread", capture_output=True, text=True, timeout=240)
    assert done.stdout == (cli(*command).stdout if prompt else "")
    assert (done.stderr.count("error: mlx.launch never ends"), "warning" in done.stderr) == (not prompt, False)
