"""A sweep of depths fills each engine's KV cache once, and still times each depth at that depth."""

import pytest

from metal_decode import hub
from metal_decode.bench import decode
from metal_decode.bench.workload import Workload
from metal_decode.runtime import decode_loop
from tests import families

WORK = Workload(n_gen=2, repetitions=1, n_prompt=16, depths=(40, 0, 16, 20), modes=("sync",), flash_attention=(False,))
# Each prefill's first position and length: a warm-up, then the timed ones and the fills between them.
PREFILLS = [(0, 16), (0, 16), (16, 16), (16, 4), (20, 16), (36, 4), (40, 16)]


@pytest.mark.parametrize("family", ["mixtral", "gpt-oss", "qwen35"])
def test_our_engine_keeps_its_cache_from_depth_to_depth(tmp_path, monkeypatch, family):
    """The last two have a sliding window and a recurrent state, which rewind only to a snapshot."""
    prefills, steps, prefill, sync_steps = [], [], decode_loop.prefill, decode_loop.sync_steps

    def spy(calls, function):
        return lambda model, sequence, tokens, *rest: (
            calls.append((sequence.length, len(tokens))) or function(model, sequence, tokens, *rest)
        )

    monkeypatch.setattr(decode, "run_self_test", lambda loaded, widths: [])
    monkeypatch.setattr(decode_loop, "prefill", spy(prefills, prefill))
    monkeypatch.setattr(decode_loop, "sync_steps", spy(steps, sync_steps))
    arms = decode.measure(hub.open_checkpoint(families.write(family, tmp_path / "m.gguf")), WORK).arms
    assert [arm.depth for arm in arms] == [0, 16, 20, 40]
    assert prefills == PREFILLS
    assert [start for start, _ in steps] == [0, 0, 16, 16, 20, 20, 40, 40]


@pytest.mark.llama_cpp_python
@pytest.mark.parametrize("family", ["gpt-oss", "qwen35"])
def test_llama_cpp_python_keeps_its_cache_from_depth_to_depth(tmp_path, monkeypatch, family):
    from metal_decode.bench.peers import llama_cpp_arm

    batches, run = [], llama_cpp_arm._Context._decode

    def spy(self, batch):
        batches.append((self.length, batch.n_tokens))
        run(self, batch)

    monkeypatch.setattr(llama_cpp_arm._Context, "_decode", spy)
    llama_cpp_arm.measure(hub.open_checkpoint(families.write(family, tmp_path / "m.gguf")), WORK)
    assert [batch for batch in batches if batch[1] > 1] == PREFILLS


def test_mlx_lm_keeps_its_cache_from_depth_to_depth(tiny, monkeypatch):
    from metal_decode.bench.peers import mlx_lm_arm

    prefills, run = [], mlx_lm_arm.generate_step

    def spy(prompt, model, max_tokens, prompt_cache):
        prefills.append((prompt_cache[0].offset, len(prompt)))
        return run(prompt, model, max_tokens=max_tokens, prompt_cache=prompt_cache)

    monkeypatch.setattr(mlx_lm_arm, "generate_step", spy)
    mlx_lm_arm.measure(hub.open_checkpoint(tiny), WORK)
    expected = [prefill for prefill in PREFILLS if prefill != (16, 4)]  # Its plain KV cache is trimmed to depth 20.
    assert [prefill for prefill in prefills if prefill[1] > 1] == expected
