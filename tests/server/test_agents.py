"""What coding agents need of every API: the same prompt, a stable prefix, keep-alives, and tolerance of new fields."""

import logging
import threading

import pytest

from metal_decode.server import fields, streaming
from tests.models import write_gguf
from tests.server.running import ASK, CHAT, MESSAGES, RESPONSES, TEXT, serving
from tests.server.test_anthropic import CALL, SIGNS, TOOL
from tests.speakers import WEATHER, write_speaker
from tests.support import cli, cli_json, refusal

# As in Qwen 3.5: a system message must be first, and only the reasoning after the last user's message is kept.
QWEN_LIKE = (
    "{# <tool_call> #}{{ tools | tojson }}{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('first') }}{% endif %}"
    "{{ m.role }}:{% if loop.index > last.user %}{{ m.reasoning_content or '' }}{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %};{% endfor %}assistant:"
)
HOISTING = (
    "{# <tool_call> #}{{ tools | tojson }}{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    "{% for m in messages if m.role != 'system' %}"
    "{{ m.role }}:{{ m.content }}{{ m.tool_calls or '' }};{% endfor %}assistant:"
)


def conversation(turns):
    """An agent's request after this many calls, each followed by a system reminder, for each API."""
    chat, messages, items = [{"role": "system", "content": "Be brief."}, *ASK], [*ASK], [*ASK]
    for turn in range(turns):
        call_id, reminder = f"call{turn}", {"role": "system", "content": f"Reminder {turn}"}
        function = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
        calls = [{"id": call_id, "type": "function", "function": function}]
        chat += [{"role": "assistant", "reasoning_content": "Hm.", "content": "So.", "tool_calls": calls}]
        chat += [{"role": "tool", "tool_call_id": call_id, "content": "dry"}, reminder]
        blocks = [{"type": "thinking", "thinking": "Hm.", "signature": ""}, {"type": "text", "text": "So."}]
        blocks += [{"type": "tool_use", "id": call_id, "name": "get_weather", "input": {"city": "Oslo"}}]
        result = {"type": "tool_result", "tool_use_id": call_id, "content": [{"type": "text", "text": "dry"}]}
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}, reminder]
        items += [{"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}]
        items += [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]}]
        items += [{"type": "function_call", "call_id": call_id, **function}]
        items += [
            {"type": "function_call_output", "call_id": call_id, "output": "dry"},
            reminder | {"role": "developer"},
        ]
    return {
        CHAT: {"messages": chat, "tools": [WEATHER]},
        MESSAGES: {"system": "Be brief.", "messages": messages, "tools": [TOOL], "max_tokens": 9},
        RESPONSES: {
            "instructions": "Be brief.",
            "input": items,
            "tools": [{"type": "function", **WEATHER["function"]}],
        },
    }


@pytest.mark.parametrize("source", [QWEN_LIKE, HOISTING], ids=["like Qwen 3.5", "system messages at the top"])
def test_each_api_gives_the_same_prompt_and_each_turn_extends_the_last(tmp_path, source):
    with serving(write_speaker(tmp_path / "m.gguf", ["Yes"], source, context=4096)) as server:
        prompts, last = server.prompts(), []
        for turns in range(3):
            replies = [server.ask(path, body)[1] for path, body in conversation(turns).items()]
            assert prompts[-3] == prompts[-2] == prompts[-1]
            assert replies[0]["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(last)
            last = prompts[-1]


BODIES = {
    CHAT: {"messages": ASK},
    TEXT: {"prompt": "a"},
    MESSAGES: {"messages": ASK, "max_tokens": 9},
    RESPONSES: {"input": "a"},
}


@pytest.mark.parametrize("path", BODIES)
def test_a_waiting_stream_gets_keep_alives_that_are_no_first_token(speaking, path, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_S", 0.01)
    with speaking(["Yes"]) as server:
        step, released = server.scheduler.step, threading.Event()
        monkeypatch.setattr(server.scheduler, "step", lambda: released.wait(60) and step())
        connection = server.send(path, BODIES[path] | {"stream": True})
        response, waiting = connection.getresponse(), []
        while len(waiting) < 5:
            waiting += [line] if (line := response.readline()).startswith(b"data: ") else []
        released.set()
        assert b"Yes" in response.read()
        connection.close()
    mark = {MESSAGES: b'{"type":"ping"}', RESPONSES: b'"status":"in_progress"'}.get(path, b'"choices":[]')
    assert all(mark in line for line in waiting)


def test_a_long_call_is_not_silent(speaking):
    says = ["<tool_call>", '{"name": "get_weather", "arguments": {"city": "', *(f"{n:02}" for n in range(50)), '"}}']
    with speaking(says, SIGNS) as server:
        bodies = conversation(0)
        chat = server.events(CHAT, bodies[CHAT] | {"stream_options": {"include_usage": True}})
        assert [event["choices"][0]["delta"] for event in chat[:4]] == [
            {"role": "assistant", "content": None},
            {},
            {},
            {},
        ]
        assert [event["usage"] for event in chat[:-1]] == [None] * (len(chat) - 1)
        for path, kind, count in ((MESSAGES, "ping", 3), (RESPONSES, "response.in_progress", 4)):
            events = server.named_events(path, bodies[path] | {"max_tokens": 99})
            assert [event["type"] for event in events].count(kind) == count


@pytest.mark.parametrize("path", BODIES)
def test_an_unknown_field_is_named_once_and_one_that_we_cannot_honour_is_refused(served, path, caplog, monkeypatch):
    monkeypatch.setattr(fields, "_noted", set())
    body = BODIES[path] | {"max_tokens": 1}
    with caplog.at_level(logging.WARNING, "metal_decode"):
        assert [served.ask(path, body | {"next_years_option": {"a": 1}})[0] for _ in range(2)] == [200, 200]
    assert caplog.text.count("next_years_option") == 1
    assert [served.ask(path, body | more)[0] for more in ({"mirostat": 2}, {"min_tokens": 5})] == [400, 400]
    assert served.ask(path, body | {"min_tokens": 1, "ignore_eos": True})[0] == 200


def test_minus_one_is_no_limit_and_any_effort_is_taken(speaking):
    with speaking(["Yes"], opening="{{ '<think>' if enable_thinking }}") as server:
        assert [
            server.chat(extra_body={name: -1}).choices[0].finish_reason for name in ("max_tokens", "n_predict")
        ] == ["stop"] * 2
        assert server.chat(reasoning_effort="medium").choices[0].message.reasoning_content == "Yes"
    with speaking(["Yes"]) as server:
        assert server.chat(reasoning_effort="high").choices[0].message.content == "Yes"


def test_only_an_allowed_origin_gets_cors_headers(endless):
    page, body = "http://localhost:3000", {"prompt": "a", "max_tokens": 1}
    with serving(endless, key="k", origins=[page]) as server:
        asking = {
            "origin": page,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        preflight, _ = server.raw(TEXT, headers=asking, method="OPTIONS")
        allowed, other = (
            server.raw(TEXT, body, {"origin": o, "authorization": "Bearer k"})[0] for o in (page, "http://a.test")
        )
        keyless, _ = server.raw(TEXT, body, {"origin": page})
    assert [each.status for each in (preflight, allowed, other, keyless)] == [200, 200, 403, 401]
    assert [each.headers["access-control-allow-origin"] for each in (preflight, allowed, other)] == [page, page, None]
    assert "is no origin" in cli("serve", endless, "--allow-origin", "localhost:3000/app", status=2).stderr


@pytest.mark.parametrize("opening", ["", "<think>\n{{ '' }}"])
def test_the_reasoning_budget_closes_the_reasoning_and_the_answer_follows(speaking, opening):
    says = [*([] if opening else ["<think>"]), "a", "b", "c", "</think>", *CALL]
    with speaking(says, SIGNS, opening, budget=2) as server:
        for more, reasoning in [({}, "ab"), ({"reasoning_budget": 1}, "a"), ({"reasoning_budget": 9}, "ab")]:
            for choice in ("auto", "required"):
                message = server.chat(tools=[WEATHER], tool_choice=choice, extra_body=more).choices[0].message
                assert (message.reasoning_content, message.content, len(message.tool_calls)) == (reasoning, None, 1)


def test_sampling_model_takes_the_files_advice_unless_an_option_is_given(tmp_path, endless):
    advice = {"general.sampling.temp": 9.0, "general.sampling.top_k": 5}
    command = (
        "generate",
        write_gguf(tmp_path / "m.gguf", keys=advice),
        "-T",
        "1",
        "-n",
        "20",
        "--ignore-eos",
        "--seed",
        "1",
    )

    def tokens(*options):
        return cli_json(*command, *options)["tokens"]

    assert tokens("--sampling", "model") == tokens("--temp", "9", "--top-k", "5") != tokens("--temp", "9")
    assert tokens("--sampling", "model", "--top-k", "0") == tokens("--temp", "9")
    assert "advises no sampling" in refusal("generate", endless, "-p", "a", "--sampling", "model")


def test_logprobs_spell_only_the_content(speaking):
    with speaking(["<think>", "Hm.", "</think>", "\n\n", "Nile", " river", *CALL], SIGNS) as server:
        for more, tokens in [({"tools": [WEATHER]}, ["Nile", " river"]), ({"stop": " river"}, ["Nile"])]:
            entries = server.chat(logprobs=True, top_logprobs=400, **more).choices[0].logprobs.content
            assert [entry.token for entry in entries] == tokens
    assert "</s>" in [top.token for top in entries[0].top_logprobs]


def test_a_stop_string_ends_only_the_answer_unless_it_spells_the_reasonings_end(speaking):
    with speaking(["<think>", "Q: a?\n", "</think>", "\n\n", "Nile.", "\nQ: b?"]) as server:
        for stop, content in [("Q:", "Nile.\n"), ("\n", "Nile."), ("</think>", "")]:
            message = server.chat(stop=stop).choices[0].message
            assert (message.reasoning_content, message.content) == ("Q: a?", content)


def test_a_forced_tool_that_is_not_strict_may_have_any_schema(speaking):
    values = [{"type": "string", "pattern": "^(?!-)[a-z]+$"}, {"type": "integer", "maximum": 2**63 - 1}]
    values += [{"type": "string", "pattern": "["}, {"type": "object", "propertyNames": {"type": "string"}}]
    with speaking(["x"], SIGNS) as server:
        for value in values:
            tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"v": value}}}}
            assert server.chat(tools=[tool], tool_choice="required", max_tokens=2).usage.completion_tokens == 2
        for schema in (values[1], values[3], {"type": "array", "uniqueItems": False}):
            form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
            assert server.chat(response_format=form, max_tokens=1).usage.completion_tokens == 1
