"""Output files that the user names. Without --force, writing one never destroys other work."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from metal_decode.errors import InputError
from metal_decode.utils import files


class OutputFile:
    """An output path, checked before the work starts and again at each write, since another run may have taken it.

    `is_ours(text)` returns whether an existing file is one that the command can regenerate, and so may replace.
    `force` is None if the command has no --force option to suggest.
    """

    def __init__(
        self, path: Path, force: bool | None, is_ours: Callable[[str], bool] | None = None, is_folder: bool = False
    ) -> None:
        self.path = self._requested = path
        self._force, self._is_ours = force, is_ours
        try:
            status = path.stat()
        except FileNotFoundError:
            status = None
        except OSError as error:
            raise InputError(f"cannot write {str(path)[:300]}: {error.strerror}; choose another place") from None
        if str(path) == "-" or (status and stat.S_ISDIR(status.st_mode) and not is_folder):
            raise InputError(f"{path} is not a file name; give one")
        self.is_stream = bool(status and not (stat.S_ISREG(status.st_mode) or is_folder))  # A pipe or a device.
        self._replaceable_stamp = None if status and status.st_size else files.stamp(path)
        if self.is_stream:
            return
        if not self._may_replace():
            remedy = "" if force is None else ", or add --force to replace it"
            raise InputError(f"{path} exists; choose another name{remedy}")
        folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
        if not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(f"cannot write in {folder}; choose another place")

    def _may_replace(self) -> bool:
        if self._force or files.stamp(self.path) in (None, self._replaceable_stamp):
            return True
        with suppress(InputError):
            return bool(self._is_ours and self._is_ours(files.read_text(self.path)))
        return False

    def claim(self) -> Path:
        """Return a path that the result may replace: the requested one, or NAME-2 if that has been taken."""
        for number in count(2):
            with suppress(FileExistsError):
                Path(os.path.realpath(self.path)).touch(exist_ok=False)  # Of two runs, only one can create it.
                break
            if self._may_replace():
                break
            self.path = self._requested.with_stem(f"{self._requested.stem}-{number}")
        return Path(os.path.realpath(self.path))  # Write through a symlink, not over it.

    def update(self, content: str | bytes) -> None:
        """Save the result so far, atomically. Call `require_requested_name` after the last update."""
        data = content.encode(errors="replace") if isinstance(content, str) else content
        if self.is_stream:
            with files.writing(self.path):
                self.path.write_bytes(data)
            return
        with files.scratch_beside(Path(os.path.realpath(self.path))) as scratch:
            scratch.write_bytes(data)
            files.flush(scratch)
            written_stamp = files.stamp(scratch)
            scratch.replace(self.claim())
            self._replaceable_stamp = written_stamp

    def require_requested_name(self) -> None:
        """Fail if the result went to another name, so that a script does not go on to read the wrong file."""
        if self.path != self._requested:
            raise InputError(f"another program wrote {self._requested} meanwhile; find this result in {self.path}")

    def write(self, content: str | bytes) -> None:
        self.update(content)
        self.require_requested_name()
