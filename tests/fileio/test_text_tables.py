from occ4d.fileio.text_tables import format_table


def test_labels_align_left_and_numbers_right_without_empty_columns():
    rows = [["", "", "IoU"], ["strict", "", "12.50"], ["a", "", "-"]]
    assert format_table(rows, 2) == "          IoU\nstrict  12.50\na           -"


def test_cells_are_literal_and_never_wrapped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    name = "[bold]name[/bold] :smile: " * 20 + "[/]"
    assert format_table([[name, "1"]]) == f"{name}  1"


def test_columns_have_their_minimum_width():
    assert format_table([["a", "1"]], min_widths=[4, 3]) == "a       1"
