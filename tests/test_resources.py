"""A model gives back what it took: its mappings when it is dropped, and its threads after each call."""

import gc
import threading
import weakref

import psutil
import pytest

import metal_decode


@pytest.mark.parametrize("kernels", ["auto", "mlx", "reference"])
def test_a_dropped_model_is_unmapped_without_the_garbage_collector(endless, kernels):
    gc.disable()
    try:
        llm = metal_decode.load(endless, kernels=kernels)
        answer = llm.chat([{"role": "user", "content": "a"}], max_tokens=9)
        next(answer)
        mapping = weakref.ref(llm._session.engine.checkpoint.files[0])
        del llm, answer
        assert mapping() is None
    finally:
        gc.enable()


def test_calls_from_short_lived_threads_leave_no_threads(native, endless):
    llm, texts = metal_decode.load(endless, threads=1), set()
    before = psutil.Process().num_threads()
    for _ in range(30):
        thread = threading.Thread(target=lambda: texts.add(llm.generate("a", max_tokens=2).read()))
        thread.start()
        thread.join()
    assert psutil.Process().num_threads() - before < 5
    assert texts == {llm.generate("a", max_tokens=2).read()}


def test_a_small_model_reserves_little_address_space(native, endless):
    def reserved():
        return sum(part.size for part in psutil.Process().memory_maps(grouped=False) if part.perms == "rw-p")

    models, before = [metal_decode.load(endless, threads=1)], reserved()
    models += [metal_decode.load(endless, threads=1) for _ in range(8)]
    assert reserved() - before < len(models) * (64 << 20)


@pytest.mark.parametrize("kernels", ["auto", "mlx"])
def test_a_with_block_frees_the_weights_though_a_generation_is_unfinished(endless, kernels):
    with metal_decode.load(endless, kernels=kernels) as llm:
        finished, unfinished = (llm.generate("a", max_tokens=9, logprobs=1) for _ in range(2))
        text, model = finished.read(), weakref.ref(llm._session.engine.model)
        mapping, logprobs = weakref.ref(llm._session.engine.checkpoint.files[0]), finished.logprobs
        next(unfinished)
    assert (mapping(), finished.logprobs) == (None, logprobs)
    assert (model(), finished.read(), finished.timings["predicted_n"]) == (None, text, 9)
    for use in (unfinished.read, lambda: llm.generate("a"), lambda: llm.tokenize("a")):
        with pytest.raises(metal_decode.InputError, match="has been closed"):
            use()
    llm.close()
