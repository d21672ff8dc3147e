"""Our engine as its own peer: this install again, to show the method's noise, or another one, old against new."""

import json
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from metal_decode.bench import process
from metal_decode.bench.peers import python_worker
from metal_decode.bench.peers.base import PeerContext, Runner, located
from metal_decode.bench.workload import Measurement, Workload, options
from metal_decode.errors import InputError, SetupError
from metal_decode.results import parsing
from metal_decode.results.assess import DERIVED
from metal_decode.results.record import OURS, Arm
from metal_decode.utils.diagnostics import Notice

_PROBE_TIMEOUT_S = 120
_WATCHED = ("loaded_host", "swapping", "battery", "low_power", "thermal")  # We watch its turn ourselves.


def runners(context: PeerContext) -> list[Runner]:
    if context.options.peer_python:
        return [_other_install(located(context.options.peer_python), context)]
    name, twin = f"{OURS} again", python_worker.ours(context)

    def run(number: int) -> Measurement:
        return Measurement([replace(arm, label=name, control=True) for arm in twin.run(number).arms])

    return [Runner(name, run, (name, twin.work))]


def _command(python: Path, words: list[str], timeout_s: float) -> process.Finished:
    """Its command line, which every release keeps. Neither this folder nor PYTHONPATH may lend it our code."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return process.run([str(python), "-P", "-m", "metal_decode", *words], timeout_s, environment=environment)


def _other_install(python: Path, context: PeerContext) -> Runner:
    if not (python.is_file() and os.access(python, os.X_OK)):
        raise InputError(f"--peer-python {python} is not a program; give the bin/python of another install's venv")
    workload = replace(context.workload, threads=context.our_threads)
    usage = _command(python, ["bench", "--help"], _PROBE_TIMEOUT_S)
    if usage.status or "--repetitions" not in usage.stdout:
        raise SetupError(f"{python} does not run metal-decode: it {usage.failure}; install a release there")
    if unknown := [word for word in options([workload]) if word.startswith("--") and word not in usage.stdout]:
        raise InputError(f"the install at {python} has no {unknown[0]}; leave that work out, or use a later release")
    name = f"{OURS} at --peer-python"
    return Runner(name, partial(_run, python, replace(context, workload=workload)), (name, workload))


def _run(python: Path, context: PeerContext, number: int) -> Measurement:
    workload, tokenizer = context.workload.for_round(number, context.rounds), context.options.tokenizer
    model = [str(context.checkpoint.paths[0]), *(["--tokenizer", str(tokenizer)] if tokenizer else [])]
    found = (
        [_bench(python, [*model, *options([replace(workload, prompt_set=None)])], context)] if workload.modes else []
    )
    found += [_answers(python, model, workload, context)] if workload.prompt_set else []
    arms = [arm for each in found for arm in each.arms]
    if exact := workload.reference_logits:
        words = ["verify", *model, "-n", str(len(exact.tokens)), "-t", str(workload.threads)]
        finished = _command(python, [*words, "--kernels", arms[0].kernels, "--json"], context.options.timeout_s)
        if finished.status:
            raise SetupError(f"the other install's verify {finished.failure}; compare with one that passes it")
        (steps,) = (part for part in json.loads(finished.stdout)["parts"] if part["name"] == "single steps")
        arms = [replace(arm, mean_kl=steps["mean_kl"], kl_positions=steps["positions"]) for arm in arms]
    return Measurement(arms, [notice for each in found for notice in each.notices])


def _bench(python: Path, words: list[str], context: PeerContext) -> Measurement:
    finished = _command(python, ["bench", *words, "--json"], context.options.timeout_s)
    if finished.status:
        raise SetupError(f"the other install {finished.failure}; check that it runs this model on its own")
    (record,) = parsing.parse(finished.stdout, "the other install's output").records
    build = record.host.commit or record.host.versions.get(OURS, "unknown")
    arms = [replace(arm, label=f"{OURS} {build} (other install)", control=True, build=build) for arm in record.arms]
    own = (notice for notice in record.warnings if notice.code not in (*DERIVED, *_WATCHED))
    return Measurement(arms, [Notice(notice.code, f"The other install: {notice.message}") for notice in own])


def _answers(python: Path, model: list[str], workload: Workload, context: PeerContext) -> Measurement:
    """This round's prompts go to it as a file, and get their places in the whole set back."""
    asked = workload.prompt_set
    assert asked
    drafters = tuple(replace(each, name=os.fsdecode(each.path)) if each.path else each for each in asked.drafters)
    with tempfile.TemporaryDirectory() as folder:
        lines = (json.dumps({"prompt": prompt.text, "category": prompt.category}) for prompt in asked.prompts)
        (path := Path(folder, "prompts.jsonl")).write_text("\n".join(lines))
        share = replace(asked, file_name=str(path), drafters=drafters, repetitions=1)
        found = _bench(python, [*model, *options([replace(workload, modes=(), prompt_set=share)])], context)

    def restored(arm: Arm, draft: str) -> Arm:
        answers = [replace(answer, prompt=asked.prompts[answer.prompt].index) for answer in arm.answers]
        return replace(arm, answers=answers, prompts=asked.title, draft=draft)

    return replace(found, arms=[restored(arm, each.name) for arm, each in zip(found.arms, asked.drafters, strict=True)])
