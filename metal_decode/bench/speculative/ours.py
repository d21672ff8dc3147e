"""Our arms of the speculative mode."""

import os
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from metal_decode import engine
from metal_decode.bench.speculative import timing
from metal_decode.bench.speculative.dataset import BenchPrompt, DrafterSpec, PromptSet
from metal_decode.engine import draft_setup, memory
from metal_decode.errors import CheckError
from metal_decode.results.record import Arm
from metal_decode.runtime import decode_loop, generation
from metal_decode.runtime.prefix_cache import PrefixCache
from metal_decode.runtime.sampling import greedy
from metal_decode.runtime.speculative import DraftStats
from metal_decode.utils.diagnostics import Notice


def _load(loaded: engine.Engine, drafter: DrafterSpec, positions: int) -> draft_setup.DraftSetup:
    spec = Path(os.fsdecode(drafter.path)) if drafter.path else drafter.name
    return draft_setup.load(loaded, draft_setup.resolve(spec, loaded.checkpoint), positions)


def measure(loaded: engine.Engine, prompt_set: PromptSet, blank: Arm) -> tuple[list[Arm], list[Notice]]:
    model = loaded.model
    mx.reset_peak_memory()
    ways = {drafter.name: _load(loaded, drafter, prompt_set.positions) for drafter in prompt_set.drafters}

    def prime(prompt: BenchPrompt) -> timing.Primed:
        read = model.sequence()
        logits = decode_loop.prefill(model, read, prompt.tokens)

        def start(name: str | None, count: int, stats: DraftStats) -> Generator[int, None, None]:
            speculation, sequence = ways[name].speculation if name else None, read.fork()
            if speculation and (draft := speculation.draft):  # It must not remember an earlier run.
                speculation = replace(speculation, draft=replace(draft, prefix_cache=PrefixCache(draft.model)))
            mx.synchronize()  # The last answer may have left a step in the queue.
            return generation.decode(model, sequence, logits, greedy, count, speculation, stats)

        return start

    blanks: dict[str | None, Arm] = {
        each.name: replace(blank, draft=each.name, draft_sha256=each.sha256) for each in prompt_set.drafters
    }
    arms = timing.measure(prompt_set, prime, blanks, loaded.checkpoint.end_tokens, pipelined=True)
    notices = [notice for way in ways.values() for notice in way.notices]
    for arm, (name, way) in zip(arms, ways.items(), strict=True):
        if name == "auto" and not way.speculation:
            notices.append(Notice("draft_off", f"--draft auto is {way.description}."))
        changed = [answer.prompt + 1 for answer in arm.answers if not answer.same_tokens]
        if changed and (not way.speculation or way.speculation.verify_sizes.exact):
            raise CheckError(
                f"--draft {name} changed the answer to prompt {changed[0]}, so its time is void; "
                "use --draft off, and please report this with `doctor --json`"
            )
    peak_memory_bytes = memory.peak_bytes(loaded.kernels.device)
    return [replace(arm, peak_memory_bytes=peak_memory_bytes) for arm in arms], notices
