"""The public Python API for benchmarks and their reports. docs/python.md describes it."""

import json
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from metal_decode import hub
from metal_decode.bench.plan import ComparePlan
from metal_decode.bench.runner import BenchmarkRun
from metal_decode.bench.stopping import DEFAULT_ROUNDS, Schedule
from metal_decode.bench.sweep import Sweep
from metal_decode.errors import CheckError, InputError, first_line
from metal_decode.results import regression, render, storage
from metal_decode.results.record import Record
from metal_decode.utils import files
from metal_decode.utils.arguments import INTEGER, INTEGERS, MAPPING, NUMBER, PATH, TEXT, TEXTS, checked, list_of

_Path = str | os.PathLike[str]
_Results = _Path | Mapping[str, Any] | Sequence[_Path | Mapping[str, Any]]
_RESULTS = PATH | MAPPING | list_of("those", PATH | MAPPING)
_checked = checked(
    **dict.fromkeys(["model", "draft", "prompts", "peer_model", "peer_python", "llama_bench"], PATH),
    **dict.fromkeys(["n_gen", "repetitions", "n_prompt", "threads", "rounds"], INTEGER),
    **dict.fromkeys(["depths", "widths", "concurrency"], INTEGERS),
    **dict.fromkeys(["modes", "peers", "servers", "server_models"], TEXTS),
    **dict.fromkeys(["precision", "max_time", "delay", "timeout", "tolerance"], NUMBER),
    **dict.fromkeys(["kernels", "cache_type", "peer_args", "api_key", "format", "title", "chart"], TEXT),
    **dict.fromkeys(["records", "baseline"], _RESULTS),
)


def _integers(values: Sequence[int | None]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(operator.index(value) for value in values if value is not None))


def _refuse_unused(options: Mapping[str, str]) -> None:
    for name, condition in options.items():
        argument = "draft" if name == "drafts" else name
        raise InputError(f"{argument} has no effect {condition}; change the other arguments, or leave it out")


@_checked
def benchmark(
    model: _Path | None = None,
    *,
    n_gen: int = 32,
    repetitions: int = 5,
    n_prompt: int = 0,
    depths: Sequence[int] = (0,),
    widths: Sequence[int] = (1,),
    modes: Sequence[Literal["sync", "pipelined", "speculative"]] = ("sync", "pipelined"),
    kernels: str = "auto",
    cache_type: str = "f16",
    threads: int | None = None,
    draft: _Path | None = None,
    prompts: _Path | None = None,
) -> dict[str, Any]:
    """Run what `metal-decode bench` runs, and return the record that its `--json` prints."""

    sweep = Sweep(
        modes=modes,
        n_gen=[operator.index(n_gen)],
        repetitions=operator.index(repetitions),
        n_prompt=[operator.index(n_prompt)],
        depths=_integers(depths),
        widths=_integers(widths),
        threads=[threads],
        kernels=kernels,
        cache_type=cache_type,
        drafts=(draft,) if draft else (),
        prompts=files.expand_user(prompts) if prompts else None,
    )
    _refuse_unused(sweep.unused_options())
    checkpoint = hub.open_checkpoint(model)
    *_, record = BenchmarkRun(checkpoint, sweep.workloads(checkpoint)).bench()
    return storage.to_data(record)


@_checked
def compare(
    model: _Path | None = None,
    *,
    peers: Sequence[str] = (),
    servers: Sequence[str] = (),
    rounds: int | None = None,
    precision: float | None = None,
    max_time: float | None = None,
    delay: float = 0.0,
    timeout: float | None = None,
    n_gen: int | None = None,
    repetitions: int | None = None,
    n_prompt: int | None = None,
    depths: Sequence[int] = (),
    widths: Sequence[int] = (),
    modes: Sequence[str] = (),
    kernels: str = "auto",
    cache_type: str = "f16",
    threads: int | None = None,
    draft: _Path | None = None,
    prompts: _Path | None = None,
    peer_args: str | None = None,
    peer_model: _Path | None = None,
    peer_python: _Path | None = None,
    llama_bench: _Path | None = None,
    require_pin: bool = False,
    flash_attention: bool = False,
    concurrency: Sequence[int] = (),
    server_models: Sequence[str] = (),
    api_key: str | None = None,
) -> dict[str, Any]:
    """Run what `metal-decode compare` runs, with the same defaults, and return its record."""
    n_rounds = DEFAULT_ROUNDS if rounds is None else operator.index(rounds)
    schedule = Schedule(rounds=n_rounds, precision=precision, max_time_s=max_time, delay_s=delay)
    _refuse_unused({"rounds": "with precision or max_time"} if rounds and schedule.is_open_ended else {})
    plan = ComparePlan(
        schedule=schedule,
        peers=peers,
        servers=servers,
        timeout=timeout,
        n_gen=_integers([n_gen]),
        repetitions=None if repetitions is None else operator.index(repetitions),
        n_prompt=_integers([n_prompt]),
        depths=_integers(depths),
        widths=_integers(widths),
        modes=modes,
        kernels=kernels,
        cache_type=cache_type,
        threads=_integers([threads]),
        drafts=(draft,) if draft else (),
        prompts=files.expand_user(prompts) if prompts else None,
        peer_args=peer_args,
        peer_model=peer_model,
        peer_python=files.expand_user(peer_python) if peer_python else None,
        llama_bench=(files.expand_user(llama_bench),) if llama_bench else (),
        require_pin=require_pin,
        flash_attention=flash_attention,
        concurrency=_integers(concurrency),
        server_models=server_models,
        api_key=api_key,
    )
    _refuse_unused(plan.unused_options())
    *_, record = plan.series([model])[0]
    return storage.to_data(record)


def _load(results: _Results) -> list[Record]:
    def source(item: _Path | Mapping[str, Any]) -> tuple[str, str]:
        if not isinstance(item, Mapping):
            return str(item), files.read_text(files.expand_user(item))
        try:
            return "the dict", json.dumps(dict(item))
        except (TypeError, ValueError) as error:
            raise InputError(f"the dict is no record ({first_line(error)}); give what compare() returned") from None

    if not (items := [results] if isinstance(results, str | os.PathLike | Mapping) else list(results)):
        raise InputError("the list of records is empty; give a record, or the path of one")
    return storage.from_texts(map(source, items))


@_checked
def report(
    records: _Results,
    format: str = "md",
    *,
    title: str | None = None,
    chart: str | None = None,
    baseline: _Results | None = None,
    tolerance: float | None = None,
    strict: bool = False,
) -> str:
    """Return what `metal-decode report` prints. With `strict`, a gate that does not pass raises CheckError."""
    if format not in (formats := (*render.FORMATS, "svg")):
        raise InputError(f"there is no format {format!r}; choose from {', '.join(formats)}")
    if not 0 <= (tolerance := regression.TOLERANCE if tolerance is None else tolerance) <= 1:
        raise InputError(f"tolerance is {tolerance}; give a fraction from 0 to 1")
    _refuse_unused({"chart": "except in the svg format"} if chart and format != "svg" else {})
    loaded = _load(records)
    gate = regression.gate_of(loaded)
    if baseline is not None or strict or tolerance != regression.TOLERANCE:
        gate = regression.judge(loaded, None if baseline is None else _load(baseline), tolerance, strict)
        if not gate:
            raise InputError("the gate has nothing to judge; give a baseline, or leave out tolerance and strict")
        if strict and not gate.passed:
            raise CheckError(
                f'the gate\'s outcome is "{gate.outcome}"; leave out strict to get the report with the reasons'
            )
    if format != "svg":
        return render.render(loaded, format, gate, title)
    from metal_decode.results.render import charts  # Matplotlib is slow to import.

    return charts.alone(loaded, format, chart, title).decode()
