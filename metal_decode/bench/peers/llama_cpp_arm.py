"""llama-bench's workload, through llama-cpp-python's low-level API.

Whether flash attention is faster depends on the machine and the depth, so both settings are arms.
"""

import time
from collections.abc import Sequence
from typing import Any

import gguf
import llama_cpp
import numpy as np

from metal_decode.bench.peers.contender import missing_instructions
from metal_decode.bench.workload import Measurement, RandomTokens, Workload
from metal_decode.errors import CheckError, SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.results.record import Arm

_BATCH, _MICRO_BATCH = 2048, 512


class _Context:
    def __init__(self, model: Any, workload: Workload, depth: int, flash_attention: bool) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = workload.positions(depth), _BATCH, _MICRO_BATCH
        params.n_threads = params.n_threads_batch = workload.threads or 1
        params.flash_attn_type = int(flash_attention)
        params.type_k = params.type_v = gguf.GGMLQuantizationType[workload.cache_type.upper()].value
        self.handle: Any = llama_cpp.llama_init_from_model(model, params)
        if not self.handle:
            raise SetupError("llama-cpp-python could not make a context; lower -d, -p or -n")

    def time_ns(self, depth: int, tokens: Sequence[int], batch_size: int) -> int:
        """Wind the cache back to `depth`, then feed the tokens, waiting for each batch."""
        memory: Any = llama_cpp.llama_get_memory(self.handle)
        llama_cpp.llama_memory_seq_rm(memory, 0, depth, -1)
        parts = [tokens[at : at + batch_size] for at in range(0, len(tokens), batch_size)]
        arrays = [(llama_cpp.llama_token * len(part))(*part) for part in parts]
        batches = [llama_cpp.llama_batch_get_one(array, len(array)) for array in arrays]
        start_ns = time.perf_counter_ns()
        for batch in batches:
            if llama_cpp.llama_decode(self.handle, batch):
                raise SetupError("llama-cpp-python failed to decode; lower -d, -p or -n")
            llama_cpp.llama_synchronize(self.handle)
        return time.perf_counter_ns() - start_ns


def _arm(model: Any, checkpoint: Checkpoint, workload: Workload, depth: int, flash_attention: bool) -> Arm:
    context, tokens = _Context(model, workload, depth, flash_attention), RandomTokens(checkpoint)
    context.time_ns(0, tokens.take(depth), _BATCH)
    repetitions = range(workload.repetitions)
    context.time_ns(depth, tokens.take(min(2, workload.n_gen)), 1)
    samples = [context.time_ns(depth, tokens.take(workload.n_gen), 1) for _ in repetitions]
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context.handle, -1), (checkpoint.config.vocab_size,))
    if not np.isfinite(logits).all():
        raise CheckError("llama-cpp-python's logits are not finite, so its time is void; download the model again")
    prefills = []
    if workload.n_prompt:
        context.time_ns(depth, tokens.take(workload.n_prompt), _BATCH)
        prefills = [context.time_ns(depth, tokens.take(workload.n_prompt), _BATCH) for _ in repetitions]
    llama_cpp.llama_free(context.handle)
    on_gpu = llama_cpp.llama_supports_gpu_offload()
    return Arm(
        engine="llama-cpp-python",
        mode="sync",
        device="gpu" if on_gpu else "cpu",
        kernels="ggml",
        threads=workload.threads or 1,
        n_gen=workload.n_gen,
        depth=depth,
        samples_ns=samples,
        label=f"llama-cpp-python {llama_cpp.__version__}" + " flash attention" * flash_attention,
        detail=f"-ngl 99 -b {_BATCH} -ub {_MICRO_BATCH}",
        cache_type=workload.cache_type,
        n_prompt=workload.n_prompt,
        prefill_samples_ns=prefills,
        build=llama_cpp.__version__,
        flash_attention=flash_attention,
        missing_instructions=missing_instructions(llama_cpp.llama_print_system_info().decode()),
    )


def measure(checkpoint: Checkpoint, workload: Workload) -> Measurement:
    llama_cpp.llama_backend_init()
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = 99
    model = llama_cpp.llama_model_load_from_file(bytes(checkpoint.paths[0]), params)
    if not model:
        raise SetupError(f"llama-cpp-python cannot load {checkpoint.paths[0].name}; upgrade it")
    arms = [_arm(model, checkpoint, workload, depth, flash) for depth in workload.depths for flash in (False, True)]
    llama_cpp.llama_model_free(model)
    return Measurement(arms)
