"""Run doctor, verify, profile, bench and compare, and leave one folder to attach to a bug report.

Run `make mac-report`, or from the repository's root:

    python -m benchmarks.mac_report [MODEL]... [-- OPTIONS FOR bench AND compare]
"""

import getpass
import json
import os
import pwd
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks import shapes
from benchmarks.served import COMMAND
from metal_decode.engine.autotune import result_cache
from metal_decode.engine.autotune.result_cache import TuningResult
from metal_decode.errors import Error
from metal_decode.hub import cache
from metal_decode.kernels import apple
from metal_decode.utils import files

# The smallest come first, so that a failed download still leaves figures. Granite has trained experts.
MODELS = ("smollm2", "ibm-granite/granite-3.1-1b-a400m-instruct", "openchat")
_PREFILL = ("-p", "512")
# These keys describe the machine and our code, and are not scrubbed: a user named Max must not alter "Apple M1 Max".
PUBLIC_KEYS = frozenset(
    "chip other_host system versions engine kernels mode device phase verdict code type architecture".split()  # noqa: SIM905
)


def private_words() -> Iterator[str]:
    yield from (Path.home().name, socket.gethostname().partition(".")[0])
    with suppress(KeyError, OSError):
        yield getpass.getuser()
        account = pwd.getpwuid(os.getuid())
        yield from (account.pw_name, account.pw_gecos.partition(",")[0])


def scrubbed(value: Any) -> Any:
    """Remove the user's name, host name and home folder from a string, or from the strings in JSON data."""
    if isinstance(value, dict):
        return {key: item if key in PUBLIC_KEYS else scrubbed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(scrubbed, value))
    if not isinstance(value, str):
        return value
    if len(home := str(Path.home())) > 1:
        value = re.sub(rf"{re.escape(home)}(?!\w)", "~", value)
    words = "|".join(map(re.escape, sorted(filter(None, private_words()), key=len, reverse=True)))
    private = rf"(Apple M\d+(?: Pro| Max| Ultra)?|metal-decode|llama-bench)|(?i:(?<![^\W_])(?:{words})(?![^\W_]))"
    return re.sub(private, lambda match: match[1] or "NAME", value)


def steps(models: Sequence[str], options: Sequence[str], hybrid: Path | None) -> Iterator[tuple[str, list[str]]]:
    """Yield each step's name and arguments. Each peer is a separate step, so that a missing peer fails only its own."""
    options = options if {"-p", "--n-prompt"} & {word.partition("=")[0] for word in options} else [*_PREFILL, *options]
    yield "doctor", ["doctor"]
    if hybrid:
        yield "0-bench", ["bench", str(hybrid), "--kernels", "metal", *options]
    for number, model in enumerate(models, 1):
        yield from ((f"{number}-{command}", [command, model]) for command in ("verify", "profile"))
        yield f"{number}-bench", ["bench", model, *options]
        yield f"{number}-compare-llama-bench", ["compare", model, "--flash-attention", *options]
        if sys.platform == "darwin":  # mlx-lm takes hours on a CPU.
            yield f"{number}-compare-mlx-lm", ["compare", model, "--peer", "mlx-lm", *options]


def save_scrubbed(path: Path, text: str) -> None:
    try:
        files.write_text(path, json.dumps(scrubbed(json.loads(text)), indent=1) + "\n")
    except ValueError:
        if text:
            files.write_text(path.with_suffix(".txt"), scrubbed(text))


def run(folder: Path, name: str, arguments: list[str]) -> int:
    lines = []
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.PIPE}
        with subprocess.Popen([*COMMAND, *arguments, "--json"], text=True, errors="replace", **streams) as process:
            try:
                for line in process.stderr or ():
                    print(line, end="", file=sys.stderr)
                    lines.append(line)
            finally:
                files.write_text(folder / f"{name}.log", scrubbed("".join(lines)))
        output.seek(0)
        save_scrubbed(folder / f"{name}.json", output.read())
    return process.returncode


def describe(result: TuningResult) -> Iterator[str]:
    """Yield a line for each stage and each race of one first-run check."""
    for stage in dict.fromkeys([*result.checks, *result.failures]):
        checks, failure = result.checks.get(stage, []), result.failures.get(stage)
        worst = max((check.error or 0.0 for check in checks), default=0.0)
        yield f"{stage}: FAILED: {failure}" if failure else f"{stage}: {len(checks)} checks passed, within {worst:.1e}"
    for name, race in result.races.items():
        ours, fallback = (" and ".join(f"{ms:.2f}" for ms in times) for times in (race.kernel_ms, race.fallback_ms))
        outcome = ("kept" if result.tuning.uses(name) else "replaced") if result.is_complete else "undecided"
        yield f"{name}, tokens: {race.n_tokens}: {ours} ms, its fallback {fallback or 'no'} ms; {outcome}"


def report(folder: Path, models: Sequence[str], options: Sequence[str], hybrid: Path | None = None) -> None:
    """`hybrid` is a model that only serves to check and race the kernels that `models` do not use."""
    summary = ""
    try:
        for name, arguments in steps(models, options, hybrid):
            print(f"\n== metal-decode {' '.join(arguments)}", file=sys.stderr)
            status = run(folder, name, arguments)
            outcome = f"FAILED with status {status}, see {name}.log" if status else "done"
            summary += scrubbed(f"metal-decode {' '.join(arguments)}: {outcome}\n")
            files.write_text(folder / "summary.txt", summary)
    except KeyboardInterrupt:
        files.write_text(folder / "summary.txt", summary := summary + "Interrupted.\n")
    for cache_file in cache.root().glob("trial-*.json"):
        save_scrubbed(folder / cache_file.name, cache_file.read_text(errors="replace"))
        summary += scrubbed("\n  ".join([f"\n{cache_file.name}", *describe(result_cache.read(cache_file))]) + "\n")
        files.write_text(folder / "summary.txt", summary)
    if records := sorted(path.name for command in ("bench", "compare") for path in folder.glob(f"*-{command}*.json")):
        subprocess.run([*COMMAND, "report", *records, "-o", "report.md"], cwd=folder, stderr=subprocess.DEVNULL)
    print(f"\n{summary}\nCompress {folder}, and attach it to an issue.")


def _write_hybrid(folder: Path) -> Path | None:
    try:
        shapes.write("qwen35moe-shape", shapes.QWEN35_MOE, path := folder / "qwen35moe-shape.gguf")
    except (OSError, Error) as error:
        print(f"The report goes on without the shape of Qwen 3.5: {error}", file=sys.stderr)
        return None
    return path


if __name__ == "__main__":
    argv = [*sys.argv[1:], "--"]
    cut = argv.index("--")
    with tempfile.TemporaryDirectory() as scratch:
        hybrid_path = _write_hybrid(Path(scratch)) if apple.has_gpu() and not argv[:cut] else None
        report(Path(time.strftime("mac-report-%Y%m%d-%H%M%S")), argv[:cut] or MODELS, argv[cut + 1 : -1], hybrid_path)
