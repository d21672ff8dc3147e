import json

import pytest

from tests.recorded import seeded, words
from tests.support import relative_error


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_the_recorded_logits_are_what_llama_cpp_gives(tmp_path, part):
    for name in seeded.NAMES[part::4]:
        (tokens, logits), (old_tokens, old_logits) = seeded.compute_logits(name, tmp_path), seeded.recorded(name)
        assert (tokens, relative_error(logits, old_logits) < 1e-4) == (old_tokens, True), name


def test_the_recorded_ids_are_what_llama_cpp_gives(tmp_path):
    assert seeded.compute_greedy(tmp_path) == seeded.greedy_cases()


@pytest.mark.slow
def test_the_recorded_digests_are_of_llama_tokenizes_ids(tmp_path):
    assert words.compute(tmp_path) == json.loads(words.RECORDED.read_text())
