"""Tool calls and reasoning as models really write them, beside their templates' own forms."""

import json

import pytest

from metal_decode.chat.jinja_template import JinjaTemplate
from metal_decode.chat.messages import normalized
from tests.chat.test_output_parser import CALL, accepts, call_of, read
from tests.speakers import FAMILIES

GEMMA = ("<|channel>thought", "<channel|>")
OSLO = ("get_weather", {"city": "Oslo"})
FUNCTION = "<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"


def xml(body, name="get_weather"):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("llama3", '{"name": "get_weather", "meaning": "to look"}', None, []),
        ("llama3", f"{call_of('llama3')}\n\nAnything else?", "Anything else?", [CALL]),
        ("llama3", f"{call_of('llama3')}; {call_of('llama3')}", "", [CALL] * 2),
        ("llama3", '[get_weather(city="Oslo"), get_time()] Done.', "Done.", [OSLO, ("get_time", {})]),
        ("llama3", '[get_weather(city="a)]", days=null)]', "", [("get_weather", {"city": "a)]", "days": None})]),
        ("llama3", "[get_weather(city=open())]", None, []),
        ("llama3", "[a link](b)", None, []),
        ("llama3 functions", 'So: <function=get_weather>{"city": "Oslo"}</function>', "So:", [OSLO]),
        ("qwen3.5", xml("<parameter=city>\nSão Paulo\n<parameter=days>\n3\n</parameter>\n"), "", [CALL]),
        ("qwen3.5", xml("<parameter=city>\nSão Paulo\n</parameter>\n<parameter=days>\n3\n"), "", [CALL]),
        (
            "qwen3.5",
            xml("<parameter=city>\n<parameter=x>\n</parameter>\n"),
            "",
            [("get_weather", {"city": "<parameter=x>"})],
        ),
        ("qwen3.5", f"Let me look.\n\n{FUNCTION}\n</tool_call>", "Let me look.", [OSLO]),
        ("qwen3.5", f"{FUNCTION}\n{FUNCTION}", "", [OSLO] * 2),
        ("qwen3.5", f"As in {FUNCTION} So:\n{call_of('qwen3.5')}", f"As in {FUNCTION} So:", [CALL]),
        ("qwen3.5", f"<think>Not {xml('', 'get_time')}, but {call_of('qwen3.5')}</think>", "", [CALL]),
        ("qwen3.5", "Write <function=f>\n</function> there.", None, []),
        ("qwen3.5", f"<think>Hm.\n{call_of('qwen3.5')}\n</think>\n", "", [CALL]),
        ("qwen3.5", f"<think>Hm.\n{call_of('qwen3.5')}\n</think>No.", "No.", []),
        (
            "gemma4",
            '<|tool_call>call:f{a:None,b:[True],c:<|"|>None,<|"|>}<tool_call|>',
            "",
            [("f", {"a": None, "b": [True], "c": "None,"})],
        ),
        ("gpt-oss", "<|channel|>commentary to=python<|message|>print(6 * 7)", "", []),
        ("gpt-oss", '<|channel|>commentary to=get_weather<|message|>{"city": "Oslo"}', "", [OSLO]),
        ("granite3.1", '{"name": "get_weather", "arguments": {"city": "Oslo"}}', "", [OSLO]),
        ("granite3.1", '{"name": "Oslo", "arguments": {}}', None, []),
        ("hermes", f"One moment\n{call_of('hermes')}\nplease", "One moment\nplease", [CALL]),
    ],
)
def test_an_irregular_call_is_a_call_and_anything_else_stays_text(family, text, content, calls):
    assert read(text, family)[1:] == (text if content is None else content, calls)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        *((each, "1") for each in ({"enum": ["1", None]}, {"enum": ["", "1"]}, {"const": "1"}, {"pattern": "1"})),
        ({"allOf": [{"description": "a"}, {"type": "string"}]}, "1"),
        ({"enum": [1, "2"]}, 1),
    ],
)
def test_an_xml_value_is_a_string_wherever_the_schema_says_so(schema, value):
    tool = {"name": "f", "parameters": {"properties": {"v": schema}}}
    assert read(xml("<parameter=v>\n1\n</parameter>\n", "f"), "qwen3.5", [tool])[2] == [("f", {"v": value})]


@pytest.mark.parametrize(
    ("text", "reasoning"),
    [
        ("Nile.<channel|>", ""),
        ("Nile.<|channel>thought\nHm.<channel|>", "Hm."),
        ("<|channel>\nHm.\n<channel|>Nile.", "Hm."),
    ],
)
def test_gemmas_channel_marks_never_reach_the_content(text, reasoning):
    assert read(text, "gemma4", reasoning=GEMMA) == (reasoning, "Nile.", [])


@pytest.mark.parametrize("order", ["abc", "acb", "cab", "a"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_call_may_have_its_optional_arguments_in_any_order(family, order):
    tool = {
        "name": "get_weather",
        "parameters": {"properties": {n: {"type": "integer"} for n in "abc"}, "required": ["a"]},
    }

    def call(names):
        if family == "qwen3.5":
            return xml("".join(f"<parameter={name}>\n1\n</parameter>\n" for name in names))
        if family == "gemma4":
            return f"<|tool_call>call:get_weather{{{','.join(f'{name}:1' for name in names)}}}<tool_call|>"
        return call_of(family).replace(
            '{"city": "São Paulo", "days": 3}', json.dumps(dict.fromkeys(names, 1), indent=indent)
        )

    for indent in (None, 2):  # noqa: B007
        assert accepts(call(order), family, tools=[tool])
        assert not accepts(call(order.replace("a", "")), family, tools=[tool])


def test_llama_3_may_call_a_tool_or_give_an_answer_that_starts_like_a_call():
    schema = {"properties": {"name": {"$ref": "#/$defs/river"}}, "required": ["name"], "type": "object"}
    how = {
        "schema": schema | {"additionalProperties": False, "$defs": {"river": {"const": "Nile"}}},
        "tool_required": False,
    }
    texts = '{"name": "Nile"}', call_of("llama3"), '{"name": "Seine"}'
    assert [accepts(text, "llama3", **how) for text in texts] == [True, True, False]


def test_a_history_may_hold_broken_arguments_and_a_refusal():
    call = {"id": "a", "function": {"name": "f", "arguments": '{"city": '}}
    called, refused = normalized([{"role": "assistant", "tool_calls": [call]}, {"role": "assistant", "refusal": "No."}])
    assert (called["tool_calls"][0]["function"]["arguments"], refused["content"]) == ({"arguments": '{"city": '}, "No.")


def test_a_user_may_speak_after_a_result_where_the_template_counts_turns_as_mistrals_do():
    source = (
        "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('take turns') }}{% endif %}{% endfor %}"
        "{% for m in messages %}{{ m.content }};{% endfor %}"
    )
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}]}
    chat = [{"role": "user", "content": "a"}, call, {"role": "tool", "content": "b"}, {"role": "user", "content": "c"}]
    assert JinjaTemplate(source, {}).render(normalized(chat), {}) == "a;;b;...;c;"
