"""A cache in `OCC4D_CACHE` of parsed index files, valid until those files change."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.errors import Occ4dError
from occ4d.fileio.files import atomic_path, read_json, write_json

VERSION = 3  # of every reader's cache format; a change rebuilds every cache
MIN_BYTES = 2**24  # smaller files are parsed as fast as their cache


def get_cache_directory(source: Path) -> Path:
    cache = Path(os.environ.get("OCC4D_CACHE") or "~/.cache/occ4d").expanduser()
    return cache / hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]


def get_file_signature(source: Path) -> dict[str, list[int]]:
    """Return the size and modification time of a file, or of each JSON file in a directory."""
    paths = sorted(source.glob("[!.]*.json")) if source.is_dir() else [source]
    stats = {path.name: path.stat() for path in paths if path.exists()}
    return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}


def parse_with_cache(source: Path, parse: Callable[[Path], Any]) -> Any:
    """Return `parse(source)`, which must be serialisable as JSON. An unusable cache is ignored."""
    signature, path = (
        get_file_signature(source),
        get_cache_directory(source) / f"{parse.__name__}.json",
    )
    if sum(size for size, _ in signature.values()) < MIN_BYTES:
        return parse(source)
    with suppress(Occ4dError, OSError, LookupError, TypeError):
        if (entry := read_json(path))["stamp"] == [VERSION, signature]:
            return entry["content"]
    content = parse(source)
    with suppress(OSError, ValueError):
        write_json(path, dict(stamp=[VERSION, signature], content=content), indent=None)
    return content


def read_array_with_cache(source: Path, key: str, parse: Callable[[], NDArray]) -> NDArray:
    """Return `parse()`, which depends only on `source` and `key`. An unusable cache is ignored."""
    signature = repr([VERSION, get_file_signature(source)])
    path = get_cache_directory(source) / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.npz"
    with suppress(Exception), path.open("rb") as file:  # absent, or damaged in any way
        if (entry := np.load(file))["signature"] == signature:
            return entry["content"]
    content = parse()
    with suppress(OSError), atomic_path(path) as temporary_path:
        np.savez(temporary_path, signature=signature, content=content)
    return content
