"""Links for the sources of published rows."""

import re

_ARXIV_CITATION = re.compile(r"\barXiv (\d{4}\.\d{5}(?:v\d+)?)")


def find_source_url(source: str) -> str | None:
    """Return the address of the paper that `source` cites, if it has an arXiv identifier."""
    match = _ARXIV_CITATION.search(source)
    return f"https://arxiv.org/abs/{match[1]}" if match else None
