"""Builds a record from raw arms: statistics, comparisons, warnings and the statement on thread counts."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from operator import attrgetter

from metal_decode.results import comparison, labels, stats
from metal_decode.results.record import OURS, PINNED_COMMIT, UNKNOWN, Arm, Comparison, Host, ModelFacts, Record
from metal_decode.utils.diagnostics import Notice

COV_LIMIT = 0.05
DRIFT_LIMIT = 0.05
_BYTES_LIMIT = 0.01
_OUTLIER_SCORE, _OUTLIER_DISTANCE = 3.5, 0.10
_SAY_SO = "Say so wherever you quote these figures."
# Warnings with these codes are computed from the arms, so each assessment drops the old ones and makes them again.
DERIVED = frozenset(
    {"invalid", "not_interleaved", "too_few_rounds", "unpinned", "no_gpu", "unknown_instructions"}
    | {"high_cov", "outliers", "drift", "synthetic", "other_host", "no_samples", "peer_bytes", "other_tokens"}
    | {"peer_args", "peer_model", "unchecked", "not_reproducible"}
)
_ADVICE = {  # Keyed by a fragment of the reason why a comparison is invalid.
    "was built without": "Build it natively.",
    "exceed the machine's cores": "Lower -t.",
    "debug build": "Build it with -DCMAKE_BUILD_TYPE=Release.",
    "RPC back end": "Run it without --rpc, through `metal-decode compare`.",
    "even with -ngl 0": "Give it -dev none.",
    "not known which file": "Put {model} in its command.",
    "compare did not start": "For a verdict, give --server a command.",
    "built with are unknown": "Build llama-cli, llama-completion or llama-server in the same folder: those print them.",
}


def assess(model: ModelFacts, host: Host, arms: Iterable[Arm], notices: Iterable[Notice] = ()) -> Record:
    ordered = labels.disambiguate(sorted(arms, key=lambda arm: not arm.is_ours))
    summarized = [stats.summarize(arm, model, host) for arm in ordered]
    warnings = [notice for notice in notices if notice.code not in DERIVED]
    pairs = comparison.comparisons(summarized, host, loaded=any(notice.code == "loaded_host" for notice in warnings))
    if model.synthetic:
        warnings.append(Notice("synthetic", f"The weights are synthetic. {_SAY_SO}"))
    warnings += _pair_warnings(summarized, pairs)
    for arm in summarized:
        warnings += [*_peer_warnings(arm, model, host), *_arm_warnings(arm)]
    return Record(
        schema=1,
        model=model,
        host=host,
        thread_asymmetry=thread_statement(summarized),
        warnings=list(dict.fromkeys(warnings)),
        arms=summarized,
        comparisons=pairs,
    )


def advised(reason: str) -> str:
    """End the reason for an invalid comparison as a sentence, and add what to do about it."""
    return f"{reason}." + "".join(f" {text}" for fragment, text in _ADVICE.items() if fragment in reason)


def warning_codes(record: Record, index: int) -> list[str]:
    """Return the codes of the warnings about one arm, or about the whole run."""
    arm, own_pairs = record.arms[index], [pair for pair in record.comparisons if pair.peer == index]
    notices = [notice for notice in record.warnings if notice.code not in DERIVED - {"synthetic"}]
    notices += [*_pair_warnings(record.arms, own_pairs), *_peer_warnings(arm, record.model, record.host)]
    return list(dict.fromkeys(notice.code for notice in [*notices, *_arm_warnings(arm)]))


def _pair_warnings(arms: Sequence[Arm], pairs: Sequence[Comparison]) -> Iterator[Notice]:
    for pair in pairs:
        if pair.reason:
            yield Notice("invalid", f"The comparison with {arms[pair.peer].title} is invalid: {advised(pair.reason)}")
        if not pair.interleaved:
            yield Notice(
                "not_interleaved",
                "These runs were not interleaved, so the interval leaves out whatever changed on the machine "
                "between them. Use `metal-decode compare` for a figure to publish.",
            )
        if pair.interval is None:
            yield Notice("too_few_rounds", "One round or sample gives no interval and no verdict. Run at least two.")


def _peer_warnings(arm: Arm, model: ModelFacts, host: Host) -> Iterator[Notice]:
    if arm.other_host:
        yield Notice("other_host", f"{arm.engine} ran on {arm.other_host}, not {host.chip}. Run both on one machine.")
    if arm.peer_args:
        yield Notice("peer_args", f"{arm.engine} ran with these settings: {arm.peer_args}. {_SAY_SO}")
    if arm.peer_model:
        ratio = "files, not of engines" if arm.engine == OURS else "files as well as of engines"
        files = f"The peer ran {arm.peer_model.name} in place of {model.name}"
        yield Notice("peer_model", f"{files}, so the ratio is of {ratio}. {_SAY_SO}")
        model = arm.peer_model
    if arm.unchecked:
        yield Notice("unchecked", f"For {arm.label}, these could not be checked: {', '.join(arm.unchecked)}. {_SAY_SO}")
    if arm.printed:
        yield Notice("no_samples", "llama-bench's table and CSV have no samples, so they get no verdict. Use -o json.")
    if arm.engine != OURS and arm.streamed_bytes_per_token and model.weight_bytes_per_token:
        change = arm.streamed_bytes_per_token / model.weight_bytes_per_token - 1
        if abs(change) > _BYTES_LIMIT:
            amount = f"{abs(change):.1%} {'more' if change > 0 else 'fewer'}"
            yield Notice("peer_bytes", f"{arm.label} reads {amount} bytes a token than the file has. {_SAY_SO}")
    if arm.pinned is False:
        yield Notice("unpinned", f"{arm.engine} {arm.build} is not the pinned build, {PINNED_COMMIT[:9]}. {_SAY_SO}")
    if arm.engine == "llama-bench" and arm.device == "cpu":
        yield Notice("no_gpu", f"{arm.label} ran on the CPU, whatever -ngl says. These are not GPU figures.")
    is_imported = not (arm.command or arm.url)
    if arm.engine.startswith("llama") and arm.device == "cpu" and arm.missing_instructions is None and is_imported:
        yield Notice(
            "unknown_instructions",
            f"It is not known whether {arm.label} was built with this CPU's vector instructions. Use "
            "`metal-decode compare` with llama-completion or llama-cli built beside it.",
        )


def _arm_warnings(arm: Arm) -> Iterator[Notice]:
    if changed := sum(not answer.same_tokens for answer in arm.answers):
        yield Notice("other_tokens", f"{arm.title}: speculation changed {changed} of {len(arm.answers)} answers.")
    if arm.reproducible and (when := [name for name, same in asdict(arm.reproducible).items() if same is False]):
        yield Notice("not_reproducible", f"The greedy text of {arm.label} changed when {', and when '.join(when)}.")
    samples = arm.samples_ns
    if arm.cov and arm.cov > COV_LIMIT:
        yield Notice("high_cov", f"{arm.title}: the CoV is {arm.cov:.1%}. Close other programs, or raise -n.")
    if len(samples) < 4 or arm.answers or arm.requests:
        return
    median = statistics.median(samples)
    spread = 1.4826 * statistics.median(abs(sample - median) for sample in samples)  # MAD, scaled to estimate sigma.
    limit = max(_OUTLIER_SCORE * spread, _OUTLIER_DISTANCE * median)
    if count := sum(abs(sample - median) > limit for sample in samples):
        message = f"{arm.title}: outliers in {count} of {len(samples)} repetitions. Run again on a quiet machine."
        yield Notice("outliers", message)
    half = len(samples) // 2
    change = statistics.median(samples[-half:]) / statistics.median(samples[:half]) - 1
    if abs(change) > DRIFT_LIMIT:
        advice = "Let the machine cool" if change > 0 else "Let the machine warm up and other work finish"
        yield Notice("drift", f"{arm.title}: times drifted by {change:+.1%} during the run. {advice}, and run again.")


def _threads(count: int) -> str:
    return f"{count or 'an unstated number of'} CPU thread{'' if count == 1 else 's'}"


def _thread_use(arm: Arm) -> str:
    if arm.ranks:
        per_rank = ", ".join(_threads(rank.threads) for rank in arm.ranks)
        return f"{arm.engine} ran on {len(arm.ranks)} ranks ({per_rank}), and is not compared with single-machine runs"
    if arm.device == "cpu":
        return f"{arm.engine} computed on {_threads(arm.threads)}"
    if arm.device == UNKNOWN:
        return f"{arm.engine} was given {_threads(arm.threads)}, on an unknown device"
    if arm.printed and "-ngl" not in arm.detail:
        return f"{arm.engine} was given {_threads(arm.threads)} and had a GPU, with an unstated -ngl"
    if arm.engine.startswith("llama"):
        return f"{arm.engine} was given {_threads(arm.threads)} with its layers on the GPU"
    return f"{arm.engine} orchestrated the GPU on {_threads(arm.threads)}"


def _counts_for_threads(arm: Arm) -> bool:
    """Control arms are left out of the statement on threads, except our own with --peer-args or --peer-model."""
    return not arm.control or (arm.is_variant and arm.engine == OURS)


def threads_differ(arms: Sequence[Arm]) -> bool:
    """Return whether the engines ran with different sets of thread counts. A sweep of -t gives all the same set."""
    used: dict[tuple[str, bool], set[tuple[bool, int]]] = {}
    for arm in arms:
        if _counts_for_threads(arm):
            used.setdefault((arm.engine, arm.control), set()).add((arm.device == "gpu", arm.threads))
    return len(set(map(frozenset, used.values()))) > 1


def thread_statement(arms: Sequence[Arm]) -> str:
    main = [arm for arm in arms if _counts_for_threads(arm)]
    sentences = ["Thread-count asymmetry: " + "; ".join(dict.fromkeys(map(_thread_use, main))) + "."]
    if len({arm.engine for arm in main}) == 1:
        sentences.append("No other engine ran.")
        if any(arm.device == "gpu" for arm in main):
            sentences.append(
                "The reference command gives llama-bench 8 CPU threads (-t 8) though -ngl 99 puts every layer on "
                "the GPU, while metal-decode drives a GPU from 1 thread: that is not like for like."
            )
    elif not threads_differ(arms):
        sweeps = len({arm.threads for arm in main}) > 1
        sentences.append(f"The counts are equal in {'each comparison' if sweeps else 'this run'}.")
    else:
        is_known = not any("threads" in arm.unchecked for arm in main)
        sentences.append("That is not like for like." if is_known else "That is not known to be like for like.")
        if any(arm.device == "gpu" for arm in main):
            sentences += list(_control_findings(arms)) or ["No control with -t 1 ran, so the effect is unmeasured."]
    return " ".join(sentences)


def _control_findings(arms: Sequence[Arm]) -> Iterator[str]:
    """Say what llama-bench gains from its threads, by comparing each -t 1 control arm with its multi-threaded twin."""
    setting = attrgetter("engine", "build", "depth", "flash_attention", "n_gen", "n_prompt")
    for control in arms:
        twins = [arm for arm in arms if setting(arm) == setting(control) and arm.threads > 1 and arm.samples_ns]
        if control.control and control.samples_ns and twins:
            gain = comparison.speedup(twins[0], control, "decode")
            interval = "95% interval {:.3f} to {:.3f}".format(*gain.interval) if gain.interval else "no interval"
            finding = {"faster": "more threads help", "slower": "more threads hurt"}.get(comparison.verdict_of(gain))
            yield (
                f"At depth {control.depth}, {control.engine} {control.build} ran {gain.value:.3f} times as fast on "
                f"{twins[0].threads} threads as on 1 ({interval}): {finding or 'no effect is measurable'}."
            )
