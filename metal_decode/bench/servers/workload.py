"""The requests that every server gets: separate questions, an agent's growing turns, and repeats of greedy answers."""

import hashlib
import random
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pydoc_data.topics import topics

from metal_decode.bench.servers.client import Client, Message, Reply, ServerError, together
from metal_decode.bench.speculative.dataset import PromptSet
from metal_decode.errors import InputError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.results import stats
from metal_decode.results.record import Arm, Reproducible, Request, ServedMode
from metal_decode.tokenizer import Tokenizer

ANSWER_TOKENS, REQUESTS, SHARED_TOKENS = 64, 3, 2048  # The defaults of -n, -r and -p.
MAX_CONCURRENCY = 64
_PASSAGE_TOKENS = 96  # The new text in each turn of the agent mode.
_TEMPLATE_TOKENS = 64  # An allowance for a turn's question and its control tokens.
_REPEATED_PROMPTS = 3
_AGENT_SYSTEM = "You help a programmer to read Python's reference manual. Here is what you have read so far."
_AGENT_QUESTION = "Explain this part of the manual in your own words, with an example."


@dataclass(frozen=True, kw_only=True)
class Load:
    modes: Sequence[ServedMode] = ("chat",)
    concurrency: Sequence[int] = (1,)
    max_tokens: int = ANSWER_TOKENS
    requests: int = REQUESTS  # For each stream, in each round.
    shared_tokens: int | None = None  # None means SHARED_TOKENS, or as many as the context has room for.

    def __post_init__(self) -> None:
        if not all(1 <= count <= MAX_CONCURRENCY for count in self.concurrency):
            raise InputError(f"--concurrency is out of range; give numbers from 1 to {MAX_CONCURRENCY}")
        if self.max_tokens < 2 or self.requests < 1:
            raise InputError("a server is timed on the tokens after the first; give -n at least 2, and -r at least 1")
        if self.shared_tokens is not None and self.shared_tokens < 1:
            raise InputError(f"-p is {self.shared_tokens}; the agent's shared start needs at least 1 token")

    @property
    def settings(self) -> list[tuple[ServedMode, int]]:
        return [(mode, concurrency) for mode in self.modes for concurrency in sorted(self.concurrency)]


class ServedWorkload:
    """Within a run, a round's requests are the same for every server. No two runs share a prompt's start."""

    def __init__(self, checkpoint: Checkpoint, load: Load, prompt_set: PromptSet) -> None:
        self.load, self._prompt_set, self._salt = load, prompt_set, secrets.token_hex()
        self._tokenizer = Tokenizer(checkpoint.vocabulary)
        self._questions = [prompt.text for prompt in prompt_set.prompts]
        random.Random(0).shuffle(self._questions)  # Files are often sorted by category.
        self.positions = min(prompt_set.positions + _TEMPLATE_TOKENS, checkpoint.config.context_length)
        if "agent" in load.modes:
            self._prepare_agent(checkpoint.config.context_length)

    def _prepare_agent(self, context: int) -> None:
        """The text is Python's own reference manual: long, written by people, and on every machine."""
        load = self.load
        turns = (load.requests + 1) * (_PASSAGE_TOKENS + _TEMPLATE_TOKENS + load.max_tokens) + _TEMPLATE_TOKENS
        self._shared_tokens = load.shared_tokens or max(min(SHARED_TOKENS, context - turns), 1)
        if (needed := self._shared_tokens + turns) > context:
            raise InputError(
                f"the agent mode needs {needed} positions, and the context holds {context}; lower -p, -n or -r"
            )
        self.positions = max(self.positions, needed)
        manual = "\n".join(dict.fromkeys(topics.values()))
        self._manual = self._encode(manual)
        self._manual_title = f"Python's reference manual (digest {hashlib.sha256(manual.encode()).hexdigest()[:12]})"
        if self._shared_tokens > (most := len(self._manual) - 100 * _PASSAGE_TOKENS):
            raise InputError(f"the agent mode's text has room for a shared start of {most} tokens; lower -p")

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_bos=False, special=False)

    def _opening(self, place: object, system: str, user: str) -> list[Message]:
        """Start both messages with a number that no earlier request had, so that no prefix cache holds the prompt."""
        number = random.Random(f"{self._salt} {place}").randrange(10**6, 10**7)
        return [{"role": "system", "content": f"{number}. {system}"}, {"role": "user", "content": f"{number}. {user}"}]

    def _question(self, place: object, index: int) -> list[Message]:
        question = self._questions[index % len(self._questions)]
        return self._opening((place, index), "You are a helpful assistant.", question)

    def _passage(self, index: int) -> str:
        room = len(self._manual) - self._shared_tokens - _PASSAGE_TOKENS
        start = self._shared_tokens + index * _PASSAGE_TOKENS % room
        return f"{self._tokenizer.decode(self._manual[start : start + _PASSAGE_TOKENS])}\n\n{_AGENT_QUESTION}"

    async def _chat(self, client: Client, concurrency: int, first: int) -> list[tuple[int, Reply]]:
        async def stream(start: int) -> list[tuple[int, Reply]]:
            indexes = range(start, start + self.load.requests)
            return [(0, await client.ask(self._question("chat", index), self.load.max_tokens)) for index in indexes]

        streams = await together(stream(first + n * self.load.requests) for n in range(concurrency))
        return [reply for replies in streams for reply in replies]

    async def _agent(self, client: Client, concurrency: int, first: int) -> list[tuple[int, Reply]]:
        """One cold request runs alone. Then each stream continues that conversation, with the server's own answers."""
        system = f"{_AGENT_SYSTEM}\n\n{self._tokenizer.decode(self._manual[: self._shared_tokens])}"
        opening = self._opening(("agent", first), system, self._passage(first))
        cold = await client.ask(opening, self.load.max_tokens)

        async def stream(start: int) -> list[tuple[int, Reply]]:
            messages, replies = list(opening), [cold]
            for index in range(start, start + self.load.requests):
                messages.append({"role": "assistant", "content": replies[-1].content or "..."})
                messages.append({"role": "user", "content": self._passage(index)})
                replies.append(await client.ask(messages, self.load.max_tokens))
            return list(enumerate(replies))[1:]

        streams = await together(stream(first + 1 + n * self.load.requests) for n in range(concurrency))
        return [(0, cold), *(reply for replies in streams for reply in replies)]

    def arm(self, server: Arm, mode: ServedMode, concurrency: int) -> Arm:
        """Return the server's arm for this setting, with no samples yet."""
        arm = replace(server, mode=mode, concurrency=concurrency, n_gen=self.load.max_tokens)
        if mode == "agent":
            return replace(arm, n_prompt=self._shared_tokens, prompts=self._manual_title)
        return replace(arm, prompts=self._prompt_set.title)

    async def measure(self, client: Client, server: Arm, mode: ServedMode, concurrency: int, number: int) -> Arm:
        """Run one mode at one concurrency for round `number`. Each round and concurrency gets the next prompts."""
        sizes = {count: count * self.load.requests + (mode == "agent") for count in self.load.concurrency}
        first = number * sum(sizes.values()) + sum(size for count, size in sizes.items() if count < concurrency)
        replies = await (self._chat if mode == "chat" else self._agent)(client, concurrency, first)
        start_ns = min(reply.start_ns for _, reply in replies)
        replies = [(turn, reply) for turn, reply in replies if reply.pieces]
        arm = replace(
            self.arm(server, mode, concurrency),
            requests=[self._request(turn, reply, start_ns) for turn, reply in replies],
            samples_ns=[reply.pieces[-1][0] - reply.pieces[0][0] for _, reply in replies],
            rounds=[number] * len(replies),
        )
        if not stats.has_request_times(arm):
            raise ServerError("its answers were empty, or each came in one piece; turn on streaming, or raise -n or -r")
        return arm

    def _request(self, turn: int, reply: Reply, start_ns: int) -> Request:
        """A chunk may hold several tokens, so take the count from a plausible `usage`, or else from our tokenizer."""
        counted = max(len(self._encode(reply.text)), 1)
        reported = reply.usage.completion_tokens or 0
        tokens = reported if 0 < reported <= max(self.load.max_tokens, counted) + 1 else counted
        if reply.finish_reason == "stop" and tokens == counted + 1:  # The server counts the end token.
            tokens = counted
        times_ns, details = [arrival_ns for arrival_ns, _ in reply.pieces], reply.usage.prompt_tokens_details
        # Each later chunk has at least one token. Beyond that, the first chunk has its share of the text's tokens.
        in_first = round(tokens * len(self._encode(reply.pieces[0][1])) / counted)
        timed_tokens = max(tokens - max(in_first, 1), min(len(times_ns), tokens) - 1) if times_ns[1:] else 0
        return Request(
            turn=turn,
            start_ns=reply.start_ns - start_ns,
            first_token_ns=times_ns[0] - reply.start_ns,
            longest_gap_ns=max((later - earlier for earlier, later in pairwise(times_ns)), default=0),
            tokens=tokens,
            timed_tokens=timed_tokens,
            prompt_tokens=reply.usage.prompt_tokens,
            cached_tokens=details.cached_tokens if details else None,
        )

    async def reproducibility(self, client: Client) -> tuple[Reproducible, ServerError | None]:
        """Ask each prompt three times in a row, and then all of them again concurrently.

        The first answer is cold, and the second may use the prefix cache. The third meets the same cache as the second.
        A failure on concurrent requests is returned, because the server can still be timed on single ones.
        """
        streams = max(2, *self.load.concurrency)
        prompts = [self._question("repeat", -1 - index) for index in range(max(streams, _REPEATED_PROMPTS))]

        async def texts(messages: Sequence[list[Message]]) -> list[str]:
            return [(await client.ask(each, self.load.max_tokens)).text for each in messages]

        alone = [await texts([prompt] * 3) for prompt in prompts[:_REPEATED_PROMPTS]]
        same_text = Reproducible(
            repeated=all(third == second for _, second, third in alone),
            cached=all(second == first for first, second, _ in alone),
            concurrent=None,
        )
        try:
            shares = await together(texts(prompts[start::streams]) for start in range(streams))
        except ServerError as error:
            return same_text, error
        concurrent = all(shares[i % streams][i // streams] in answers for i, answers in enumerate(alone))
        return replace(same_text, concurrent=concurrent), None
