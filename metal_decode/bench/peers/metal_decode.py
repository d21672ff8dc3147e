"""Our engine as its own peer: this install again, to show the noise, or another install, to compare releases."""

import json
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from metal_decode.bench import process
from metal_decode.bench.peers import python_worker
from metal_decode.bench.peers.base import PROBE_TIMEOUT_S, PeerContext, Runner, locate
from metal_decode.bench.workload import Measurement, Workload, sweep_argv
from metal_decode.errors import InputError, SetupError
from metal_decode.results import parsing
from metal_decode.results.assess import DERIVED
from metal_decode.results.record import OURS, Arm
from metal_decode.utils.diagnostics import Notice

_HOST_WARNINGS = ("loaded_host", "swapping", "battery", "low_power", "thermal")  # Our own LoadMonitor reports these.


def runners(context: PeerContext) -> list[Runner]:
    options = context.options
    threads = context.requested_threads if "kernels" in options.own_changes else context.our_threads
    workload = replace(context.workload, **{"threads": threads, **options.own_changes})
    context = replace(context, workload=workload)
    if options.peer_python:
        return [_other_install(locate(options.peer_python), context)]
    name = OURS if options.peer_args or options.peer_model else f"{OURS} again"
    twin = python_worker.runner(name, "decode", context)
    return [replace(twin, dedup_key=("peer", twin.dedup_key), marks={"label": name, "control": True})]


def _run_cli(python: Path, argv: list[str], timeout_s: float) -> process.Finished:
    """Run the other install's CLI, which is stable across releases. -P and no PYTHONPATH keep our code out of it."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return process.run([str(python), "-P", "-m", "metal_decode", *argv], timeout_s, environment=environment)


def _other_install(python: Path, context: PeerContext) -> Runner:
    if not (python.is_file() and os.access(python, os.X_OK)):
        raise InputError(f"--peer-python {python} is not a program; give the bin/python of another install's venv")
    workload = context.workload
    usage = _run_cli(python, ["bench", "--help"], PROBE_TIMEOUT_S)
    if usage.status or "--repetitions" not in usage.stdout:
        raise SetupError(f"{python} does not run metal-decode: it {usage.failure}; install a release there")
    if unknown := [arg for arg in sweep_argv([workload]) if arg.startswith("--") and arg not in usage.stdout]:
        raise InputError(f"the install at {python} has no {unknown[0]}; drop that option, or use a later release")
    name = f"{OURS} at --peer-python"
    return Runner(name, partial(_run, python, context), (name, workload))


def _run(python: Path, context: PeerContext, number: int) -> Measurement:
    workload, tokenizer = context.workload.for_round(number, context.rounds), context.options.tokenizer
    model = [str(context.checkpoint.paths[0]), *(["--tokenizer", str(tokenizer)] if tokenizer else [])]
    runs = []
    if workload.modes:
        runs.append(_bench(python, [*model, *sweep_argv([replace(workload, prompt_set=None)])], context))
    if workload.prompt_set:
        runs.append(_bench_speculative(python, model, workload, context))
    arms = [arm for run in runs for arm in run.arms]
    if reference := workload.reference_logits:
        argv = ["verify", *model, "-n", str(len(reference.tokens)), "-t", str(arms[0].threads)]
        argv += ["--cache-type", workload.cache_type] if workload.cache_type != "f16" else []
        finished = _run_cli(python, [*argv, "--kernels", arms[0].kernels, "--json"], context.options.timeout_s)
        if finished.status:
            raise SetupError(f"the other install's verify {finished.failure}; compare with one that passes it")
        (steps,) = (part for part in json.loads(finished.stdout)["parts"] if part["name"] == "single steps")
        arms = [replace(arm, mean_kl=steps["mean_kl"], kl_positions=steps["positions"]) for arm in arms]
    return Measurement(arms, [notice for run in runs for notice in run.notices])


def _bench(python: Path, argv: list[str], context: PeerContext) -> Measurement:
    finished = _run_cli(python, ["bench", *argv, "--json"], context.options.timeout_s)
    if finished.status:
        raise SetupError(f"the other install {finished.failure}; check that it runs this model on its own")
    (record,) = parsing.parse(finished.stdout, "the other install's output").records
    build = record.host.commit or record.host.versions.get(OURS, "unknown")
    arms = [replace(arm, label=f"{OURS} {build} (other install)", control=True, build=build) for arm in record.arms]
    notices = (notice for notice in record.warnings if notice.code not in (*DERIVED, *_HOST_WARNINGS))
    return Measurement(arms, [Notice(notice.code, f"The other install: {notice.message}") for notice in notices])


def _bench_speculative(python: Path, model: list[str], workload: Workload, context: PeerContext) -> Measurement:
    """Pass this round's prompts to the other install in a file, then restore their indexes in the full set."""
    prompt_set = workload.prompt_set
    assert prompt_set
    drafters = tuple(replace(d, name=os.fsdecode(d.path)) if d.path else d for d in prompt_set.drafters)
    with tempfile.TemporaryDirectory() as folder:
        lines = (json.dumps({"prompt": prompt.text, "category": prompt.category}) for prompt in prompt_set.prompts)
        (path := Path(folder, "prompts.jsonl")).write_text("\n".join(lines))
        subset = replace(prompt_set, file_name=str(path), drafters=drafters, repetitions=1)
        run = _bench(python, [*model, *sweep_argv([replace(workload, modes=(), prompt_set=subset)])], context)

    def restored(arm: Arm, draft: str) -> Arm:
        answers = [replace(answer, prompt=prompt_set.prompts[answer.prompt].index) for answer in arm.answers]
        return replace(arm, answers=answers, prompts=prompt_set.title, draft=draft)

    return replace(run, arms=[restored(arm, d.name) for arm, d in zip(run.arms, prompt_set.drafters, strict=True)])
