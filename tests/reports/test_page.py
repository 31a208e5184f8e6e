"""The report's pages in a browser, at a desktop's and a phone's width."""

import io
import shutil
from base64 import b64decode

import numpy as np
import pandas as pd
import pytest
from checkout import ROOT
from PIL import Image
from report_cases import MARKUP_NAMES, add_cost, add_details, add_paired, edit_table, make_results

from fsodbench.analysis.storage.results import SuiteInfo
from fsodbench.reports import build

INJECTION = "</script><img src=x onerror=\"document.title='injected'\">"
SELECTION = {"split": "2", "shots": "1", "group": "base", "size": "small", "metric": "ap", "method": "frw"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """An overview whose featured studies are last by name. One is in a suite, and has markup in its names."""
    directory = tmp_path_factory.mktemp("site")
    splits = {name: {"base": ("cat",), "novel": ("bus",)} for name in "12"}
    main = make_results(directory / "main", ("frw", "xqsa", "scalemix"), (1, 10), splits=splits)
    markup = make_results(
        directory / "suite/markup",
        (INJECTION, "ffa[count=2]", "ffa[count=10]"),
        splits={"1": {"base": (INJECTION,), "novel": MARKUP_NAMES}},
        suite=SuiteInfo("suite", "Toy suite", 2),
    )
    for results in (main, markup):
        for add_table in (add_paired, add_cost, add_details):
            add_table(results)
    # The intervals on large objects are far wider than the others.
    edit_table(main, "paired", lambda rows: rows.assign(high=rows["high"].mask(rows["size"] == "large", 0.9)))
    make_results(directory / "ablation", ("meta_rcnn", "bcas"), (5,))
    (directory / "report.toml").write_text('featured = ["main", "suite"]')
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(build, "render_study_figures", lambda study: [])
        return build.write_report(directory).parent


def get_selection(page):
    return page.evaluate(
        "Object.fromEntries([...document.querySelectorAll('select')].map((x) => [x.name, x.value]))"
    )


def get_rows(page, selector):
    rows = page.locator(f"{selector} tbody tr:not(.axis):visible")
    return rows.evaluate_all(
        "(rows) => rows.map((row) => [...row.cells].map((x) => x.firstChild?.textContent.trimEnd()))"
    )


def get_plot_points(page, section):
    return page.locator(f"#{section} .plot:visible polygon title").all_text_contents()


def download_selection(page, selector, file_format):
    with page.expect_download() as event:
        page.locator(f"{selector} button[data-format={file_format}]:visible").first.click()
    return event.value.path().read_text(encoding="utf-8")


def test_url_restores_every_menu_after_copy_reload_and_back(site, page):
    page.goto((site / "main/index.html").as_uri())
    history = [get_selection(page)]
    assert history[0].keys() == SELECTION.keys()
    for name, value in SELECTION.items():
        assert history[-1][name] != value
        page.select_option(f"[name={name}]", value)
        history.append(get_selection(page))
    text = page.inner_text("main")
    copy = page.context.new_page()
    copy.goto(page.url)
    page.reload()
    for restored in (copy, page):
        assert get_selection(restored) == SELECTION and restored.inner_text("main") == text
    for expected in reversed(history[:-1]):
        page.go_back()
        assert get_selection(page) == expected
    assert get_rows(page, "#leaderboard")[0][:2] == ["ScaleMix", "61.0 ± 2.5"]
    page.goto((site / "main/index.html").as_uri() + "?shots=7&metric=&method=constructor")
    assert get_selection(page) == history[0]


def test_menus_apply_to_figures_and_downloads(site, page):
    query = "&".join(f"{name}={value}" for name, value in SELECTION.items())
    page.goto(f"{(site / 'main/index.html').as_uri()}?{query}")
    # FRW's base AP on small objects at one shot is (0.4 + 0.01 + 0.01 - 0.2) / 2 + 0.05.
    expected = "FRW: 16 [14.8, 17.2]"
    assert expected in get_plot_points(page, "accuracy") and expected in get_plot_points(page, "shots")
    assert "XQSA: \N{MINUS SIGN}5 [\N{MINUS SIGN}7, \N{MINUS SIGN}3]" in get_plot_points(page, "gains")
    assert expected in download_selection(page, "#accuracy", "svg")
    rows = pd.read_csv(
        io.StringIO(download_selection(page, "#leaderboard", "csv")), dtype={"shots": str, "split": str}
    )
    assert rows["mean"].tolist() == [0.21, 0.185, 0.16]
    assert all(set(rows[name]) == {value} for name, value in SELECTION.items() if name != "method")
    assert get_rows(page, "#classes")[0] == ["cat", "100", "16.0", "18.5", "21.0"]
    assert "AP by class on small objects" in download_selection(page, "#classes", "md")
    latex = download_selection(page, "#gains", "tex")
    assert "FRW minus each baseline, 1 shot, base classes, small objects" in latex and "FRW &" not in latex


def test_paired_gains_subtract_from_chosen_method_on_an_axis_that_contains_intervals(site, page):
    page.goto((site / "main/index.html").as_uri() + "?method=xqsa")
    assert [row[:2] for row in get_rows(page, "#gains .chart")] == [
        ["ScaleMix", "-5.0 [-7.0, -3.0]".replace("-", "\N{MINUS SIGN}")],
        ["FRW", "+5.0 [+3.0, +7.0]"],
    ]
    ticks = page.locator("#gains .axis:visible span")
    assert ticks.all_inner_texts() == ["\N{MINUS SIGN}10", "\N{MINUS SIGN}5", "0", "5", "10"]
    assert (
        page.locator("#gains .bar:visible div[style]").last.get_attribute("style")
        == "--l:65.0%;--m:75.0%;--h:85.0%"
    )
    page.select_option("[name=size]", "large")
    assert float(ticks.last.inner_text()) >= 90


def test_front_page_leads_with_declared_study_and_keeps_it_in_url(site, page):
    page.goto((site / "index.html").as_uri())
    assert page.locator("[name=study] option").all_inner_texts() == ["main", "suite/markup", "ablation"]
    assert page.locator("[name=shots] option").all_text_contents() == ["1", "5", "10"]
    assert page.locator(".answer:visible").inner_text().startswith("ScaleMix has the highest mean")
    assert page.locator("#leaderboard .chart:visible .tag:visible").all_inner_texts() == [
        "ours, more tuning",
        "reconstruction",
    ]
    page.select_option("[name=study]", "ablation")
    page.reload()
    assert get_selection(page).items() >= {"study": "ablation", "shots": "5"}.items()
    assert get_rows(page, "#leaderboard .chart")[0][0] == "bcas"
    assert "bcas: Meta R-CNN with FPD's balanced class-agnostic sampling" in page.inner_text("#leaderboard")
    page.go_back()
    assert get_selection(page).items() >= {"study": "main", "shots": "10"}.items()


def test_front_page_shows_suite_tables_only_for_its_datasets(site, page):
    page.goto((site / "index.html").as_uri())
    assert "Toy suite" not in page.inner_text("#leaderboard")
    page.select_option("[name=study]", "suite/markup")
    assert "Toy suite" in page.inner_text("#leaderboard")


def test_claim_links_to_evidence_and_study_which_links_back(site, page):
    page.goto((site / "index.html").as_uri())
    page.click("#claim-X4-main a")
    reason = "unresolved (FRW is worse, but a claim needs 3 base trainings, not 1)"
    assert reason in page.inner_text("tr:target")
    page.click("tr:target a:has-text('FRW over XQSA')")
    page.wait_for_url("**/main/index.html?*")
    assert get_selection(page).items() >= {"method": "frw", "size": "large", "shots": "1"}.items()
    (row,) = (row for row in get_rows(page, "#gains .chart") if row[0] == "XQSA")
    assert (row[3], row[-1]) == ("worse", f"X4: {reason}")
    page.click("#gains td.claim a:visible")
    assert "XQSA is less accurate" in page.inner_text("tr:target")
    page.click("#overview-link")
    page.wait_for_url((site / "index.html").as_uri())


def test_names_stay_text_and_wide_tables_keep_their_first_column(site, page):
    page.goto((site / "suite/markup/index.html").as_uri())
    assert [row[0] for row in get_rows(page, "#classes")] == [*MARKUP_NAMES, "Seeds"]
    assert any(point.startswith(INJECTION) for point in get_plot_points(page, "errors"))
    assert get_plot_points(page, "shots") == ["FFA: 56 [53.5, 58.5]", "FFA: 61 [58.5, 63.5]"]
    page.select_option("[name=method]", INJECTION)
    page.select_option("[name=group]", "base")
    page.reload()
    assert get_rows(page, "#classes")[0][0] == INJECTION and INJECTION in page.inner_text("#gains h3:visible")
    assert page.title() == "markup" and not page.locator("img, td b").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    table = page.locator("#errors .scroll")
    first, last = table.locator("td:visible").first, table.locator("td:visible").last
    first_x, last_x = first.bounding_box()["x"], last.bounding_box()["x"]
    offset = table.evaluate("(table) => { table.scrollLeft = 200; return table.scrollLeft; }")
    assert offset == 200 or page.viewport_size["width"] > 390
    assert first.bounding_box()["x"] == first_x and last.bounding_box()["x"] == pytest.approx(last_x - offset)


def test_committed_front_page_holds_stored_maps_of_four_methods(page, tmp_path):
    page.goto(shutil.copy(ROOT / "reports/index.html", tmp_path / "index.html").as_uri())
    sections = page.locator("section").evaluate_all("(sections) => sections.map((section) => section.id)")
    assert sections[:3] == ["leaderboard", "accuracy", "maps"]
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    image = page.locator("#maps img:visible")
    assert image.evaluate("(image) => image.naturalWidth") > 900
    directory = ROOT / "reports/heatmaps-demo"
    shown = Image.open(io.BytesIO(b64decode(image.get_attribute("src").partition(",")[2])))
    stored = Image.open(directory / "heatmaps/figures/attention.png")
    assert np.abs(np.asarray(shown, float) - np.asarray(stored.convert("RGB"), float)).mean() < 4
    maps = pd.read_csv(directory / "heatmaps/maps.csv").query("kind == 'attention'")
    assert set(maps["method"]) == {"drd", "ffa", "xqsa"}
    # The maps of trained models are concentrated on the objects, which random ones are not.
    scores = pd.read_csv(directory / "map_scores.csv").query("kind == 'attention'")
    assert set(scores["method"]) == set(maps["method"]) and (scores["inside"] > scores["chance"]).all()
    with np.load(directory / "heatmaps/maps.npz") as arrays:
        assert all(np.ptp(arrays[key]) > 0.01 for key in maps["array"])
