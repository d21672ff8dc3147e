"""A value of `--server`: a command that starts a server, or the URL of one that runs. Its keys stay secret."""

import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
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
_SHORT_SECRET = 6  # A shorter key is hidden only where it is a whole word.


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str  # The program's name, or a URL's host and port.
    words: tuple[str, ...] = ()  # A command, with its placeholders.
    arguments: tuple[str, ...] = ()  # The words after the program's name.
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    url: httpx2.URL | None = None  # Without any user name or password.
    key: str | None = field(default=None, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    def redact(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            pattern = re.escape(secret) if len(secret) >= _SHORT_SECRET else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "***", text)
        return text

    @property
    def settings(self) -> str:
        """The command's options, without those that give the model, the address, the threads and the key."""
        words = (Path(word).name or word for word in map(self.redact, self.arguments))
        options = re.split(r" (?=-\D)", " ".join(words))
        return " ".join(
            option for option in options if not re.search(r"\{(model|port|threads)\}|\*{3}|^--host", option)
        )

    @property
    def label(self) -> str:
        return f"{self.name} with {self.settings}" if self.settings else self.name

    def describe(self, error: Exception) -> str:
        """Return an error's message on one line of bounded length, with its remedy and without secrets."""
        cause, _, remedy = " ".join(self.redact(str(error)).split()).rpartition("; ")
        return f"{cause if len(cause) <= _MAX_MESSAGE else cause[:_MAX_MESSAGE] + '...)'}; {remedy}"

    @property
    def shown(self) -> str:
        """The value of --server, for a record."""
        return str(self.url.copy_with(query=None)) if self.url else shlex.join(map(self.redact, self.words))

    def argv(self, model: Path, port: int, threads: int, cache_type: str = "f16") -> list[str]:
        values = {"model": str(model), "port": str(port), "threads": str(threads), "cache_type": cache_type}
        return [re.sub(rf"\{{({'|'.join(values)})\}}", lambda match: values[match[1]], word) for word in self.words]

    def value_of(self, *options: str) -> str | None:
        """Return the last value that the command gives to one of these options."""
        words = [part for word in self.arguments for part in (word.split("=", 1) if word.startswith("-") else [word])]
        return next((words[at + 1] for at in reversed(range(len(words) - 1)) if words[at] in options), None)


def parse(values: Sequence[str], key: str | None) -> list[Target]:
    """`key` is for the servers whose command or URL names no key."""
    targets = [(_url if _URL.fullmatch(value) else _command)(value) for value in dict.fromkeys(map(str.strip, values))]
    targets = [replace(t, key=t.key or key, secrets=tuple(filter(None, [*t.secrets, t.key, key]))) for t in targets]
    if any(not re.fullmatch(r"[!-~]([ -~]*[!-~])?", target.key) for target in targets if target.key):
        raise InputError("an API key has a character that an HTTP header cannot hold; give it in plain ASCII")
    return targets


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
    return Target(name=name, url=base, key=url.password or url.username or None, secrets=tuple(secrets))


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
    found = _secrets(words)
    keys = (value for name, value in found if re.search(r"api.?key", name, re.IGNORECASE))
    target = Target(name="", words=tuple(words), key=next(keys, None), secrets=tuple(value for _, value in found))
    program = _program_index([target.redact(word) for word in words])
    name = Path(words[program]).name
    name = f"{OURS} serve" if name.replace("_", "-") == OURS else name
    return replace(target, name=name, arguments=tuple(words[program + 1 + (name == f"{OURS} serve") :]))


def _secrets(words: Sequence[str]) -> list[tuple[str, str]]:
    """Return the name and value of each secret, also inside a word that is a script, JSON or a URL."""
    found: list[tuple[str, str]] = []
    for at, word in enumerate(words):
        if word.startswith("-") and re.fullmatch(_SECRET_NAME, word, re.IGNORECASE):  # vLLM takes several values.
            values = takewhile(lambda value: not value.startswith("-") and not shutil.which(value), words[at + 2 :])
            found += [(word, value) for value in (*words[at + 1 : at + 2], *values) if not re.match(r"--|-\w$", value)]
        inner = rf"""(?<![\w-])({_SECRET_NAME})["']?(?:\s*[=:]\s*|\s+)(?:"([^"]+)"|'([^']+)'|([^\s"';&]+))"""
        found += [(name, "".join(value)) for name, *value in re.findall(inner, word, re.IGNORECASE)]
        found += [("password", password) for password in re.findall(r"://(?:[^\s/:@]*:)?([^\s/@]+)@", word)]
    return [(name, part) for name, value in found for part in value.split(",") if part and "{port}" not in part]


def _program_index(words: Sequence[str]) -> int:
    """Skip launchers and their options, so that `env A=1 python -m mlx_lm.server` is named mlx_lm.server."""
    skipped = re.compile(r"(.*/)?(env|python[\d.]*|uvx?|run|nice|taskset)|-.*|\w+=.*|[\d,-]+|.*\*{3}.*", re.DOTALL)
    return next((at for at, word in enumerate(words) if not skipped.fullmatch(word)), 0)
