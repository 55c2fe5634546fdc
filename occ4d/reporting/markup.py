"""Markdown, CSV, LaTeX and shell syntax. Escaping keeps the users' names literal text."""

import csv
import io
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

# An underscore within a word is not markup, and is common in config names.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
# A spreadsheet that assumes another delimiter ignores the quotes, and starts a cell after each one.
_FORMULA_START = re.compile(r'^(?=[ =+\-@])|(?:^|(?<=[;|]))(?=[ "]*[=+\-@])')
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    # After `\\`, a bracket or an asterisk would be read as its argument.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "'": r"\textquotesingle{}",
        "`": r"\textasciigrave{}",
    }
)


def replace_control_characters(text: str) -> str:
    """Replace control characters, which would break a table or send commands to a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", replace_control_characters(text))
    # Escape only what could start an entity or a tag, so that Copy&Paste is legible in a terminal.
    return re.sub(r"&(?=\w+;)", "&amp;", escaped).replace("<", "&lt;")


def escape_formula(value: Any) -> str:
    """Prefix a quote wherever a spreadsheet would otherwise interpret a cell as a formula."""
    text = "" if value is None else replace_control_characters(str(value))
    return _FORMULA_START.sub("'", text)


def escape_latex(text: str) -> str:
    escaped = replace_control_characters(text).translate(_LATEX_ESCAPES)
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def quote_shell_word(word: str) -> str:
    """Quote `word` for a shell. Control characters become escapes, so it stays one line of text."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="replace")) + "'"


def format_csv_rows(rows: Iterable[Sequence[str]]) -> str:
    """Quote every cell. The caller applies `escape_formula` to those that are not numbers."""
    text = io.StringIO()
    text.write("\ufeff")  # without it, Excel doesn't read UTF-8
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue()


def format_markdown_table(lines: Sequence[Sequence[str]], is_numeric: Sequence[bool]) -> str:
    """Format a header and rows of escaped cells. Numeric columns align right."""
    # Padded, because it is also read in a terminal.
    pads = [str.rjust if flag else str.ljust for flag in is_numeric]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    if not is_numeric[-1]:  # trailing spaces would only lengthen the lines
        widths[-1] = max(3, len(lines[0][-1]))
    rule = [
        ":".rjust(width, "-") if pad is str.rjust else "-" * width
        for pad, width in zip(pads, widths, strict=True)
    ]
    padded = (
        [pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True)]
        for line in (lines[0], rule, *lines[1:])
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)
