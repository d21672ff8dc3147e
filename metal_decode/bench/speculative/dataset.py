"""The prompts of the speculative decoding benchmark, tokenized once so that every engine gets the same ids."""

import hashlib
import json
import os
import re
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
_FORMAT_HINT = 'write each prompt as a line like {"prompt": "...", "category": "..."}'
_VALUE_START = re.compile(r"[^\s,\ufeff]")


@dataclass(frozen=True)
class BenchPrompt:
    index: int
    category: str
    text: str
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class DrafterSpec:
    name: str  # The value of --draft, without any folder.
    path: bytes | None = None  # The draft model's file, as bytes because a path need not be UTF-8.
    sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class PromptSet:
    title: str
    file_name: str | None  # None for the built-in set.
    prompts: tuple[BenchPrompt, ...]  # In running order, repetitions included.
    drafters: tuple[DrafterSpec, ...]
    max_tokens: int
    repetitions: int

    @property
    def positions(self) -> int:
        return max(len(prompt.tokens) for prompt in self.prompts) + self.max_tokens

    def for_round(self, number: int, rounds: int) -> "PromptSet":
        """Split the prompts among the rounds. With fewer prompts than rounds, repeat them so that no round is empty."""
        prompts = self.prompts * -(-rounds // len(self.prompts))
        return replace(self, prompts=prompts[number::rounds])

    def argv(self) -> list[str]:
        argv = [arg for drafter in self.drafters for arg in ("--draft", drafter.name)]
        return argv + (["--prompts", self.file_name] if self.file_name else [])


def prepare(
    checkpoint: Checkpoint,
    path: Path | None,
    drafts: tuple[str | os.PathLike[str], ...],
    max_tokens: int = ANSWER_TOKENS,
    repetitions: int = ANSWER_REPETITIONS,
) -> PromptSet:
    """Read and tokenize the prompts, and resolve the drafters. Every input error is raised before a model loads."""
    if max_tokens < 2 or repetitions < 1:
        raise InputError("this mode times the tokens after the first; give -n at least 2, and -r at least 1")
    _require_trained(checkpoint)
    drafters = tuple(dict.fromkeys(_drafter(spec, checkpoint) for spec in drafts or ["lookup"]))
    if len({drafter.name for drafter in drafters}) < len(drafters):
        raise InputError("two drafters have the same name, so a record could not tell them apart; rename one file")
    built_in = resources.files(__package__).joinpath("prompts.jsonl")
    source = str(path) if path else "the built-in set"
    entries = list(_entries(files.read_text(path) if path else built_in.read_text(encoding="utf-8"), source))
    if not entries:
        raise InputError(f"{source} has no prompts; {_FORMAT_HINT}")
    # Every engine gets only the GGUF, so ignore an Ollama model's Modelfile.
    vocabulary = checkpoint.vocabulary and replace(checkpoint.vocabulary, modelfile=Modelfile())
    tokenizer, context = Tokenizer(vocabulary), checkpoint.config.context_length
    if tokenizer.vocabulary.chat_template is None:
        raise ModelError(f"{checkpoint.name} has no chat template; use an instruct model, or another --mode")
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
            f"{checkpoint.name} has synthetic weights, so its answers are not real text; "
            "use a trained model, or another mode"
        )


def _drafter(spec: str | os.PathLike[str], target: Checkpoint) -> DrafterSpec:
    draft = draft_setup.resolve(spec, target)
    if isinstance(draft, str):
        return DrafterSpec(draft)
    _require_trained(draft)
    if draft.paths == target.paths and draft.tensor_map.nextn:
        return DrafterSpec("mtp")
    return DrafterSpec(draft.portable_name, bytes(draft.paths[0]), cache.digest(draft))


def _entries(text: str, source: str) -> Iterator[tuple[str, str]]:
    """Yield (category, prompt) from JSON lines. Indented objects, or a list of objects, are accepted too."""
    decoder = json.JSONDecoder(strict=False)
    line, counted_to, offset = 1, 0, 0
    while match := _VALUE_START.search(text, offset):
        line += text.count("\n", counted_to, match.start())
        counted_to = match.start()
        where = f"line {line} of {source}"
        try:
            value, offset = decoder.raw_decode(text, match.start())
        except (ValueError, RecursionError):
            raise InputError(f"{where} is not JSON; {_FORMAT_HINT}") from None
        for entry in value if isinstance(value, list) else [value]:
            prompt, category = (entry.get(key) if isinstance(entry, dict) else None for key in ("prompt", "category"))
            if not (isinstance(prompt, str) and prompt.strip()):
                raise InputError(f"{where} has no prompt; {_FORMAT_HINT}")
            if isinstance(category, list | dict):
                raise InputError(f"the category on {where} is not one name; {_FORMAT_HINT}")
            name = "" if category is None else str(category).strip().encode(errors="replace").decode()
            yield name or "other", prompt
