"""Time pipeline parallelism over two ranks on loopback against a single process, with one thread each.

Run it from the repository's root:  python -m benchmarks.ranks [MODEL] [ROUNDS]

The script starts the ranks itself, because `mlx.launch` keeps a core busy. In the JSON that it prints, `old_ms` holds
the two ranks' times and `new_ms` the single process's.
"""

import json
import statistics
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from metal_decode.results.stats import paired
from tests.distributed.starting import together
from tests.support import finish

WORK = ("-n", "16", "-r", "2", "--mode", "sync")


def measure(model: str, rounds: int) -> dict[str, object]:
    records: list[dict[str, Any]] = []

    def single_process() -> float:
        return json.loads(finish("bench", model, *WORK, "-t", "1", "--json")[1])["arms"][0]["ms_per_token"]

    def two_ranks() -> float:
        with tempfile.TemporaryDirectory() as folder:
            records.append(together(Path(folder), 2, "bench", model, *WORK))
        return records[-1]["arms"][0]["ms_per_token"]

    split, single = dict[int, float](), dict[int, float]()
    for index in range(rounds):
        for times_ms, run in [(split, two_ranks), (single, single_process)][:: -1 if index % 2 else 1]:
            times_ms[index] = run()
    times = asdict(paired(single, split)) | {"old_ms": [*split.values()], "new_ms": [*single.values()]}
    arms = [record["arms"][0] for record in records]
    return {
        "commit": records[0]["host"]["commit"],
        "time_over_one_process": times,
        "wire_ms": statistics.fmean(arm["wire_ms"] for arm in arms),
        "file_bytes": records[0]["model"]["file_bytes"],
        "layers": [rank["layers"] for rank in arms[0]["ranks"]],
        "peak_memory_bytes": [max(arm["ranks"][rank]["peak_memory_bytes"] for arm in arms) for rank in range(2)],
    }


if __name__ == "__main__":
    model_name, n_rounds = [*sys.argv[1:], *["openchat-shape", "6"][len(sys.argv) - 1 :]]
    print(json.dumps(measure(model_name, int(n_rounds)), indent=1))
