"""A server in this process, with a thread of its own for MLX, and clients for it."""

import http.client
import json
import threading
import warnings
from concurrent.futures import Future
from contextlib import closing, contextmanager

import anthropic
import openai

from metal_decode import Sampling, server
from metal_decode.server.openai.requests import Defaults
from metal_decode.serving.session import Session

CHAT, TEXT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
ASK = [{"role": "user", "content": "the dog"}]


class Client:
    def __init__(self, port, key="none"):
        self.port = port
        self.openai = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=key,
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def anthropic(self, key=None):
        http_client = anthropic.DefaultHttpxClient(trust_env=False)
        address = f"http://127.0.0.1:{self.port}"
        return anthropic.Anthropic(
            base_url=address, api_key=key or self.openai.api_key, max_retries=0, timeout=120, http_client=http_client
        )

    def named_events(self, path, body):
        """Each event's data. Its `event:` line must name the same type."""
        response, data = self.raw(path, body | {"stream": True})
        assert (response.status, response.headers["content-type"]) == (200, "text/event-stream")
        events = [event.split("\n") for event in data.decode().split("\n\n")[:-1]]
        parsed = [json.loads(line.removeprefix("data: ")) for _, line in events]
        assert [name for name, _ in events] == [f"event: {event['type']}" for event in parsed]
        return parsed

    def prompts(self):
        """Starts to record the token ids of each request's prompt, in the list that it returns."""
        seen, submit = [], self.worker.submit
        self.worker.submit = lambda jobs: seen.append(jobs[0].state.prompt_tokens) or submit(jobs)
        return seen

    def chat(self, messages=ASK, **fields):
        return self.openai.chat.completions.create(model="any", messages=messages, **fields)

    def complete(self, prompt, **fields):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI has retired it.
            return self.openai.completions.create(model="any", prompt=prompt, **fields)

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with its response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def raw(self, *request, **options):
        with closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            return response, response.read()

    def ask(self, *request, **options):
        response, data = self.raw(*request, **options)
        return response.status, json.loads(data)

    def events(self, path, body):
        response, data = self.raw(path, body | {"stream": True})
        assert (response.status, response.headers["content-type"]) == (200, "text/event-stream")
        *lines, done = filter(None, data.decode().splitlines())
        assert done == "data: [DONE]"
        return [json.loads(line.removeprefix("data: ")) for line in lines]


@contextmanager
def serving(path, parallel=4, key=None, cache_bytes=None, sampling=None, kernels="auto", origins=(), budget=None):
    started = Future()

    def own_mlx():
        try:
            with server.listen("127.0.0.1", 0) as listener:
                settings = server.ServerSettings(
                    parallel, cache_bytes, key, Defaults(sampling or Sampling(), {}, False, budget), origins
                )
                running = server.Server(Session(path, kernels, 1, None, "auto"), listener, settings)
                started.set_result((running, listener.getsockname()[1]))
                running.run()
        except Exception as error:
            started.set_exception(error)

    thread = threading.Thread(target=own_mlx, name="mlx")
    thread.start()
    running, port = started.result()
    client = Client(port, key or "none")
    client.worker, client.scheduler = running.worker, running.worker.scheduler
    try:
        yield client
        assert thread.is_alive(), "a request ended the worker"
    finally:
        client.openai.close()
        running.worker.stop()
        thread.join()
