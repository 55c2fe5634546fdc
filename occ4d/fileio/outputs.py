"""Overwrite protection: a command replaces only its earlier output, identified by content."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from occ4d.errors import Occ4dError

SIGNATURE = "Written by occ4d"  # in the metadata of formats that have no occ4d-specific keys
_SEARCHED_BYTES = 2**16  # at each end of a file
_MAX_REPORT_BYTES = 2**28
# A file with one of these names changes how its directory is read.
_RESERVED_NAMES = {"annotations.json", "recording.json", "manifest.json", "run.json", "poses.csv"}


class OutputType(NamedTuple):
    name: str
    matches: Callable[[Path], bool]


def _has_keys(*keys: str) -> Callable[[Path], bool]:
    def matches(path: Path) -> bool:
        with suppress(ValueError, RecursionError):
            if path.stat().st_size <= _MAX_REPORT_BYTES and _has_text(f'"{keys[0]}"')(path):
                content = json.loads(path.read_bytes())
                return isinstance(content, dict) and content.keys() >= set(keys)
        return False

    return matches


def _has_text(*texts: str) -> Callable[[Path], bool]:
    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            content = file.read(_SEARCHED_BYTES)
            file.seek(max(0, path.stat().st_size - _SEARCHED_BYTES))
            content += file.read()
        return any(text.encode() in content for text in texts)

    return matches


def _is_leaderboard(path: Path) -> bool:
    """Return whether `path` is a leaderboard. A page that only includes one does not match."""
    content = path.read_bytes().rstrip() if path.stat().st_size <= _MAX_REPORT_BYTES else b""
    if path.suffix.lower() == ".csv":
        return b"table,rank,method,variant,data," in content[:60].replace(b'"', b"")
    has_heading = content.lstrip().startswith((b"# Leaderboard", b"<!doctype html>"))
    return has_heading and content.endswith(f"<!-- {SIGNATURE} -->".encode())


def _is_prediction(path: Path) -> bool:
    with suppress(BadZipFile), ZipFile(path) as archive:
        return {"meta.npy", "world_from_present.npy"} <= set(archive.namelist())
    return False


RESULT = OutputType("result", _has_keys("format_version", "method", "data", "scores", "versions"))
BENCHMARK = OutputType("benchmark", _has_keys("method", "ms", "parameters", "versions"))
LABEL_REPORT = OutputType("label report", _has_keys("labels", "data", "density", "ms"))
CHECK_REPORT = OutputType("check report", _has_keys("checked", "files", "errors", "warnings"))
MANIFEST = OutputType("manifest", _has_keys("format_version", "method", "versions", "trajectory"))
RUN_RECORD = OutputType("run record", _has_text('"training":', '"testing":'))
IMAGE = OutputType("visualization", _has_text(SIGNATURE))
LEADERBOARD = OutputType("leaderboard", _is_leaderboard)
ONNX_MODEL = OutputType("ONNX model", _has_text("\n\x05occ4d\x12"))  # its metadata key, in protobuf
CONVERTED_CHECKPOINT = OutputType("converted checkpoint", _has_text("converted_from"))
PREDICTION = OutputType("saved Prediction", _is_prediction)


def check_replaceable(path: Path, output_type: OutputType, argument: str) -> None:
    """Raise unless `path` is absent, an empty file, or an earlier output of `output_type`.

    Args:
        argument: the option or parameter that names the path.
    """
    if path.exists() and not (
        path.is_file() and (path.stat().st_size == 0 or output_type.matches(path))
    ):
        raise Occ4dError(
            f"{path} exists and is not an earlier {output_type.name} of occ4d's, so it is kept. "
            f"Choose another {argument}, or remove it."
        )


def check_output_file(path: Path, output_type: OutputType, argument: str = "--out") -> None:
    """Raise, before any long work, unless a file that the user names can be written safely."""
    check_replaceable(path, output_type, argument)
    if path.name in _RESERVED_NAMES:
        raise Occ4dError(
            f"occ4d reads a file named {path.name} as input. Choose another {argument}."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise Occ4dError(f"{path.parent} is not writable. Choose another {argument}.")
