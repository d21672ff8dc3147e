"""A model in the transformers format (config.json and safetensors), in a local folder or on Hugging Face."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from metal_decode.errors import ModelError, SetupError

TEMPLATE_FOLDER = "additional_chat_templates"
# The keys are the names that transformers gives the chat templates.
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": f"{TEMPLATE_FOLDER}/tool_use.jinja"}
_OPTIONAL = "generation_config.json", *TEMPLATE_FILES.values()


def is_safetensors_folder(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))


@dataclass(frozen=True)
class SafetensorsModel:
    origin: Path | str  # A folder, or owner/repo.
    _unreachable: set[str] = field(default_factory=set, compare=False)

    @property
    def title(self) -> str:
        return self.origin.resolve().name if isinstance(self.origin, Path) else self.origin.partition("/")[2]

    @cached_property
    def _commit(self) -> str | None:
        from metal_decode.hub import huggingface

        return huggingface.source_commit(str(self.origin))

    def find(self, name: str) -> Path | None:
        """Return one of the model's files, downloading it if needed. All downloads come from one commit."""
        if isinstance(self.origin, Path):
            return self.origin / name if (self.origin / name).is_file() else None
        from metal_decode.hub import huggingface

        if name in self._unreachable or not (commit := self._commit):
            return None
        try:
            return huggingface.download_if_exists(self.origin, name, commit)
        except SetupError:
            if name not in _OPTIONAL:
                raise
            self._unreachable.add(name)
            return None

    def has_local_weights(self) -> bool:
        from metal_decode.hub import huggingface

        return isinstance(self.origin, Path) or huggingface.has_safetensors(self.origin)

    def is_complete(self) -> bool:
        """Whether each optional file is on disk or known not to exist. Without the network, that may be unknown."""
        for name in _OPTIONAL:
            self.find(name)
        return not self._unreachable

    def file(self, name: str) -> Path:
        if path := self.find(name):
            return path
        remedy = "give a complete safetensors model, or owner/repo:QUANT for GGUF files"
        raise ModelError(f"{self.origin} has no {name}; {remedy}")

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        if not (path := self.file(name) if required else self.find(name)):
            return {}
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(path.read_bytes()), dict):
                return value
        raise ModelError(f"{path} is damaged (it is not a JSON object); delete it, and download it again")

    def weight_files(self) -> list[Path]:
        if single := self.find("model.safetensors"):
            return [single]
        names = self.json("model.safetensors.index.json", required=False).get("weight_map", {}).values()
        return [self.file(Path(name).name) for name in sorted(set(names)) or ["model.safetensors"]]
