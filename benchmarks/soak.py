"""Soak-test the server with eight clients, dropped connections and bad bodies, tracking wrong answers and memory.

Run it from the repository's root:  python -m benchmarks.soak [REQUESTS]

Each answer must equal the one that the same request got alone. The result is JSON.
"""

import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks.served import CHAT, TEXT, post, served

SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
BAD = (b"{", b'{"messages": []}', b'{"messages": 3}', b'{"messages": [{"role": "user"}], "mirostat": 2}')
KINDS = {"whole": 35, "streamed": 35, "dropped": 15, "bad": 12, "too long": 2, "too large": 1}


def requests(count: int = 120) -> list[tuple[str, dict[str, Any]]]:
    """Return (route, body) pairs, more of them than the prefix cache holds."""
    rng = random.Random(0)
    pairs: list[tuple[str, dict[str, Any]]] = []
    for index in range(count):
        prompt = f"Note {index}. " + "The river runs past the mill. " * rng.choice([0, 1, 8, 40]) + "Name an animal."
        variants: list[dict[str, Any]] = [
            {},
            {"temperature": 0.9, "seed": index, "top_p": 0.9},
            {"frequency_penalty": 0.5, "stop": ["."]},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"logprobs": True},
        ]
        fields = rng.choice(variants) | {"max_tokens": rng.randint(1, 24)}
        if index % 3:
            pairs.append((CHAT, fields | {"messages": [{"role": "user", "content": prompt}]}))
        else:
            pairs.append((TEXT, fields | {"prompt": prompt, "echo": index % 12 == 0}))
    return pairs


def answer(port: int, route: str, body: dict[str, Any]) -> tuple[str, str]:
    """Return the response's text and its finish reason."""
    with post(port, route, body) as connection:
        data = connection.getresponse().read().decode()
    events = [line.removeprefix("data: ") for line in data.split("\n\n") if line not in ("", "data: [DONE]")]
    choices = [json.loads(event)["choices"][0] for event in events]
    texts = (c.get("text") or (c.get("message") or c.get("delta") or {}).get("content") for c in choices)
    return "".join(filter(None, texts)), choices[-1]["finish_reason"]


def soak(count: int) -> dict[str, object]:
    with served("smollm2") as server:
        port, process, cases = server.port, psutil.Process(server.pid), requests()
        expected = [answer(port, route, body | {"cache_prompt": False}) for route, body in cases]
        resident_mb: dict[int, int] = {}

        def status(body: bytes | dict[str, Any], route: str = CHAT) -> int:
            with post(port, route, body) as connection:
                return connection.getresponse().status

        def is_right(index: int) -> tuple[str, bool]:
            rng = random.Random(index)
            (kind,), which = rng.choices(list(KINDS), list(KINDS.values())), rng.randrange(len(cases))
            route, body = cases[which]
            if (index + 1) % 100 == 0:
                resident_mb[index + 1] = process.memory_info().rss // 10**6
            match kind:
                case "dropped":
                    with post(port, route, body | {"max_tokens": 4000, "stream": bool(index % 2)}):
                        time.sleep(rng.random() / 2)
                    return kind, True
                case "bad":
                    return kind, status(rng.choice(BAD)) == 400
                case "too long":
                    return kind, status({"prompt": "word " * 9000}, TEXT) == 400
                case "too large":
                    return kind, status(b" " * (17 << 20)) == 413
            return kind, answer(port, route, body | {"stream": kind == "streamed"}) == expected[which]

        start = time.perf_counter()
        with ThreadPoolExecutor(8) as pool:
            outcomes = list(pool.map(is_right, range(count)))
        return {
            "requests": Counter(kind for kind, _ in outcomes),
            "wrong": sum(not right for _, right in outcomes),
            "seconds": round(time.perf_counter() - start),
            "resident_mb": resident_mb,
        }


if __name__ == "__main__":
    print(json.dumps(soak(int(*sys.argv[1:] or ["2000"])), indent=1))
