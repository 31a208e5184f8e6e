"""Error messages when there is no network and no cached weights."""

from pathlib import Path

import pytest
import torch
from miniatures import write_miniature
from tiny import write_study

from fsodbench.bench.profiling.profile import generate_noise_images
from fsodbench.errors import StudyError
from fsodbench.methods.backbones.trunk import Trunk
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import Support
from fsodbench.methods.io.model_file import SavedModel, save_model


@pytest.mark.parametrize(
    "command",
    [
        "run study.toml --workers 1",
        "fit birds --recipe demo --method meta_rcnn -o new.safetensors",
        "predict old.safetensors birds -o detections.json",
    ],
)
def test_offline_error_names_the_model_and_its_destination(command, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    write_miniature("voc", "birds", classes=("robin", "wren"))
    write_study("study.toml", recipe="demo", dataset={"name": "birds", "path": "birds", "novel": ["wren"]})
    settings = resolve_settings("meta_rcnn", "demo")
    support = Support(
        generate_noise_images((settings.support.side_px,) * 2), torch.ones(1, 1, 4), torch.arange(1)
    )
    save_model(
        Path("old.safetensors"), SavedModel(build_model(settings.parts, 1), settings, ("wren",), support)
    )

    status, output, errors = run_cli(*command.split())
    assert (status, output, errors.count("Error:")) == (2, "", 1)
    assert f"hf download timm/{settings.parts['backbone']['model']}" in errors
    assert "copy what is in `weights` to" in errors
    assert not any(
        Path(name).exists() for name in ("runs/study/scores.csv", "new.safetensors", "detections.json")
    )


def test_offline_error_names_both_models_of_a_trunk(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(
        StudyError, match=r"download timm/test_resnet.r160_in1k .* and `hf download timm/test_nfnet"
    ):
        Trunk("test_resnet", (2,), "pretrained", 8, ("test_nfnet", 8)).load_pretrained()
