"""Validation issues in a data root. A run stops at the first, and `occ4d check` collects all."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

from occ4d.errors import Occ4dError


@dataclass(frozen=True)
class ValidationIssue:
    """A `message` that ends with a hint, and its `subject`: a file, a frame or a row."""

    subject: str
    message: str


_collected_issues: ContextVar[list[ValidationIssue] | None] = ContextVar("issues", default=None)


@contextmanager
def collect_issues() -> Iterator[list[ValidationIssue]]:
    """Make `report_issue` append to the yielded list instead of raising."""
    issues: list[ValidationIssue] = []
    token = _collected_issues.set(issues)
    try:
        yield issues
    finally:
        _collected_issues.reset(token)


def report_issue(subject: object, message: str) -> None:
    """Raise Occ4dError, or record the issue inside `collect_issues`, where the caller continues."""
    if (issues := _collected_issues.get()) is None:
        raise Occ4dError(message) from None
    issues.append(ValidationIssue(str(subject), message))


@contextmanager
def report_errors(subject: object) -> Iterator[None]:
    """Pass an Occ4dError from the block to `report_issue`."""
    try:
        yield
    except Occ4dError as error:
        report_issue(subject, str(error))


def is_collecting_issues() -> bool:
    return _collected_issues.get() is not None


def count_collected_issues() -> int:
    return len(_collected_issues.get() or ())


def report_missing_files(paths: Sequence[str], hint: str) -> None:
    is_summarised = len(paths) > 1 and not is_collecting_issues()
    suffix = f", as are {len(paths) - 1} more" if is_summarised else ""
    for path in paths:
        report_issue(path, f"{path} is missing{suffix}. {hint}")


def find_missing_files(paths: Iterable[str]) -> list[str]:
    """Return the `paths` that are not files.

    Each directory is listed once, which on a network drive is far faster than one call per file.
    """

    @cache
    def list_directory(directory: str) -> dict[str, os.DirEntry]:
        try:
            return {entry.name: entry for entry in os.scandir(directory)}
        except OSError:
            return {}

    def is_present(path: str) -> bool:
        directory, _, name = path.rpartition("/")
        return (
            name in list_directory(directory) and list_directory(directory)[name].is_file()
        )  # not a broken link

    return [path for path in paths if not is_present(path)]
