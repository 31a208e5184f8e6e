"""Styles, caveats and notes of results with many methods, equal scores, sweeps or mixed sources."""

import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from report_cases import add_cost, add_details, add_heatmaps, edit_table, make_results

import fsodbench
from fsodbench.analysis.storage.csv_tables import read_csv
from fsodbench.errors import UserError
from fsodbench.reports import style
from fsodbench.reports.discovery import load_studies
from fsodbench.reports.export import build_selected_table
from fsodbench.reports.html.live_plots import build_live_plots
from fsodbench.reports.plots import figures, heatmaps, selected
from fsodbench.reports.plots.rendering import RenderedFigure
from fsodbench.reports.selection import Selection
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.annotations import annotate_table
from fsodbench.reports.tables.cost import build_cost_table
from fsodbench.reports.tables.scores import build_study_tables
from fsodbench.reports.tables.table import to_markdown

BUILT_IN_METHODS = tuple(style._BUILT_IN_STYLES)


@pytest.fixture
def drawn_figures(monkeypatch):
    """Collect each matplotlib figure by name instead of encoding it, which takes most of the time."""
    figures_by_name = {}

    def record_figure(figure, name, section, caption, filters, **options):
        figures_by_name[name] = figure
        return RenderedFigure(name, section, caption, {}, b"", "", 0, filters)

    for module in (figures, heatmaps, selected):
        monkeypatch.setattr(module, "render_figure", record_figure)
    return figures_by_name


def get_footer(figure):
    return " ".join(figure.get_supxlabel().split())


def get_legend_labels(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def format_selected_table(directory, **selection):
    return to_markdown(build_selected_table(load_studies(directory), Selection(**selection)))


def mark_imported(results, method):
    edit_table(
        results,
        "scores",
        lambda rows: rows.assign(source=rows["source"].mask(rows["method"] == method, "imported")),
    )


@pytest.mark.parametrize("built_in_count", [23, 12, 0])
def test_23_methods_differ_in_both_colour_and_marker(built_in_count):
    methods = [*BUILT_IN_METHODS[:built_in_count], *(f"variant{i}" for i in range(23 - built_in_count))]
    styles = style.assign_styles(methods).values()
    assert len({entry.colour for entry in styles}) == 23
    assert len({entry.format_svg_points(8) for entry in styles}) == 23


def test_public_plot_draws_23_methods_and_marks_imported_ones(tmp_path):
    mark_imported(make_results(tmp_path, BUILT_IN_METHODS, seeds=(0,)), "drd")
    ax = fsodbench.plot_ap_by_shots(fsodbench.load_results(tmp_path), Figure().subplots(), metric="ap")
    assert len({path.vertices.tobytes() for path in ax.collections[0].get_paths()}) == 23
    assert [text.get_text() for text in ax.get_legend().get_texts()][:2] == ["Meta R-CNN", "DRD (imported)"]


def test_equal_scores_have_no_interval_in_tables_or_live_plots(tmp_path):
    results = make_results(tmp_path, ("mask_proto",), has_fixed_shots=True)
    edit_table(results, "scores", lambda scores: scores.assign(value=0.152))
    study = StudyResults(tmp_path)
    tables = {table.name: table for table in build_study_tables(study)}
    assert tables["ap50"].rows[0].cells[1] == "15.2"
    assert tables["noise"].header[1:3] == ["Other seed", "Other seed and base training"]
    for interval in ("margin", "bounds", "std"):
        text = format_selected_table(tmp_path, interval=interval)
        assert "| MaskProto | 15.2 |" in text and "Equal scores" in text and "Bold" not in text
    assert build_live_plots(study)[0].data["views"][0]["panels"][0][1] == [[0, 15.2, None, None, 0]]


def test_sweep_keeps_caveats_daggers_and_seed_counts_of_its_variants(tmp_path, drawn_figures):
    labels = ("scalemix", "xqsa[count=10]", "xqsa[count=2]")
    results = make_results(tmp_path, labels, pretraining=dict.fromkeys(labels[1:], "resnet18"))
    edit_table(results, "scores", lambda rows: rows[(rows["method"] != labels[1]) | (rows["seed"] > 0)])
    text = format_selected_table(tmp_path, layout="sweep", interval="none")
    assert "| XQSA† | 61.0 | 56.5 (2/3) |" in text and "reconstructed" in text and "ScaleMix" not in text
    study = StudyResults(tmp_path)
    selected.render_selected_figure(study, Selection(layout="sweep"), "sweep")
    assert get_legend_labels(drawn_figures["sweep"]) == ["XQSA† (3, 2/3)"]
    assert "ScaleMix" not in get_footer(drawn_figures["sweep"])
    selected.render_selected_figure(study, Selection(methods=["scalemix"]), "complete")
    assert "seeds run" not in get_footer(drawn_figures["complete"])
    (plot,) = (plot for plot in build_live_plots(study) if plot.name == "ap_by_setting")
    assert [series["name"] for series in plot.data["series"]] == ["XQSA†"]


def test_sweep_of_reseeded_repeats_is_drawn(tmp_path, drawn_figures):
    labels = ("ffa[reseed=0]", "ffa[reseed=1]")
    results = make_results(tmp_path, labels, repeats={labels[1]: labels[0]})
    edit_table(results, "scores", lambda scores: scores.query("group == 'novel' and size == 'all'"))
    figures.render_study_figures(StudyResults(tmp_path))
    (ax,) = drawn_figures["ap50_by_setting_reseed_10shot"].axes
    np.testing.assert_allclose(ax.collections[0].get_offsets(), [[0, 51], [1, 56]])


def test_leaderboard_of_studies_separates_imported_scores_and_omits_cost_studies(tmp_path):
    make_results(tmp_path / "a", ("xqsa", "ffa"), name="same")
    second = make_results(tmp_path / "b", ("xqsa", "ffa"), name="same", pretraining={"ffa": "resnet18"})
    mark_imported(second, "xqsa")
    add_cost(make_results(tmp_path / "cost", ("cam",), seeds=(), protocol={"test_count": 0}))
    text = format_selected_table(tmp_path, interval="none")
    assert [line for line in text.splitlines() if line.startswith("| ")][1:] == [
        "| XQSA | 51.0 | not run |",
        "| XQSA (imported) | not run | 51.0 |",
        "| FFA† | **56.0** | **56.0** |",
    ]
    rows = read_csv(fsodbench.export_scores(tmp_path, tmp_path / "table.csv", methods=["ffa"]))
    assert rows[["study", "pretraining"]].to_numpy().tolist() == [["a", "dinov2"], ["b", "resnet18"]]
    with pytest.raises(UserError, match=r"`methods` must be a list, such as \['ffa'\]"):
        format_selected_table(tmp_path, methods="ffa")


def test_cost_table_of_23_methods_states_mixed_recipes_and_missing_latencies(tmp_path):
    results = make_results(
        tmp_path, BUILT_IN_METHODS, seeds=(), protocol={"test_count": 0, "recipe": "paper"}
    )
    add_cost(results)
    costs = results.read_table("cost").assign(recipe="paper")
    costs.loc[costs["method"] == "fsod_vfm", ["recipe", "latency_ms"]] = "foundation", np.nan
    results.write_table("cost", costs)
    study = StudyResults(tmp_path)
    table = annotate_table(build_cost_table(study), [study])
    (row,) = (row for row in table.rows if row.cells[0] == "FSOD-VFM")
    assert len(table.rows) == 23 and row.tag == "smaller models, COCO labels"
    assert (row.cells[1], row.cells[table.header.index("Latency (ms)")]) == ("foundation recipe", "")
    assert table.notes[0].startswith("Cost alone, paper recipe (foundation for some methods),")
    assert {"paper recipe", "foundation recipe"} <= table.definitions.keys()


@pytest.mark.parametrize(
    ("methods", "expected_notes"),
    [(["ffa"], []), (["ffa", "drd"], ["†More pre-training in DRD: also resnet18."])],
)
def test_pretraining_notes_name_only_displayed_methods(tmp_path, drawn_figures, methods, expected_notes):
    pretraining = {"drd": "dinov2 and resnet18", "cam": "dinov2 and resnet18", "tfa": "resnet50"}
    results = make_results(tmp_path, ("ffa", *pretraining), pretraining=pretraining)
    add_cost(results)
    edit_table(results, "cost", lambda costs: costs[costs["method"].isin(methods)])
    study = StudyResults(tmp_path)
    selected.render_selected_figure(study, Selection(methods=methods), "selected")
    texts = (
        get_footer(drawn_figures["selected"]),
        format_selected_table(tmp_path, methods=methods),
        to_markdown(build_cost_table(study)),
    )
    for text in texts:
        assert re.findall(r"†\w[^.]*\.", text) == expected_notes


def test_figure_footers_state_caveats_and_untimed_methods(tmp_path, drawn_figures):
    results = make_results(tmp_path, ("ffa", "xqsa"))
    edit_table(results, "scores", lambda scores: scores.query("group == 'novel' and size == 'all'"))
    add_details(results)
    add_cost(results)
    edit_table(results, "cost", lambda costs: costs.assign(fps=[20, np.nan], device=["Toy CPU", "Other CPU"]))
    figures.render_study_figures(StudyResults(tmp_path))
    assert {"learning", "level_draw_10shot"} <= drawn_figures.keys()
    assert all(get_footer(figure).endswith("XQSA: reconstruction.") for figure in drawn_figures.values())
    footer = get_footer(drawn_figures["ap50_by_cost_10shot"])
    assert "timed on Toy CPU, 1 thread, fp32; 1 method not timed" in footer


def test_shots_menu_applies_to_every_heatmap_figure(tmp_path, drawn_figures):
    add_heatmaps(make_results(tmp_path, ("meta_rcnn",), (1, 10)), examples=1)
    rendered = heatmaps.render_heatmap_figures(StudyResults(tmp_path))
    assert {figure.name: figure.filters["shots"] for figure in rendered} == {
        "class_score": "10",
        "detections": "10",
    }


def test_public_plots_reject_a_size_bin_without_objects(tmp_path):
    add_details(make_results(tmp_path))
    scores, errors = (fsodbench.load_results(tmp_path, name) for name in ("scores", "errors"))
    with pytest.raises(UserError, match="`value` is empty"):
        fsodbench.plot_ap_by_cost(scores.assign(value=np.nan, gmacs=1), Figure().subplots())
    with pytest.raises(UserError, match="`ap50_lost` is empty"):
        fsodbench.plot_error_types(errors.assign(ap50_lost=np.nan), Figure().subplots())
