"""The guide's Python examples train and predict, and the recipe page's file resolves."""

import re

from checkout import ROOT
from miniatures import write_miniature
from plugin_cases import run_methods
from torchvision.models import detection

from fsodbench.methods.config.resolution import resolve_settings

GUIDE_METHODS = [
    "cosine_rcnn",
    "by_recipe",
    "weighted_rcnn",
    "three_stages",
    "contrastive",
    "decoupled",
    "rescored",
    "coco_ssd",
]


def read_code_blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


def test_every_method_in_the_guide_runs_in_a_study(tmp_path, monkeypatch):
    source = read_code_blocks("adding-a-method.md", "python")
    assert re.findall(r'Method\("(\w+)"', source) == GUIDE_METHODS
    plugin = tmp_path / "guide_examples.py"
    plugin.write_text(source, encoding="utf-8")
    random_network = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, topk_candidates=3)
    monkeypatch.setattr(detection, "ssdlite320_mobilenet_v3_large", lambda weights: random_network)
    data = write_miniature("voc", tmp_path / "data", 2, classes=("cat", "dog", "bird"))

    study = run_methods(
        tmp_path,
        GUIDE_METHODS,
        plugins=[ROOT / "methods" / "template.py", plugin],
        dataset={"name": "animals", "path": str(data), "novel": ["bird"]},
        shots=[1],
    )
    assert all(len(study.read_detections(method)) for method in GUIDE_METHODS)
    assert study.list_training_keys("contrastive")[0] == study.list_training_keys("rescored")[0]


def test_documented_recipe_file_overrides_its_parent(tmp_path):
    path = tmp_path / "short.toml"
    path.write_text(read_code_blocks("recipes.md", "ini"), encoding="utf-8")
    settings = resolve_settings("xqsa", str(path))
    assert (settings.base.steps, settings.finetune.steps, settings.finetune.ways) == (600, 800, 4)
