"""A model as its publisher keeps it: config.json and safetensors, in a folder or on Hugging Face."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metal_decode.errors import ModelError


def is_source(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))


@dataclass(frozen=True)
class Source:
    place: Path | str  # A folder, or owner/repo.

    @property
    def title(self) -> str:
        return self.place.resolve().name if isinstance(self.place, Path) else self.place.partition("/")[2]

    def find(self, name: str) -> Path | None:
        if isinstance(self.place, Path):
            return self.place / name if (self.place / name).is_file() else None
        from metal_decode.catalog import hub

        return hub.download_if_there(self.place, name)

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
