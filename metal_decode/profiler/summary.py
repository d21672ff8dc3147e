"""A profile's result: its rows, its conclusion, and its comparison with an earlier profile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from metal_decode.errors import InputError
from metal_decode.results.record import Host
from metal_decode.utils import files
from metal_decode.utils.diagnostics import Check, Notice


@dataclass(frozen=True, kw_only=True)
class Operation:
    name: str
    type: str | None
    calls: int
    ms: float
    share: float  # `ms` as a fraction of the profile's `step_ms`.
    gb_per_s: float | None
    read_bandwidth_share: float | None
    floor_ms: float | None = None  # The time to read the operation's bytes at the measured bandwidth.
    baseline_ms: float | None = None

    @property
    def title(self) -> str:
        return f"{self.name} ({self.type})" if self.type else self.name


@dataclass(frozen=True, kw_only=True)
class Profile:
    ran: str
    depth: int
    width: int = 1  # The tokens of a decode pass.
    n_prompt: int = 0  # The tokens of a prefill, which is then profiled in place of a decode pass.
    step_ms: float  # Measured on separate passes, with profiling off.
    floor_ms: float | None = None
    baseline_step_ms: float | None = None
    conclusion: str = ""
    operations: list[Operation]
    remainder_ms: float
    steps: int
    method: str
    host: Host
    checks: list[Check]
    warnings: list[Notice]

    @property
    def work(self) -> str:
        decode = "decode step" if self.width == 1 else f"pass of {self.width} tokens"
        return f"{f'prefill of {self.n_prompt} tokens' if self.n_prompt else decode} at depth {self.depth}"


def concluded(profile: Profile) -> Profile:
    """Add the floor that memory bandwidth sets, and name the operations that are furthest above their own floors."""
    if not (bandwidth := profile.host.read_gb_per_s):
        return replace(profile, conclusion="The read bandwidth could not be measured, so the floor is not known.")
    floor_ms = sum(op.floor_ms or 0 for op in profile.operations)
    text = (
        f"At {bandwidth:.1f} GB/s, the floor for this {profile.work} is {floor_ms:.3f} ms, the time to read its bytes."
    )
    text += f" It takes {profile.step_ms:.3f} ms, which is {profile.step_ms / floor_ms:.2f} times that."
    losses = sorted(((op.ms - (op.floor_ms or 0), op.title) for op in profile.operations), reverse=True)
    if profile.step_ms <= floor_ms or losses[0][0] <= 0:
        text += " No time is lost: the weights fit in the processor's cache, or the bandwidth was measured too low."
    else:
        worst = (f"{title}, {ms:.3f} ms above its floor" for ms, title in losses[:2] if ms > 0)
        text += f" Most is lost in {', and in '.join(worst)}."
    if profile.n_prompt > 1 or profile.width > 1:
        text += " With several tokens in a pass, arithmetic may set a higher floor than memory does."
    return replace(profile, floor_ms=floor_ms, conclusion=text)


def read(path: Path) -> list[Profile]:
    try:
        loaded = msgspec.json.decode(files.read_text(path), type=Profile | list[Profile])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} holds no profile ({error}); save one with `profile --json > FILE`") from None
    return loaded if isinstance(loaded, list) else [loaded]


def counterpart(baselines: Sequence[Profile], depth: int, width: int, n_prompt: int) -> Profile:
    for old in baselines:
        if (old.depth, old.width, old.n_prompt) == (depth, width, n_prompt) and old.step_ms > 0:
            return old
    works = " and a ".join(old.work for old in baselines) or "different pass"
    raise InputError(f"the baseline has only a {works}; make both profiles with the same -d, -p and --width")


def compared(new: Profile, old: Profile) -> Profile:
    """Add the baseline's times. An operation that only the baseline has gets a row with no calls."""
    old_rows, titles = {op.title: op for op in old.operations}, {op.title for op in new.operations}
    blank = {"calls": 0, "ms": 0.0, "share": 0.0, "gb_per_s": None, "read_bandwidth_share": None, "floor_ms": None}
    gone = [replace(op, **blank) for op in old.operations if op.title not in titles]  # type: ignore[arg-type]
    rows = [
        replace(op, baseline_ms=old_rows[op.title].ms if op.title in old_rows else 0.0) for op in new.operations + gone
    ]
    changed = max(rows, key=lambda op: abs(op.ms - (op.baseline_ms or 0)))
    text = f"The baseline took {old.step_ms:.3f} ms, so the time changed by {new.step_ms / old.step_ms - 1:+.1%}."
    text += f" The largest change is in {changed.title}, {changed.ms - (changed.baseline_ms or 0):+.3f} ms."
    text += " The two runs were not interleaved, so the machine's own drift is part of every change."
    if (old.ran, old.host.chip) != (new.ran, new.host.chip):
        text += f" The baseline ran {old.ran}, on {old.host.name}."
    return replace(new, operations=rows, baseline_step_ms=old.step_ms, conclusion=f"{new.conclusion} {text}")
