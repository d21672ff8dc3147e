"""Writes the tables of docs/performance.md from the records in results/:  python -m benchmarks.tables

In that page, each table stands under a comment such as `<!-- table: profile -->`, which names a function here.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import gguf

from metal_decode.results import stats, storage
from metal_decode.results.record import Arm, Comparison, Gains, Phase, Record
from metal_decode.results.render.tables import show_share

ROOT = Path(__file__).parent.parent
_M1_MAX_LANE_CYCLES_PER_BYTE = 32 * 128 * 1.296e9 / 400e9  # Cores x lanes x clock / memory bandwidth.
PAGE, RESULTS = ROOT / "docs/performance.md", ROOT / "results"

Rows = Iterator[Sequence[object]]  # The header, then the body.

_PROMPT_SETS = {"speculation-built-in": "Built in, model-written", "speculation-spec-bench": "Spec-Bench"}
_LOADS = {
    "servers-concurrent": "Four questions at once, against `-fa on`",
    "servers-agent": "An agent, against `-fa on`",
    "servers-agent-drafting": "An agent, against `-fa off` with `ngram-simple`",
}
_FAMILIES = {
    "qwen3moe-shape": "Qwen3-30B-A3B, 12 of 48 layers",
    "qwen35-shape": "Qwen3.5-4B",
    "gemma4-shape": "Gemma 4 E2B",
    "gpt-oss-shape": "gpt-oss-20b, 6 of 24 layers, MXFP4",
    "smollm2-1.7b-IQ4_XS": "SmolLM2-1.7B, IQ4_XS",
    "smollm2-1.7b-Q3_K_M": "SmolLM2-1.7B, Q3_K_M",
    "granite": "Granite 3.1 1B-A400M, Q4_K_M",
}


def _record(name: str) -> Record:
    return storage.load([RESULTS / f"{name}.json"])[0]


def _json(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def _mb(size_bytes: int | None) -> str:
    return f"{(size_bytes or 0) / 1e6:,.0f} MB"


def _ratio(value: float | None, interval: Sequence[float] | None) -> str:
    assert value and interval
    verdict = "" if interval[0] > 1 else ", slower" if interval[1] < 1 else ", inconclusive"
    return f"{value:.2f}x ({interval[0]:.2f} to {interval[1]:.2f}){verdict}"


def _gain(gains: Arm | Gains) -> str:
    return _ratio(gains.speedup_over_plain, gains.speedup_interval)


def _least_favourable(record: Record, phase: Phase = "decode", arm: int = 0) -> Comparison:
    return min((pair for pair in record.comparisons if (pair.phase, pair.arm) == (phase, arm)), key=lambda p: p.speedup)


def _speedup(record: Record, phase: Phase = "decode", arm: int = 0) -> str:
    pair = _least_favourable(record, phase, arm)
    return _ratio(pair.speedup, pair.interval)


def against_llama_cpp() -> Rows:
    yield "Model", "Work", "Ours", "llama.cpp", "Speed-up (95% interval)"
    openchat, real = "`openchat-shape` (synthetic weights)", "SmolLM2-1.7B, Q4_K_S"
    runs: list[tuple[str, str, Phase]] = [
        (openchat, "openchat-shape", "decode"),
        (openchat, "openchat-shape-prefill", "prefill"),
        (real, "smollm2-1.7b", "decode"),
        (real, "smollm2-1.7b-prefill", "prefill"),
        ("`smollm2` (Q8_0)", "smollm2", "decode"),
        ("`smollm2` (Q8_0)", "smollm2", "prefill"),
    ]
    for model, name, phase in runs:
        record = _record(name)
        ours, peer = record.arms[0], record.arms[_least_favourable(record, phase).peer]
        if phase == "decode":
            work = "Decode"
            speeds = [f"{arm.ms_per_token:.2f} ms/token" for arm in (ours, peer)]
        else:
            work = f"Prefill of {ours.n_prompt}"
            speeds = [f"{arm.prefill_tokens_per_s:.1f} tokens/s" for arm in (ours, peer)]
        yield model, work, *speeds, _speedup(record, phase)
    yield "`smollm2`, against our own engine", "Decode", "", "", _speedup(_record("smollm2-itself"))


def _decode_and_prefill(heading: str, records: dict[str, Record]) -> Rows:
    yield heading, "File", "Ours, ms/token", "llama.cpp, ms/token", "Decode speed-up", "Prefill speed-up"
    for name, record in records.items():
        times = (f"{record.arms[index].ms_per_token:.1f}" for index in (0, _least_favourable(record).peer))
        yield name, _mb(record.model.file_bytes), *times, _speedup(record), _speedup(record, "prefill")


def families() -> Rows:
    return _decode_and_prefill("Model", {model: _record(name) for name, model in _FAMILIES.items()})


def types() -> Rows:
    records = storage.load([RESULTS / "types.json"])
    return _decode_and_prefill("Type", {record.model.name.removeprefix("type-"): record for record in records})


def cache_types() -> Rows:
    record, results = _record("cache-types"), [_json(f"perplexity/cache-{kind}") for kind in ("f16", "q8_0")]
    arms = record.arms[1], record.arms[0]
    yield "What", "`f16`", "`q8_0`", "Speed-up of `q8_0` (95% interval)"
    yield "KV cache that a step reads", *(_mb(arm.kv_bytes_per_token) for arm in arms), ""
    yield "Decode, ms/token", *(f"{arm.ms_per_token:.2f}" for arm in arms), _speedup(record)
    yield "Prefill of 64, tokens/s", *(f"{arm.prefill_tokens_per_s:.1f}" for arm in arms), _speedup(record, "prefill")
    yield "Perplexity of the 1.7B file", *("{perplexity:.3f} ± {standard_error:.3f}".format(**r) for r in results), ""


def granite_speculation() -> Rows:
    yield "Drafter", "Over our plain decoding", "Tokens per forward pass"
    for arm in _record("granite-speculation").arms:
        if arm.speedup_over_plain:
            yield f"`{arm.draft}`", _gain(arm), f"{arm.tokens_per_pass:.2f}"


def speculation() -> Rows:
    yield "Prompts", "Drafter", "Over our plain decoding", "Tokens per forward pass", "Over llama.cpp at its best"
    for name, prompts in _PROMPT_SETS.items():
        record = _record(name)
        for index, arm in enumerate(record.arms):
            if arm.is_ours:
                yield prompts, f"`{arm.draft}`", _gain(arm), f"{arm.tokens_per_pass:.2f}", _speedup(record, arm=index)


def speculation_by_category() -> Rows:
    yield "Prompts", "Category", "`lookup`", "`smollm2`"
    for name, prompts in _PROMPT_SETS.items():
        arms = {arm.draft: arm for arm in _record(name).arms if arm.is_ours}
        for category in arms["lookup"].categories:
            yield prompts, category, *(_gain(arms[draft].categories[category]) for draft in ("lookup", "smollm2"))


def widths() -> Rows:
    yield "Tokens", "ms per forward pass", "Cost in decode steps (95% interval)"
    step, *wider = _record("smollm2-1.7b-widths").arms
    yield 1, f"{step.ms_per_token:.1f}", 1
    for arm in wider:
        per_token = stats.paired_speedup(step, arm, "decode")
        assert per_token.value and per_token.interval and arm.ms_per_token
        cost = "{:.2f} ({:.2f} to {:.2f})".format(*(arm.width * x for x in (per_token.value, *per_token.interval)))
        yield arm.width, f"{arm.ms_per_token * arm.width:.1f}", cost


def _pair(record: Record, phase: Phase, arm: int, peer: int) -> str:
    (pair,) = (pair for pair in record.comparisons if (pair.phase, pair.arm, pair.peer) == (phase, arm, peer))
    assert not pair.reason
    return _ratio(pair.speedup, pair.interval)


def depth() -> Rows:
    yield "Depth", "Our decoding", "llama.cpp's", "Decode speed-up", "Our prefill", "llama.cpp's", "Prefill speed-up"
    record = _record("smollm2-depth")
    for index, arm in enumerate(record.arms):
        if arm.is_ours:
            cells: list[object] = [f"{arm.depth:,}"]
            for phase in ("decode", "prefill"):
                pair = _least_favourable(record, phase, index)
                cells += (f"{stats.speed(side, phase).value:.1f}" for side in (arm, record.arms[pair.peer]))
                cells.append(_ratio(pair.speedup, pair.interval))
            yield cells


def _server_name(arm: Arm) -> str:
    return f"`serve --draft {arm.draft}`" if arm.is_ours else f"`llama-server {arm.peer_args}`".replace("-c 8192 ", "")


def servers_drafters() -> Rows:
    yield (
        "Server",
        "First token, ms",
        "ms/token",
        "First-token speed-up of `auto`",
        "Decode speed-up of `auto`",
        "Decode speed-up of `smollm2`",
    )
    record = _record("servers-drafters")
    for index, arm in enumerate(record.arms):
        wanted: list[tuple[Phase, int]] = [("prefill", 0), ("decode", 0), ("decode", 1)]
        ratios = ("" if arm.is_ours else _pair(record, phase, ours, index) for phase, ours in wanted)
        yield _server_name(arm), f"{arm.first_token_ms:,.0f}", f"{arm.ms_per_token:.1f}", *ratios


def servers_load() -> Rows:
    yield "Work", "Figure", "`serve`", "llama-server", "Speed-up (95% interval)"
    names = {"prefill": "First token, ms", "cached prefill": "Warm first token, ms", "throughput": "Total tokens/s"}
    for name, work in _LOADS.items():
        record = _record(name)
        for pair in record.comparisons:
            values = (
                arm.ms_per_token if pair.phase == "decode" else stats.figure(arm, pair.phase)[0].value
                for arm in record.arms
            )
            yield (
                work,
                names.get(pair.phase, "ms/token"),
                *(f"{value:,.1f}" for value in values),
                _pair(record, pair.phase, 0, 1),
            )
        yield work, "Longest gap, ms", *(f"{arm.longest_gap_ms:,.1f}" for arm in record.arms), ""


def servers_text() -> Rows:
    yield "Server", "Checks", "Changed when repeated", "Changed when cached", "Changed when concurrent"
    checks = defaultdict(list)
    for name in ("servers-drafters", *_LOADS):
        for arm in _record(name).arms:
            assert arm.reproducible
            checks[_server_name(arm)].append(astuple(arm.reproducible))
    for server, found in checks.items():
        yield server, len(found), *(column.count(False) for column in zip(*found, strict=True))


def soak() -> Rows:
    yield "Requests", "Dropped by the client", "Refused, as they must be", "Wrong answers", "Resident memory"
    result = _json("serving/soak")
    counts, resident = result["requests"], result["resident_mb"]
    refused, total = sum(counts[kind] for kind in ("bad", "too long", "too large")), sum(counts.values())
    memory = f"{resident['200']} MB after 200 requests, and {resident[str(total)]} MB at the end"
    yield f"{total:,}", counts["dropped"], refused, result["wrong"], memory


def ranks() -> Rows:
    result = _json("ranks/openchat-shape")
    ratio, peaks = result["time_over_one_process"], result["peak_memory_bytes"]
    yield "What", "Measured"
    yield "Time per token, over one process's", "{:.2f} ({:.2f} to {:.2f})".format(ratio["value"], *ratio["interval"])
    yield "Network time per token", f"{result['wire_ms']:.1f} ms"
    yield "Layers on each rank", " and ".join(map(str, result["layers"]))
    yield "Peak memory of each rank", f"{' and '.join(map(_mb, peaks))}, for a file of {_mb(result['file_bytes'])}"


def perplexity() -> Rows:
    yield "Type", "File", "ms/token", "Perplexity", "Mean KL from Q8_0", "Same top token"
    for record in storage.load([RESULTS / "smollm2-1.7b-types.json"]):
        result = _json(f"perplexity/{record.model.name}")
        from_base = ["", ""]
        if result["base"]:
            kl = f"{result['mean_kl']:.3f} ± {result['kl_standard_error']:.3f}"
            from_base = [kl, f"{result['top1_agreement']:.1%}"]
        speed, value = f"{record.arms[0].ms_per_token:.1f}", "{perplexity:.2f} ± {standard_error:.2f}".format(**result)
        yield record.model.name.rpartition("-")[2], _mb(record.model.file_bytes), speed, value, *from_base


def profile() -> Rows:
    yield "Operation", "Type", "Calls", "Share of the step", "GB/s", "Share of read bandwidth"
    for op in _json("profile/openchat-shape")["operations"]:
        if op["share"] >= 0.001:
            speeds = (f"{op['gb_per_s']:.1f}", show_share(op["read_bandwidth_share"])) if op["gb_per_s"] else ("", "")
            yield f"`{op['name']}`", op["type"] or "", op["calls"], f"{op['share']:.1%}", *speeds


def instructions() -> Rows:
    columns = [(form, width) for form in ("subnormal", "normal") for width in (1, 4, 8)]
    yield "Type", *(f"Width {width}, {form} form" for form, width in columns), "Memory allows"
    rows = [row for row in _json("counts/apple-isa") if row["kernel"] == "project"]
    cycles = {(row["type"], row["form"], row["width"]): row["cycles_per_weight"] for row in rows}
    for kind in dict.fromkeys(row["type"] for row in rows):
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        allowed = _M1_MAX_LANE_CYCLES_PER_BYTE * block_bytes / block_values
        yield kind, *(f"{cycles[kind, *column]:.1f}" for column in columns), f"{allowed:.1f}"


def dispatches() -> Rows:
    yield "Model", "`metal`", "`mlx`", "Bytes that `metal` dequantizes in a prefill"
    for row in _json("counts/dispatches"):
        yield row["model"], f"{row['metal']:,}", f"{row['mlx']:,}", f"{row['prefill_dequantized_bytes']:,}"


def memory() -> Rows:
    yield "Model", "File", "Work", "Our peak memory"
    models = {
        "openchat-shape-prefill": "`openchat-shape`",
        "smollm2-1.7b": "SmolLM2-1.7B, Q4_K_S",
        "smollm2": "`smollm2`",
    }
    for name, model in (models | _FAMILIES).items():
        record = _record(name)
        arm = record.arms[0]
        work = f"Prefill of {arm.n_prompt}" if arm.n_prompt else "Decode"
        yield model, _mb(record.model.file_bytes), work, _mb(arm.peak_memory_bytes)


def accuracy() -> Rows:
    yield "Model", "Positions", "Our mean KL", "llama.cpp's, without and with flash attention"
    for name, model in {"smollm2-1.7b": "SmolLM2-1.7B, Q4_K_S", "smollm2": "`smollm2` (Q8_0)"}.items():
        arms = _record(name).arms
        ours, *theirs = (f"{arm.mean_kl:.1e}".replace("e-0", "e-") for arm in arms)
        yield model, arms[0].kl_positions, ours, " and ".join(theirs)


def with_tables(page: str) -> str:
    def table(match: re.Match[str]) -> str:
        header, *body = globals()[match[1]]()
        rows = (header, ["---"] * len(header), *body)
        return f"<!-- table: {match[1]} -->\n" + "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)

    return re.sub(r"<!-- table: (\w+) -->\n(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
