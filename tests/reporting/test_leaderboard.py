"""The leaderboard, on hand-written result files."""

import codecs
import cProfile
import csv
import json
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from occ4d.errors import Occ4dError
from occ4d.reporting.leaderboard import write_leaderboard
from occ4d.reporting.leaderboard.charts import BOTTOM, TOP, iter_charts
from occ4d.reporting.leaderboard.measured import iter_measured_rows
from occ4d.reporting.leaderboard.page import format_html
from occ4d.reporting.leaderboard.published import iter_published_rows
from occ4d.reporting.leaderboard.tables import Board, build_tables
from occ4d.reporting.leaderboard.text import format_csv, format_markdown
from occ4d.reporting.reading import read_runs

OLDER = dict(dataset="occ3d-nuscenes", synthetic=False, split="val", scenes=150, every_window=True)
COMPLETE = OLDER | dict(format="occ3d-nuscenes", scenes_official=150, whole=True, fingerprint="all")
PARTIAL = COMPLETE | dict(scenes=1, whole=False, fingerprint="one")
CAMERAS = COMPLETE | dict(dataset="nuscenes", format="nuscenes")
VEHICLES = ["bicycle", "bus", "car", "construction_vehicle", "motorcycle", "trailer", "truck"]
LABELS = dict(source="occupancy", classes=VEHICLES, filter="observed", bbox_aware=False)


def build_result(
    method="mine", score=50.0, protocol="gast", windows=4669, interval=None, **changes
):
    spans = {"1s": score + 5, "2s": score, "3s": score - 5, "avg": score}
    scores = dict(windows=windows, mIoU=spans, IoU=spans, interval=dict(mIoU=interval))
    defaults = dict(method=method, input="occupancy", trajectory="true", data=COMPLETE)
    return defaults | dict(scores={protocol: scores}) | changes


def build_seed_result(number, score, **changes):
    trained = dict(model=dict(channels=32), checkpoint=dict(sha256=str(number)))
    return build_result(score=score, **trained | changes)


def build_instance_result(protocol, labels, **data):
    scores = {protocol: dict(windows=5119, IoU=dict(cur=30, fut=27, avg=28))}
    data = CAMERAS | dict(labels=labels) | data
    return build_result(input="cameras", trajectory="predicted", data=data, scores=scores)


def build_benchmark(method, ms, hardware="RTX 3090", precision="fp32", **changes):
    defaults = dict(method=method, hardware=hardware, device="cuda", precision=precision)
    return defaults | dict(ms=dict(tuned=ms)) | changes


@pytest.fixture
def save(tmp_path):
    def save_files(*contents):
        paths = [tmp_path / f"{number}.json" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(json.dumps(content))
        return paths

    return save_files


@pytest.fixture(scope="module")
def published():
    return list(iter_published_rows())


@pytest.fixture
def tables(save, published):
    """A function that returns the tables that contain its arguments."""

    def build_measured_tables(*contents):
        rows = [*iter_measured_rows(*read_runs(save(*contents))), *published]
        return [table for table in build_tables(rows) if table.has_measured_rows]

    return build_measured_tables


def get_ranks(table):
    return [(rank, row.name) for row, rank in table.ranks.items()]


def read_csv(paths, out, **options):
    write_leaderboard(paths, out, **options)
    with out.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("data", [COMPLETE, OLDER])
def test_a_complete_split_ranks_with_the_papers_and_ties_have_one_rank(tables, data):
    (table,) = tables(
        build_result("tied", 34.234, "dome", 150, data=data),
        build_result("last", 27.09, "dome", 150),
    )
    assert get_ranks(table) == [(1, "COME"), (1, "tied"), (3, "DOME"), (4, "last")]


@pytest.mark.parametrize(
    ("changes", "rank", "message"),
    [
        (dict(data=PARTIAL), 1, "partial (1 of 150 scenes)"),
        (dict(data=COMPLETE | {"whole": False}), 1, "partial"),
        (dict(data=COMPLETE | dict(scenes_official=None)), 1, "partial"),
        (dict(data=COMPLETE | dict(synthetic=True)), 1, "synthetic"),
        (dict(windows=4668), 1, "partial"),
        (dict(data=OLDER, windows=4668), None, "partial"),
        (dict(data=OLDER | dict(scenes=149)), None, "partial"),
        (dict(data=OLDER | dict(synthetic=True)), None, "synthetic"),
        (dict(data=OLDER, protocol="strict-8s"), None, "partial"),
        (dict(data=COMPLETE | dict(mask="camera")), 1, "camera mask"),
        (dict(data=COMPLETE | dict(frame_period=0.1)), 1, "10 Hz"),
        (dict(data=COMPLETE | dict(split="train")), 1, "train"),
        (dict(data=COMPLETE | dict(format="occ3d-waymo")), 1, "Occ3D-Waymo"),
        (dict(data=COMPLETE | {"usual_task": False}), 1, "other classes"),
        (dict(trajectory="predicted"), 1, "predicted trajectory"),
        (dict(trajectory="unknown"), None, "unknown trajectory"),
        (dict(input="cameras"), 1, "cameras input"),
        (dict(input="unknown"), None, "unknown input"),
    ],
)
def test_any_difference_keeps_a_result_from_the_papers(tables, changes, rank, message):
    (table,) = tables(build_result(**changes))
    assert get_ranks(table) == [(rank, "mine")]
    assert message in f"{table.setting.data_title} {table.setting.title}"


def test_partial_results_rank_only_on_the_same_windows(tables):
    other = PARTIAL | dict(fingerprint="two")
    found = tables(
        build_result("a", 10, data=PARTIAL),
        build_result("b", 20, data=PARTIAL),
        build_result("c", 30, data=other),
    )
    assert list(map(get_ranks, found)) == [[(1, "b"), (2, "a")], [(1, "c")]]


def test_instances_rank_only_on_the_same_labels_and_cameras(tables):
    labels = LABELS | dict(shapes=dict(name="procedural", sha256="a"))
    found = tables(
        build_instance_result("lightrocc", labels),
        build_instance_result(
            "lightrocc", labels | dict(shapes=dict(name="procedural", sha256="b"))
        ),
        build_instance_result("lightrocc", labels, missing_cameras=["CAM_BACK"]),
        build_instance_result("lightrocc", labels, cameras=["CAM_FRONT"]),
    )
    assert list(map(get_ranks, found)) == [[(1, "mine")]] * 4

    classes = [*VEHICLES, "pedestrian", "other_pedestrian", "other_vehicle"]
    inflated = LABELS | dict(source="inflated", filter="cam4docc", classes=classes, shapes=None)
    (table,) = tables(build_instance_result("cam4docc", inflated))
    assert get_ranks(table)[:3] == [(1, "mine"), (2, "OccProphet"), (3, "OCFNet")]


def test_an_unconfirmed_row_is_shown_but_takes_no_rank(tables):
    (table,) = tables(build_result("mine", 17, "dome-8s", 150))
    assert get_ranks(table) == [(1, "COME"), (2, "mine"), (3, "DOME"), (None, "GAST")]
    assert list(table.ranks)[-1].remarks == "unranked: protocol unconfirmed"


def test_a_minimal_result_is_named_after_its_file_and_unranked(tables):
    minimal = {key: build_result()[key] for key in ("input", "scores")} | dict(trajectory=True)
    (table,) = tables(minimal)
    assert get_ranks(table) == [(None, "0")]


def test_seeds_merge_and_a_checkpoint_counts_once(tables):
    (table,) = tables(
        build_seed_result(0, 10, protocol="strict", interval=[8, 11]),
        build_seed_result(1, 12, protocol="strict", interval=[9, 13]),
        build_seed_result(2, 17, protocol="strict", interval=[15, 19]),
        build_seed_result(2, 17, protocol="strict", interval=[15, 19]),
    )
    (row,) = table.ranks
    assert (row.seeds, str(row.score)) == (3, "13.00 ± 3.61 [8.00, 19.00]")


def test_models_of_the_same_name_stay_apart(tables, tmp_path):
    wide = build_seed_result(1, 20, protocol="strict", model=dict(channels=64))
    (table,) = tables(build_seed_result(0, 10, protocol="strict"), wide)
    assert get_ranks(table) == [(1, "mine (model.channels=64)"), (2, "mine (model.channels=32)")]

    # Saved forecasts need name no model, and then nothing shows that they are seeds.
    (table,) = tables(*(build_result("mine", score, "strict") for score in (10, 20, 20)))
    assert get_ranks(table) == [(1, f"mine ({tmp_path}/1.json)"), (2, f"mine ({tmp_path}/0.json)")]


def test_other_trainings_and_other_definitions_stay_apart(tables):
    def build_trained_result(number, config_hash):
        checkpoint = dict(sha256=str(number), training=dict(recipe=config_hash, seed=number))
        return build_seed_result(number, 10 * number, protocol="strict", checkpoint=checkpoint)

    (table,) = tables(
        build_trained_result(1, "a"), build_trained_result(2, "a"), build_trained_result(3, "b")
    )
    assert [row.seeds for row in table.ranks] == [1, 2]
    redefined = build_result("theirs", 90, "strict")
    redefined["scores"]["strict"]["definition"] = dict(horizons=[[1]])
    assert len(tables(build_result("mine", 50, "strict"), redefined)) == 2


def test_a_directory_is_searched_and_each_file_counts_once(tmp_path):
    for number, score in enumerate([10, 20]):
        directory = tmp_path / f"mine/seed_{number}"
        directory.mkdir(parents=True)
        (directory / "result.json").write_text(json.dumps(build_seed_result(number, score)))
        (directory / "run.json").write_text('{"trained": true}')
        (directory / "scalars.json").write_text('{"loss": 1}\n{"loss": NaN}\n')
        (directory / "labels.json").write_text('{"ms": {"median": 3}}')
    paths = [tmp_path, directory / "result.json", directory / "../seed_0"]
    (row,) = read_csv(paths, tmp_path / "out.csv", published=False)
    assert (row["seeds"], row["mIoU avg"], row["mIoU avg sd"]) == ("2", "15.00", "7.07")
    assert "repeats" not in row["source"]


def test_latencies_are_charted_by_machine_and_precision(tables):
    (table,) = tables(
        build_result("a", 30, "dome", 150),
        build_result("b", 20, "dome", 150, interval=[15, 25], model=dict(channels=32)),
        build_benchmark("a", 10),
        build_benchmark("a", 4, precision="bf16"),
        build_benchmark("a", 99, hardware=None),
        build_benchmark("b-by-its-long-name", 20, model=dict(channels=32)),
        build_benchmark("b", 77, model=dict(channels=64)),
    )
    charts = {
        chart.title.removeprefix("mIoU avg against "): chart
        for chart in iter_charts(table, table.machines)
    }
    dots = {
        title: {row.name: marks[0].label for row, marks in chart.series.items()}
        for title, chart in charts.items()
        if "latency" in title
    }
    assert dots == {
        "latency on RTX 3090, bf16": dict(a="30.00 at 4 ms"),
        "latency on RTX 3090, fp32": dict(a="30.00 at 10 ms", b="20.00 [15.00, 25.00] at 20 ms"),
        "latency on RTX 3090, precision unknown": dict(
            COME="34.23 at 4377.67 ms", DOME="27.10 at 1899.15 ms"
        ),
    }
    chart = charts["latency on RTX 3090, fp32"]
    (a,), (b,) = chart.series.values()
    ticks = {label: at for at, label in chart.y_ticks}
    assert (a.y, ticks["0"], b.y) == (TOP, BOTTOM, ticks["20"])
    assert b.whisker == [ticks["15"], ticks["25"]]
    assert [(a.x, "10"), (b.x, "20")] == chart.x_ticks[1:3]


def test_a_benchmark_without_a_result_is_listed(save):
    assert "lonely: 12.50 ms on RTX 3090, fp32" in write_leaderboard(
        save(build_benchmark("lonely", 12.5)), None
    )


def test_published_rows_are_complete(published):
    assert all(row.quoted and row.source and row.metrics for row in published)
    keys = [(row.method, row.setting) for row in published]
    assert len(set(keys)) == len(keys)
    # A mistyped score would break these sums, which are exact in the papers up to rounding.
    for row in published:
        for metric in "mIoU", "IoU", "AP":
            means = {span: score.mean for (m, span), score in row.metrics.items() if m == metric}
            if "3s" in means and row.setting.protocol not in ("gast", "unknown"):
                mean = (means["1s"] + means["2s"] + means["3s"]) / 3
                assert means["avg"] == pytest.approx(mean, abs=0.03), row.method
            if {"cur", "avg"} <= set(means):
                assert means["avg"] == pytest.approx(
                    (means["cur"] + 4 * means["fut"]) / 5, abs=0.015
                )


def test_markdown_puts_the_users_tables_first(save):
    text = write_leaderboard(save(build_result(interval=[49, 51.5], tuned_on_val=True)), None)
    assert re.findall("^## .*", text, re.M)[:2] == [
        "## Your results: Occ3D-nuScenes val",
        "## Published: Occ3D-nuScenes val",
    ]
    assert "| 1 | mine | 55.00 | 50.00 | 45.00 | 50.00 [49.00, 51.50] |" in re.sub(" +", " ", text)
    assert re.search(r"mine .*\| tuned on val .*\n\| +2 \| GAST .* 47.40 .*\| quoted", text)


def build_runs_named(name):
    data = PARTIAL | dict(dataset=name, format=name, split=name, mask=name, fingerprint=name)
    run = build_result(name, protocol=name, data=data)
    run["scores"][name]["IoU"] = {name: 1}
    return run, build_benchmark(name, 1, name, name), build_benchmark(f"{name}2", 1)


def test_names_stay_text_in_the_page(save, tmp_path):
    name = "\"'></title></svg><script>alert(1)</script><img src=x onerror=alert(1)>"
    write_leaderboard(save(*build_runs_named(name)), tmp_path / "out.html")
    page, tags, texts = (tmp_path / "out.html").read_text("utf-8"), [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(page)
    names = [tag for tag, _ in tags]
    assert name in texts and "svg" in names
    assert (names.count("script"), names.count("img"), names.count("link")) == (1, 0, 0)
    for _, attributes in tags:
        assert not any(key.startswith("on") or key == "src" for key in attributes)
        assert attributes.get("href", "#").startswith(("#", "https://arxiv.org/abs/"))
    assert not re.search(r"https?:(?!//arxiv)|url\(|@import", page)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@A1", "\t=1", "\r=1", " =1"])
def test_names_stay_text_in_a_spreadsheet(save, tmp_path, name):
    (row,) = read_csv(save(*build_runs_named(name)), tmp_path / "out.csv", published=False)
    assert re.fullmatch(f"' ?{re.escape(name.strip())}", row["method"])
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in [*row, *row.values()])
    assert (tmp_path / "out.csv").read_bytes().startswith(codecs.BOM_UTF8)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("name", ["a;=1+1", "a; @A1", 'a;"=1+1', "a,=1+1", "a\t=1+1", "a|-1;+1"])
def test_names_stay_text_with_any_delimiter(save, tmp_path, name, delimiter):
    write_leaderboard(save(*build_runs_named(name)), tmp_path / "out.csv", published=False)
    lines = (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()
    cells = [cell for line in csv.reader(lines, delimiter=delimiter) for cell in line]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


@pytest.mark.parametrize("render", [format_csv, format_markdown, format_html])
def test_the_call_count_is_linear_in_the_row_count(render, published):
    def count_calls(row_count):
        rows = [replace(published[0], method=f"{n}", source=f"{n}") for n in range(row_count)]
        with cProfile.Profile() as profile:
            render(Board(build_tables(rows), []))
        return sum(entry.callcount for entry in profile.getstats())

    count_calls(1)  # fills the caches of regular expressions
    small, medium, large = map(count_calls, (100, 200, 300))
    assert large - medium < 1.05 * (medium - small)


def test_occworld_ranks_with_the_methods_that_receive_no_future_input(published):
    rows = {row.method: row for row in published if row.setting.protocol == "occworld"}
    assert rows["OccWorld"].setting == rows["Copy&Paste"].setting
    for method in "OccWorld", "OccWorld-D":
        assert (rows[method].setting.trajectory, rows[method].note) == ("predicted", "")


def test_names_stay_text_in_markdown(save):
    text = write_leaderboard(save(*build_runs_named("<script>|[a](b)\n# _c_ d_e\x1b")), None, False)
    assert "| &lt;script>\\|\\[a\\](b) \\# \\_c\\_ d_e " in text
    assert "<" not in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"scores": {', "not valid JSON"),
        ("[]", "no result or benchmark"),
        (json.dumps(build_result(format_version=2, scores="new")), "newer occ4d"),
        (json.dumps(build_result(score=float("nan"))), "NaN"),
        (json.dumps(build_result(score=150)), "scores.gast.mIoU.1s"),
        (json.dumps(build_result(windows="4669")), "scores.gast.windows"),
        (json.dumps(build_result(interval=[1])), "interval.mIoU"),
        (json.dumps(build_result(trajectory="psychic")), "one of true, predicted"),
        (json.dumps(build_result(data=COMPLETE | {"whole": "no"})), "data.whole"),
        (json.dumps(build_result(scores={})), "'scores'"),
        (json.dumps(build_benchmark("mine", 0)), "ms.tuned"),
    ],
)
def test_a_bad_file_is_named_in_one_line(tmp_path, text, message):
    (path := tmp_path / "result.json").write_text(text)
    for argument in path, tmp_path:
        with pytest.raises(Occ4dError, match=f"^{re.escape(str(path))} .*{message}.*$"):
            write_leaderboard([argument], tmp_path / "out.md")
    assert not (tmp_path / "out.md").exists()


def test_bad_arguments_are_rejected(tmp_path):
    for paths, out, message in (
        ([tmp_path / "absent.json"], None, "absent.json is missing"),
        ([tmp_path], None, "contains no result"),
        ([], Path("out.pdf"), r"Name a \.md"),
        ([], None, "nothing to rank"),
    ):
        with pytest.raises(Occ4dError, match=message):
            write_leaderboard(paths, out, published=False)


def test_it_starts_without_the_heavy_libraries():
    code = "import sys, occ4d.reporting.leaderboard; print({'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
