"""Complete reports: output files, figures, LaTeX compilation, and the page in a browser."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from matplotlib import colormaps
from PIL import Image
from report_cases import (
    MARKUP_NAMES,
    add_cost,
    add_details,
    add_heatmaps,
    add_paired,
    edit_table,
    make_large_results,
    make_results,
)

from fsodbench.analysis.storage.csv_tables import read_csv
from fsodbench.errors import UserError
from fsodbench.reports import build
from fsodbench.reports.plots.map_figure import write_map_figure
from fsodbench.reports.plots.mosaic import Tile, create_mosaic
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.papers import LAYOUTS, build_paper_table
from fsodbench.reports.tables.table import to_latex
from fsodbench.reports.tables.verdicts import build_verdict_tables

SCRIPT_TITLE = "<script>document.title = 'run'</script>"


def require_executable(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A report with every section, and names that contain HTML, Markdown and LaTeX syntax."""
    results = make_results(
        tmp_path_factory.mktemp("report"),
        methods=("meta_rcnn", "ffa", MARKUP_NAMES[3], MARKUP_NAMES[5], MARKUP_NAMES[6]),
        shots=(1, 10),
        splits={
            "1": {"base": MARKUP_NAMES[:4], "novel": MARKUP_NAMES[4:]},
            "../b": {"base": ("a",), "novel": ("b",)},
        },
        title=SCRIPT_TITLE,
        notes=("A frozen backbone & a subset.",),
        demonstration=True,
        protocol={"dev": True},
        environment={"versions": {"torch": "2.14"}},
    )
    edit_table(results, "scores", lambda scores: scores[(scores["split"] == "1") | (scores["shots"] == 10)])
    add_paired(results)
    add_cost(results, classes=(8,))
    add_details(results)
    edit_table(
        results, "scores", lambda scores: scores[(scores["split"] == "1") | (scores["group"] == "base")]
    )
    add_heatmaps(results, examples=1)
    return build.write_report(results.directory).parent


@pytest.fixture
def skip_figures(monkeypatch):
    """Rendering figures takes most of a report's time."""
    monkeypatch.setattr(build, "render_study_figures", lambda study: [])


def test_file_names_use_numeric_split_names(tmp_path, skip_figures):
    splits = {name: {"base": ("a",), "novel": ("b",)} for name in ("3", "2")}
    directory = build.write_report(make_results(tmp_path, splits=splits).directory).parent
    titles = {
        path.name: path.read_text("utf-8").split("\n")[0] for path in directory.glob("tables/ap50_*.md")
    }
    assert titles == {f"ap50_split{name}.md": f"**AP50 by object size, split {name}**" for name in splits}


def test_every_table_and_figure_is_written_in_each_format(report):
    tables = {path.stem for path in (report / "tables").iterdir()}
    assert {"ap50_split1", "paired_ap_split2", "classes_split1", "errors_split1", "cost"} <= tables
    assert len(list((report / "tables").iterdir())) == 3 * len(tables)
    for stem in ("ap50_by_size_novel", "ap50_by_cost", "paired_gains", "errors", "level_draw"):
        assert Image.open(report / f"figures/{stem}_split1_10shot.png").width == 990  # 3.3 inches at 300 dpi.
        assert b"/Type3" not in (report / f"figures/{stem}_split1_10shot.pdf").read_bytes()
    kinds = {path.stem.removesuffix("_split1") for path in (report / "heatmaps/figures").iterdir()}
    assert kinds == {
        "attention",
        "class_score",
        "prototypes",
        "feature_queries",
        "point_attention",
        "detections",
    }
    assert set(read_csv(report / "tables/classes_split1.csv")["class"]) == set(MARKUP_NAMES)


def test_output_is_identical_across_processes_without_importing_torch(tmp_path):
    make_results(tmp_path / "original", splits={"1": {"base": (), "novel": ("a",)}})
    edit_table(
        build.find_results(tmp_path / "original"), "scores", lambda scores: scores[scores["group"] == "novel"]
    )
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    build.write_report(tmp_path / "original")
    (tmp_path / "matplotlibrc").write_text("font.size: 30\nsavefig.bbox: tight\n")
    code = "import sys, fsodbench; fsodbench.write_report('copy'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert read_files(tmp_path / "original") == read_files(tmp_path / "copy")


def test_rebuild_deletes_stale_files_and_keeps_user_files(tmp_path, skip_figures):
    add_cost(make_results(tmp_path))
    build.write_report(tmp_path)
    (tmp_path / "tables/user.tex").write_text("user")
    (tmp_path / "cost.csv").unlink()
    build.write_report(tmp_path)
    assert not list((tmp_path / "tables").glob("cost.*"))
    assert (tmp_path / "tables/user.tex").exists()


def test_report_command_handles_one_study_many_studies_and_invalid_input(
    tmp_path, monkeypatch, run_cli, skip_figures
):
    monkeypatch.chdir(tmp_path)
    add_cost(make_results(tmp_path / "runs/one", ("ffa", "drd")))
    (make_results(tmp_path / "runs/unscored", demonstration=True).directory / "scores.csv").unlink()

    status, output, _ = run_cli("report", "one")
    assert status == 0 and "DRD has the highest mean" in output and "index.html" in output
    payload = json.loads(run_cli("report", "unscored", "--json")[1])
    assert (
        payload["findings"] == {}
        and len(payload["missing"]) == 1
        and "Demonstration" in payload["warnings"][0]
    )

    assert run_cli("report", "runs")[0] == 0
    assert 'href="one/index.html"' in (tmp_path / "runs/index.html").read_text()
    assert read_csv(tmp_path / "runs/tables/claims.csv").set_index("claim")["verdict"]["F5"] == "supported"

    status, _, error = run_cli("report", "onr")
    assert status == 2 and "did you mean 'one'" in error
    (tmp_path / "runs/index.html").write_text("user")
    assert run_cli("report", "runs")[0] == 2
    assert (tmp_path / "runs/index.html").read_text() == "user"


def test_cost_only_study_reports_no_missing_runs(tmp_path):
    results = make_results(tmp_path, seeds=(), paper_table="fpd:5", protocol={"test_count": 0})
    add_cost(results, classes=(20, 80))
    page = build.write_report(tmp_path).read_text()
    assert "FPD Table 5" in page and "162.00" in page and "runs are missing" not in page
    assert "<select" not in page and "test images" not in page and "pre-training" not in page


def test_zero_shot_method_without_curves_or_maps_is_reported(tmp_path):
    results = make_results(tmp_path, ("ffa", "zero_shot"), shots=(0, 10))
    edit_table(results, "scores", lambda scores: scores.query("group == 'novel' and size == 'all'"))
    add_details(results)
    add_heatmaps(results, examples=1)
    edit_table(results, "scores", lambda scores: scores[scores["shots"].eq(0) == scores["method"].ne("ffa")])
    for name in ("curves", "map_scores", "level_draw"):
        edit_table(results, name, lambda rows: rows[rows["method"] == "ffa"])
    edit_table(results, "heatmaps/maps", lambda rows: rows.query("method == 'ffa' and kind == 'attention'"))
    page = build.write_report(tmp_path).read_text()
    assert "With 0 shots" in page and "zero_shot has a mean novel AP50 of 46.0" in page
    assert "| 0 | novel | zero_shot | 46.0 ± 2.5 |" in (tmp_path / "tables/ap50.md").read_text()
    for name in ("ap50_by_size_novel_0shot", "ap50_by_shots", "learning"):
        assert (tmp_path / f"figures/{name}.png").is_file()
    assert (tmp_path / "heatmaps/figures/detections.png").is_file()


def test_training_free_study_has_no_learning_curve_or_heatmap_section(tmp_path):
    results = make_results(tmp_path, ("zero_shot",), shots=(0,))
    edit_table(results, "scores", lambda scores: scores.query("group == 'novel' and size == 'all'"))
    add_cost(results)
    (tmp_path / "curves.csv").write_text("method,split,stage,shots,seed,step,loss\n")
    page = build.write_report(tmp_path).read_text()
    assert 'id="training"' not in page and 'id="maps"' not in page
    assert (tmp_path / "figures/ap50_by_cost_0shot.png").is_file()
    assert "0 shots" in (tmp_path / "tables/cost.md").read_text()


def test_map_figure_without_maps_raises_user_error(tmp_path):
    with pytest.raises(UserError, match="no attention or class score maps"):
        write_map_figure([], (0, 0), "title", tmp_path / "maps.png")


def test_git_tracked_page_embeds_no_dataset_images(tmp_path, skip_figures):
    subprocess.run([require_executable("git"), "init", "-q"], cwd=tmp_path, check=True)
    (tmp_path / ".gitignore").write_text("heatmaps/\n")
    results = make_results(tmp_path / "study", ("meta_rcnn",))
    page_without_heatmaps = build.write_report(results.directory).read_bytes()
    add_heatmaps(results, examples=1)
    assert build.write_report(results.directory).read_bytes() == page_without_heatmaps
    assert "image/jpeg" in (results.directory / "heatmaps/index.html").read_text()
    assert not (results.directory / "figures").exists()


def test_heatmaps_are_resized_to_the_image_with_one_colour_scale():
    black = Image.new("RGB", (300, 100))
    values = np.array([[0, 0, 1, 1.0]])
    figure = create_mosaic(
        {("row",): {"strong": Tile(black, 2 * values), "weak": Tile(black, values)}}, "unit", ""
    )
    pixels = np.asarray(figure.axes[0].images[0].get_array())
    height, width = pixels.shape[:2]
    for x, value in ((0.05, 0.0), (0.45, 1.0), (0.55, 0.0), (0.95, 0.5)):
        expected = 0.7 * 255 * np.array(colormaps["viridis"](value)[:3])
        np.testing.assert_allclose(pixels[height // 2, int(x * width)], expected, atol=2)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"array": "absent"}, "does not contain the arrays"),
        ({"picture": "../a.png"}, "must be the name of a file"),
    ],
)
def test_corrupt_heatmap_table_raises_user_error(tmp_path, run_cli, skip_figures, columns, message):
    results = make_results(tmp_path)
    add_heatmaps(results, examples=1)
    edit_table(results, "heatmaps/maps", lambda maps: maps.assign(**columns))
    status, _, error = run_cli("report", tmp_path)
    assert status == 2 and message in error


def compile_latex(sources, tmp_path):
    """Return the text of a two-column PDF compiled from `sources`."""
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "all.tex").write_text("\n\\clearpage\n".join([preamble, *sources, r"\end{document}"]))
    command = [require_executable("pdflatex"), "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    assert "Overfull" not in process.stdout and "Float too large" not in process.stdout
    return subprocess.check_output(
        [require_executable("pdftotext"), "-layout", "all.pdf", "-"], cwd=tmp_path, text=True
    )


def test_latex_tables_compile_with_escaped_names(report, tmp_path):
    results = make_results(tmp_path / "study", ("drd", "ffa"))
    add_paired(results)
    study = StudyResults(results.directory)
    sources = [path.read_text() for path in sorted((report / "tables").glob("*.tex"))]
    sources += [
        to_latex(table)
        for table in (*(build_paper_table(key, [study]) for key in LAYOUTS), *build_verdict_tables([study]))
    ]
    text = compile_latex(sources, tmp_path)
    assert any(r"\textbf" in source for source in sources)
    assert r"\newlabel{tab:" + report.name + "-leaderboard_ap50}" in (tmp_path / "all.aux").read_text()
    for name in ("=SUM(A1)", "<b>x</b>", "5% #1", "[a]|*b*\\"):
        assert name in text


def test_page_is_self_contained_and_menus_filter_rows(report, page, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    shutil.copy(report / "index.html", tmp_path)
    page.goto((tmp_path / "index.html").as_uri())

    text = page.inner_text("body")
    first, second, title = [line for line in text.splitlines() if line][:3]
    assert (
        first.startswith("Demonstration") and second.startswith("Development run") and title == SCRIPT_TITLE
    )
    for expected in (
        "A frozen backbone & a subset.",
        "runs are missing",
        "not attention",
        "2.14",
        *MARKUP_NAMES,
    ):
        assert expected in text
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]

    def get_ffa_score():
        return (
            page.locator("#leaderboard .chart tr:visible", has_text="FFA").locator("td").nth(1).inner_text()
        )

    assert get_ffa_score() == "56.0 ± 2.5"
    for menu, value, mean in (("shots", "1", 47), ("size", "small", 27), ("group", "base", 32)):
        page.select_option(f"[name={menu}]", value)
        assert get_ffa_score() == f"{mean}.0 ± 2.5"
    page.select_option("[name=split]", "../b")
    assert "No results for this selection." in page.inner_text("#leaderboard")
    page.select_option("[name=shots]", "10")
    assert get_ffa_score() == "41.0 ± 2.5"
    assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "index.html").as_uri()]


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    """An overview of two incomplete studies, of 10 and 20 methods."""
    directory = tmp_path_factory.mktemp("large")
    make_large_results(directory / "ten", 10)
    make_large_results(directory / "twenty", 20, shots=(10, "all"), dataset="scenes")
    return build.write_report(directory).parent


@pytest.mark.slow
def test_large_report_rebuilds_identically_and_its_tables_compile(large_report, tmp_path):
    before = read_files(large_report / "twenty")
    assert read_files(build.write_report(large_report / "twenty").parent) == before
    paths = [*large_report.glob("tables/*.tex"), *large_report.glob("twenty/tables/*.tex")]
    assert "More pre-training in Proto R-CNN" in compile_latex([path.read_text() for path in paths], tmp_path)
    assert all(max(Image.open(path).size) < 1500 for path in large_report.glob("*/heatmaps/figures/*.png"))


@pytest.mark.slow
def test_menus_switch_study_and_method_pair_in_large_reports(large_report, page):
    def get_visible_rows(section):
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        return page.locator(f"#{section} .chart tbody tr:not(.axis):visible").all_inner_texts()

    page.goto((large_report / "index.html").as_uri())
    assert len(get_visible_rows("leaderboard")) == 10
    page.select_option("[name=shots]", "1")
    assert len(get_visible_rows("leaderboard")) == 9
    page.select_option("[name=study]", "twenty")  # It has no 1-shot runs.
    assert page.input_value("[name=shots]") == "10" and len(get_visible_rows("leaderboard")) == 19

    page.click("a[href='twenty/index.html']")
    page.wait_for_selector("#files")
    page.wait_for_load_state()
    order = page.evaluate("[...document.querySelectorAll('section')].map((section) => section.id)")
    assert order[:7] == ["leaderboard", "accuracy", "maps", "findings", "shots", "gains", "cost"]
    assert "Not run with 10 shots: seeds 3 and 4 of TFA and DANA." in page.inner_text(".missing")
    for name in ("Meta R-CNN", "ScaleMix"):
        page.select_option("[name=method]", label=name)
        assert len(get_visible_rows("gains")) == 18 and name in page.inner_text("#gains .chart:visible h3")
