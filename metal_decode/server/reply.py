"""What the APIs share: the generations of a request, and the interface of a reply that is built from them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from metal_decode.chat.output_parser import AssistantMessage, OutputParser
from metal_decode.runtime.generation import RequestState, Stop, timings
from metal_decode.runtime.logprobs import TokenLogprob
from metal_decode.runtime.scheduler import Update
from metal_decode.server.errors import ApiError
from metal_decode.server.json_output import Object


class Choice:
    """One generation, as far as the updates received so far. The worker's `state` may be further ahead."""

    prompt_logprobs: list[TokenLogprob] | None = None

    def __init__(self, state: RequestState) -> None:
        self.state = state
        self.count = 0
        self.stop: Stop | None = None

    def _new_logprobs(self, update: Update) -> list[TokenLogprob]:
        """The log-probabilities of the tokens of an update that has not been applied yet."""
        return self.state.logprobs[self.count : update.n_sampled]

    def _advance(self, update: Update) -> None:
        self.count, self.stop = update.n_sampled, update.stop


class ChatAnswer(Choice):
    """A generation that is parsed into reasoning, content and tool calls."""

    def __init__(self, state: RequestState, parser: OutputParser) -> None:
        super().__init__(state)
        self.parser = parser

    def parse(self, update: Update) -> AssistantMessage:
        """Apply an update, and return what it adds to the message."""
        self._advance(update)
        delta = self.parser.push(update.text, last=bool(self.stop))
        if self.parser.is_done:
            self.stop = "eos"
        return delta

    @property
    def ends_with_calls(self) -> bool:
        return bool(self.parser.message.calls) and self.stop in ("eos", "stop")


class Reply(ABC):
    """A response in one API's format. Each method but `full` returns server-sent events, which only a stream sends."""

    choices: Sequence[Choice]

    def timings(self) -> Object:
        return timings([choice.state for choice in self.choices], sum(choice.count for choice in self.choices))

    def opening(self) -> Iterable[bytes]:
        """A benchmark must not be able to take these events for the first token."""
        return ()

    @abstractmethod
    def advance(self, index: int, update: Update) -> list[bytes]:
        """Apply an update to the choice of this index."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """An event that adds nothing. Clients do not count a comment line as activity."""

    @abstractmethod
    def closing(self) -> Iterable[bytes]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[bytes]:
        """These events end the stream, in place of `closing`."""

    @abstractmethod
    def full(self) -> Object: ...
