"""Host facts from macOS's command-line tools. None needs root, and a missing answer is never an error."""

import os
import plistlib
import re
import subprocess
from collections.abc import Iterator
from typing import Any

from metal_decode.utils.diagnostics import Notice

# Apple's published memory bandwidth. M3 Max and M4 Max each have two bus widths, keyed here by CPU core count.
_PEAK_GB_PER_S = {
    **{"M1": 68, "M1 Pro": 200, "M1 Max": 400, "M1 Ultra": 800},
    **{"M2": 100, "M2 Pro": 200, "M2 Max": 400, "M2 Ultra": 800},
    **{"M3": 100, "M3 Pro": 150, "M3 Max/14": 300, "M3 Max/16": 400, "M3 Ultra": 819},
    **{"M4": 120, "M4 Pro": 273, "M4 Max/14": 410, "M4 Max/16": 546},
    **{"M5": 154, "M5 Pro": 307, "M5 Ultra": 1228},
}


def output_of(*command: str) -> bytes:
    try:
        return subprocess.run(command, capture_output=True, timeout=10, check=True, stdin=subprocess.DEVNULL).stdout
    except (OSError, subprocess.SubprocessError):
        return b""


def peak_gb_per_s(chip: str, cpu_cores: int) -> float | None:
    name = chip.removeprefix("Apple ")
    if name == "M5 Max":  # Both bus widths have the same CPU, and only the wider one's bandwidth is known.
        gpu = output_of("ioreg", "-r", "-c", "AGXAccelerator", "-d", "1")
        return 614 if re.search(rb'"gpu-core-count" = 40\b', gpu) else None
    return _PEAK_GB_PER_S.get(name) or _PEAK_GB_PER_S.get(f"{name}/{cpu_cores}")


def gpu_time_ns() -> int | None:
    """Return the GPU time that macOS has charged to this process. How often it is updated is not documented."""
    try:
        tree = plistlib.loads(output_of("ioreg", "-a", "-l", "-r", "-c", "AGXAccelerator"))
    except Exception:  # plistlib lets its XML parser's errors through.
        return None
    creator = f"pid {os.getpid()},"
    clients = [node for node in _dictionaries(tree) if str(node.get("IOUserClientCreator")).startswith(creator)]
    times = [use.get("accumulatedGPUTime") for client in clients for use in _dictionaries(client.get("AppUsage"))]
    return sum(time for time in times if isinstance(time, int)) if clients else None


def _dictionaries(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _dictionaries(child)


def power_notices() -> Iterator[Notice]:
    if b"'Battery Power'" in output_of("pmset", "-g", "batt"):
        yield Notice("battery", "This Mac is on battery power, which can lower its clocks. Plug it in.")
    if re.search(rb"^\s*(low)?powermode\s+1\b", output_of("pmset", "-g"), re.MULTILINE):
        yield Notice("low_power", "Low Power Mode is on. Turn it off in System Settings, under Battery or Energy.")
    if re.search(rb"\s[1-9]\d*\s*$", output_of("notifyutil", "-g", "com.apple.system.thermalpressurelevel")):
        yield Notice("thermal", "This Mac is under thermal pressure. Let it cool, and run again.")
