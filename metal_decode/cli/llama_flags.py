"""Translates the flags of llama-bench, llama-cli and llama-server into our options, before click parses them.

Each flag becomes one of ours, or describes what we do anyway, or gets one line that says what to use in its place.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from metal_decode.cli import console
from metal_decode.kernels import CACHE_TYPES

_BENCHMARKS, _GENERATORS = ("bench", "compare"), ("generate", "chat")
_ANY, _SWITCH = r".*", r"(on|off|auto|[01])(,(on|off|auto|[01]))*"
_PEER_HINT = " To give it to llama-bench, use --peer-args."


class FlagError(click.ClickException):
    exit_code = 2

    def show(self, file: object = None) -> None:
        console.say(f"error: {self.message}")


@dataclass(frozen=True)
class _Use:
    """A flag on a command line."""

    flag: str
    value: str
    command: str

    def refuse(self, message: str) -> FlagError:
        return FlagError(f"{f'{self.flag} {self.value[:60]}'.strip()} is not supported: {message}")

    def ignore(self, reason: str) -> list[str]:
        console.warn(f"{self.flag} has no effect: {reason}.{_PEER_HINT if self.command == 'compare' else ''}")
        return []


_Action = Callable[[_Use], list[str]]  # Returns our words for the flag.


@dataclass(frozen=True)
class _Rule:
    flags: str
    action: _Action
    value: str | None = _ANY  # The pattern of the flag's value. With another pattern than _ANY, the value is optional.
    commands: Sequence[str] | None = None  # None means every command.


def _becomes(option: str) -> _Action:
    return lambda use: [option, use.value]


def _refused(message: str) -> _Action:
    def refuse(use: _Use) -> list[str]:
        raise use.refuse(message + (", or give it to llama-bench with --peer-args" if use.command == "compare" else ""))

    return refuse


def _ignored(reason: str) -> _Action:
    return lambda use: use.ignore(reason)


def _already_so(use: _Use) -> list[str]:
    return []


def _gpu_layers(use: _Use) -> list[str]:
    from metal_decode.kernels import apple

    wants_all = bool(re.fullmatch(r"all|auto|-[12]|99|\d{3,}", use.value))
    if not re.fullmatch(r"all|auto|-?\d+", use.value) or (apple.has_gpu() and not wants_all):
        raise use.refuse("metal-decode runs every layer on one device; give -ngl 99, or leave it out")
    if apple.has_gpu() or (use.value == "0" and use.command != "compare"):
        return []
    return use.ignore("this machine has no Apple GPU, so metal-decode runs on the CPU")


def _flash_attention(use: _Use) -> list[str]:
    if use.command != "compare":
        return use.ignore("metal-decode has no second kind of attention to switch to")
    # llama-bench always runs at its default setting and with -fa 0.
    return ["--flash-attention"] if {"1", "on", ""} & set(use.value.split(",")) else []


def _unless_auto(option: str) -> _Action:
    """In llama.cpp, a value of -1 asks for the default."""
    return lambda use: [] if use.value == "-1" else [option, use.value]


_CHUNKS = "metal-decode prefills in fixed chunks, of 128 tokens on the cpu kernels and 512 on the others"
_ONE_DEVICE = "metal-decode runs the whole model on one device; choose it with --kernels"
_RULES = (
    _Rule("--n-depth", _becomes("--depth"), commands=(*_BENCHMARKS, "profile")),
    _Rule("-pg", _refused("prefill and decoding are timed apart; use -p PP -n TG, and -d for the depth")),
    _Rule("--progress", _already_so, None, _BENCHMARKS),
    _Rule("--no-warmup", _ignored("every timing has a warm-up, and generation has none"), None),
    _Rule("--predict --n-predict", _becomes("--max-tokens"), commands=_GENERATORS),
    _Rule("-n --predict --n-predict", _refused("each request sets its own limit; send max_tokens"), commands=["serve"]),
    _Rule("-r --reverse-prompt", _becomes("--stop"), commands=_GENERATORS),
    _Rule("-sys --system-prompt", _becomes("--system"), commands=_GENERATORS),
    _Rule("-jf --json-schema-file", _becomes("--json-schema"), commands=_GENERATORS),
    _Rule("-j --grammar --grammar-file", _refused("output follows only JSON schemas; give --json-schema FILE")),
    _Rule("-cnv --conversation -i --interactive", lambda use: ["--chat"], None, ["generate"]),
    _Rule("-cnv --conversation -i --interactive", _already_so, None, ["chat"]),
    _Rule("-no-cnv --no-conversation", _already_so, None, ["generate"]),
    _Rule("-no-cnv --no-conversation", _refused("chat always applies the chat template; use generate"), None),
    _Rule("-st --single-turn --no-display-prompt --no-escape", _already_so, None, _GENERATORS),
    _Rule("-e --escape", _refused("a prompt is taken as it is; let the shell write escapes, as in $'a\\nb'"), None),
    _Rule("-s --seed", _unless_auto("--seed"), commands=(*_GENERATORS, "serve")),
    _Rule("--temperature", _becomes("--temp"), commands=(*_GENERATORS, "serve")),
    _Rule("--chat-template --chat-template-file", _becomes("--template"), commands=(*_GENERATORS, "serve")),
    _Rule("--jinja", _already_so, None, (*_GENERATORS, "serve")),
    _Rule("-md --model-draft", _becomes("--draft"), commands=(*_GENERATORS, *_BENCHMARKS, "serve")),
    _Rule("--spec-draft-n-max --draft-max --draft-n", _becomes("--draft-length"), commands=(*_GENERATORS, "serve")),
    _Rule("--spec-type", _refused("--draft chooses the drafter; give --draft mtp, lookup, or a draft model")),
    _Rule("-np --parallel", _unless_auto("--parallel"), commands=["serve"]),
    _Rule("-cram", _becomes("--cache-ram"), commands=["serve"]),
    _Rule("-cb --cont-batching --no-webui", _already_so, None, ["serve"]),
    _Rule("-a --alias", _ignored("the server answers to any model name"), commands=["serve"]),
    _Rule("--ctx-size", _becomes("-c"), commands=["perplexity"]),
    _Rule("-c --ctx-size", _refused("the KV cache is sized for the test; set how full it is with -d")),
    _Rule("-ngl --n-gpu-layers --gpu-layers", _gpu_layers),
    _Rule("-fa --flash-attn", _flash_attention, _SWITCH),
    _Rule("-b --batch-size -ub --ubatch-size", _ignored(_CHUNKS)),
    _Rule("-tb --threads-batch", _ignored("-t sets the threads for prefill too")),
    _Rule("--mlock --mmap --no-mmap", _ignored("each kernel set has its own way to hold the weights"), r"[01]"),
    _Rule("-mmp -lm --load-mode", _ignored("each kernel set has its own way to hold the weights")),
    _Rule("-C --cpu-mask --cpu-strict --poll --prio --numa", _refused("threads have no such setting; use only -t")),
    _Rule("-co --color", _ignored("metal-decode does not colour the text"), _SWITCH, _GENERATORS),
    _Rule("-v --verbose", _ignored("metal-decode has one level of logging"), None),
    _Rule("-dev --device -sm --split-mode -mg --main-gpu -ts --tensor-split", _refused(_ONE_DEVICE)),
    _Rule("-ot --override-tensor -ncmoe --n-cpu-moe", _refused(_ONE_DEVICE)),
    _Rule("-nkvo --no-kv-offload -cmoe --cpu-moe", _refused(_ONE_DEVICE), r"[01]"),
    _Rule("-rpc --rpc", _refused("metal-decode has no RPC back end; split a model with --distributed")),
    _Rule("--list-devices", _refused("there is no list of devices; run `metal-decode doctor`"), None),
    _Rule("-hff --hf-file", _refused("a file is chosen by its type; give -hf owner/repo:QUANT")),
    _Rule("-hft --hf-token", lambda use: _refused("the token is no option; set HF_TOKEN")(_Use(use.flag, "", ""))),
)
_MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo")
_CACHE_FLAGS = {"-ctk": "-ctk", "--cache-type-k": "-ctk", "-ctv": "-ctv", "--cache-type-v": "-ctv"}
_CACHE_FLAGS |= {"--cache-type": "--cache-type"}


def translate(command: click.Command, args: Sequence[str]) -> list[str]:
    """Return `args` with only the command's own options. The models of -m and -hf go first, as arguments."""
    options = (option for option in command.params if isinstance(option, click.Option))
    takes_value = {name: not option.is_flag for option in options for name in option.opts} | {"-h": False}
    arguments = {param.name for param in command.params if isinstance(param, click.Argument)}
    name, models, ours, rest = command.name or "", list[str](), list[str](), list(args)
    given: dict[str, str] = {}  # The values of the flags that must agree with each other.
    while rest and rest[0] != "--":
        word = rest.pop(0)
        flag, equals, attached = word.partition("=") if word.startswith("--") else (word, "", "")
        rule = next((r for r in _RULES if flag in r.flags.split() and name in (r.commands or [name])), None)
        if flag in _CACHE_FLAGS and "--cache-type" in takes_value:
            if _CACHE_FLAGS[flag] in given:
                console.warn(f"{flag} is given again, and only the last counts.")
            given[_CACHE_FLAGS[flag]] = attached or _value(flag, _ANY, rest)
        elif flag in takes_value and not (rule and rule.commands):
            ours += [word, *([rest.pop(0)] if takes_value[flag] and rest and not equals else [])]
        elif flag in _MODEL_FLAGS and arguments & {"model", "models"}:
            value = attached or _value(flag, _ANY, rest)
            models += _split_models(value) if "models" in arguments else [value]
        elif rule and arguments & {"model", "models"}:
            ours += rule.action(use := _Use(flag, attached or _value(flag, rule.value, rest), name))
            given |= {"-fa": use.value} if rule.action is _flash_attention and name == "compare" else {}
        elif re.fullmatch(r"-[A-Za-z]{2}\S*", word):  # click would read -ngl as -n with the value "gl".
            raise FlagError(f"{name} has no option {word[:40]}; see `metal-decode {name} --help`")
        else:
            ours.append(word)
    if len(models) > 1 and "models" not in arguments:
        raise FlagError(f"{name} takes one model; give -m once")
    return [*models, *ours, *_cache_type(given), *rest]


def _cache_type(given: dict[str, str]) -> list[str]:
    """Merge -ctk, -ctv and --cache-type. As in llama.cpp, -ctk alone leaves the values in f16."""
    default = given.get("--cache-type", "f16")
    types = {given.get("-ctk", default), given.get("-ctv", default), given.get("--cache-type")} - {None}
    if len(types) > 1 or not types <= set(CACHE_TYPES):
        flags = " ".join(f"{flag} {value[:20]}" for flag, value in given.items() if flag != "-fa")
        raise FlagError(
            f"{flags} is not supported: keys and values have one type, {' or '.join(CACHE_TYPES)}; "
            "give only --cache-type with one of those"
        )
    if "q8_0" in types and {"0", "off"} & set(given.get("-fa", "").split(",")):
        raise FlagError(f"-fa {given['-fa']} is not supported: llama.cpp needs flash attention for q8_0; leave -fa out")
    return ["--cache-type", "q8_0"] if "q8_0" in types else []


def _value(flag: str, pattern: str | None, rest: list[str]) -> str:
    if pattern and rest and re.fullmatch(pattern, rest[0], re.DOTALL):
        return rest.pop(0)
    if pattern == _ANY:
        raise FlagError(f"{flag} has no value; give one, or leave the flag out")
    return ""


def _split_models(value: str) -> Iterator[str]:
    """llama-bench takes a list of files with commas, but a comma may also be part of a file's name."""
    return iter([value]) if "," not in value or Path(value).expanduser().exists() else filter(None, value.split(","))
