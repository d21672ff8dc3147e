"""Time `serve` against `generate`, continuous batching of four streams, and prefix caching of a long document.

Run it from the repository's root:  python -m benchmarks.serving MODEL TEXT [ROUNDS]

The first 2,000 tokens of TEXT are the document. The essay answers must match `generate`'s. The result is JSON.
"""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from benchmarks.served import CHAT, COMMAND, Served, post, served
from metal_decode import hub
from metal_decode.results.stats import paired
from metal_decode.tokenizer import Tokenizer

TOKENS, DOCUMENT_TOKENS = 128, 2000
TOPICS = ("the history of Rome", "how volcanoes form", "a day on a fishing boat", "why the sky is blue")
PROMPTS = [f"Write a long essay about {topic}." for topic in TOPICS]


@dataclass(frozen=True)
class Timed:
    text: str
    tokens: int
    first_s: float  # Time from the request to the first token.
    last_s: float  # Time from the request to the last token.

    @property
    def token_ms(self) -> float:
        return 1e3 * (self.last_s - self.first_s) / (self.tokens - 1)


def ask(port: int, prompt: str, count: int = TOKENS, reuse: bool = False) -> Timed:
    """Time one streamed answer. The client shares the server's cores, so it parses only after the answer ends."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": count, "cache_prompt": reuse}
    start = time.perf_counter()
    with post(port, CHAT, body | {"stream": True}) as connection:
        lines = [(time.perf_counter() - start, line) for line in connection.getresponse()]
    chunks = [(at_s, json.loads(line.removeprefix(b"data: "))) for at_s, line in lines if line.startswith(b"data: {")]
    _opening, *deltas = chunks
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for _, chunk in deltas)
    return Timed(text, deltas[-1][1]["timings"]["predicted_n"], deltas[0][0], deltas[-1][0])


def generate(model: str, prompt: str, draft: str) -> tuple[str, float]:
    """Run `generate`, and return its text and the ms/token that it reports."""
    command = [*COMMAND, "generate", model, prompt, "--chat", "-n", str(TOKENS), "--draft", draft]
    done = subprocess.run(command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL)
    (speed,) = re.findall(r"Generated: \d+ tokens at ([\d.]+)", done.stderr)
    return done.stdout.removesuffix("\n"), 1e3 / float(speed)


def ratio(rounds: int, old: Callable[[int], float], new: Callable[[int], float]) -> dict[str, object]:
    """Run `old` and `new` in alternating order, and return the paired ratio of old time to new time."""
    times: dict[Callable[[int], float], dict[int, float]] = {old: {}, new: {}}
    for index in range(rounds):
        for arm in (old, new)[:: -1 if index % 2 else 1]:
            times[arm][index] = arm(index)
    samples = {"old_ms": [*times[old].values()], "new_ms": [*times[new].values()]}
    return asdict(paired(times[new], times[old])) | samples


def measure(model: str, text: str, rounds: int) -> dict[str, object]:
    expected = {prompt: generate(model, prompt, "off")[0] for prompt in PROMPTS}

    def checked(server: Served, prompt: str) -> Timed:
        timed = ask(server.port, prompt)
        assert timed.text == expected[prompt], "the server changed an answer"
        return timed

    def generate_ms(draft: str, index: int) -> float:
        return generate(model, PROMPTS[index // 2 % 4], draft)[1]

    def one(server: Served, index: int) -> float:
        return checked(server, PROMPTS[index // 2 % 4]).token_ms

    def total_ms(server: Served, streams: int, index: int) -> float:
        """Return the wall time per generated token, prefill included."""
        with ThreadPoolExecutor(streams) as pool:
            answers = list(pool.map(partial(checked, server), PROMPTS if streams > 1 else [PROMPTS[index % 4]]))
        return 1e3 * max(answer.last_s for answer in answers) / sum(answer.tokens for answer in answers)

    results: dict[str, object] = {}
    for draft in ("auto", "off"):
        with served(model, "--draft", draft) as server:
            results[f"one_stream_draft_{draft}"] = ratio(4 * rounds, partial(generate_ms, draft), partial(one, server))
            if draft == "off":
                results["four_streams"] = ratio(rounds, partial(total_ms, server, 1), partial(total_ms, server, 4))

    tokenizer = Tokenizer(hub.open_checkpoint(model).vocabulary)
    document = tokenizer.decode(tokenizer.encode(text[: 10 * DOCUMENT_TOKENS])[:DOCUMENT_TOKENS])
    with served(model) as server:
        first, second = dict[int, float](), dict[int, float]()
        for index in range(3):
            for times, question in ((first, "Who is the main character?"), (second, "What happens first?")):
                times[index] = 1e3 * ask(server.port, f"{index}. {document}\n\n{question}", 8, reuse=True).first_s
        samples = {"old_ms": [*first.values()], "new_ms": [*second.values()]}
        results["second_question"] = asdict(paired(second, first)) | samples
    return results


if __name__ == "__main__":
    model_name, path, *count = sys.argv[1:]
    print(json.dumps(measure(model_name, Path(path).read_text(), int(*count or ["6"])), indent=1))
