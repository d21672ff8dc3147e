"""A llama-bench that a test controls. Its output is made up, in the real one's keys."""

import json
import sys

from metal_decode import hub
from metal_decode.bench import host
from metal_decode.bench.workload import model_facts

_SCRIPT = """#!{python}
import json, os, pathlib, subprocess, sys, time
here, words, row = pathlib.Path(__file__).parent, sys.argv[1:], json.loads({row!r})
if __file__.endswith("/llama") and words.pop(0) != "bench":
    sys.exit("error: unknown command")
given = dict(zip(words[::2], words[1::2]))
sys.stderr.write({log!r})
if given["-m"] == "none":
    sys.exit(print("build: {commit} (1)"))
with open(here / "calls", "a") as log:
    print(json.dumps(words), file=log)
if len((here / "calls").read_text().splitlines()) == {fails_on}:
    if {hangs}:
        child = subprocess.Popen(["sleep", "120"])
        (here / "pids.partial").write_text(f"{{os.getpid()}} {{child.pid}}")
        (here / "pids.partial").rename(here / "pids")
        time.sleep(120)
    print("[")
    sys.exit("main: error: failed to load model")
{also}
row |= dict(n_gen=int(given["-n"]), n_threads=int(given["-t"]), flash_attn=int(given.get("-fa", {flash})))
row |= dict(model_filename=given["-m"])
row |= dict(samples_ns=[10**9 + os.getpid() + i for i in range(int(given["-r"]))])
print(json.dumps([row | dict(n_depth=int(depth)) for depth in given.get("-d", "0").split(",")], indent=2))
"""


def fake_llama_bench(folder, model, commit="b25346221", gpu=False, fails_on=0, hangs=False, also="", flash=0, log=""):
    """`flash` is its default for -fa, and `log` goes to its stderr. A llama-cli beside it has every instruction set."""
    facts = model_facts(hub.describe(model))
    row = {"build_commit": commit, "model_size": facts.tensor_bytes}
    row |= {"model_n_params": facts.parameters, "n_prompt": 0, "n_gpu_layers": 99}
    row |= {"backends": "Metal,BLAS", "gpu_info": "Apple M1 Max"} if gpu else {"backends": "CPU", "gpu_info": ""}
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "llama-bench"
    path.write_text(
        _SCRIPT.format(
            python=sys.executable,
            row=json.dumps(row),
            commit=commit,
            fails_on=fails_on,
            hangs=hangs,
            also=also,
            flash=flash,
            log=log,
        )
    )
    path.chmod(0o755)
    used = " | ".join(f"{name} = 1" for name in host.vector_instructions())
    (folder / "llama-cli").write_text(f'#!/bin/sh\ncase "$*" in *" -st"*) echo "system_info: {used}" ;; esac\n')
    (folder / "llama-cli").chmod(0o755)
    return path


def calls_of(binary):
    return [json.loads(line) for line in binary.with_name("calls").read_text().splitlines()]
