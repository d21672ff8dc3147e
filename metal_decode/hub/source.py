"""A model as its publisher keeps it: config.json and safetensors, in a folder or on Hugging Face."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from metal_decode.errors import ModelError, SetupError

TEMPLATE_FOLDER = "additional_chat_templates"
# By transformers' name for each template.
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": f"{TEMPLATE_FOLDER}/tool_use.jinja"}
_OPTIONAL = "generation_config.json", *TEMPLATE_FILES.values()


def is_source(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))


@dataclass(frozen=True)
class SafetensorsModel:
    place: Path | str  # A folder, or owner/repo.
    _unreachable: set[str] = field(default_factory=set, compare=False)

    @property
    def title(self) -> str:
        return self.place.resolve().name if isinstance(self.place, Path) else self.place.partition("/")[2]

    @cached_property
    def _commit(self) -> str | None:
        from metal_decode.hub import huggingface

        return huggingface.source_commit(str(self.place))

    def find(self, name: str) -> Path | None:
        """All files of a repository come from one commit."""
        if isinstance(self.place, Path):
            return self.place / name if (self.place / name).is_file() else None
        from metal_decode.hub import huggingface

        if name in self._unreachable or not (commit := self._commit):
            return None
        try:
            return huggingface.download_if_there(self.place, name, commit)
        except SetupError:
            if name not in _OPTIONAL:
                raise
            self._unreachable.add(name)
            return None

    def has_weights(self) -> bool:
        """Whether the weights are on disk."""
        from metal_decode.hub import huggingface

        return isinstance(self.place, Path) or huggingface.has_safetensors(self.place)

    def is_complete(self) -> bool:
        """Whether each optional file is on disk or known not to exist. Without the network, that may be unknown."""
        for name in _OPTIONAL:
            self.find(name)
        return not self._unreachable

    def file(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise ModelError(
            f"{self.place} has no {name}; give a whole safetensors model, or for GGUF files owner/repo:QUANT"
        )

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        if not (path := self.file(name) if required else self.find(name)):
            return {}
        try:
            value = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise ModelError(f"{path} is damaged (it is not a JSON object); delete it, and download it again")
        return value

    def weight_files(self) -> list[Path]:
        if whole := self.find("model.safetensors"):
            return [whole]
        names = self.json("model.safetensors.index.json", required=False).get("weight_map", {}).values()
        return [self.file(Path(name).name) for name in sorted(set(names)) or ["model.safetensors"]]
