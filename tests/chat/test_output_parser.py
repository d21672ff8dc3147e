"""Thoughts and calls are parted from the content, however the text is cut, and nothing is lost."""

import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from metal_decode.chat.format import ChatFormat
from metal_decode.chat.output_parser import OutputParser
from metal_decode.chat.template import ChatPrompt
from metal_decode.chat.tool_formats import TOOL_CALL_FORMATS
from metal_decode.chat.tools import read_tools
from metal_decode.errors import InputError
from tests.speakers import ARGUMENTS, CLOCK, FAMILIES, WEATHER

THINK = ("<think>", "</think>")
ASKED = ChatPrompt("assistant:", [], "")
CALL = ("get_weather", ARGUMENTS)


def chat_format(family, reasoning=THINK):
    signs = FAMILIES[family][0]
    return ChatFormat(
        reasoning, True, next(each for each in TOOL_CALL_FORMATS if all(s in signs for s in each.template_markers)), ()
    )


def call_of(family):
    return "".join(FAMILIES[family][1])


def read(text, family="hermes", tools=(WEATHER, CLOCK), prompt=ASKED, reasoning=THINK):
    """Whole, and a character at a time."""
    found = []
    for pieces in ([text], [*text, ""]):
        reader = OutputParser(chat_format(family, reasoning), prompt, read_tools(tools))
        news = [reader.push(piece, last=at == len(pieces) - 1) for at, piece in enumerate(pieces)]
        calls = [(call.name, json.loads(call.arguments)) for new in news for call in new.calls]
        found.append(("".join(new.reasoning for new in news), "".join(new.content for new in news), calls))
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_call_is_read_after_reasoning(family):
    reasoning = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        if family == "gpt-oss"
        else "<think>\nHm.\n</think>\n\n"
    )
    assert read(call_of(family), family) == ("", "", [CALL])
    assert read(reasoning + call_of(family), family) == ("Hm.", "", [CALL])


@pytest.mark.parametrize("family", ["hermes", "qwen3.5", "mistral-v11", "mistral-v13", "gemma4"])
def test_several_calls_may_follow_some_text(family):
    assert read(f"I will look.\n\n{call_of(family)}\n{call_of(family)}", family) == ("", "I will look.", [CALL] * 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_off_anywhere_is_text_or_whole(family):
    text = call_of(family)
    for end in range(text.index("São") + 1, len(text)):
        _, content, calls = read(text[:end], family)
        assert (calls, content) == ([CALL], "") or (calls, "S" in content) == ([], True), text[:end]


def test_a_broken_call_does_not_take_the_next_with_it():
    broken = '<tool_call>{"name": oops}</tool_call>'
    assert read(broken + call_of("hermes")) == ("", broken, [CALL])


@pytest.mark.parametrize(
    ("family", "text", "city"),
    [
        (
            "hermes",
            '<tool_call>{"name": "get_weather", "arguments": {"city": "a</tool_call>"}}</tool_call>',
            "a</tool_call>",
        ),
        ("hermes", '<tool_call>{"name": "get_weather", "arguments": "{\\"city\\": \\"a\\"}"}</tool_call>', "a"),
        ("hermes", '<tool_call>{"name": "get_weather", "arguments": {"city": "a\nb"}}', "a\nb"),
        ("hermes", '<tool_call>{"name": "get_weather", "arguments": {"city": "\\ud800"}}</tool_call>', "\ud800"),
        ("gpt-oss", ' to=functions.get_weather<|channel|>commentary json<|message|>{"city": "a"}', "a"),
        *(
            (
                "qwen3.5",
                f"<tool_call>\n<function=get_weather>\n<parameter=city>\n{city}\n</parameter>\n</function>\n</tool_call>",
                city,
            )
            for city in ("null", "12", " a\n\nb\n", "x</parameter>y")
        ),
    ],
)
def test_awkward_arguments_survive(family, text, city):
    assert read(text, family) == ("", "", [("get_weather", {"city": city})])


def test_untyped_text_gets_the_type_that_the_schema_gives():
    properties = {
        "a": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "b": {"$ref": "#/$defs/B"},
        "c": {"type": "boolean"},
    }
    tool = {"name": "f", "parameters": {"properties": properties, "$defs": {"B": {"type": "string"}}}}
    values = {"a": "9007199254740993", "b": "7", "c": "True"}
    text = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    found = read(f"<tool_call>\n<function=f>\n{text}</function>\n</tool_call>", "qwen3.5", [tool])
    assert found[2] == [("f", {"a": 9007199254740993, "b": "7", "c": True})]


def test_a_call_inside_reasoning_that_never_closes_is_still_made():
    assert read("<think>Hm." + call_of("qwen3.5"), "qwen3.5")[2] == [CALL]


@pytest.mark.parametrize("text", ['{"name": "Ada", "parameters": {}}', '{"a": 1}', "{ not JSON", " Hello "])
def test_json_that_names_no_tool_is_llamas_answer(text):
    assert read(text, "llama3") == ("", text, [])


def test_without_tools_a_call_is_text():
    assert read(call_of("hermes"), tools=()) == ("", call_of("hermes"), [])


@pytest.mark.parametrize(
    ("text", "prompt", "expected"),
    [
        ("\n<think>\na\n</think>\n\nb \n", ASKED, ("a", "b \n")),
        ("a\n</think>\n\nb", ChatPrompt("assistant:<think>\n", [], ""), ("a", "b")),
        (" a</think>b", ChatPrompt("assistant:<think>so", [], "<think>so"), (" a", "b")),
        ("<think>cut o", ASKED, ("cut o", "")),
        ("Use <think> tags.", ASKED, ("", "Use <think> tags.")),
        ("b", ChatPrompt("user:<think>;assistant:", [], ""), ("", "b")),
        ("<thin", ASKED, ("", "<thin")),
    ],
)
def test_reasoning_opens_only_an_answer(text, prompt, expected):
    assert read(text, prompt=prompt)[:2] == expected


def test_gpt_oss_channels_are_parted():
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    assert read(text, "gpt-oss", ()) == ("Hm.", "Yes.", [])
    assert read(" more", "gpt-oss", (), ChatPrompt("<|message|>Some", [], "Some")) == ("", " more", [])


@settings(max_examples=200)
@given(st.sampled_from(sorted(FAMILIES)), st.data())
def test_any_text_reads_the_same_whole_or_in_pieces(family, data):
    pieces = st.sampled_from([*FAMILIES[family][1], *THINK, " ", "\n", "x", "{", "<", "<|end|>"])
    assert len(read("".join(data.draw(st.lists(pieces, max_size=12))), family)) == 3


BYTES = LLTokenizer("byte")


def matcher(family, schema=None, tools=(WEATHER, CLOCK), tool_required=True, prompt=ASKED):
    found = LLMatcher(BYTES, chat_format(family).grammar(prompt, schema, read_tools(tools), tool_required), log_level=0)
    assert found.get_error() == ""
    return found


def accepts(text, *arguments, **options):
    found = matcher(*arguments, **options)
    return found.consume_tokens(list(text.encode())) and found.is_accepting()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_call_may_be_the_models_own_and_nothing_else(family):
    call, answer = call_of(family), ("<|channel|>final<|message|>" if family == "gpt-oss" else "")
    assert accepts(call, family)
    assert accepts(call, family, tool_required=False)
    assert accepts(answer + "Hello", family, tool_required=False)
    assert not accepts(answer + "Hello", family)
    assert not accepts(call, family, tools=[CLOCK])
    assert not accepts(call.replace("3", "x"), family)
    assert not accepts(call.replace("days", "weeks"), family, tool_required=False)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(4))
def test_whatever_a_grammar_allows_parses_as_a_valid_call(family, seed):
    properties = {"unit": {"enum": ["C", "F"]}, "hot": {"type": ["boolean", "null"]}}
    parameters = {"type": "object", "properties": properties, "required": ["unit"], "additionalProperties": False}
    tool, random, text = {"name": "f", "parameters": parameters}, np.random.default_rng(seed), b""
    found = matcher(family, tools=[tool], prompt=ChatPrompt("</think>", [], ""))
    found.consume_tokens(list(text := (b"<|channel|>c" if family == "gpt-oss" else b"")))
    while not found.is_accepting():
        token = random.choice(np.flatnonzero(np.frombuffer(found.compute_logit_bias(), np.uint8)[:128]))
        assert found.consume_token(token)
        text += bytes([token])
    calls = read(text.decode(), family, [tool])[2]
    assert [name for name, _ in calls] == ["f"] * text.count(b"unit")
    for _, arguments in calls:
        jsonschema.validate(arguments, parameters)


@pytest.mark.parametrize("start", ["<tool_call>", "<|tool_call|>"])
def test_granite_lists_its_calls_after_either_tag(start):
    calls = [{"name": "get_weather", "arguments": ARGUMENTS}, {"name": "get_time", "arguments": {}}]
    assert accepts(start + json.dumps(calls, ensure_ascii=False), "granite3.1")
    text = f"I will look. {start}{json.dumps(calls, sort_keys=True)}"  # Granite 3.1 writes the arguments first.
    assert read(text, "granite3.1") == ("", "I will look.", [CALL, ("get_time", {})])
    assert read(f"{start}[oops]", "granite3.1") == ("", f"{start}[oops]", [])


def test_a_schema_constrains_the_answer_and_leaves_the_reasoning_free():
    how = {"schema": {"type": "integer"}, "tools": (), "tool_required": False}
    assert accepts("<think>\nanything\n</think>\n\n12", "hermes", **how)
    assert accepts("anything</think>12", "hermes", prompt=ChatPrompt("<think>\n", [], ""), **how)
    assert not accepts("12", "hermes", prompt=ChatPrompt("<think>\n", [], ""), **how)
    assert not accepts("<think></think>twelve", "hermes", **how)


@pytest.mark.parametrize("family", ["gemma4", "qwen3.5"])
def test_strict_is_refused_where_it_cannot_be_kept(family):
    parameters = {"properties": {"code": {"type": "string", "pattern": "^a+$"}}}
    with pytest.raises(InputError, match="strict"):
        matcher(family, tools=[{"name": "f", "parameters": parameters, "strict": True}])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("mistral-v13", '[TOOL_CALLS]fs.read[ARGS]{"-n": true, "a": [1, {"b": ",c:"}]}'),
        ("gemma4", '<|tool_call>call:fs.read{-n:true, a:[1,{b:<|"|>,c:<|"|>}]}<tool_call|>'),
    ],
)
def test_names_and_keys_may_hold_dots_and_hyphens(family, text):
    assert read(text, family)[2] == [("fs.read", {"-n": True, "a": [1, {"b": ",c:"}]})]


@pytest.mark.parametrize("space", ["", "\n"])
def test_reasoning_may_mention_a_call_that_a_grammar_would_constrain(space):
    assert accepts(f"{space}<think>I could use <tool_call> tags</think>Hello", "hermes", tool_required=False)
    assert accepts(f"{space}<think>Hm</think>\n\nSo: {call_of('hermes')}", "hermes", tool_required=False)
    assert not accepts(f"{space}<think>Hm</think>So: <tool_call> tags", "hermes", tool_required=False)


def test_a_tool_that_is_not_strict_may_have_what_cannot_be_enforced():
    tool = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    assert accepts('<tool_call>{"name": "f", "arguments": {"a": [1]}}</tool_call>', "hermes", tools=[tool])
    strict = chat_format("hermes").grammar(ASKED, None, read_tools([tool | {"strict": True}]), True)
    assert "uniqueItems" in LLMatcher.validate_grammar(strict)


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        ("<tool_call>LIST\n\nLet me know.", "Let me know.", 1),
        ("<tool_call>LIST</tool_call>", "", 1),
        ("<|tool_call|>LIST<tool_call>LIST", "", 2),
        ("<|tool_call|><tool_call>LIST", "", 1),
        ("Use the <tool_call> tag. <|tool_call|>LIST", "Use the <tool_call> tag.", 1),
    ],
)
def test_a_list_of_calls_survives_whatever_is_around_it(text, content, count):
    listed = json.dumps([{"name": "get_weather", "arguments": ARGUMENTS}])
    assert read(text.replace("LIST", listed), "granite3.1") == ("", content, [CALL] * count)


@pytest.mark.parametrize("family", ["hermes", "granite3.1"])
@pytest.mark.parametrize("text", ["Use the <tool_call> tag.", "The tag is <tool_call>"])
def test_a_tag_that_opens_no_call_stays_in_the_text_as_it_was(family, text):
    assert read(text, family) == ("", text, [])
