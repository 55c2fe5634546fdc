"""Which files in a checkpoint directory a run may replace or delete."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from occ4d.errors import Occ4dError

INTERRUPTED = "interrupted.pth"


def get_run_id(runtime_info: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the name, with its start time, and the seed. A resume restores both."""
    return runtime_info.get("experiment_name"), runtime_info.get("seed")


class CheckpointDirectory:
    """Replaces and deletes only files that are in `path` and that the run `run_id` wrote.

    Args:
        filename_template: of regular checkpoints, with one field for the step.
        input_path: a checkpoint to leave unchanged, even if this run wrote it.
    """

    def __init__(
        self, path: Path, filename_template: str, run_id: tuple[Any, Any], input_path: str | None
    ) -> None:
        self.path, self.run_id, self.input_path = path, run_id, input_path
        self.written_names: set[str] = set()
        template = Path(filename_template)
        if template.is_absolute() or ".." in template.parts:
            raise Occ4dError(
                f"filename_tmpl {filename_template!r} points outside the checkpoint directory. "
                "Use a file name, and set the hook's out_dir for another directory."
            )
        self.directories = {path, path / template.parent}
        regular_pattern = r"(\d+)".join(map(re.escape, re.split(r"\{.*?\}", template.name)))
        self.name_pattern = re.compile(f"(?:best_.+_)?{regular_pattern}|{re.escape(INTERRUPTED)}")

    def prepare(self, current_step: int) -> None:
        """Delete unfinished saves, and raise now if a later save would collide with a file."""
        for path in [path for directory in self.directories for path in directory.glob("*")]:
            temporary = re.fullmatch(r"\.(.+)\.\d+(\.\w+)", path.name)  # from `atomic_path`
            if temporary and self.name_pattern.fullmatch("".join(temporary.groups())):
                path.unlink()
            elif match := self.name_pattern.fullmatch(path.name):
                step = match[1] if match.lastindex else None
                if step is None or int(step) > current_step:
                    self._check_replaceable(str(path.relative_to(self.path)))

    def is_input(self, name: str) -> bool:
        path = self.path / name
        return self.input_path is not None and path.resolve() == Path(self.input_path).resolve()

    def is_owned(self, name: str) -> bool:
        """Return whether the file exists and is a checkpoint of this run."""
        if name in self.written_names:
            return True
        try:
            checkpoint = torch.load(self.path / name, "cpu", weights_only=True, mmap=True)
            return get_run_id(checkpoint["message_hub"]["runtime_info"]) == self.run_id
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, LookupError, TypeError):
            return False

    def register_write(self, name: str) -> None:
        """Raise unless this run may write the file."""
        self._check_replaceable(name)
        self.written_names.add(name)

    def delete(self, name: str) -> None:
        """Delete the file if this run wrote it. Of a symbolic link, only the link is deleted."""
        if self.is_owned(name) and not self.is_input(name):
            (self.path / name).unlink(missing_ok=True)
            self.written_names.discard(name)

    def _check_replaceable(self, name: str) -> None:
        if (self.path / name).exists() and (self.is_input(name) or not self.is_owned(name)):
            raise Occ4dError(
                f"Training would overwrite {self.path / name}, which is its input or is not a "
                "checkpoint of this run. Move that file, or choose another --work-dir."
            )
