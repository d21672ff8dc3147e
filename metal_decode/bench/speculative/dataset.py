"""The work of the speculative mode: real prompts, as the same ids for every engine."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

from metal_decode.chat.template import ChatTemplate
from metal_decode.engine import draft_setup
from metal_decode.errors import InputError, ModelError
from metal_decode.formats.checkpoint import Checkpoint, Modelfile
from metal_decode.hub import cache
from metal_decode.tokenizer import Tokenizer
from metal_decode.utils import files

ANSWER_TOKENS, ANSWER_REPETITIONS = 128, 1
_FORM = 'give a line like {"prompt": "...", "category": "..."} for each'


@dataclass(frozen=True)
class BenchPrompt:
    index: int
    category: str
    text: str
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class DrafterSpec:
    name: str  # As the command line spells it, less any folder.
    path: bytes | None = None  # Of a model. A path need not be UTF-8.
    sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class PromptSet:
    title: str
    file_name: str | None  # None for the built-in set.
    prompts: tuple[BenchPrompt, ...]  # In the order of the run, with their repetitions.
    drafters: tuple[DrafterSpec, ...]
    max_tokens: int
    repetitions: int

    @property
    def positions(self) -> int:
        return max(len(prompt.tokens) for prompt in self.prompts) + self.max_tokens

    def for_round(self, number: int, rounds: int) -> "PromptSet":
        """One round's. The prompts are dealt out, and go round again until every round has one."""
        prompts = self.prompts * -(-rounds // len(self.prompts))
        return replace(self, prompts=prompts[number::rounds])

    def options(self) -> list[str]:
        words = [word for drafter in self.drafters for word in ("--draft", drafter.name)]
        return words + (["--prompts", self.file_name] if self.file_name else [])


def prepare(
    checkpoint: Checkpoint,
    path: Path | None,
    drafts: tuple[str | os.PathLike[str], ...],
    max_tokens: int = ANSWER_TOKENS,
    repetitions: int = ANSWER_REPETITIONS,
) -> PromptSet:
    """Everything that can refuse the mode, before anything is loaded."""
    if max_tokens < 2 or repetitions < 1:
        raise InputError("the speculative mode times the tokens after the first; give -n at least 2, and -r at least 1")
    _require_trained(checkpoint)
    drafters = tuple(dict.fromkeys(_drafter(spec, checkpoint) for spec in drafts or ["lookup"]))
    if len({drafter.name for drafter in drafters}) < len(drafters):
        raise InputError("two drafters have the same name, so a record could not tell them apart; rename one file")
    built_in = resources.files(__package__).joinpath("prompts.jsonl")
    source = str(path) if path else "the built-in set"
    entries = list(_entries(files.read_text(path) if path else built_in.read_text(encoding="utf-8"), source))
    if not entries:
        raise InputError(f"{source} has no prompts; {_FORM}")
    # Every engine is given the GGUF alone, so an Ollama model's Modelfile is no part of a benchmark.
    vocabulary = checkpoint.vocabulary and replace(checkpoint.vocabulary, modelfile=Modelfile())
    tokenizer, context = Tokenizer(vocabulary), checkpoint.config.context_length
    if tokenizer.vocabulary.chat_template is None:
        raise ModelError(
            f"{checkpoint.name} has no chat template for the prompts; use an instruct model, or another mode"
        )
    prompts, template = [], ChatTemplate(tokenizer, context)
    for index, (category, text) in enumerate(entries):
        try:
            tokens = template.render([{"role": "user", "content": text}]).tokens
        except InputError as error:
            raise InputError(f"prompt {index + 1} of {source}: {error}") from None
        if not 0 < len(tokens) <= context - max_tokens:
            raise InputError(
                f"prompt {index + 1} of {source} has {len(tokens)} tokens, its answer may have {max_tokens}, and the "
                f"model's context holds {context}; lower -n, or give shorter --prompts"
            )
        prompts.append(BenchPrompt(index, category, text, tuple(tokens)))
    digest = hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:12]
    return PromptSet(
        title=f"{path.name if path else 'built-in, model-written'} ({len(prompts)} prompts, digest {digest})",
        file_name=path.name if path else None,
        prompts=tuple(prompts) * repetitions,
        drafters=drafters,
        max_tokens=max_tokens,
        repetitions=repetitions,
    )


def _require_trained(checkpoint: Checkpoint) -> None:
    if checkpoint.synthetic:
        raise InputError(
            f"{checkpoint.name} has synthetic weights, whose text says nothing about speculation; "
            "use a trained model, or another mode"
        )


def _drafter(spec: str | os.PathLike[str], target: Checkpoint) -> DrafterSpec:
    draft = draft_setup.resolve(spec, target)
    if isinstance(draft, str):
        return DrafterSpec(draft)
    _require_trained(draft)
    return DrafterSpec(draft.spelling, bytes(draft.paths[0]), cache.digest(draft))


def _entries(text: str, source: str) -> Iterator[tuple[str, str]]:
    """Each category and prompt, from JSON lines. Indented objects, or a list of them, will do too."""
    decoder, at, line, counted = json.JSONDecoder(strict=False), 0, 1, 0
    while (at := _skip(text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        where = f"line {line} of {source}"
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError):
            raise InputError(f"{where} is not JSON; {_FORM}") from None
        for entry in value if isinstance(value, list) else [value]:
            prompt, category = (entry.get(key) if isinstance(entry, dict) else None for key in ("prompt", "category"))
            if not (isinstance(prompt, str) and prompt.strip()):
                raise InputError(f"{where} has no prompt; {_FORM}")
            if isinstance(category, list | dict):
                raise InputError(f"the category on {where} is not one name; {_FORM}")
            name = "" if category is None else str(category).strip().encode(errors="replace").decode()
            yield name or "other", prompt


def _skip(text: str, at: int) -> int:
    while at < len(text) and (text[at].isspace() or text[at] in ",\ufeff"):
        at += 1
    return at
