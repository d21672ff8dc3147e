"""Made-up arms and records, for tests of what is derived from them."""

import json

from metal_decode.bench import rounds
from metal_decode.bench.stopping import Schedule
from metal_decode.results import storage
from metal_decode.results.assess import assess
from metal_decode.results.record import Arm, Host, ModelFacts
from metal_decode.utils.diagnostics import Check

OPENCHAT = ModelFacts(
    name="openchat", synthetic=False, weight_bytes_per_token=4_065_919_808, macs_per_token=7_110_402_048
)
HOST = Host(chip="test chip", read_gb_per_s=340.0, peak_gb_per_s=400.0)


def arm(ms_per_token, engine="metal-decode", **changes):
    """One repetition of 32 tokens in each round."""
    fields = {
        "engine": engine,
        "mode": "sync",
        "device": "gpu",
        "kernels": "test",
        "threads": 1 if engine == "metal-decode" else 8,
        "n_gen": 32,
        "depth": 0,
        "samples_ns": [round(ms * 32e6) for ms in ms_per_token],
        "rounds": list(range(len(ms_per_token))),
        "checks": ([Check("all", 0.0, 1e-3, True)] if engine == "metal-decode" else []),
    }
    return Arm(**fields | changes)


def record(*arms, model=OPENCHAT):
    return assess(model, HOST, arms)


def saved(folder, value, name="result.json"):
    path = folder / name
    if isinstance(value, list | dict):
        path.write_text(json.dumps(value, indent=2))
    else:
        path.write_text(storage.to_json(value))
    return path


def row(**changes):
    """A made-up test in llama-bench's JSON, with the pin's keys and defaults: 32 tokens at 20 ms."""
    fields = {"build_commit": "b25346221", "build_number": 5761, "cpu_info": "test chip", "gpu_info": ""}
    fields |= {"backends": "CPU", "model_filename": "models/m.gguf", "model_type": "llama 7B Q4_K - Small"}
    fields |= {"model_size": 1000, "model_n_params": 2000, "n_batch": 2048, "n_ubatch": 512, "n_threads": 2}
    fields |= {"cpu_mask": "0x0", "cpu_strict": False, "poll": 50, "type_k": "f16", "type_v": "f16"}
    fields |= {"n_gpu_layers": 99, "split_mode": "layer", "main_gpu": 0, "no_kv_offload": False, "flash_attn": False}
    fields |= {"tensor_split": "0.00", "tensor_buft_overrides": "none", "defrag_thold": -1.0, "use_mmap": True}
    fields |= {"embeddings": False, "no_op_offload": 0, "n_prompt": 0, "n_gen": 32, "n_depth": 0}
    fields |= {"test_time": "2025-06-26T00:00:00Z", "avg_ns": 640_000_000, "stddev_ns": 2**64 - 1, "avg_ts": 50.0}
    fields |= {"stddev_ts": 0.25, "samples_ns": [636_800_000, 640_000_000, 643_200_000], "samples_ts": [50.0] * 3}
    return {key: value for key, value in (fields | changes).items() if value is not None}


class QuietHost:
    """A `rounds.Watch` that sees nothing."""

    def before_turn(self):
        pass

    after_turn = between_rounds = before_turn

    def seen(self):
        return HOST, []


def interleaved(runners, **schedule):
    return list(rounds.interleave(OPENCHAT, runners, Schedule(**schedule), QuietHost()))
