"""The leaderboard page in Chromium, by mouse, by touch at 390 px and by keyboard."""

import json
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from occ4d.reporting.leaderboard import write_leaderboard
from tests.reporting.test_leaderboard import PARTIAL, build_benchmark, build_result

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH: run `make chromium`")
MARKUP_NAME = "\"'><img src=x onerror=alert(1)>"
ROW_COUNT = 64 + 5  # published and measured
# Whether the focused element is what a user sees, at both ends of its first line.
IS_FOCUS_VISIBLE = """() => {
  const element = document.activeElement, box = element.getClientRects()[0];
  return [box.left + 2, box.right - 2].every(
    (x) => element.contains(document.elementFromPoint(x, box.top + Math.min(box.height / 2, 8))));
}"""


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    runs = [
        build_result("rigid-warp_occ3d-nus", 30.5),
        build_result("copy-last", 12.25, trajectory="predicted"),
        build_result("unstated", 40, trajectory="unknown"),
        build_result("subset", 60, data=PARTIAL),
        build_result(MARKUP_NAME, 6),
        build_benchmark("rigid-warp_occ3d-nus", 3.5, "a CPU"),
    ]
    for index, run in enumerate(runs):
        (directory / f"{index}.json").write_text(json.dumps(run))
    write_leaderboard([directory], directory / "page.html")
    (directory / "other.html").write_text("<p>Another page")

    @contextmanager
    def open_at_width(width, **options):
        with browser.new_context(viewport=dict(width=width, height=800), **options) as context:
            page, errors = context.new_page(), []
            page.set_default_timeout(10_000)
            page.on("pageerror", lambda error: errors.append(error))
            page.on("console", lambda message: errors.append(message.text))
            page.goto((directory / "page.html").as_uri())
            yield page
            assert not errors

    with sync_playwright() as playwright:
        # Playwright passes --no-sandbox, and the flags that stop background connections.
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        yield open_at_width
        browser.close()


def get_row_names(page):
    return page.locator(".card tbody tr:visible th > b").all_text_contents()


def get_card(page, text):
    return page.locator(".card", has=page.locator("summary", has_text=text)).first


def open_cards(page):
    page.locator(".card").evaluate_all("cards => cards.forEach(card => card.open = true)")


def test_it_opens_with_an_overview_and_fits_a_laptop(open_page):
    with open_page(1280) as page:
        overview = page.locator("main > section").first
        expect(overview.locator("h2")).to_have_text("Overview of your results Occ3D-nuScenes val")
        lines = {
            row.locator("th > b").inner_text(): " ".join(row.inner_text().split())
            for row in page.locator(".overview tbody tr").all()
        }
        # GAST and its ablation rows 5, 4, 3 and 2 score above 30.5.
        assert lines["rigid-warp_occ3d-nus"].endswith("30.50 6 of 8")
        assert lines["unstated"].endswith("Unranked: unknown trajectory. 40.00 unranked")
        assert "the trajectory is predicted, not true" in lines["copy-last"]
        assert MARKUP_NAME in lines and page.locator("img").count() == 0
        expect(page.locator(".overview").last).to_contain_text(
            "partial (1 of 150 scenes), not comp"
        )
        assert page.evaluate("document.documentElement.scrollHeight") < 4500

        open_cards(page)
        row_counts = page.locator(".card tbody").evaluate_all("all => all.map(b => b.rows.length)")
        assert sum(row_counts) == ROW_COUNT and min(row_counts) > 1
        overflows = "all => all.map(box => box.scrollWidth - box.clientWidth)"
        assert set(page.locator(".scroll").evaluate_all(overflows)) == {0}


def test_the_latency_chart_has_every_method_of_its_machine(open_page):
    with open_page(1280) as page:
        chart = page.locator("#latency figure", has_text="RTX 3090")
        assert chart.locator("b").all_inner_texts() == ["GAST", "I²-World", "DOME", "COME"]
        assert chart.locator(".ms").all_inner_texts()[:2] == ["80.03 ms", "227.09 ms"]
        widths = [bar.bounding_box()["width"] for bar in chart.locator(".bar").all()]
        assert widths[2] / widths[3] == pytest.approx(1899.15 / 4377.67, abs=0.01)
        captions = " ".join(page.locator(".charts figcaption").all_text_contents())
        assert "RTX Pro 6000" in captions and "RTX 3090" not in captions


def test_the_filter_leaves_only_matches_and_survives_back(open_page):
    with open_page(1280) as page:
        count, search = page.locator("#count"), page.get_by_label("Find a method")
        for query, expected_names in (
            ("I2-World", {"I²-World", "I²-World-STC"}),
            ("i2world", {"I²-World", "I²-World-STC"}),
            ("rigid warp", {"rigid-warp_occ3d-nus"}),
            ("absent", set()),
            ("GUIDE", {"GUIDE"}),
        ):
            search.fill(query)
            assert set(get_row_names(page)) == expected_names
        expect(count).to_have_text(f"2 of {ROW_COUNT} rows")
        assert page.locator(".key button:visible").all_inner_texts() == ["GUIDE"]
        assert page.locator("svg .series:visible").count() == 1
        assert page.locator(".bars li:visible b").all_inner_texts() == ["GUIDE"]

        search.fill("dome")
        page.get_by_label("Protocol").select_option("dome-8s")
        page.goto(page.url.replace("page.html", "other.html"))
        page.go_back()
        expect(search).to_have_value("dome")
        expect(count).to_have_text(f"1 of {ROW_COUNT} rows")
        assert get_row_names(page) == ["DOME"]

        page.get_by_role("button", name="Reset").click()
        expect(count).to_have_text(f"{ROW_COUNT} rows")
        expect(search).to_have_value("")
        assert page.locator(".card[open]").count() == 1


def test_touch_reaches_everything_at_390_px(open_page):
    with open_page(390, has_touch=True, is_mobile=True) as page:
        page.locator(".overview a", has_text="12.25").tap()
        expect(page.locator("tr:target")).to_be_in_viewport()
        expect(page.locator("tr:target")).to_contain_text("copy-last")

        card = get_card(page, "LighTROcc†")
        card.locator("summary").first.tap()
        row = card.locator("tbody tr", has_text="OCFNet")
        row.get_by_text("source").tap()
        link = row.get_by_role("link")
        expect(link).to_be_in_viewport(ratio=1)
        expect(link).to_have_attribute("href", "https://arxiv.org/abs/2610.09444v1")
        assert link.bounding_box()["y"] - row.bounding_box()["y"] < 100

        card.locator(".key button", has_text="OCFNet").tap()
        expect(card.locator(".readout")).to_contain_text("13.42 at 0 s, 13.02 at 0.5 s")
        assert card.locator("svg .value:visible").all_text_contents()[:2] == ["13.42", "13.02"]
        card.locator("th.machine button").tap()
        assert card.locator("tbody th > b").first.inner_text() == "LighTROcc†"  # 39.84 ms
        card.get_by_text("Terms in this table").tap()
        expect(card.get_by_text("Temporal shape consistency")).to_be_visible()

        open_cards(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        controls = page.locator(":is(a, button, summary, input, select):visible")
        sizes = "all => all.map(control => Math.min(control.offsetWidth, control.offsetHeight))"
        assert min(controls.evaluate_all(sizes)) >= 32


def test_the_keyboard_reaches_everything_and_its_focus_is_never_covered(open_page):
    with open_page(390) as page:  # where the sticky filters and column cover most

        def tab_to(locator, key="Tab"):
            target = locator.element_handle()
            for _ in range(40):
                page.keyboard.press(key)
                is_visible, is_target = page.evaluate(
                    f"target => [({IS_FOCUS_VISIBLE})(), target === document.activeElement]", target
                )
                assert is_visible, page.evaluate("document.activeElement.outerHTML")
                if is_target:
                    return
            pytest.fail(f"{key} does not reach {locator}")

        tab_to(page.get_by_label("Find a method"))
        page.keyboard.type("sparse\n")
        assert get_row_names(page) == ["SparseOcc"] * 2
        card = get_card(page, "SparseOcc")
        tab_to(card.locator("th.machine button"))
        page.keyboard.press("Enter")
        expect(card.locator("th.machine")).to_have_attribute("aria-sort", "ascending")
        tab_to(card.locator("th.rank button"), "Shift+Tab")  # back under the sticky column
        tab_to(card.get_by_label("Source of SparseOcc"))
        page.keyboard.press("Enter")
        tab_to(card.get_by_role("link"))
        tab_to(card.locator(".key button", has_text="SparseOcc"))
        page.keyboard.press("Space")
        expect(card.locator(".readout")).to_contain_text("14.62 at 70.53 ms")
        tab_to(page.get_by_role("button", name="Reset"), "Shift+Tab")
        page.keyboard.press("Enter")
        expect(page.locator("#count")).to_have_text(f"{ROW_COUNT} rows")
        tab_to(page.locator(".overview a", has_text="12.25"))
        page.keyboard.press("Enter")
        tab_to(page.get_by_label("Source of copy-last"))
