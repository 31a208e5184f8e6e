"""Test images' regions are computed once for each base model, if fine-tuning cannot change them."""

import pytest
from runner_cases import read_outputs, run_study, write_scene_study

from fsodbench.bench.engine.region_cache import RegionCache
from fsodbench.methods.rcnn.detector import RCNN

FROZEN_REGION_SETTINGS = {"finetune": {"frozen": ["backbone", "rpn", "regions"]}}


@pytest.fixture
def image_counts(monkeypatch):
    """The number of images in each call of `RCNN.find_regions`."""
    calls = []
    find_regions = RCNN.find_regions
    monkeypatch.setattr(RCNN, "find_regions", lambda model, x: calls.append(len(x)) or find_regions(model, x))
    return calls


@pytest.mark.parametrize(
    "method", ["tfa", {"name": "meta_rcnn", "settings": FROZEN_REGION_SETTINGS}], ids=["tfa", "meta_rcnn"]
)
def test_frozen_regions_are_computed_once_per_base_model(
    scene_data, tmp_path, monkeypatch, image_counts, method
):
    study = write_scene_study(
        tmp_path, scene_data, methods=[method], shots=[1, 2], seeds=[0, 1], base_seeds=[0, 1]
    )
    run_study(study, tmp_path / "cached")
    assert sum(image_counts) == 4 * 2  # Test images times base models.
    monkeypatch.setenv("FSODBENCH_HOME", str(tmp_path / "other"))
    monkeypatch.setattr(RegionCache, "create_if_applicable", lambda *_: None)
    run_study(study, tmp_path / "uncached")
    assert read_outputs(tmp_path / "cached") == read_outputs(tmp_path / "uncached")


def test_trainable_or_support_dependent_regions_are_not_cached(scene_data, tmp_path, image_counts):
    outcome = run_study(
        write_scene_study(
            tmp_path, scene_data, methods=["meta_rcnn", {"name": "ffa", "settings": FROZEN_REGION_SETTINGS}]
        )
    )[1]
    assert not outcome.failures and not image_counts
