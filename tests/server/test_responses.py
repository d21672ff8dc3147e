"""What OpenAI's own client, and Codex, get from /v1/responses."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.running import RESPONSES
from tests.server.test_anthropic import CALL, SIGNS, THINKS
from tests.speakers import ARGUMENTS, WEATHER

TOOL = {"type": "function", "strict": False, **WEATHER["function"]}


def both_ways(server, **fields):
    fields = {"model": "any", "input": "the dog"} | fields
    yield server.openai.responses.create(**fields)
    with server.openai.responses.stream(**fields) as stream:
        yield [event.response for event in stream if hasattr(event, "response")][-1]


def calling(name, arguments):
    return ["<tool_call>", json.dumps({"name": name, "arguments": arguments}), "</tool_call>"]


def test_reasoning_text_and_calls_are_items_streamed_or_not(speaking):
    with speaking([*THINKS, *CALL], SIGNS) as server:
        for response in both_ways(server, tools=[TOOL, {"type": "web_search"}]):
            reasoning, _, call = response.output
            assert (reasoning.content[0].text, response.output_text) == ("Hm so.", "Let me see.")
            assert (call.name, json.loads(call.arguments), response.status) == ("get_weather", ARGUMENTS, "completed")
            assert (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens) == (11, 4)
        assert response.usage.input_tokens_details.cached_tokens == response.usage.input_tokens - 1
        Response.model_validate(server.ask(RESPONSES, {"input": "a", "tools": [TOOL]})[1])
        events = server.named_events(RESPONSES, {"input": "a", "tools": [TOOL]})
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    delivered = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.completed", delivered)


def test_a_namespace_comes_back_on_its_call_and_a_custom_tool_gets_free_text(speaking):
    tools = [{"type": "namespace", "name": "mcp__sky__", "description": "", "tools": [TOOL]}]
    tools.append({"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "definition": "start: A"}})
    says = [*calling("mcp__sky__get_weather", {"city": "Oslo"}), *calling("apply_patch", {"input": "+a\n"})]
    with speaking(says, SIGNS) as server:
        prompts = server.prompts()
        weather, patch = output = server.ask(RESPONSES, {"input": "a", "tools": tools})[1]["output"]
        assert (weather["type"], weather["namespace"], weather["name"]) == (
            "function_call",
            "mcp__sky__",
            "get_weather",
        )
        assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", "+a\n")
        results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"} for item in output]
        history = [{"role": "user", "content": "a"}, *output, *results]
        assert server.ask(RESPONSES, {"input": history, "tools": tools})[0] == 200
        assert prompts[1][: len(prompts[0])] == prompts[0]


def test_a_token_limit_leaves_the_response_incomplete(speaking):
    with speaking(["one", " two", " three"]) as server:
        for response in both_ways(server, max_output_tokens=2):
            assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
            assert (response.output_text, response.output[0].status) == ("one two", "incomplete")


def test_a_schema_constrains_the_text(served):
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"enum": ["Nile"]}, "strict": True}}
    assert json.loads(served.openai.responses.create(model="any", input="a", text=text).output_text) == "Nile"


def test_an_overflow_is_an_error_that_codex_recognizes(served):
    long = {"input": "\x01" * 140_000}
    error = served.named_events(RESPONSES, long)[-1]["response"]["error"]
    assert (error["code"], "exceeds the available context size" in error["message"]) == (
        "context_length_exceeded",
        True,
    )
    assert served.ask(RESPONSES, long)[1]["error"]["code"] == "context_length_exceeded"


def test_stored_responses_are_refused_clearly(served):
    for fields in ({"previous_response_id": "resp_1"}, {"conversation": "c"}, {"input": [{"id": "msg_1"}]}):
        with pytest.raises(openai.BadRequestError, match="stores no responses; send the whole conversation"):
            served.openai.responses.create(**{"model": "any", "input": "a"} | fields)
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        served.openai.responses.retrieve("resp_1")
    assert served.openai.responses.create(model="any", input="a", store=True, max_output_tokens=1).store is False


def test_a_last_message_of_the_assistant_is_not_continued_and_a_result_may_have_a_null_name(speaking):
    items = [{"role": "user", "content": "a"}, {"type": "function_call", "call_id": "a", "name": "get_weather"}]
    items += [{"type": "function_call_output", "call_id": "a", "name": None, "output": "dry"}]
    items += [{"role": "assistant", "content": "Dry."}]
    with speaking(["Yes"], SIGNS) as server:
        reply = server.openai.responses.create(model="any", input=items, tools=[TOOL | {"strict": True}])
        assert reply.output_text == "Yes"


def test_a_streamed_answer_that_fills_the_context_fails_as_an_overflow(speaking):
    with speaking(["Yes"]) as server:
        last = server.named_events(RESPONSES, {"input": "\x01" * 980, "ignore_eos": True})[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    assert "the answer" in last["response"]["error"]["message"]
