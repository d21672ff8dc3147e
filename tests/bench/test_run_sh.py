import json
import os
import subprocess

import pytest

from metal_decode.results.record import PINNED_COMMIT
from tests.fakes import calls_of, fake_llama_bench
from tests.support import ROOT, assert_ended, cli, run_tool, tool, until

SCRIPT = ROOT / "reference/llama_reference/run.sh"


def run_sh(*arguments, status=0, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    # /bin/bash is 3.2 on a Mac.
    finished = subprocess.run(["/bin/bash", SCRIPT, *arguments], env=environment, capture_output=True, text=True)
    assert finished.returncode == status, finished.stderr
    assert bool(finished.stdout) == (status == 0)
    return finished


def test_it_passes_shellcheck_and_names_the_same_pin():
    assert run_tool("shellcheck", SCRIPT) == ""
    assert f"pin={PINNED_COMMIT}\n" in SCRIPT.read_text()


def test_the_real_llama_bench_gives_json_on_stdout_and_the_rest_on_stderr(native, mixed):
    variables = {"LLAMA_BENCH": tool("llama-bench"), "MODEL_PATH": mixed, "LLAMA_REF_THREADS": 1}
    assert "LLAMA_REF_ALLOW_UNPINNED=1" in run_sh(status=1, **variables).stderr
    finished = run_sh("-p", "0", LLAMA_REF_ALLOW_UNPINNED=1, LLAMA_REF_N_GEN=3, LLAMA_REF_REPETITIONS=2, **variables)
    (row,) = json.loads(finished.stdout)
    assert (row["n_gen"], len(row["samples_ns"]), row["n_threads"], row["n_gpu_layers"]) == (3, 2, 1, 99)
    for part in (
        f"-m {mixed} -n 3 -r 2 -t 1 -ngl 99 -b 2048 -ub 512 -p 0",
        f"commit: {row['build_commit']}",
        f"{mixed.stat().st_size} bytes",
        f"back end: {row['backends']}",
        "| model",
        "NOT THE PIN",
        "NO GPU RAN",
        "THREAD-COUNT ASYMMETRY",
    ):
        assert part in finished.stderr


@pytest.mark.slow
def test_its_command_is_the_start_of_compares(tiny, tmp_path):
    binary = fake_llama_bench(tmp_path / "with space", tiny, gpu=True)
    errors = run_sh(LLAMA_BENCH=binary, MODEL_PATH=tiny).stderr
    assert "had 8 CPU threads" in errors
    assert "WARNING" not in errors
    cli("compare", tiny, "--llama-bench", binary, "-t", "8", "--rounds", "1")
    script, compare = calls_of(binary)[:2]
    expected = ["-m", str(tiny), "-n", "32", "-r", "5", "-t", "8", "-ngl", "99", "-b", "2048", "-ub", "512"]
    assert script == [*expected, "-o", "json", "-oe", "md"]
    assert compare[: len(expected)] == expected


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"LLAMA_BENCH": "/nowhere"}, "no llama-bench at /nowhere; build"),
        ({"MODEL_PATH": "/nowhere"}, "no model at /nowhere; download"),
        ({"LLAMA_REF_N_GEN": "many"}, "LLAMA_REF_N_GEN is 'many'"),
        ({}, "again with -v"),
    ],
)
def test_each_failure_says_what_to_do(tiny, tmp_path, variables, named):
    usual = {"LLAMA_BENCH": fake_llama_bench(tmp_path, tiny, fails_on=1), "MODEL_PATH": tiny}
    assert named in run_sh(status=1, **usual | variables).stderr


def test_a_drifted_checkout_is_refused_unless_allowed(tiny, tmp_path):
    fake_llama_bench(tmp_path / "build/bin", tiny)
    run_tool("git", "init", tmp_path)
    run_tool(
        "git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "--allow-empty", "-mx"
    )
    assert "has drifted" in run_sh(status=1, LLAMA_CPP_CHECKOUT=tmp_path, MODEL_PATH=tiny).stderr
    assert "NOT THE PIN" in run_sh(LLAMA_CPP_CHECKOUT=tmp_path, MODEL_PATH=tiny, LLAMA_REF_ALLOW_UNPINNED=1).stderr


def test_a_debug_build_is_refused(tiny, tmp_path):
    binary = fake_llama_bench(tmp_path, tiny, log="warning: asserts enabled, performance may be affected\n")
    assert "debug build" in run_sh(status=1, LLAMA_BENCH=binary, MODEL_PATH=tiny).stderr


@pytest.mark.slow
def test_llama_bench_ends_with_the_script(tiny, tmp_path):
    waits = "(here / 'new').write_text(str(os.getpid())); (here / 'new').rename(here / 'pids'); time.sleep(60)"
    (wrapper := tmp_path / "wrapper").write_text(
        f'#!/bin/sh\n{fake_llama_bench(tmp_path, tiny, also=waits)} "$@" | cat\n'
    )
    wrapper.chmod(0o755)
    variables = {"LLAMA_BENCH": str(wrapper), "MODEL_PATH": str(tiny)}
    with subprocess.Popen(["/bin/bash", SCRIPT], env=os.environ | variables) as process:
        until((tmp_path / "pids").exists)
        process.terminate()
    assert_ended(tmp_path / "pids")


def test_arguments_replace_the_defaults(tiny, tmp_path):
    binary = fake_llama_bench(tmp_path, tiny, gpu=True, also='row |= dict(devices=given["-dev"])')
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "LLAMA_BENCH": "",
        "LLAMA_CPP_CHECKOUT": "",
        "HOME": tmp_path,
    }
    errors = run_sh("-n", "4", "-m", str(tiny), "--ubatch-size", "8", "-dev", "none", **variables).stderr
    expected = f"-r 5 -t 8 -ngl 99 -b 2048 -n 4 -m {tiny} --ubatch-size 8 -dev none -o json -oe md"
    assert calls_of(binary) == [expected.split()]
    assert "every layer on the GPU" not in errors and "NO GPU RAN" in errors
    assert run_sh("--help", LLAMA_BENCH="/nowhere").stdout.startswith("Usage: ")
