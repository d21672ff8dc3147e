"""Bad requests, clients that go away, load, and who may ask."""

import logging
import re
import signal
import socket
import sys
import threading
from contextlib import ExitStack, closing

import mlx.core as mx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.datastructures import Headers

from metal_decode import server as server_package
from metal_decode.engine import memory
from metal_decode.model import Model
from metal_decode.server import app
from metal_decode.server.auth import AuthMiddleware
from metal_decode.server.openai import requests
from metal_decode.serving.session import Session
from tests.server.running import ASK, CHAT, TEXT, Client, serving
from tests.speakers import WEATHER
from tests.support import cli, refusal, start, until

GOOD = {"messages": ASK, "max_tokens": 2}
ENDLESS = {"messages": ASK, "max_tokens": 100_000}


def assert_refused(answer, status, named=""):
    assert (answer[0], set(answer[1]["error"])) == (status, {"message", "type", "param", "code"})
    assert named in answer[1]["error"]["message"]
    assert "; " in answer[1]["error"]["message"]


BAD = [
    (CHAT, b"{", "not a JSON object"),
    (CHAT, b"", "not a JSON object"),
    (CHAT, b"[]", "not a JSON object"),
    (CHAT, b'{"messages": "\xff"}', "not a JSON object"),
    (CHAT, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "not a JSON object"),
    (CHAT, b'{"a":' * 100_000, "not a JSON object"),
    (CHAT, b'{"messages": [], "temperature": NaN}', "not a JSON object"),
    (CHAT, {}, "messages"),
    (CHAT, {"messages": [{"role": "usr", "content": "a"}]}, "no known role"),
    (CHAT, {"messages": []}, "no chat messages"),
    (CHAT, {"messages": [{"role": "user"}]}, "content"),
    (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///a"}}]}]},
        "image_url",
    ),
    *(
        (CHAT, GOOD | fields, named)
        for fields, named in [
            ({"temperature": -1}, "temperature"),
            ({"temperature": "hot"}, "temperature"),
            ({"max_tokens": -3}, "max_tokens"),
            ({"max_completion_tokens": 3}, "differ"),
            ({"n": 0}, "$.n"),
            ({"stop": ["a"] * 65}, "stop"),
            ({"logit_bias": {"99999": 1}}, "outside the vocabulary"),
            ({"top_logprobs": 2}, "needs logprobs"),
            ({"logprobs": True, "top_logprobs": 5000}, "alternatives"),
            ({"logprobs": True, "top_logprobs": 1000, "max_tokens": None}, "log-probabilities"),
            ({"repeat_penalty": 0}, "penalty"),
            ({"response_format": {"type": "json_schema"}}, "response_format"),
            ({"response_format": {"type": "regex"}}, "response_format"),
            ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "must end"),
            ({"tools": [WEATHER]}, "tools cannot be used with endless,"),
            ({"tool_choice": "required"}, "no tools"),
            ({"reasoning_effort": 3}, "reasoning_effort"),
            ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
            ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "variables"),
            *(
                ({name: 2}, f"{name} is not supported")
                for name in ("mirostat", "best_of", "grammar", "lora", "functions")
            ),
        ]
    ),
    (TEXT, {"prompt": "a", "suffix": "b"}, "suffix"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": [[]]}, "empty"),
    (TEXT, {"prompt": [1, "a"]}, "mixes"),
    (TEXT, {"prompt": [1, 10**6]}, "outside the vocabulary"),
    (TEXT, {"prompt": ["a"] * 257}, "choices"),
]


@pytest.mark.parametrize(("route", "body", "named"), BAD, ids=[named for *_, named in BAD])
def test_a_bad_request_is_a_400_in_openais_shape(served, route, body, named):
    assert_refused(served.ask(route, body), 400, named)


def test_fields_that_change_nothing_are_accepted(served):
    idle = {"user": "u", "store": False, "metadata": {}, "stop": None, "best_of": 1, "tools": [], "model": "/etc/hosts"}
    assert served.ask(CHAT, GOOD | idle)[1]["choices"] == served.ask(CHAT, GOOD)[1]["choices"]


JSON = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2**70, 0.5, 1e308, "", "a", "auto", "function", "user", "json_schema"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                ["type", "function", "name", "role", "content", "tool_calls", "parameters", "properties", "schema", "5"]
            ),
            inner,
        )
    ),
    max_leaves=6,
)


@pytest.mark.slow
def test_no_value_of_any_field_is_the_servers_fault(speaking):
    with speaking(["a"], "<tool_call><function=") as server:

        @settings(max_examples=400)
        @given(st.sampled_from(["schema", "message", *requests.ChatBody.__struct_fields__]), JSON)
        def check(name, value):
            tool = {"name": "f", "parameters": {"properties": {"x": value}}}
            special = {
                "schema": {"tools": [tool], "tool_choice": "required"},
                "message": {"messages": [{"role": "assistant", "tool_calls": value}, ASK[0] | {"content": value}]},
            }
            assert server.ask(CHAT, GOOD | special.get(name, {name: value}) | {"stream": False})[0] in (200, 400)

        check()


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_a_400_that_clients_recognise(speaking, stream):
    with (
        speaking(["a"]) as server,
        pytest.raises(openai.BadRequestError, match="exceeds the available context size of 1024") as caught,
    ):
        server.chat([{"role": "user", "content": "a " * 2000}], stream=stream)
    assert caught.value.code == "context_length_exceeded"


def test_the_context_is_what_memory_holds(endless, monkeypatch, caplog):
    monkeypatch.setattr(memory, "available_bytes", lambda kernels: 2_000_000)
    with serving(endless) as server:
        most = server.ask("/v1/models")[1]["data"][0]["max_model_len"]
        assert 256 <= most < 2_000_000 / 256  # The bytes of a position.
        assert server.complete([1] * most, max_tokens=50).usage.completion_tokens == 1
        assert_refused(server.ask(TEXT, {"prompt": [1] * (most + 1)}), 400, "exceeds the available context size")
    assert "Memory holds a context of" in caplog.text


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit_is_a_413(served, chunked):
    data = b" " * (app.MAX_BODY_BYTES + 1)
    assert_refused(served.ask(CHAT, iter([data]) if chunked else data), 413, "16 MiB")


def test_other_routes_and_methods_are_errors_of_the_same_shape(served):
    assert_refused(served.ask("/v1/embeddings", {}), 404)
    assert_refused(served.ask("/v1/models/other"), 404)
    assert_refused(served.ask(CHAT), 405)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_frees_its_place(endless, stream):
    with serving(endless, parallel=1) as server:
        writing, waiting = (server.send(CHAT, ENDLESS | {"stream": stream}) for _ in range(2))
        until(lambda: server.scheduler.waiting)
        half = socket.create_connection(("127.0.0.1", server.port))
        half.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        for each in (half, waiting, writing):
            each.close()
        assert server.chat(max_tokens=3).usage.completion_tokens == 3
        assert max(each.length for each in list(server.scheduler.prefix_cache.sequences)) < 50_000


def test_a_full_queue_is_a_429_and_then_clears(endless):
    with serving(endless, parallel=1) as server:
        with ExitStack() as connections:
            for _ in range(1 + app.MAX_WAITING):
                connections.enter_context(closing(server.send(CHAT, ENDLESS)))
            until(lambda: len(server.scheduler.waiting) == app.MAX_WAITING >= 32)
            assert_refused(server.ask(CHAT, GOOD), 429)
            assert server.ask("/health")[0] == 200
        until(lambda: server.scheduler.is_idle)
        assert server.ask(CHAT, GOOD)[0] == 200


def test_a_failure_in_a_pass_is_told_and_the_worker_goes_on(served, monkeypatch, caplog):
    def fail(*feeds, **how):
        raise RuntimeError("the dog")

    with monkeypatch.context() as patch:
        patch.setattr(Model, "__call__", fail)
        assert_refused(served.ask(CHAT, GOOD), 500, "RuntimeError")
        with pytest.raises(openai.APIError, match="RuntimeError"):
            list(served.chat(stream=True))
    assert served.ask(CHAT, GOOD)[0] == 200
    assert "the dog" not in caplog.text


def test_only_one_thread_touches_mlx(endless, monkeypatch):
    threads = set()

    class Watched:
        def __getattr__(self, name):
            threads.add(threading.current_thread().name)
            return getattr(mx, name)

    with serving(endless) as server:
        for name, module in list(sys.modules.items()):
            if name.startswith("metal_decode.") and getattr(module, "mx", None) is mx:
                monkeypatch.setattr(module, "mx", Watched())
        fields = {"logprobs": True, "top_p": 0.5, "n": 2, "presence_penalty": 1, "logit_bias": {"5": 1}}
        server.chat(max_tokens=4, response_format={"type": "json_object"}, **fields)
    assert threads == {"mlx"}


def test_with_a_key_every_path_but_health_needs_it(endless):
    with serving(endless, key="sésame") as server:
        for path, body in [(CHAT, GOOD), (TEXT, {}), ("/v1/models", None), ("/", None), ("/health/", None)]:
            for given_key in ({}, {"authorization": "Bearer s"}, {"authorization": "Bearer "}):
                assert_refused(server.ask(path, body, given_key), 401)
        assert server.ask("/health")[0] == 200
        assert server.ask(CHAT, GOOD, {"authorization": "Bearer sésame".encode(), "host": "proxy.example"})[0] == 200


def test_a_web_page_from_another_origin_cannot_use_it(served):
    rebound = {"host": f"site.example:{served.port}"}
    for headers in (
        {"origin": "https://site.example", "content-type": "text/plain"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        rebound | {"origin": f"http://{rebound['host']}"},
        rebound,
    ):
        assert_refused(served.ask(CHAT, GOOD, headers), 403)
        response, _ = served.raw(CHAT, headers=headers, method="OPTIONS")
        assert (response.status, response.headers["access-control-allow-origin"]) == (403, None)
    for host in ("localhost:1", "[::1]:1", "host.docker.internal:1"):
        assert served.ask(CHAT, GOOD, {"host": host})[0] == 200


def test_a_site_that_names_an_open_server_as_itself_is_refused_too():
    guard, site = AuthMiddleware(None, None, is_local=False), {"host": "site.example:8080"}
    assert guard._refusal(CHAT, Headers(site | {"origin": "http://site.example:8080"})).status == 403
    assert guard._refusal(CHAT, Headers(site)) is None


@pytest.mark.parametrize("key", [None, "k"])
def test_an_open_server_without_a_key_is_warned_of(endless, caplog, key):
    class Open:
        """Nothing is bound."""

        def getsockname(self):
            return "0.0.0.0", 8080

    options = server_package.ServerSettings(1, None, key, requests.Defaults(None, {}))
    with caplog.at_level(logging.WARNING):
        server_package.Server(Session(endless, "auto", 1, None, "off"), Open(), options)
    assert ("--api-key" in caplog.text) == (key is None)


def test_a_taken_port_and_an_empty_key_are_refused_before_the_model_loads(served):
    assert "in use; choose another --port" in refusal("serve", "missing.gguf", "--port", served.port)
    assert "empty" in cli("serve", "missing.gguf", "--api-key", "", status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_listens_on_loopback_logs_no_prompt_and_ends_cleanly(endless, number):
    with start("serve", endless, "--port", "0", "--api-key", "k", text=True) as process:
        try:
            port = next(found[1] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:(\d+)", line)))
            client, secret = Client(int(port), "k"), [{"role": "user", "content": "private words"}]
            client.chat(secret, max_tokens=2)
            with pytest.raises(openai.BadRequestError):
                client.chat(secret, extra_body={"temperature": "private words"})
            stream = client.chat(secret, stream=True)
            next(stream)
            process.send_signal(number)
            with pytest.raises(openai.APIError, match="stopping"):
                list(stream)
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, output, errors.splitlines()[-1]) == (0, "", "Stopped.")
    assert "generated 2" in errors
    assert not re.search("private|Traceback", errors)
