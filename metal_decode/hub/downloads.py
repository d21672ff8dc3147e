"""Which files of the shared Hugging Face cache we put there, and so may take away again."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from metal_decode.errors import SetupError
from metal_decode.hub import cache
from metal_decode.utils import files


def _note(path: Path) -> Path:
    return cache.directory() / "downloads" / f"{hashlib.sha256(os.fsencode(path.absolute())).hexdigest()[:32]}.json"


def remember(repository: str, path: Path) -> None:
    with suppress(SetupError):  # With no cache to use, the file is only never ours to remove.
        note = {"repository": repository, "path": str(path.absolute()), "stamp": files.stamp(path)}
        files.write_text(_note(path), json.dumps(note))


def ours() -> dict[Path, str]:
    """With each one's repository. A file that has been replaced since is someone else's."""
    notes = map(cache.read_json_entry, sorted((cache.place() / "downloads").glob("*.json")))
    found = ((Path(str(note.get("path"))), note) for note in notes)
    return {path: str(note.get("repository")) for path, note in found if files.stamp(path) == note.get("stamp", ())}


def remove(path: Path) -> None:
    """The entry, and its blob unless another entry of the repository shares that."""
    snapshots = next((parent for parent in reversed(path.parents) if parent.parent.name.startswith("models--")), None)
    blob = Path(os.path.normpath(path.parent / path.readlink())) if path.is_symlink() else None
    path.unlink()
    if blob and snapshots and blob.parent == snapshots.parent / "blobs":
        target = blob.resolve()
        if not any(other.resolve() == target for other in snapshots.rglob("*")):
            blob.unlink(missing_ok=True)
    _note(path).unlink(missing_ok=True)
