"""The shipped studies of the papers' tables: their settings, and a run of each on a generated miniature."""

import math
from dataclasses import replace

import pandas as pd
import pytest
from miniatures import write_miniature
from tiny import write_study

from fsodbench.bench.config.shipped_studies import list_shipped_paths
from fsodbench.bench.config.study import read_study
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.stages import initialise_weights, specify_trainings, train_stage
from fsodbench.bench.planning.plan import plan_study
from fsodbench.bench.planning.request import Request, resolve_study
from fsodbench.data.datasets import open_dataset
from fsodbench.data.sampling.shots import sample_shots
from fsodbench.data.sampling.training_sets import build_base_set, build_shot_set
from fsodbench.errors import StudyError
from fsodbench.methods.config.resolution import list_recipe_methods, resolve_settings
from fsodbench.methods.state import get_model_state
from fsodbench.reports.tables.papers import LAYOUTS

STUDIES = {name: study for name in list_shipped_paths() if (study := read_study(name)[0]).paper_table}
QUICK_STUDY_SHOTS = {"fpd-table4": "3", "xqsa-table1-dior": "10"}


def resolve_paper_settings(study, method, variant=None):
    return resolve_settings(method, "paper", STUDIES[study].settings.get("paper"), variant)


def list_schedules(settings):
    schedules = [stage.schedule for stage in settings.list_stages()]
    return [(x.batch, x.lr, x.steps, x.warmup_steps, x.drops) for x in schedules]


@pytest.mark.parametrize(
    ("dataset", "ways", "score_threshold"),
    [("voc", 3, 0.1), ("coco", 5, 0.1), ("dota", 3, 0.05), ("dior", 3, 0.05)],
)
def test_fcos_finetuning_length_and_score_threshold_match_aaf(dataset, ways, score_threshold):
    settings = resolve_paper_settings(f"xqsa-table1-{dataset}", "xqsa").select_shots(10)
    # AAF counts its episodes at batch size 8, and runs them at batch size 4.
    episode_count = 10_000 // -(-ways * 10 // 8)
    steps_per_episode = -(-ways * 10 // 4)
    assert (settings.finetune.ways, settings.finetune.steps) == (ways, episode_count * steps_per_episode)
    assert settings.parts["detector"].get("score_threshold", 0.05) == score_threshold


def test_every_table_has_a_study_with_the_labels_that_it_reads():
    assert {study.paper_table for study in STUDIES.values()} == {*LAYOUTS, "fpd:figure5"}
    for study in STUDIES.values():
        if layout := LAYOUTS.get(study.paper_table):
            assert {variant.label for variant in study.list_variants()} == {
                label for label, _ in layout.method_labels.values()
            }


@pytest.mark.parametrize("recipe", ["paper", "laptop"])
@pytest.mark.parametrize("name", STUDIES)
def test_variants_have_distinct_settings(name, recipe):
    study = STUDIES[name]
    resolved = [
        resolve_settings(variant.method, recipe, study.settings.get(recipe), variant.settings)
        for variant in study.list_variants()
        if recipe == "paper" or variant.method in list_recipe_methods(recipe)
    ]
    assert len(set(map(repr, resolved))) == len(resolved)
    assert study.recipe == "paper"


def test_another_recipe_skips_the_methods_that_it_lacks_unless_they_are_selected(tmp_path, caplog):
    study = write_study(tmp_path / "study.toml", methods=["meta_rcnn", "fct"])
    assert list(resolve_study(Request(study=study, recipe="demo")).variants) == ["meta_rcnn"]
    assert "Skipping fct: the demo recipe" in caplog.text
    with pytest.raises(StudyError, match="demo recipe has no rpn for fct"):
        resolve_study(Request(study=study, recipe="demo", methods=["fct"]))


@pytest.mark.parametrize(
    ("study", "shots", "base", "finetune"),
    [  # batch, lr, steps, warmup_steps, drops
        ("fpd-table1", 10, (8, 0.005, 20_000, 500, (17_000,)), (12, 0.001, 3000, 0, ())),
        ("fpd-table2", 10, (8, 0.004, 110_000, 1000, (92_000,)), (8, 0.001, 10_000, 200, ())),
        ("fpd-table2", 30, (8, 0.004, 110_000, 1000, (92_000,)), (8, 0.001, 18_000, 0, ())),
    ],
)
def test_fpd_schedules_match_released_code(study, shots, base, finetune):
    settings = resolve_paper_settings(study, "ffa").select_shots(shots)
    assert list_schedules(settings) == [base, finetune]
    is_coco = STUDIES[study].dataset.name == "coco"
    assert (settings.support.mode, settings.parts["backbone"]["pad_to"]) == (
        ("fpd_coco", 32) if is_coco else ("fpd_voc", 1)
    )


TFA_VOC_BASE = (16, 0.02, 18_000, 100, (12_000, 16_000))
TFA_COCO_BASE = (16, 0.02, 110_000, 1000, (85_000, 100_000))
META_FRCNN_FINETUNE = (8, 0.001, 3000, 200, (2000,))
MPSR_VOC = [(4, 0.005, 36_000, 500, (24_000, 32_000)), (4, 0.005, 2000, 500, (1300, 1700))]
MPSR_COCO = [(4, 0.005, 80_000, 500, (56_000, 70_000)), (4, 0.005, 8000, 500, (5600, 7000))]


@pytest.mark.parametrize(
    ("table", "method", "shots", "expected"),
    [  # batch, lr, steps, warmup_steps, drops
        (1, "tfa", 2, [TFA_VOC_BASE, (16, 0.001, 8000, 10, (7000,))]),
        (1, "fsce", 3, [TFA_VOC_BASE, (16, 0.001, 8000, 200, (4000, 6000))]),
        (1, "retentive", 10, [TFA_VOC_BASE, (16, 0.05, 6000, 100, ())]),
        (1, "fadi", 1, [TFA_VOC_BASE, (16, 0.001, 4000, 0, (3000,)), (16, 0.001, 3000, 0, (2500,))]),
        (1, "defrcn", 5, [(16, 0.02, 15_000, 100, (10_000, 13_300)), (16, 0.01, 2500, 0, (2000,))]),
        (1, "mpsr", 1, MPSR_VOC),
        (1, "dcnet", 10, MPSR_VOC),
        (1, "vfa", 1, [(32, 0.02, 18_000, 100, (12_000, 16_000)), (32, 0.001, 400, 0, ())]),
        (1, "fsdetview", 3, [(32, 0.005, 18_000, 100, (16_000,)), (32, 0.005, 500, 0, ())]),
        (
            1,
            "meta_frcnn",
            10,
            [
                (8, 0.002, 20_000, 1000, (15_000,)),
                *[(8, 0.001, 10_000, 1000, (7500,))] * 2,
                META_FRCNN_FINETUNE,
            ],
        ),
        (
            2,
            "meta_frcnn",
            10,
            [
                (8, 0.002, 40_000, 1000, (30_000,)),
                *[(8, 0.001, 20_000, 1000, (15_000,))] * 2,
                META_FRCNN_FINETUNE,
            ],
        ),
        (
            1,
            "fct",
            10,
            [
                (8, 2e-4, 18_000, 100, (12_000, 16_000)),
                (8, 2e-5, 10_000, 500, (7500,)),
                (8, 2e-5, 5000, 200, ()),
            ],
        ),
        (1, "meta_detr", 1, [(32, 2e-4, 25_000, 0, (22_500,)), (16, 1.5e-4, 1400, 100, (700, 1200))]),
        (2, "tfa", 30, [TFA_COCO_BASE, (16, 0.001, 240_000, 10, (216_000,))]),
        (2, "fsce", 10, [(16, 0.02, 90_000, 1000, (70_000, 80_000)), (16, 0.001, 30_000, 200, (20_000,))]),
        (2, "retentive", 30, [TFA_COCO_BASE, (16, 0.05, 20_000, 1000, ())]),
        (
            2,
            "fadi",
            30,
            [TFA_COCO_BASE, (16, 0.001, 20_000, 0, (16_000,)), (16, 0.001, 30_000, 500, (26_000,))],
        ),
        (2, "defrcn", 30, [TFA_COCO_BASE, (16, 0.01, 12_000, 0, (9600,))]),
        (2, "mpsr", 30, MPSR_COCO),
        (2, "dcnet", 30, MPSR_COCO),
        (2, "vfa", 30, [(16, 0.005, 110_000, 1000, (85_000, 100_000)), (16, 0.001, 20_000, 0, ())]),
        (2, "fsdetview", 10, [(32, 0.01, 80_000, 500, ()), (32, 0.001, 5000, 0, ())]),
    ],
)
def test_compared_methods_have_their_own_schedules(table, method, shots, expected):
    assert list_schedules(resolve_paper_settings(f"fpd-table{table}", method).select_shots(shots)) == expected


@pytest.mark.parametrize(
    ("dataset", "ways", "flip"), [("voc", 3, 0), ("coco", 5, 0), ("dota", 3, 0.5), ("dior", 3, 0.5)]
)
def test_xqsa_flips_only_aerial_images_vertically_and_has_five_ways_on_coco(dataset, ways, flip):
    settings = resolve_paper_settings(f"xqsa-table1-{dataset}", "xqsa")
    for stage in (settings.base, settings.finetune):
        assert (stage.ways, stage.augment.vertical_flip, stage.augment.crop) == (ways, flip, 0.5)


@pytest.mark.parametrize(
    "names",
    [
        ("fpd-table1", "fpd-table3", "fpd-table4", "fpd-table5"),
        ("fpd-table2", "fpd-table5-coco"),
        ("xqsa-table1-dota", "xqsa-table2"),
    ],
)
def test_studies_that_share_trainings_have_equal_settings(names):
    first, *rest = (STUDIES[name] for name in names)
    for other in rest:
        assert other.scoring == first.scoring
        for variant in other.list_variants():
            own, shared = (
                resolve_settings(variant.method, "paper", study.settings.get("paper"), variant.settings)
                for study in (other, first)
            )
            assert own == shared
        assert replace(other.dataset, splits=first.dataset.splits) == first.dataset


def test_shot_side_px_restricts_shots_to_one_size_bin(tmp_path):
    variants = [
        {"name": "xqsa", "label": label, "settings": {"finetune.shot_side_px": sides}}
        for label, sides in (("small", [0, 21]), ("large", [21, 999]))
    ]
    dataset = {"name": "voc", "novel": ["bird"], "base": ["cat"]}
    study = write_study(tmp_path / "sizes.toml", methods=variants, dataset=dataset)
    plan = plan_study(study, write_miniature("voc", tmp_path / "voc", objects_per_class=12))
    small, large = plan.runs.values()
    assert small.trainings[0].key == large.trainings[0].key
    for run_jobs, is_small in ((small, True), (large, False)):
        objects = run_jobs.inference.shots.images.objects
        assert (objects.area_px[objects.label >= 0] < 21**2).tolist() == [is_small] * 4


def assert_table_is_written(request, run_cli, tmp_path, name, shots):
    study = STUDIES[name]
    out = tmp_path / "out"
    if study.paper_table != "fpd:5":  # The only table with cost columns.
        request.getfixturevalue("force_scores_only")
    monkeypatch = request.getfixturevalue("monkeypatch")
    for function_name in ("render_study_figures", "render_heatmap_figures"):  # No paper table uses them.
        monkeypatch.setattr(f"fsodbench.reports.build.{function_name}", lambda study: [])
    data = write_miniature(study.dataset.name, tmp_path / "data", max(map(int, shots.split(","))))
    options = ["--recipe", "tiny", "--seeds", 0, "--shots", shots, "--workers", 1, "--threads", 1]
    status, _, errors = run_cli("run", name, "--data", data, "--out", out, *options)
    assert status == 0, errors
    stem = study.paper_table.replace(":", "_table").replace("tablefigure", "figure")
    assert "not a reproduction" in (out / "tables" / f"{stem}.md").read_text()
    table = pd.read_csv(out / "tables" / f"{stem}.csv", keep_default_na=False)
    if study.paper_table == "fpd:figure5":
        assert set(table["queries"]) == {1, 3, 5, 7, 9}
        assert (out / "figures" / "fpd_figure5.pdf").exists()
        return
    measured = table.loc[table["source"].str.startswith("measured")]
    assert set(zip(measured["method"], measured["variant"], strict=True)) == set(
        LAYOUTS[study.paper_table].method_labels
    )
    assert (out / "figures" / "xqsa_figure1.pdf").exists() == (study.paper_table == "xqsa:1")


@pytest.mark.parametrize(("name", "shots"), QUICK_STUDY_SHOTS.items())
def test_study_writes_its_paper_table(request, run_cli, tmp_path, name, shots):
    assert_table_is_written(request, run_cli, tmp_path, name, shots)


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_every_study_writes_its_paper_table_at_all_shot_counts(request, run_cli, tmp_path, name):
    assert_table_is_written(request, run_cli, tmp_path, name, ",".join(map(str, STUDIES[name].shots)))


@pytest.mark.slow
@pytest.mark.parametrize("method", list_recipe_methods("paper"))
def test_paper_recipe_trains_two_steps_per_stage_at_full_size(tmp_path, method):
    study_by_method = {"ffa": "fpd-table2", "frw": "xqsa-table1-coco", "xqsa": "xqsa-table1-dota"}
    steps = {"steps": 2, "batch": 1, "support_shots": 2, "augment": {"short_sides_px": []}}
    stages = resolve_settings(method, "paper").stages
    overrides = {"backbone": {"weights": "random"}, **dict.fromkeys(stages, steps)}
    settings = resolve_paper_settings(study_by_method.get(method, "fpd-table1"), method, overrides)
    train = open_dataset(write_miniature("voc", tmp_path)).train.with_classes(["cat", "dog", "bird"])
    base = build_base_set(train, train.classes[:2], settings.other_objects)
    shots = build_shot_set(train, sample_shots(train, train.classes, 2, seed=0), settings.other_objects)
    runtime = Runtime.from_options()
    specs = specify_trainings(settings, base, 0, shots, 0)
    weights = initialise_weights(specs[0], runtime)
    losses = []
    for spec in specs:
        saved, stage_losses = train_stage(spec, weights, runtime)
        weights = get_model_state(saved.model)
        losses += stage_losses
    assert len(losses) == 2 * len(stages)
    assert all(map(math.isfinite, losses))
