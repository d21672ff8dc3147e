"""What OpenAI's own client, and others, get."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from scipy.special import log_softmax

import metal_decode
from metal_decode import Sampling
from tests import oracles
from tests.models import TOKENS
from tests.server.running import ASK, CHAT, TEXT, Client, serving
from tests.speakers import ARGUMENTS, CLOCK, FAMILIES, WEATHER, template, write_speaker
from tests.test_sampling import SCHEMA


@pytest.fixture(scope="module")
def llm(endless):
    return metal_decode.load(endless)


def content(response):
    return response.choices[0].message.content


def final(server, **fields):
    """As the client puts a stream together."""
    with server.openai.chat.completions.stream(model="any", messages=ASK, **fields) as stream:
        return stream.get_final_completion().choices[0]


def test_responses_fit_the_clients_own_types(served):
    body = {"messages": ASK, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    ChatCompletion.model_validate(served.ask(CHAT, body)[1], strict=True)
    for event in served.events(CHAT, body | {"stream_options": {"include_usage": True}}):
        ChatCompletionChunk.model_validate(event, strict=True)
    Completion.model_validate(served.ask(TEXT, {"prompt": "a", "logprobs": 1})[1], strict=True)
    (card,) = served.ask("/v1/models")[1]["data"]
    assert (
        Model.model_validate(card).id
        == served.openai.models.retrieve("endless.gguf").id
        == served.chat(max_tokens=1).model
    )
    assert served.ask("/health") == (200, {"status": "ok"})


def keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in keys(item, f"{path}/{name}")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def test_every_key_of_llama_servers_responses_is_here_with_the_same_counts(tmp_path):
    path = write_speaker(tmp_path / "m.gguf", ["The", " Nile", "."])
    chat = {"messages": ASK, "temperature": 0, "cache_prompt": False}
    usage = {"stream_options": {"include_usage": True}}
    with oracles.llama_server(path) as theirs, serving(path) as ours:
        for route, body in [
            (CHAT, chat),
            (CHAT, chat | {"logprobs": True, "top_logprobs": 2}),
            (TEXT, {"prompt": "a", "temperature": 0}),
        ]:
            expected, got = (each.ask(route, body)[1] for each in (Client(theirs.port), ours))
            assert keys(expected) - keys(got) == set()
            assert got["usage"] == expected["usage"]
            assert [got["choices"][0].get(key) for key in ("message", "text", "finish_reason")] == [
                expected["choices"][0].get(key) for key in ("message", "text", "finish_reason")
            ]
            expected, got = (each.events(route, body | usage) for each in (Client(theirs.port), ours))
            assert keys(expected) - keys(got) == set()


SAMPLED = {"temperature": 9.0, "seed": 5}


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({}, {}),
        (SAMPLED, {"temp": 9.0, "seed": 5}),
        ({"seed": 5, "top_k": 9}, {"temp": 1.0, "seed": 5, "top_k": 9}),
        *(
            (SAMPLED | {name: value}, {"temp": 9.0, "seed": 5, name: value})
            for name, value in [("top_k", 2), ("top_p", 0.999), ("min_p", 1e-3)]
        ),
        *(({name: 2.0}, {name: 2.0}) for name in ("repeat_penalty", "presence_penalty", "frequency_penalty")),
        ({"repetition_penalty": 2.0}, {"repeat_penalty": 2.0}),
    ],
)
def test_each_sampling_field_acts_as_the_apis_does(served, llm, fields, sampling):
    expected = llm.chat(ASK, max_tokens=40, sampling=Sampling(**sampling)).read()
    assert content(served.chat(max_completion_tokens=40, extra_body=fields)) == expected
    assert (
        "".join(
            chunk.choices[0].delta.content or "" for chunk in served.chat(max_tokens=40, stream=True, extra_body=fields)
        )
        == expected
    )
    if name := next((name for name in sampling if name not in ("temp", "seed")), None):
        without = Sampling(**{key: value for key, value in sampling.items() if key != name})
        assert sampling.get("temp") == 1 or expected != llm.chat(ASK, max_tokens=40, sampling=without).read()


def test_the_command_lines_sampling_is_for_what_a_request_leaves_out(endless, llm):
    with serving(endless, sampling=Sampling(temp=9.0, seed=5)) as server:
        assert (
            content(server.chat(max_tokens=9))
            == llm.chat(ASK, max_tokens=9, sampling=Sampling(temp=9.0, seed=5)).read()
        )
        assert content(server.chat(max_tokens=9, temperature=0)) == llm.chat(ASK, max_tokens=9).read()


def test_choices_differ_and_so_do_requests_without_a_seed(served):
    response = served.chat(n=3, max_tokens=20, **SAMPLED)
    assert len({choice.message.content for choice in response.choices}) == 3
    assert (response.usage.completion_tokens, response.usage.prompt_tokens) == (
        60,
        served.chat(max_tokens=1).usage.prompt_tokens,
    )
    assert len({content(served.chat(max_tokens=20, temperature=9)) for _ in range(2)}) == 2


def test_requests_at_once_get_their_own_answers(served, llm):
    def ask(seed):
        return served.complete([1, 270 + seed], max_tokens=60, temperature=5, seed=seed).choices[0].text

    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(ask, range(8)))
    assert got == [
        llm.generate([1, 270 + s], max_tokens=60, sampling=Sampling(temp=5, seed=s)).read() for s in range(8)
    ]


def test_stop_bias_and_ignore_eos(speaking):
    with speaking(["one", " two", " three"]) as server:
        for fields, text, reason in [
            ({}, "one two three", "stop"),
            ({"stop": "e t"}, "on", "stop"),
            ({"max_tokens": 2}, "one two", "length"),
        ]:
            choice = server.chat(**fields).choices[0]
            assert (choice.message.content, choice.finish_reason) == (text, reason)
        assert content(server.chat(max_tokens=2, logit_bias={str(TOKENS.index("q")): 100})) == "qq"
        assert server.chat(max_tokens=9, extra_body={"ignore_eos": True}).usage.completion_tokens == 9
        full = server.complete([1] * 1023, max_tokens=5000)
        assert (full.choices[0].text, full.choices[0].finish_reason) == ("one two", "length")


def test_usage_and_timings_count_what_was_cached(served):
    asked = {"messages": [{"role": "user", "content": "a fresh question " * 9}], "max_tokens": 4}
    first, second, afresh = (served.ask(CHAT, asked | more)[1] for more in ({}, {}, {"cache_prompt": False}))
    size = first["usage"]["prompt_tokens"]
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (second, afresh)] == [size - 1, 0]
    assert [second["timings"][key] for key in ("cache_n", "prompt_n", "predicted_n")] == [size - 1, 1, 4]
    *chunks, last = served.events(
        CHAT, asked | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    )
    assert (last["choices"], last["usage"], chunks[-1]["usage"]) == ([], second["usage"], second["usage"])
    assert all(len(chunk["choices"]) == 1 for chunk in served.events(CHAT, asked))


def test_a_stream_has_whole_characters_and_one_json_on_each_line(speaking):
    with speaking(["a\u2028b", "\n\x85", "私"]) as server:
        events = server.events(CHAT, {"messages": ASK})
    assert "".join(event["choices"][0]["delta"].get("content") or "" for event in events) == "a\u2028b\n\x85私"
    assert [sum(key in event["choices"][0]["delta"] for event in events) for key in ["role"]] == [1]


@pytest.mark.parametrize("ends", [False, True], ids=["goes on", "ends at once"])
def test_lm_evaluation_harness_gets_each_prompts_logprobs(endless, tmp_path, ends):
    """Its request, and its reading: all but the last entry are the prompt's."""
    path = write_speaker(tmp_path / "m.gguf", []) if ends else endless
    prompts = [[1, *np.random.default_rng(size).integers(3, 300, size).tolist()] for size in (300, 5, 1)]
    body = {
        "model": "m",
        "prompt": prompts,
        "temperature": 0,
        "max_tokens": 1,
        "logprobs": 1,
        "seed": 1234,
        "echo": True,
    }
    with serving(path) as server:
        server.ask(TEXT, body)  # So that there is a prefix, which must not be used.
        choices = server.ask(TEXT, body)[1]["choices"]
    llm = metal_decode.load(path)
    for index, (choice, prompt) in enumerate(zip(choices, prompts, strict=True)):
        rows, got = log_softmax(llm.logits(prompt).astype(np.float64), axis=1)[:-1], choice["logprobs"]
        assert (choice["index"], got["token_logprobs"][0], got["top_logprobs"][0]) == (index, None, None)
        assert got["token_logprobs"][1:-1] == pytest.approx(rows[range(len(rows)), prompt[1:]], abs=1e-4)
        greedy = [
            own == max(top.values())
            for own, top in zip(got["token_logprobs"][1:], got["top_logprobs"][1:], strict=True)
        ]
        assert greedy == [*(rows.argmax(axis=1) == prompt[1:]), True]


def test_an_echo_opens_the_text_and_offsets_point_into_it(served):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 4}
    choice = served.complete("the fox", **fields).choices[0]
    assert choice.text == "the fox" + served.complete("the fox", max_tokens=4).choices[0].text
    for token, offset in list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[2:]:
        assert choice.text[offset:].startswith(token)
    chunks = [chunk.choices[0] for chunk in served.complete("the fox", stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [token for chunk in chunks if chunk.logprobs for token in chunk.logprobs.tokens] == choice.logprobs.tokens
    assert served.complete("the fox", echo=True, max_tokens=0).choices[0].text == "the fox"


def test_a_chats_logprobs_are_the_apis(served, llm):
    (expected := llm.chat(ASK, max_tokens=6, logprobs=2)).read()
    body = {"messages": ASK, "max_tokens": 6, "logprobs": True, "top_logprobs": 2}
    streamed = [
        entry
        for event in served.events(CHAT, body)
        for entry in (event["choices"][0]["logprobs"] or {}).get("content", [])
    ]
    assert served.ask(CHAT, body)[1]["choices"][0]["logprobs"]["content"] == streamed == expected.logprobs


def test_response_format_constrains_the_answer(served):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}}
    jsonschema.validate(json.loads(content(served.chat(response_format=form, **SAMPLED))), SCHEMA)
    jsonschema.validate(
        json.loads(served.complete("a", max_tokens=500, extra_body={"response_format": form}).choices[0].text), SCHEMA
    )
    assert content(served.chat(response_format={"type": "json_object"}, max_tokens=9)).lstrip().startswith("{")


@pytest.mark.slow
def test_smollm2_fills_a_pydantic_model(smollm2):
    class City(pydantic.BaseModel):
        capital: str

    with serving(smollm2) as server:
        asked = [{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}]
        parsed = server.openai.chat.completions.parse(model="any", messages=asked, response_format=City)
        with pytest.raises(openai.BadRequestError, match=r"tools cannot be used with \S*mol"):
            server.chat(tools=[WEATHER])
    assert parsed.choices[0].message.parsed == City(capital="Paris")


@pytest.mark.parametrize(
    ("says", "signs", "opening"),
    [
        (["<think>", "\nHm.\n", "</think>", "\n\nYes"], "", ""),
        (["Hm.", "</th", "ink>", "Yes"], "", "<think>\n\n"),
        (["[THINK]", "Hm.", "[/THINK]", "Yes"], "", ""),
        (["<|channel>", "thought\n", "Hm.", "<channel|>", "Yes"], "", ""),
        (
            [
                "<|channel|>analysis<|message|>",
                "Hm.",
                "<|end|><|start|>assistant",
                "<|channel|>final<|message|>",
                "Yes",
            ],
            "<|channel|><|message|>",
            "",
        ),
    ],
)
def test_reasoning_goes_to_reasoning_content_and_no_tag_leaks(speaking, says, signs, opening):
    with speaking(says, signs, opening) as server:
        for message in (server.chat().choices[0].message, final(server).message):
            assert (message.reasoning_content, message.content) == ("Hm.", "Yes")


def test_a_request_may_switch_thinking_off(speaking):
    with speaking(["Yes"], opening="{{ '<think>' if enable_thinking is not false }}") as server:
        assert content(server.chat()) == ""
        assert content(server.chat(extra_body={"chat_template_kwargs": {"enable_thinking": False}})) == "Yes"
        assert content(server.chat(reasoning_effort="none")) == "Yes"
    with speaking(["Hm", "</think>", "Yes"], opening="<think>") as server:
        message = server.chat(reasoning_effort="none").choices[0].message
        assert (message.content, getattr(message, "reasoning_content", None)) == ("Yes", None)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_is_called_streamed_or_not_and_its_result_goes_back(speaking, family):
    signs, says = FAMILIES[family]
    named = {"type": "function", "function": {"name": "get_weather"}}
    with speaking(says, signs) as server:
        for choice in ("auto", "required", named):
            fields = {"tools": [CLOCK, WEATHER], "tool_choice": choice}
            for answer in (server.chat(**fields).choices[0], final(server, **fields)):
                (call,) = answer.message.tool_calls
                assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)
                assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", ARGUMENTS)
        answer = server.chat(tools=[WEATHER]).choices[0].message
        history = [*ASK, answer, {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "dry"}]
        plain = server.chat(history, tools=[WEATHER], tool_choice="none").choices[0]
        assert (plain.message.tool_calls, plain.finish_reason) == (None, "stop")


def test_a_call_is_forced_from_a_model_that_would_not_make_one(endless, tmp_path):
    path = write_speaker(tmp_path / "m.gguf", ["No"], template("<tool_call>"))
    tool = {"type": "function", "function": {"name": "measure", "parameters": SCHEMA}}
    with serving(path) as server:
        assert content(server.chat(tools=[tool, CLOCK])) == "No"
        (call,) = (
            server.chat(tools=[CLOCK, tool], tool_choice={"type": "function", "function": {"name": "measure"}})
            .choices[0]
            .message.tool_calls
        )
    assert call.function.name == "measure"
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


def test_several_calls_have_their_own_index_and_id_unless_only_one_is_wanted(speaking):
    signs, says = FAMILIES["hermes"]
    with speaking(["Let me see.", *says, "\n", *says], signs) as server:
        both = final(server, tools=[WEATHER]).message
        assert (both.content, len({call.id for call in both.tool_calls})) == ("Let me see.", 2)
        assert len(server.chat(tools=[WEATHER], parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        cut = server.chat(tools=[WEATHER], max_tokens=4).choices[0]
        assert (cut.finish_reason, cut.message.tool_calls, "São" in cut.message.content) == ("length", None, True)
