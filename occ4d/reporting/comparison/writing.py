"""Write a comparison from result files."""

from collections.abc import Sequence
from pathlib import Path

from occ4d.errors import Occ4dError
from occ4d.fileio.files import atomic_path
from occ4d.fileio.outputs import SIGNATURE, OutputType, check_output_file
from occ4d.reporting.comparison import text
from occ4d.reporting.comparison.pairing import build_entries
from occ4d.reporting.comparison.report import build_comparisons
from occ4d.reporting.markup import format_csv_rows
from occ4d.reporting.reading import read_result

# By suffix: the formatter, and the start and end by which an earlier output is recognised.
_FORMATS = {
    ".md": (text.format_markdown, text.MARKDOWN_HEADING, f"\n<!-- {SIGNATURE} -->\n"),
    ".tex": (text.format_latex, text.LATEX_HEADING, f"\n% {SIGNATURE}\n"),
    ".csv": (text.format_csv, format_csv_rows([text.CSV_COLUMNS]), ""),
}


def write_comparison(
    paths: Sequence[Path],
    out: Path | None = None,
    protocol: str | None = None,
    max_scene_count: int = 3,
    mixed_inputs: bool = False,
) -> str:
    """Write `out` in the format of its suffix and return a summary, or return text if it is None.

    Args:
        paths: result files. Each is compared with the first.
        protocol: by default, the first one that all results have.
        max_scene_count: of the scenes with the largest losses.
        mixed_inputs: accept methods that received different inputs.
    """
    if out is not None:
        if out.suffix.lower() not in _FORMATS or out.is_dir():
            raise Occ4dError(f"{out} can't contain a comparison. Name a .md, .csv or .tex file.")
        check_output_file(out, OutputType("comparison", _is_comparison))
    entries = build_entries([read_result(path) for path in paths], protocol)
    comparisons = build_comparisons(entries, max_scene_count, mixed_inputs)
    if out is None:
        return text.format_plain_text(comparisons)
    format_comparisons, _, footer = _FORMATS[out.suffix.lower()]
    content = format_comparisons(comparisons) + footer
    with atomic_path(out) as temporary_path:
        temporary_path.write_text(content, "utf-8", "replace", newline="")
    return f"Wrote {out}."


def _is_comparison(path: Path) -> bool:
    _, heading, footer = _FORMATS[path.suffix.lower()]
    content = path.read_bytes()
    return content.startswith(heading.encode()) and content.endswith(footer.encode())
