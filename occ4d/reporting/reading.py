"""Find and read result and benchmark files."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from occ4d.errors import Occ4dError
from occ4d.reporting.schema import Benchmark, Result
from occ4d.reporting.tables import RESULT_FORMAT_VERSION

_DEFAULT_NAME = "result.json"
_HINT = "Correct it, or write it again with `occ4d test`, `score` or `benchmark`."
# Work directories contain other JSON files, including mmengine's logs, which are not valid JSON.
_SIGNATURE = re.compile(rb'"(scores|ms)"\s*:\s*\{')


def read_runs(paths: Sequence[Path]) -> tuple[list[Result], list[Benchmark]]:
    """Read the results and benchmarks in `paths`. A file that is listed twice is read once."""
    runs: dict[Path, Result | Benchmark] = {}
    for path in paths:
        found = (
            list(_search_directory(path))
            if path.is_dir()
            else [_validate_run(path, _parse_json(path))]
        )
        if not found:
            raise Occ4dError(f"{path} contains no result or benchmark. Name another directory.")
        for run in found:
            runs.setdefault(run.path.resolve(), run)
    return (
        [run for run in runs.values() if isinstance(run, Result)],
        [run for run in runs.values() if isinstance(run, Benchmark)],
    )


def read_result(path: Path) -> Result:
    """Read one result file, or the only result in a directory."""
    results, _ = read_runs([path])
    if len(results) != 1:
        raise Occ4dError(
            f"{path} contains {len(results)} results. Name the --out of `occ4d test` or `score`."
        )
    return results[0]


def _search_directory(directory: Path) -> Iterator[Result | Benchmark]:
    for path in sorted(filter(Path.is_file, directory.rglob("[!.]*.json"))):
        if path.name == _DEFAULT_NAME:
            yield _validate_run(path, _parse_json(path))
        elif _SIGNATURE.search(path.read_bytes()) and _detect_schema(content := _parse_json(path)):
            yield _validate_run(path, content)


def _parse_json(path: Path) -> Any:
    def reject_constant(constant: str) -> NoReturn:
        raise ValueError(f"it contains {constant}, where an undefined score is null")

    try:
        return json.loads(path.read_bytes(), parse_constant=reject_constant)
    except FileNotFoundError:
        raise Occ4dError(f"{path} is missing. Name a result, a benchmark or a directory.") from None
    except (ValueError, RecursionError) as error:
        raise Occ4dError(f"{path} is not valid JSON ({error}). {_HINT}") from None


def _detect_schema(content: Any) -> type[Result] | type[Benchmark] | None:
    keys = content if isinstance(content, dict) else ()
    is_benchmark = "ms" in keys and "method" in keys  # a report of `occ4d labels` has `ms` too
    return Result if "scores" in keys else Benchmark if is_benchmark else None


def _validate_run(path: Path, content: Any) -> Result | Benchmark:
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > RESULT_FORMAT_VERSION:
        raise Occ4dError(f"{path} was written by a newer occ4d. Upgrade to read it.")
    if (schema := _detect_schema(content)) is None:
        raise Occ4dError(
            f"{path} is no result or benchmark. Name the --out of `occ4d test`, `score` or "
            "`benchmark`."
        )
    name = path.resolve().parent.name if path.name == _DEFAULT_NAME else path.stem
    try:
        return schema.model_validate(
            content | dict(path=path, method=content.get("method") or name)
        )
    except ValidationError as error:
        raise explain_invalid_file(path, error) from None


def explain_invalid_file(path: Path, error: ValidationError, *parent_keys: str) -> Occ4dError:
    """Return the error for the first invalid value under `parent_keys` in the file `path`."""
    first = error.errors()[0]
    key = ".".join(map(str, [*parent_keys, *first["loc"]]))
    reason = re.sub(r"^(Input|Value error,) | or instance of \w+", "", first["msg"])
    return Occ4dError(f"{path} has a bad {key!r} ({reason}). {_HINT}")
