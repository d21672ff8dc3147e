"""Penalties, log-probabilities and schemas."""

import json

import jsonschema
import mlx.core as mx
import numpy as np
import pytest
from scipy.special import log_softmax

import metal_decode
from metal_decode import InputError, Sampling
from metal_decode.runtime import sampling as sampling_module
from tests import oracles
from tests.models import TINY, write_endless
from tests.speakers import ARGUMENTS, FAMILIES, WEATHER, template, write_speaker
from tests.support import cli, cli_json, refusal

PROMPT = [1, 270, 280, 290, 270, 280]
ASK = [{"role": "user", "content": "a"}]
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["é", "b"]}, "size": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["kind", "size"],
    "additionalProperties": False,
}


def tokens_of(llm, **options):
    generation = llm.generate(PROMPT, **options)
    generation.read()
    return generation.tokens


@pytest.mark.slow
def test_the_penalties_choose_llama_cpps_tokens(tmp_path):
    path = write_endless(tmp_path / "m.gguf", TINY)
    llm, ends = metal_decode.load(path, kernels="reference"), []
    with oracles.llama_server(path) as greedy:
        for penalty in ({}, {"repeat_penalty": 1.3}, {"presence_penalty": 3.0}, {"frequency_penalty": 1.5}):
            ends.append(tuple(tokens_of(llm, max_tokens=100, sampling=Sampling(**penalty))))  # Past the window.
            assert list(ends[-1]) == greedy(PROMPT, 100, **penalty)
    assert len(set(ends)) == 4


def test_penalties_and_logprobs_are_the_same_on_every_kernel_set(endless, kernel_set):
    options = {"max_tokens": 5, "sampling": Sampling(presence_penalty=50, repeat_penalty=1.1), "logprobs": 1}
    assert tokens_of(metal_decode.load(endless, kernels=kernel_set), **options) == tokens_of(
        metal_decode.load(endless, kernels="reference"), **options
    )


@pytest.mark.parametrize("draft", ["off", "lookup"])
def test_logprobs_are_of_the_raw_logits_whatever_chose_the_token(native, endless, draft):
    llm = metal_decode.load(endless, draft=draft)
    generation = llm.generate(PROMPT, max_tokens=80, sampling=Sampling(temp=2, seed=1, presence_penalty=-1), logprobs=3)
    generation.read()
    rows = log_softmax(llm.logits(PROMPT + generation.tokens).astype(np.float64), axis=1)[len(PROMPT) - 1 : -1]
    assert (generation._state.draft_stats.accepted > 0) == (draft == "lookup")
    for entry, token, row in zip(generation.logprobs, generation.tokens, rows, strict=True):
        assert (entry["id"], entry["logprob"]) == (token, pytest.approx(row[token], abs=1e-5))
        assert [each["id"] for each in entry["top_logprobs"]] == np.argsort(-row)[:3].tolist()


def test_the_command_shows_logprobs(endless):
    result = cli_json("generate", endless, "the", "-n", "3", "--logprobs", "2")
    assert b"".join(bytes(entry["bytes"]) for entry in result["logprobs"]).decode() == result["text"]
    assert (
        f"{result['logprobs'][2]['top_logprobs'][1]['logprob']:.3f}"
        in cli("generate", endless, "the", "-n", "3", "--logprobs", "2").stdout
    )


@pytest.mark.parametrize("seed", range(4))
def test_even_a_random_model_keeps_to_a_schema_with_drafts_or_without(native, tiny, tmp_path, seed):
    path, texts = write_endless(tmp_path / "m.gguf"), []
    for draft in ("off", "lookup"):
        answer = metal_decode.load(path, draft=draft).chat(
            ASK, json_schema=SCHEMA, sampling=Sampling(temp=seed * 5, seed=seed)
        )
        texts.append(answer.read())
        assert answer.stop == "eos"
    jsonschema.validate(json.loads(texts[0]), SCHEMA)
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_smollm2_answers_in_a_schema(smollm2, tmp_path):
    schema = {
        "type": "object",
        "properties": {"capital": {"type": "string"}},
        "required": ["capital"],
        "additionalProperties": False,
    }
    (tmp_path / "s.json").write_text(json.dumps(schema))
    result = cli("generate", smollm2, "What is the capital of France?", "--chat", "--json-schema", tmp_path / "s.json")
    assert json.loads(result.stdout) == {"capital": "Paris"}


def test_with_a_schema_the_reasoning_stays_out_of_the_text(tmp_path):
    path = write_speaker(tmp_path / "m.gguf", ["[THINK]", "Hm.", "[/THINK]", "12"])
    answer = metal_decode.load(path).chat(ASK, json_schema={"type": "integer"})
    assert (answer.read(), answer.message["reasoning_content"]) == ("12", "Hm.")
    (tmp_path / "s.json").write_text('{"type": "integer"}')
    assert cli("generate", path, "a", "--chat", "--json-schema", tmp_path / "s.json").stdout == "12\n"
    assert metal_decode.load(path).chat(ASK).read() == "[THINK]Hm.[/THINK]12"


def test_a_call_comes_back_as_a_message_that_the_next_chat_takes(tmp_path):
    signs, says = FAMILIES["mistral-v13"]
    llm = metal_decode.load(write_speaker(tmp_path / "m.gguf", says, template(signs)))
    answer = llm.chat(ASK, tools=[WEATHER])
    assert answer.read() == ""
    assert json.loads(answer.message["tool_calls"][0]["function"]["arguments"]) == ARGUMENTS
    again = llm.chat([*ASK, answer.message, {"role": "tool", "content": "dry"}], tools=[WEATHER])
    assert "get_weather(São Paulo);tool:dry" in llm.detokenize(again.prompt_tokens)


CHAIN = {f"a{at}": {"type": "array", "items": {"$ref": f"#/$defs/a{at + 1}"}} for at in range(5000)} | {"a5000": {}}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "nonsense"}, "Invalid type"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#/$defs/a0", "$defs": CHAIN}, "process ended"),  # It overflows llguidance's stack.
        ({"allOf": [{"type": "string", "pattern": f"a{at}"} for at in range(2000)]}, "limit of"),
        ([], "not an object"),
    ],
    ids=["type", "keyword", "deep", "slow", "list"],
)
def test_a_schema_that_cannot_be_kept_is_refused(endless, schema, named):
    with pytest.raises(InputError, match=named):
        metal_decode.load(endless).generate("a", json_schema=schema)


def test_a_schema_cannot_read_a_file(endless, tmp_path):
    (tmp_path / "real.json").write_text('{"type": "integer"}')
    with pytest.raises(InputError, match="not present"):
        metal_decode.load(endless).generate("a", json_schema={"$ref": (tmp_path / "real.json").as_uri()})


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--repeat-penalty", "0"], "penalty"),
        (["--presence-penalty", "nan"], "penalty"),
        (["--logprobs", "-1"], "logprobs"),
        (["--json-schema", __file__], "not JSON"),
    ],
)
def test_a_bad_option_is_refused(tiny, options, named):
    assert named in refusal("generate", tiny, "a", *options)


@pytest.mark.parametrize(
    "filters",
    [{"top_p": 0.6}, {"top_p": 1e-9}, {"min_p": 0.1}, {"top_k": 7}, {"top_p": 0.9, "min_p": 0.02, "top_k": 20}],
)
def test_the_filters_keep_the_tokens_that_mlx_lms_keep(filters, request):
    from mlx_lm import sample_utils

    mx.disable_compile()  # On a CPU, compiling mlx-lm's filters runs g++ for seconds.
    request.addfinalizer(mx.enable_compile)
    for seed in range(20):
        logits = mx.array(
            np.random.default_rng(seed).normal(0, 3, (1, 300)).round(seed % 3).astype(np.float32)
        )  # With ties.
        expected = logprobs = logits - mx.logsumexp(logits)
        for name, value in filters.items():
            expected = getattr(sample_utils, f"apply_{name}")(expected, value)
        assert np.array_equal(sampling_module._filtered(logprobs, metal_decode.Sampling(temp=1, **filters)), expected)
