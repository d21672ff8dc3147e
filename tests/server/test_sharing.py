"""Clients that share a server learn nothing of each other's prompts, and none can hold up the others."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from metal_decode.chat.template import ChatTemplate
from metal_decode.grammar import builder
from metal_decode.grammar.matcher import GrammarVocab
from metal_decode.utils import sandbox
from tests.models import TOKENS, write_gguf
from tests.server.running import ASK, CHAT, TEXT, serving
from tests.server.test_scheduler import Bench, words
from tests.support import until


def held_to(count, **fields):
    schema = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(count)}}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"messages": ASK, "max_tokens": 4, "response_format": form} | fields


def test_a_prefix_is_shared_only_with_the_same_key_and_salt(served):
    def cached(key, salt):
        body = {"prompt": words(7, 100), "max_tokens": 1, "cache_salt": salt}
        usage = served.ask(TEXT, body, {"Authorization": f"Bearer {key}"} if key else {})[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    clients = [("a", None), ("b", None), (None, None), ("a", "x"), ("a", "y"), (None, "a")]
    assert [cached(*client) for client in clients * 2] == [0] * 6 + [99] * 6


def test_a_request_does_not_wait_for_another_clients_prompt(native, endless):
    bench = Bench(endless)
    _, other = bench.add(words(1, 600)), bench.add(words(1, 600))
    other.owner = "another client"
    bench.step(1)
    assert not bench.scheduler.waiting
    bench.step()
    assert other.state.cached_tokens == 0


@pytest.mark.parametrize(("places", "count"), [(1, 3), (2, 60)])
def test_a_request_gets_a_turn_among_anothers_choices(native, endless, places, count):
    bench = Bench(endless, draft="off", places=places)
    choices = [bench.add(words(seed, 4), count) for seed in range(6)]
    for job in choices:
        job.request = "one request"
    bench.step(2)
    small = bench.add(words(9, 4), 2)
    bench.step(10)
    assert small.state.stop == "length"
    bench.step()
    bench.assert_as_alone()


def test_the_choices_of_a_request_share_one_rendering_and_one_compiled_schema(served, monkeypatch):
    calls = []
    for kind, name in ((ChatTemplate, "render"), (GrammarVocab, "matcher")):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given, real=real: calls.append(real.__name__) or real(*given))
    choices = served.ask(CHAT, held_to(2, n=5))[1]["choices"]
    assert calls == ["render", "matcher"]
    assert [choice["message"]["content"].lstrip()[:1] in "{" for choice in choices] == [True] * 5


def test_a_wide_schema_works_or_is_refused_before_the_stream_begins(served):
    quote = {TOKENS.index("<0x22>"): 100, TOKENS.index("<0x7B>"): 100}
    events = served.events(CHAT, held_to(builder.MAX_BRANCHES, max_tokens=30, logit_bias=quote))
    assert [event for event in events if "error" in event] == []
    assert events[-1]["timings"]["predicted_n"] > 8
    assert served.raw(CHAT, held_to(builder.MAX_BRANCHES + 1, stream=True))[0].status == 400


@pytest.mark.slow
def test_a_stop_refuses_a_request_that_is_compiling_at_once_and_waits_for_its_thread(endless, monkeypatch):
    began, release, threads, real = threading.Event(), threading.Event(), [], GrammarVocab.matcher

    def slow(*given):
        threads.append(threading.current_thread())
        began.set()
        release.wait(60)
        return real(*given)

    monkeypatch.setattr(GrammarVocab, "matcher", slow)
    with serving(endless) as server:
        connection = server.send(CHAT, held_to(2))
        assert began.wait(60)
        server.worker.stop()
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (503, "server_error")
        connection.close()
        threading.Timer(1, release.set).start()
    assert not threads[0].is_alive()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_may_have_a_byte_order_mark(served, encoding):
    assert served.ask(CHAT, json.dumps({"messages": ASK, "max_tokens": 1}).encode(encoding))[0] == 200


def test_a_model_that_cannot_chat_still_completes(tmp_path):
    with serving(write_gguf(tmp_path / "m.gguf", keys={"tokenizer.ggml.tokens": [*TOKENS[:-1], "<other>"]})) as server:
        assert server.ask(TEXT, {"prompt": "a", "max_tokens": 1})[0] == 200
        assert server.ask(CHAT, {"messages": ASK})[0] == 400


def test_the_limit_on_a_schemas_branches_counts_through_unions_and_references(served):
    body = held_to(600)
    form = body["response_format"]["json_schema"]
    form["schema"] = {"anyOf": [{"$ref": "#/$defs/a"}, form["schema"]], "$defs": {"a": form["schema"]}}
    assert "1,024 optional properties" in served.ask(CHAT, body)[1]["error"]["message"]


@pytest.mark.slow
def test_a_slow_template_job_does_not_hold_up_another():
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(sandbox.ask, json.dumps({"source": endless, "variables": {}}))
        until(lambda: sandbox._idle_workers.qsize() < sandbox._WORKERS)
        assert not sandbox._idle_workers.empty()
        assert sandbox.ask(json.dumps({"source": "ok", "variables": {}})) == {"text": "ok"}
        assert "limit of 3 s" in slow.result()["failed"]
