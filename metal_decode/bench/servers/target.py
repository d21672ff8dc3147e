"""A value of `--server`: a command that starts a server, or the URL of one that runs. Its keys stay secret."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx2

from metal_decode.errors import InputError
from metal_decode.results.record import OURS
from metal_decode.utils import files

_URL = re.compile(r"https?://\S*|(?:\S*@)?(?:[\w.-]+|\[[\da-f:]+\]):\d+(?:[/?]\S*)?", re.IGNORECASE)
# The names of options, environment variables and URL parameters whose values are secret.
_SECRET_NAME = r"(?:[\w-]*(?:key|keys|token|secret|password|auth)|-hft)"
_EXAMPLE = '"llama-server -m {model} --port {port} -t {threads}"'
_MAX_MESSAGE = 400


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str  # The program's name, or a URL's host and port.
    label: str
    words: tuple[str, ...] = ()  # A command, with its placeholders.
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    url: httpx2.URL | None = None  # Without any user name or password.
    key: str | None = field(default=None, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    def redact(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text

    def describe(self, error: Exception) -> str:
        """Return an error's message on one line of bounded length, with its remedy and without secrets."""
        cause, _, remedy = " ".join(self.redact(str(error)).split()).rpartition("; ")
        return f"{cause if len(cause) <= _MAX_MESSAGE else cause[:_MAX_MESSAGE] + '...)'}; {remedy}"

    @property
    def shown(self) -> str:
        """The value of --server, for a record."""
        return str(self.url.copy_with(query=None)) if self.url else shlex.join(map(self.redact, self.words))

    def argv(self, model: Path, port: int, threads: int) -> list[str]:
        values = {"model": str(model), "port": str(port), "threads": str(threads)}
        return [re.sub(r"\{(model|port|threads)\}", lambda match: values[match[1]], word) for word in self.words]

    def value_of(self, *options: str) -> str | None:
        """Return the last value that the command gives to one of these options."""
        words = [part for word in self.words for part in (word.split("=", 1) if word.startswith("-") else [word])]
        return next((words[at + 1] for at in reversed(range(len(words) - 1)) if words[at] in options), None)


def parse(values: Sequence[str], key: str | None) -> list[Target]:
    """`key` is for the servers whose command or URL names no key."""
    targets = [(_url if _URL.fullmatch(value) else _command)(value) for value in dict.fromkeys(map(str.strip, values))]
    targets = [replace(t, key=t.key or key, secrets=tuple(filter(None, [*t.secrets, t.key, key]))) for t in targets]
    if any(not re.fullmatch(r"[!-~]([ -~]*[!-~])?", target.key) for target in targets if target.key):
        raise InputError("an API key has a character that an HTTP header cannot hold; give it in plain ASCII")
    labels = [_label(target, [other for other in targets if other.name == target.name]) for target in targets]
    numbers = (f" #{labels[: i + 1].count(label)}" if labels.count(label) > 1 else "" for i, label in enumerate(labels))
    return [replace(t, label=label + number) for t, label, number in zip(targets, labels, numbers, strict=True)]


def _label(target: Target, namesakes: Sequence[Target]) -> str:
    """Return the program's name, and the options that tell its command from the others that run this program."""

    def options(words: Sequence[str]) -> list[str]:
        return re.split(r" (?=-\D)", " ".join(Path(word).name or word for word in map(target.redact, words[1:])))

    distinct = (option for option in options(target.words) if any(option not in options(t.words) for t in namesakes))
    return " ".join(filter(None, [target.name, *distinct]))


def _url(text: str) -> Target:
    try:
        url = httpx2.URL(text if "://" in text else f"http://{text}")
        if not url.host or (url.port or 0) > 65535:
            raise httpx2.InvalidURL("no host")
    except httpx2.InvalidURL:
        raise InputError("a --server URL is not valid; give one like http://127.0.0.1:8080/v1") from None
    path = url.path.rstrip("/").removesuffix("/chat/completions")
    base = url.copy_with(userinfo=b"", fragment=None, path=f"{path}/" if re.search(r"/v\d", path) else f"{path}/v1/")
    secrets = [value for name, value in url.params.multi_items() if re.fullmatch(_SECRET_NAME, name, re.IGNORECASE)]
    name = base.netloc.decode()
    return Target(name=name, label=name, url=base, key=url.password or url.username or None, secrets=tuple(secrets))


def _command(text: str) -> Target:
    """The errors here do not quote the command, which may hold a key."""
    try:
        words = shlex.split(text.replace("\\\n", ""))
    except ValueError as error:
        raise InputError(f"a --server command cannot be split into words ({error}); check its quotes") from None
    words = [str(files.expand_user(word)) if word.startswith("~/") else word for word in words]
    if not any("{port}" in word for word in words):
        raise InputError(f"a --server value is not a URL, and has no {{port}}; give a command like {_EXAMPLE}")
    if "=" in words[0] and not shutil.which(words[0]):
        raise InputError("no shell runs a --server command; to set a variable, start it with `env NAME=VALUE`")
    if not shutil.which(words[0]):
        raise InputError(f"the --server program {words[0]} was not found, or is not executable; give its path")
    # The second pattern finds options inside a word, as in `sh -c "..."`.
    found = re.findall(rf"\0({_SECRET_NAME})[=\0]([^\0]+)", "\0" + "\0".join(words), re.IGNORECASE)
    found += [m for w in words for m in re.findall(rf"\s({_SECRET_NAME})[=\s]+['\"]?([^\s'\"]+)", w, re.IGNORECASE)]
    found = [(name, value) for name, value in found if not value.startswith("--")]
    keys = (value.split(",")[0] for name, value in found if re.search(r"api.?key", name, re.IGNORECASE))
    secrets = tuple(part for _, value in found for part in (value, *value.split(",")))
    name = _program_name(words)
    return Target(name=name, label=name, words=tuple(words), key=next(keys, None), secrets=secrets)


def _program_name(words: Sequence[str]) -> str:
    """Skip launchers, so that `env A=1 python -m mlx_lm.server` is named mlx_lm.server."""
    names = [os.path.basename(word) for word in words if not re.match(r"-|\w+=", word)]  # noqa: PTH119
    name = next((n for n in names if not re.fullmatch(r"env|python[\d.]*|uvx?|run|nice|\S* .*", n)), names[0])
    return f"{OURS} serve" if name.replace("_", "-") == OURS else name
