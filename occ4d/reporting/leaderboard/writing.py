"""Write a leaderboard file from result files."""

from collections.abc import Sequence
from pathlib import Path

from occ4d.errors import Occ4dError
from occ4d.fileio.files import atomic_path
from occ4d.fileio.outputs import LEADERBOARD, SIGNATURE, check_output_file
from occ4d.reporting.leaderboard.measured import describe_unmatched_benchmarks, iter_measured_rows
from occ4d.reporting.leaderboard.page import format_html
from occ4d.reporting.leaderboard.published import iter_published_rows
from occ4d.reporting.leaderboard.tables import Board, build_tables
from occ4d.reporting.leaderboard.text import format_csv, format_markdown
from occ4d.reporting.reading import read_runs

_FORMATS = {".md": format_markdown, ".csv": format_csv, ".html": format_html}


def write_leaderboard(paths: Sequence[Path], out: Path | None, published: bool = True) -> str:
    """Write `out` in the format of its suffix and return a summary, or return Markdown if None.

    Args:
        paths: result files, benchmark files, and directories to search for both.
        published: add the papers' rows.
    """
    if out is not None and (out.suffix.lower() not in _FORMATS or out.is_dir()):
        raise Occ4dError(f"{out} can't contain a leaderboard. Name a .md, .csv or .html file.")
    if out is not None:
        check_output_file(out, LEADERBOARD)
    results, benchmarks = read_runs(paths)
    rows = [*iter_measured_rows(results, benchmarks), *(iter_published_rows() if published else ())]
    if not rows:
        raise Occ4dError(
            "There is nothing to rank. Name a result file, or keep the published rows."
        )
    board = Board(build_tables(rows), describe_unmatched_benchmarks(results, benchmarks))
    if out is None:
        return format_markdown(board)
    text = _FORMATS[out.suffix.lower()](board)
    if out.suffix.lower() != ".csv":  # which its header identifies
        text += f"\n<!-- {SIGNATURE} -->\n"
    with atomic_path(out) as temporary_path:
        temporary_path.write_text(text, "utf-8", "replace", newline="")
    quoted_count = sum(row.quoted for row in rows)
    return (
        f"Wrote {out}. Tables: {len(board.tables)}, your rows: {len(rows) - quoted_count}, "
        f"quoted: {quoted_count}."
    )
