"""Made-up arms and records, for tests of what is derived from them."""

from metal_decode.results.assess import assess
from metal_decode.results.record import Arm, Check, Host, ModelFacts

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
        "checks": [Check("all", 0.0, 1e-3, True)] * (engine == "metal-decode"),
    }
    return Arm(**fields | changes)


def record(*arms, model=OPENCHAT):
    return assess(model, HOST, arms)
