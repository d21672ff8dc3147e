"""The llama-cpp-python peer: llama-bench's workload and prompt lookup decoding, through the low-level API.

Whether flash attention is faster depends on the machine and the depth, so each setting gets its own arms.
"""

import ctypes
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import gguf
import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from metal_decode.bench import accuracy, turns
from metal_decode.bench.peers.base import missing_instructions
from metal_decode.bench.speculative import timing
from metal_decode.bench.speculative.dataset import BenchPrompt
from metal_decode.bench.workload import Measurement, RandomTokens, Workload
from metal_decode.engine import memory
from metal_decode.errors import CheckError, SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.results.record import Arm
from metal_decode.runtime.decode_loop import require_finite
from metal_decode.runtime.speculative.speculator import DraftStats

_BATCH, _MICRO_BATCH = 2048, 512
_DRAFT_TOKENS = {"cpu": (2,), "gpu": (2, 10)}  # llama-cpp-python defaults to 10, and its README advises 2 on a CPU.


class _Context:
    def __init__(self, model: Any, workload: Workload, positions: int, flash_attention: bool) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = positions, _BATCH, _MICRO_BATCH
        params.n_threads = params.n_threads_batch = workload.threads or 1
        params.swa_full = False  # As in llama-bench and llama-server.
        params.flash_attn_type = int(flash_attention)
        params.type_k = params.type_v = gguf.GGMLQuantizationType[workload.peer_cache_type.upper()].value
        self.handle: Any = llama_cpp.llama_init_from_model(model, params)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        if not self.handle:
            raise SetupError("llama-cpp-python could not make a context; lower -d, -p or -n")
        # Sliding-window caches and recurrent states cannot always rewind, so restore a snapshot, as llama-bench does.
        recurrent = llama_cpp.llama_model_is_hybrid(model) or llama_cpp.llama_model_is_recurrent(model)
        self.takes_drafts = not recurrent
        self._needs_snapshot = recurrent or llama_cpp.llama_model_n_swa(model) > 0
        self._saved: tuple[int, Any] = -1, None

    def save(self, length: int) -> None:
        """Take a snapshot, if `rewind` needs one to return to the current length."""
        if self._needs_snapshot and length:
            data = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self.handle, 0))()
            llama_cpp.llama_state_seq_get_data(self.handle, data, len(data), 0)
            self._saved = length, data

    def time_ns(self, depth: int, tokens: Sequence[int], batch_size: int) -> int:
        """Rewind to `depth`, then time feeding the tokens, waiting for each batch."""
        self.rewind(depth)
        chunks = [tokens[start : start + batch_size] for start in range(0, len(tokens), batch_size)]
        arrays = [(llama_cpp.llama_token * len(chunk))(*chunk) for chunk in chunks]
        batches = [llama_cpp.llama_batch_get_one(array, len(array)) for array in arrays]
        start_ns = time.perf_counter_ns()
        for batch in batches:
            self._decode(batch)
        return time.perf_counter_ns() - start_ns

    @property
    def length(self) -> int:
        memory: Any = llama_cpp.llama_get_memory(self.handle)
        return llama_cpp.llama_memory_seq_pos_max(memory, 0) + 1

    def rewind(self, length: int) -> None:
        if self.length <= length:
            return
        memory: Any = llama_cpp.llama_get_memory(self.handle)
        saved_length, data = self._saved
        restores = length == saved_length
        removed = llama_cpp.llama_memory_seq_rm(memory, 0, 0 if restores else length, -1)
        if not removed or (restores and not llama_cpp.llama_state_seq_set_data(self.handle, data, len(data), 0)):
            raise SetupError("llama-cpp-python could not rewind its KV cache; upgrade it")

    def _decode(self, batch: Any) -> None:
        if llama_cpp.llama_decode(self.handle, batch):
            raise SetupError("llama-cpp-python failed to decode; lower -d, -p or -n")
        llama_cpp.llama_synchronize(self.handle)

    def feed(self, tokens: Sequence[int]) -> None:
        """Run one forward pass, with logits for every token."""
        batch = llama_cpp.llama_batch_get_one(array := (llama_cpp.llama_token * len(tokens))(*tokens), len(array))
        batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        self._decode(batch)

    def argmax(self, row: int) -> int:
        return int(self.logits(row).argmax())

    def logits(self, row: int) -> np.ndarray:
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.handle, row), (self._vocab_size,))
        try:
            return require_finite(logits)
        except CheckError:
            raise CheckError("llama-cpp-python's logits are not finite; download the model again") from None


def _arms(model: Any, checkpoint: Checkpoint, workload: Workload, flash_attention: bool) -> Iterator[Arm]:
    """Time each depth in turn. As in our own arms, one KV cache grows from depth to depth."""
    context = _Context(model, workload, workload.positions(max(workload.depths)), flash_attention)
    tokens, arm = RandomTokens(checkpoint), replace(_base_arm(workload, flash_attention), n_prompt=workload.n_prompt)

    def warm_up(depth: int) -> None:
        context.time_ns(depth, tokens.take(min(2, workload.n_gen)), 1)

    def repetition_ns(depth: int, count: int, batch_size: int) -> int:
        turns.wait(partial(warm_up, depth))
        return context.time_ns(depth, tokens.take(count), batch_size)

    for previous, depth in pairwise([0, *sorted(workload.depths)]):
        start = context.length if context.length <= depth else previous
        context.time_ns(start, tokens.take(depth - start), _BATCH)
        context.save(depth)
        warm_up(depth)
        samples = [repetition_ns(depth, workload.n_gen, 1) for _ in range(workload.repetitions) if workload.n_gen]
        prefills = workload.prefill_samples(depth, partial(repetition_ns, depth, workload.n_prompt, _BATCH))
        context.argmax(-1)  # Raises if the logits are not finite.
        yield replace(arm, depth=depth, samples_ns=samples, prefill_samples_ns=prefills)
    llama_cpp.llama_free(context.handle)


def _base_arm(workload: Workload, flash_attention: bool) -> Arm:
    return Arm(
        engine="llama-cpp-python",
        mode="sync",
        device="gpu" if llama_cpp.llama_supports_gpu_offload() else "cpu",
        kernels="ggml",
        threads=workload.threads or 1,
        n_gen=workload.n_gen,
        depth=0,
        samples_ns=[],
        label=f"llama-cpp-python {llama_cpp.__version__}" + (" flash attention" if flash_attention else ""),
        detail=f"-ngl 99 -b {_BATCH} -ub {_MICRO_BATCH}",
        cache_type=workload.peer_cache_type,
        build=llama_cpp.__version__,
        flash_attention=flash_attention,
        missing_instructions=missing_instructions(llama_cpp.llama_print_system_info().decode()),
    )


def _generate(context: _Context, tokens: list[int], lookup: Any, count: int, stats: DraftStats) -> timing.TokenStream:
    """Run `Llama.generate`'s greedy loop, without its copies of the logits. `tokens` is the prompt plus one token."""
    end = len(tokens) - 1 + count
    yield tokens[-1]
    while len(tokens) < end:
        draft = lookup(np.array(tokens, np.intc)).tolist()[: end - len(tokens) - 1] if lookup else []
        context.rewind(len(tokens) - 1)
        context.feed([tokens[-1], *draft])
        stats.drafted += len(draft)
        for row, draft_token in enumerate([*draft, None]):
            tokens.append(context.argmax(row))
            yield tokens[-1]
            if tokens[-1] != draft_token:
                break
            stats.accepted += 1


def _speculative_arms(model: Any, checkpoint: Checkpoint, workload: Workload, flash_attention: bool) -> list[Arm]:
    if not (prompt_set := workload.prompt_set):
        return []
    context = _Context(model, workload, prompt_set.positions, flash_attention)
    base_arm = _base_arm(workload, flash_attention)
    lengths = _DRAFT_TOKENS[base_arm.device] if context.takes_drafts else ()
    lookups = {f"lookup of {n}": LlamaPromptLookupDecoding(num_pred_tokens=n) for n in lengths}

    def prefill(prompt: BenchPrompt) -> timing.StartAnswer:
        context.time_ns(0, prompt.tokens, _BATCH)
        context.save(len(prompt.tokens))
        tokens = [*prompt.tokens, context.argmax(-1)]
        return lambda name, count, stats: _generate(context, list(tokens), lookups.get(name or ""), count, stats)

    by_drafter = {name: replace(base_arm, draft=name or "off") for name in (None, *lookups)}
    arms = timing.measure(prompt_set, prefill, by_drafter, checkpoint.end_tokens)
    llama_cpp.llama_free(context.handle)
    return arms


def _single_steps(model: Any, workload: Workload, flash_attention: bool, tokens: Sequence[int]) -> Iterator[np.ndarray]:
    context = _Context(model, workload, len(tokens), flash_attention)
    for token in tokens:
        context.feed([token])
        yield context.logits(0)
    llama_cpp.llama_free(context.handle)


def measure(checkpoint: Checkpoint, workload: Workload) -> Measurement:
    llama_cpp.llama_backend_init()
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = 99
    model = llama_cpp.llama_model_load_from_file(bytes(checkpoint.paths[0]), params)
    if not model:
        raise SetupError(f"llama-cpp-python cannot load {checkpoint.paths[0].name}; upgrade it")
    settings = workload.flash_attention if "sync" in workload.modes else ()
    arms = [arm for flash in settings for arm in _arms(model, checkpoint, workload, flash)]
    arms += [arm for flash in workload.flash_attention for arm in _speculative_arms(model, checkpoint, workload, flash)]
    peak_bytes = memory.peak_bytes("cpu")  # Resident memory even on a GPU: MLX does not see llama.cpp's buffers.
    results = []
    for flash in workload.flash_attention:
        group = [replace(arm, peak_memory_bytes=peak_bytes) for arm in arms if arm.flash_attention == flash]
        results += accuracy.with_kl(group, workload.reference_logits, partial(_single_steps, model, workload, flash))
    llama_cpp.llama_model_free(model)
    return Measurement(results)
