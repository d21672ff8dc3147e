"""What Anthropic's own client, and Claude Code, get from /v1/messages."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.server.running import ASK, MESSAGES, serving
from tests.speakers import ARGUMENTS, FAMILIES, WEATHER

TOOL = {"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}
SIGNS, CALL = FAMILIES["hermes"]
THINKS = ["<think>", "Hm", " so.", "</think>", "\n\nLet me see."]
ASKED = {"model": "claude-any", "max_tokens": 32_000, "messages": ASK}


def both_ways(server, **fields):
    with server.anthropic() as client:
        yield client.messages.create(**ASKED | fields)
        with client.messages.stream(**ASKED | fields) as stream:
            yield stream.get_final_message()


def test_thinking_text_and_calls_are_blocks_streamed_or_not(speaking):
    with speaking([*THINKS, *CALL, *CALL], SIGNS) as server:
        for message in both_ways(server, tools=[TOOL, {"type": "web_search_20250305", "name": "web_search"}]):
            thinking, text, first, second = message.content
            assert (thinking.thinking, text.text, message.stop_reason) == ("Hm so.", "Let me see.", "tool_use")
            assert (first.name, first.input, first.id != second.id) == ("get_weather", ARGUMENTS, True)
        Message.model_validate(server.ask(MESSAGES, ASKED | {"tools": [TOOL]})[1], strict=True)
        events = server.named_events(f"{MESSAGES}?beta=true", ASKED | {"tools": [TOOL]})
        one = {"type": "any", "disable_parallel_tool_use": True}
    for event in events:
        TypeAdapter(RawMessageStreamEvent).validate_python(event, strict=True)
    assert [event["index"] for event in events if event["type"] == "content_block_stop"] == [0, 1, 2, 3]
    assert [events[i]["type"] for i in (0, -2, -1)] == ["message_start", "message_delta", "message_stop"]
    with speaking([*CALL, *CALL], SIGNS) as server:
        assert [len(each.content) for each in both_ways(server, tools=[TOOL], tool_choice=one)] == [1, 1]


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "one two three", "end_turn", None),
        ({"max_tokens": 2}, "one two", "max_tokens", None),
        ({"stop_sequences": ["x", " thr"]}, "one two", "stop_sequence", " thr"),
        ({"messages": [{"role": "user", "content": "\x01" * 1007}]}, "one two", "model_context_window_exceeded", None),
    ],
)
def test_each_way_to_end_has_its_stop_reason(speaking, fields, text, reason, sequence):
    with speaking(["one", " two", " three"]) as server:
        if "messages" in fields:  # Fill the context, up to one token.
            spare = (
                1023
                - server.ask(f"{MESSAGES}/count_tokens", {"messages": [{"role": "user", "content": "\x01"}]})[1][
                    "input_tokens"
                ]
            )
            fields = {"messages": [{"role": "user", "content": "\x01" * (spare + 1)}]}
        for message in both_ways(server, **fields):
            assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)


def test_usage_leaves_cached_tokens_out_of_the_input_and_counting_needs_no_room(speaking):
    with speaking(["Yes"]) as server, server.anthropic() as client:
        total = client.messages.count_tokens(model="any", messages=ASK, system="Be brief.").input_tokens
        first, second = (message.usage for message in both_ways(server, system="Be brief."))
        assert (first.input_tokens, first.cache_read_input_tokens, first.output_tokens) == (total, 0, 2)
        assert (second.input_tokens, second.cache_read_input_tokens) == (1, total - 1)
        long = [{"role": "user", "content": "\x01" * 90_000}]
        assert client.messages.count_tokens(model="any", messages=long).input_tokens > 90_000
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.*exceeds the available context size"):
            client.messages.create(**ASKED | {"messages": long})


def test_claude_codes_billing_header_images_and_hints_reach_no_prompt(speaking):
    hint, image = (
        {"cache_control": {"type": "ephemeral"}},
        {"type": "image", "source": {"type": "base64", "data": "AA"}},
    )
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1f"},
        {"type": "text", "text": "Be brief."} | hint,
    ]
    with speaking(["Yes"]) as server:
        prompts = server.prompts()
        server.ask(MESSAGES, ASKED | {"system": system, "metadata": {"user_id": "a"}, "context_management": {}})
        server.ask(MESSAGES, ASKED | {"system": "Be brief."})
        server.ask(MESSAGES, ASKED | {"system": "\n".join(block["text"] for block in system)})
        assert prompts[0] == prompts[1] == prompts[2]
        assert server.ask(MESSAGES, ASKED | {"messages": [{"role": "user", "content": [image]}]})[0] == 200


def test_thinking_can_be_limited_or_turned_off(speaking):
    with speaking(["<think>", "a", "b", "c", "</think>", "Yes"]) as server:
        for thinking, blocks in [
            ({"type": "adaptive"}, ["abc", "Yes"]),
            ({"type": "enabled", "budget_tokens": 2}, ["ab", "Yes"]),
            ({"type": "disabled"}, ["Yes"]),
        ]:
            content = server.ask(MESSAGES, ASKED | {"thinking": thinking})[1]["content"]
            assert [block[block["type"]] for block in content] == blocks


def test_the_key_may_be_in_x_api_key_and_errors_have_anthropics_shape(endless):
    with serving(endless, key="secret") as server:
        with server.anthropic() as client:
            assert client.messages.create(**ASKED | {"max_tokens": 1}).usage.output_tokens == 1
        with server.anthropic("wrong") as client, pytest.raises(anthropic.AuthenticationError) as refused:
            client.messages.create(**ASKED)
        status, body = server.ask(MESSAGES, {"messages": [{"role": "tool"}]}, headers={"x-api-key": "secret"})
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "authentication_error")
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")


def test_a_result_keeps_its_error_flag_its_search_results_and_a_reminder_after_it(speaking):
    def result(*more, **fields):
        call = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {}}
        blocks = [{"type": "tool_result", "tool_use_id": "a", **fields}, *more]
        turns = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": blocks}]
        assert server.ask(MESSAGES, ASKED | {"messages": turns, "tools": [TOOL]})[0] == 200
        return prompts[-1]

    dry, note = ({"type": "text", "text": text} for text in ("dry", "<system-reminder>a</system-reminder>"))
    with speaking(["Yes"], SIGNS) as server:
        prompts = server.prompts()
        assert result(is_error=True) == result(content="Error:")
        assert result(content=[{"type": "search_result", "source": "a", "content": [dry]}]) == result(content="dry")
        document = {"type": "document", "source": {"type": "content", "content": [dry]}}
        assert result(content=[document]) == result(content="dry")
        assert result(note, content="dry") == result(content=[dry, note])
        search = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
        search["tool_choice"] = {"type": "tool", "name": "web_search"}
        assert "has no web_search tool" in server.ask(MESSAGES, ASKED | search)[1]["error"]["message"]
