"""The errors that the library raises. Each message is one line: the cause, then the remedy."""


class Error(Exception):
    """The base of every error that metal-decode raises on purpose."""


class ModelError(Error):
    """A model is missing, damaged or not supported."""


class UnsupportedError(ModelError):
    """A file is valid, but holds a model that metal-decode does not support."""


class InputError(Error):
    """A prompt, option or result file cannot be used."""


class ContextError(InputError):
    """A prompt is longer than the context."""

    @classmethod
    def of(cls, size: str, limit: int) -> "ContextError":
        """Agents compact a conversation when an error has these words, which are llama-server's."""
        return cls(f"the prompt has {size}, which exceeds the available context size of {limit}; shorten it")


class CheckError(Error):
    """The kernels gave wrong or non-finite values."""


class SetupError(Error):
    """The machine lacks something: a kernel set, a peer, memory, disk space or the network."""


class Terminated(KeyboardInterrupt):
    """A signal told the process to end. Cleanup is the same as for Ctrl-C, but the process must not continue."""


def first_line(error: BaseException | str) -> str:
    """Shorten another library's error to fit inside one of our messages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:300] if lines else type(error).__name__
