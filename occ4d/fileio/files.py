"""Read JSON with size limits, and write files atomically."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from occ4d.errors import Occ4dError

MAX_JSON_BYTES = 2**32  # nuScenes' largest table takes 1.3 GB
MAX_NESTING = 64  # of containers, in JSON and in pickles
RESTORE = "Restore it from the download."
_BRACKETS = bytes.maketrans(b"{}", b"[]")
_OTHER_BYTES = bytes(set(range(256)) - set(b'[]{}"'))


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.stem}.{os.getpid()}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: str | Path, content: Any, indent: int | None = 1) -> None:
    with atomic_path(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path, hint: str = RESTORE, **options: Any) -> Any:
    """Parse a JSON file.

    `hint` is appended to any error message, and `options` are passed to `json.loads`.
    """
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise Occ4dError(f"{path} is larger than {MAX_JSON_BYTES >> 30} GiB. {hint}")
        if _is_nested_too_deeply(content := path.read_bytes()):
            raise Occ4dError(f"{path} is nested more than {MAX_NESTING} deep. {hint}")
        return json.loads(content, **options)
    except FileNotFoundError:
        raise Occ4dError(f"{path} is missing. {hint}") from None
    except OSError as error:
        raise Occ4dError(f"Can't read {path} ({error.strerror}). {hint}") from None
    except (ValueError, RecursionError) as error:
        raise Occ4dError(f"{path} is not valid JSON ({error}). {hint}") from None


def _is_nested_too_deeply(content: bytes) -> bool:
    """Return whether the JSON `content` exceeds `MAX_NESTING`.

    The parser recurses in C up to the recursion limit, which other libraries increase.
    """
    marks = content.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_BRACKETS, _OTHER_BYTES)
    brackets = re.sub(rb'"[^"]*"', b"", marks.replace(b'""', b""))
    for _ in range(MAX_NESTING):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
    return b"[]" in brackets or brackets.count(b"[") > MAX_NESTING
