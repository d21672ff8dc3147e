"""Times our own engine in the speculative mode, with one arm for each drafter."""

import os
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from metal_decode import engine
from metal_decode.bench.speculative import timing
from metal_decode.bench.speculative.dataset import BenchPrompt, PromptSet
from metal_decode.engine import draft_setup, memory
from metal_decode.errors import CheckError
from metal_decode.results.record import Arm
from metal_decode.runtime import decode_loop, generation
from metal_decode.runtime.sampling import greedy
from metal_decode.runtime.speculative.speculator import DraftStats, Speculator
from metal_decode.utils.diagnostics import Notice


def measure(loaded: engine.Engine, prompt_set: PromptSet, base_arm: Arm) -> tuple[list[Arm], list[Notice]]:
    model, positions, setups = loaded.model, prompt_set.positions, {}
    mx.reset_peak_memory()
    arms_by_drafter: dict[str | None, Arm] = {}
    for drafter in prompt_set.drafters:
        spec = Path(os.fsdecode(drafter.path)) if drafter.path else drafter.name
        setups[drafter.name] = draft_setup.load(loaded, draft_setup.resolve(spec, loaded.checkpoint), positions)
        arms_by_drafter[drafter.name] = replace(base_arm, draft=drafter.name, draft_sha256=drafter.sha256)

    def prefill(prompt: BenchPrompt) -> timing.StartAnswer:
        prefilled = {}
        for each in {model, *(setup.model for setup in setups.values())}:  # A draft head adds states to a sequence.
            sequence = each.sequence()
            prefilled[each] = sequence, decode_loop.prefill(each, sequence, prompt.tokens)

        def start(name: str | None, count: int, stats: DraftStats) -> timing.TokenStream:
            own_model, config = (setups[name].model, setups[name].speculation) if name else (model, None)
            original, logits = prefilled[own_model]
            sequence = original.fork()
            speculator = (
                Speculator(config.fresh(), own_model, sequence, prompt.tokens, count, stats) if config else None
            )
            mx.synchronize()  # The last answer may have left a step in the queue.
            return generation.decode(own_model, sequence, logits, greedy, count, speculator)

        return start

    arms = timing.measure(prompt_set, prefill, arms_by_drafter, loaded.checkpoint.end_tokens, pipelined=True)
    notices = [notice for setup in setups.values() for notice in setup.notices]
    for arm, (name, setup) in zip(arms, setups.items(), strict=True):
        if name == "auto" and not setup.speculation:
            notices.append(Notice("draft_off", f"--draft auto is {setup.description}."))
        changed = [answer.prompt + 1 for answer in arm.answers if not answer.same_tokens]
        if changed and (not setup.speculation or setup.speculation.verify_widths.exact):
            raise CheckError(
                f"--draft {name} changed the answer to prompt {changed[0]}, so its timing is invalid; "
                "use --draft off, and please report this with `doctor --json`"
            )
    peak_memory_bytes = memory.peak_bytes(loaded.kernels.device)
    return [replace(arm, peak_memory_bytes=peak_memory_bytes) for arm in arms], notices
