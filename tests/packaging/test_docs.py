"""The manual's worked example, and that no block escapes tests/manual/test_blocks.py."""

import re
import sys
from pathlib import Path

import pytest

from occ4d.fileio.files import read_json
from occ4d.registry import MODELS
from tests.manual.pages import CHECKOUT, EXTERNAL_BLOCKS, PAGES, PageRunner, read_blocks


@pytest.mark.parametrize("page", PAGES)
def test_every_block_can_be_run_or_names_what_runs_it(page):
    blocks = read_blocks(page)
    fences = re.findall(r"^[ >]*(?:```|~~~)", (CHECKOUT / page).read_text(), re.MULTILINE)
    assert len(fences) == 2 * len(blocks)
    assert not [f"{page}:{block.line}" for block in blocks if block.kind is None]


def test_external_blocks_and_their_commands_exist():
    entries = [key for page in PAGES for block in read_blocks(page) for key in block.external_keys]
    assert sorted(entries) == sorted(EXTERNAL_BLOCKS)
    targets = re.findall(r"^([\w-]+):", (CHECKOUT / "Makefile").read_text(), re.MULTILINE)
    for program, *expected_targets in map(str.split, EXTERNAL_BLOCKS.values()):
        assert (
            set(expected_targets) <= set(targets)
            if program == "make"
            else (CHECKOUT / program).is_file()
        )


def test_add_a_model_guide_runs_unchanged(quick_runner):
    try:
        PageRunner().run_page("docs/how-to/add-a-model.md")
    finally:
        sys.modules.pop("smoother", None)
        MODELS.module_dict.pop("Smoother", None)
    result = read_json(Path("result.json"))
    assert result["model"]["type"] == "Smoother" and result["checkpoint"]["file"] == "iter_2.pth"
    assert result["scores"]["strict"]["windows"] == 1
