"""CSV files with a header, as programs and spreadsheets save them."""

import csv
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from occ4d.datasets.checks.issues import report_issue
from occ4d.datasets.checks.limits import MAX_FRAME_DIGITS, MAX_TEXT_BYTES
from occ4d.errors import Occ4dError
from occ4d.fileio.files import atomic_path

Columns = Mapping[str, Callable[[str], Any]]  # column name → cell parser


def parse_number(cell: str) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(cell)):
            return value
    raise ValueError("a finite number, with a decimal point and no unit")


def parse_radians(cell: str) -> float:
    if abs(angle := parse_number(cell)) > 2 * math.pi + 1e-3:
        raise ValueError("radians, from -2π to 2π")
    return angle


def parse_count(cell: str) -> int:
    if not (digits := cell.removesuffix(".0")).isdecimal():
        raise ValueError("an integer from 0")
    if len(digits) > MAX_FRAME_DIGITS:
        raise ValueError(f"an integer of at most {MAX_FRAME_DIGITS} digits")
    return int(digits)


def parse_name(cell: str) -> str:
    if not cell:
        raise ValueError("a name")
    # Normalise whitespace, or a no-break space would start another track.
    return " ".join(cell.split())


def read_text(path: Path) -> str:
    """Return a UTF-8 file's content, after checking its size."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise Occ4dError(f"{path} is larger than {MAX_TEXT_BYTES >> 30} GiB. Split the drive.")
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        raise Occ4dError(
            f"{path} is missing. Write it as docs/reference/recordings.md describes."
        ) from None
    except (OSError, UnicodeError) as error:
        raise Occ4dError(f"Can't read {path} ({error}). Save it as text in UTF-8.") from None


def read_cells(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header's titles, and the line number and cells of each further non-empty row."""
    try:
        lines = read_text(path).splitlines(keepends=True)
        delimiter = max(",;\t", key="".join(lines[:9]).count)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise Occ4dError(f"Can't read {path} ({error}). Save it as CSV in UTF-8.") from None
    (_, header), *rows = rows or [(0, [])]
    return [title.strip() for title in header], rows


def read_csv(
    path: Path, *schemas: Columns, selection: tuple[str, Container[str]] | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's location, for messages, and its values.

    The first of `schemas` whose columns are all in the header is used. `selection` names a
    column and values: rows with another value in it are skipped without being parsed.
    """
    titles, rows = read_cells(path)
    header = [title.lower() for title in titles]
    columns = next(
        (schema for schema in schemas if all(header.count(key) == 1 for key in schema)), None
    )
    if columns is None:
        choices = ", or else ".join(" ".join(schema) for schema in schemas)
        raise Occ4dError(f"The first row of {path} must name each of these once: {choices}.")
    if selection:
        index, selected = header.index(selection[0]), selection[1]
        rows = [(n, row) for n, row in rows if len(row) <= index or row[index].strip() in selected]
    for line, row in rows:
        cells = [cell.strip() for cell in row]
        location = f"line {line} of {path}"
        if len(cells) < len(header) - header.count("") or any(cells[len(header) :]):
            report_issue(
                location, f"{location} has {len(cells)} cells, not {len(header)}. Fix or remove it."
            )
            continue
        values = parse_row(location, dict(zip(header, cells, strict=False)), columns)
        if len(values) == len(columns):
            yield location, values


def parse_row(location: str, row: Mapping[str, str], columns: Columns) -> dict[str, Any]:
    """Return the values of the cells that parse, and report the others."""
    values = {}
    for key, parse in columns.items():
        try:
            values[key] = parse(cell := row.get(key, ""))
        except ValueError as requirement:
            report_issue(location, f"{location} has {key} {cell[:40]!r}. Give {requirement}.")
    return values


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Sequence[Any]]) -> None:
    with (
        atomic_path(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows([list(header), *rows])
