"""Pairs our arms with the peers', and gives each pair a speed-up and a verdict, or the reasons why it is invalid."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import get_args

from metal_decode.results import stats
from metal_decode.results.record import OURS, UNKNOWN, Arm, Comparison, Host, Phase, Verdict
from metal_decode.utils.diagnostics import Check

PHASES: tuple[Phase, ...] = get_args(Phase)
_LENGTH_TOLERANCE = 0.2  # Of our length. Servers' templates, prefix caches and answers differ by a few tokens.
_OFFLOADED_BATCH = 32  # Even with -ngl 0, llama.cpp runs batches of at least this many tokens on the GPU.


def are_interleaved(arm: Arm, peer: Arm) -> bool:
    return bool(set(arm.rounds) & set(peer.rounds))


def speedup(arm: Arm, peer: Arm, phase: Phase) -> stats.Estimate:
    return (stats.paired_speedup if are_interleaved(arm, peer) else stats.unpaired_speedup)(arm, peer, phase)


def verdict_of(estimate: stats.Estimate) -> Verdict:
    low, high = estimate.interval or (0.0, float("inf"))
    return "faster" if low > 1 else "slower" if high < 1 else "inconclusive"


def comparisons(arms: Sequence[Arm], host: Host, loaded: bool) -> list[Comparison]:
    """`loaded` says whether other programs kept the host busy."""
    return [_compare(arms, ours, theirs, phase, host, loaded) for ours, theirs, phase in _pairs(arms)]


def foreseen_faults(arm: Arm, peer: Arm, host: Host) -> list[str]:
    """Return the faults that follow from two engines' set-up alone. The arms need no samples, and ours no checks."""
    checked = replace(arm, checks=[Check("not run yet", 0.0, 0.0, True)])
    return list(_faults(checked, peer, "decode", host, loaded=False))


def _pairs(arms: Sequence[Arm]) -> Iterator[tuple[int, int, Phase]]:
    """Yield (our arm's index, the peer's index, phase). Each peer arm is paired with our arm whose work is nearest.

    In the speculative mode, each of our drafters is paired with the other engine's fastest arm instead.
    A served arm is paired with each of our drafters in the same mode and at the same concurrency.
    Pipeline parallel arms are never paired.
    """
    ours = [index for index, arm in enumerate(arms) if arm.is_ours and not arm.ranks]
    speculating = [index for index in ours if arms[index].answers]
    rivals: dict[tuple[str, int, int], list[int]] = {}  # Other engines' speculative arms, by (engine, -t, -n).
    for phase in PHASES:
        for index, peer in enumerate(arms):
            if peer.is_ours or not peer.samples(phase):
                continue
            if peer.requests:
                load = peer.mode, peer.concurrency
                yield from ((i, index, phase) for i in ours if (arms[i].mode, arms[i].concurrency) == load)
            elif peer.answers and speculating and peer.engine != OURS:
                rivals.setdefault((peer.engine, peer.threads, peer.n_gen), []).append(index)
            elif timed := [i for i in ours if arms[i].samples(phase) and not arms[i].requests]:
                yield min(timed, key=lambda i: _distance(arms[i], peer, phase)), index, phase
    for indexes in rivals.values():
        best = min(indexes, key=lambda index: arms[index].ms_per_token or 0)
        gaps = {index: _distance(arms[index], arms[best], "decode")[0] for index in speculating}
        yield from ((index, best, "decode") for index, gap in gaps.items() if gap == min(gaps.values()))


def _distance(arm: Arm, peer: Arm, phase: Phase) -> tuple[int, ...]:
    """Count the differences in work. Ties go to the arm with the same --draft, then -n, -p and -t."""
    tie_breakers = arm.draft != peer.draft, arm.n_gen != peer.n_gen, arm.n_prompt != peer.n_prompt
    return len(list(_differences(arm, peer, phase))), *tie_breakers, arm.threads != peer.threads


def _compare(arms: Sequence[Arm], index: int, peer_index: int, phase: Phase, host: Host, loaded: bool) -> Comparison:
    arm, peer = arms[index], arms[peer_index]
    reason = "; ".join(_faults(arm, peer, phase, host, loaded))
    estimate = speedup(arm, peer, phase)
    comparison = Comparison(
        arm=index,
        peer=peer_index,
        speedup=estimate.value,
        interval=estimate.interval,
        verdict="invalid" if reason else verdict_of(estimate),
        phase=phase,
        interleaved=are_interleaved(arm, peer),
        reason=reason or None,
    )
    if phase != "decode" or arm.ms_per_token is None or peer.ms_per_token is None or arm.device_ms is None:
        return comparison
    gain_ms = _exposed_ms(peer) - _exposed_ms(arm)
    gap_ms = peer.ms_per_token - arm.ms_per_token
    return replace(comparison, device_gain_ms=gap_ms - gain_ms, orchestration_gain_ms=gain_ms)


def _exposed_ms(arm: Arm) -> float:
    """Return the orchestration time that does not overlap device time, or 0 if the engine does not report it.

    It is negative where the device time, which may be a bound or come from another run, exceeds the whole step's.
    """
    if arm.ms_per_token is None or arm.device_ms is None:
        return 0.0
    return arm.ms_per_token - arm.device_ms / arm.width


def _differences(arm: Arm, peer: Arm, phase: Phase) -> Iterator[str]:
    workloads: list[tuple[str, object, object]] = [
        ("token count", arm.tokens(phase), peer.tokens(phase)),
        ("depth", arm.depth, peer.depth),
    ]
    is_our_variant = peer.engine == OURS and peer.peer_args  # Its kernels and threads are what the user is comparing.
    if not is_our_variant and peer.cache_type != UNKNOWN:
        workloads.append(("cache type", arm.cache_type, peer.cache_type))
    if phase == "decode":
        workloads += [("mode", arm.mode, peer.mode), ("width", arm.width, peer.width)]
    if arm.answers and peer.answers:
        workloads.append(("set of prompts", arm.prompts, peer.prompts))
    if arm.device == "cpu" and peer.device != "gpu" and not is_our_variant and "threads" not in peer.unchecked:
        workloads.append(("CPU thread count", arm.threads, peer.threads))
    return (f"the {what} differs ({ours} against {theirs})" for what, ours, theirs in workloads if ours != theirs)


def _cold_prompt(arm: Arm) -> tuple[float, float]:
    """Return the mean length of the prompts that share no prefix, and how many of their tokens came from a cache."""
    cold = [request for request in arm.requests if not request.turn]
    return fmean(request.prompt_tokens or 0 for request in cold), fmean(request.cached_tokens or 0 for request in cold)


def _request_faults(arm: Arm, peer: Arm, phase: Phase) -> Iterator[str]:
    if peer.failure:
        yield f"{peer.engine} failed before the last round"
    ours, theirs = (fmean(request.tokens for request in side.requests) for side in (arm, peer))
    if phase == "throughput" and abs(theirs - ours) > _LENGTH_TOLERANCE * ours:
        yield f"the answers differ in length ({ours:.0f} tokens against {theirs:.0f})"
    if phase != "decode":
        # A smaller count proves nothing: some servers report none, or leave cached tokens out of it.
        (length, cached), (peer_length, peer_cached) = _cold_prompt(arm), _cold_prompt(peer)
        prefilled, peer_prefilled = length - cached, peer_length - peer_cached
        if max(peer_prefilled - prefilled, peer_cached - cached) > _LENGTH_TOLERANCE * length:
            counts = f"{prefilled:.0f} against {peer_prefilled:.0f}"
            yield f"the servers prefilled different numbers of tokens for the same new prompts ({counts})"


def _faults(arm: Arm, peer: Arm, phase: Phase, host: Host, loaded: bool) -> Iterator[str]:
    if peer.url:
        yield f"compare did not start {peer.engine}, so its file and settings are not known"
    elif "file" in peer.unchecked:
        yield f"it is not known which file {peer.engine} ran"
    if peer.requests:
        yield from _request_faults(arm, peer, phase)
    if peer.device not in (arm.device, UNKNOWN):
        yield f"{OURS} ran on the {arm.device.upper()} and {peer.engine} on the {peer.device.upper()}"
    if peer.partly_on_cpu:
        yield f"{peer.engine} kept some layers or its cache on the CPU"
    if peer.offloads_prefill and phase == "prefill" and peer.n_prompt >= _OFFLOADED_BATCH:
        yield f"{peer.engine} offloads a prefill to the GPU even with -ngl 0"
    if peer.debug_build:
        yield f"{peer.engine} is a debug build"
    # The pinned build lists the RPC back end even if idle, as it is when we run it. Later builds list it only in use.
    if peer.uses_rpc or ("RPC" in peer.kernels.upper() and not (peer.pinned and peer.command)):
        yield f"{peer.engine} had the RPC back end, so its work may have crossed a network"
    if peer.other_file:
        yield f"the files differ ({peer.engine} ran {peer.other_file})"
    if peer.other_settings and not peer.peer_args:
        yield f"{peer.engine} had settings that are not known to be harmless ({', '.join(peer.other_settings)})"
    yield from _differences(arm, peer, phase)
    if not arm.checks or not all(check.passed for check in arm.checks):
        yield "our kernels did not pass their correctness check"
    if peer.is_other_install and peer.kernels != arm.kernels and "--kernels" not in (peer.peer_args or ""):
        yield f"the other install ran its {peer.kernels} kernels, and this one its {arm.kernels} kernels"
    if arm.same_tokens is False:
        yield "our speculative decoding changed the output"
    if peer.device == "cpu" and peer.missing_instructions:
        yield f"{peer.engine} was built without this CPU's {', '.join(peer.missing_instructions)}"
    if peer.device == "cpu" and peer.engine == "llama-bench" and peer.command and peer.missing_instructions is None:
        yield f"the instruction sets that {peer.engine} was built with are unknown"
    if peer.other_host:
        yield f"{peer.engine} ran on {peer.other_host}, not {host.chip}"
    # Oversubscription would favour us: llama.cpp's threads wait for each other, so one without a core stalls all.
    threads = max((side.threads for side in (arm, peer) if side.device == "cpu"), default=0)
    if host.cores and threads > host.cores:
        yield f"{threads} threads exceed the machine's cores ({host.cores})"
    if loaded:
        yield "other programs kept the host busy"
