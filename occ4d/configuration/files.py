"""Reading a config file, with one line that gives the cause if that fails."""

import io
import traceback
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

from mmengine.config import Config

from occ4d.errors import Occ4dError

_MAX_REASON_LENGTH = 200


def read_config_file(path: Path) -> Config:
    """Read a config and its bases, which are UTF-8 with or without a byte order mark."""
    opened_paths: list[str] = []

    def open_text(file: str, mode: str = "r", **options: Any) -> IO[Any]:
        if mode != "r":
            return Path(file).open(mode, **options)
        opened_paths.append(file)
        return io.StringIO(_read_text(file))

    try:
        # mmengine has no option for the encoding, and its errors do not name the base that failed.
        with patch("mmengine.config.config.open", open_text, create=True):
            return Config.fromfile(path)
    except Occ4dError:
        raise
    except Exception as error:  # a config is a program, so it can raise anything
        reason = _describe_error(error, opened_paths)
        raise Occ4dError(f"Can't load the config {path}: {reason}") from None


def _read_text(path: str) -> str:
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 without a byte order mark is also valid UTF-8
        raise Occ4dError(f"The config {path} is not UTF-8 text. Save it as UTF-8.")
    return text


def _describe_error(error: Exception, opened_paths: list[str]) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    is_lazy = "lazy_import" in str(error) or any(f.name == "_parse_lazy_import" for f in frames)
    if is_lazy and not isinstance(error, SyntaxError):
        return (
            f"{Path(opened_paths[-1]).name} starts with an import statement, so mmengine reads it "
            "in its lazy-import format. Remove the import statement, or move it below `_base_`."
        )
    if isinstance(error, RecursionError):
        return "its `_base_` files inherit from each other. Remove one from `_base_`."
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{error.msg} in line {error.lineno} of {Path(opened_paths[-1]).name}."
    if isinstance(error, ImportError) and error.__cause__:  # the message lists all of sys.path
        return f"custom_imports failed ({error.__cause__}). Install it, or set PYTHONPATH."
    reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH] or type(error).__name__
    locations = [
        f" (line {f.lineno} of {f.filename})" for f in frames if f.filename in opened_paths
    ]
    return reason + "".join(locations[-1:])
