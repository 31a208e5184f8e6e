"""timm models as frozen and as trained backbones, with random weights."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from fsodbench.bench.engine.training_step import group_parameters
from fsodbench.errors import StudyError
from fsodbench.methods import conformance
from fsodbench.methods.backbones.frozen import FrozenPyramid
from fsodbench.methods.backbones.timm_models import TimmFeatures
from fsodbench.methods.backbones.timm_pyramid import TimmPyramid
from fsodbench.methods.backbones.trunk import Trunk
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import Images
from fsodbench.methods.io.model_file import SavedModel, load_model, save_model
from fsodbench.methods.seeding import seed_global_rng
from fsodbench.methods.state import freeze_modules, load_pretrained

SWIN = "swin_tiny_patch4_window7_224"
TRAINED = {"kind": "timm", "model": "test_resnet", "weights": "random", "channels": 16}


@pytest.fixture(autouse=True)
def seed_weights():
    with seed_global_rng(0):
        yield


def save_weights(path, name, **options):
    weights = timm.create_model(name, **options).state_dict()
    save_file(weights, path)
    return weights


def create_images(*sizes):
    return Images.of([torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes])


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("test_vit", (2, 5)),
        ("deit_tiny_distilled_patch16_224", (1,)),
        ("eva02_tiny_patch14_224", (1,)),
        (SWIN, (1, 3)),
        ("swinv2_tiny_window8_256", (0, 2)),
        ("beit_base_patch16_224", (0, 1)),
        ("test_convnext", (1, 3)),
        ("test_efficientnet", (2, 4)),
        ("test_mambaout", (1, 3)),
        ("test_coatnet", (2, 4)),
        ("maxvit_pico_rw_256", (1, 4)),
        ("pvt_v2_b0", (0, 3)),
        ("inception_v3", (2, 4)),
    ],
)
def test_output_shapes_follow_from_input_shape_alone(name, outputs):
    with torch.device("meta"):  # It has no values, so reading one on the host would raise.
        features = TimmFeatures(name, outputs)
    for rows, columns in ((1, 2), (19, 5)):
        height, width = rows * features.strides[-1], columns * features.strides[-1]
        maps = features(torch.empty(2, 3, height, width, device="meta"))
        assert [x.shape for x in maps] == [
            (2, channels, height // stride, width // stride)
            for channels, stride in zip(features.channels, features.strides, strict=True)
        ]


@torch.no_grad()
def test_nhwc_outputs_equal_timm_at_native_size():
    features = TimmFeatures(SWIN, (0, 1)).eval()
    reference = timm.create_model(SWIN, features_only=True, out_indices=(0, 1)).eval()
    reference.load_state_dict(features.state_dict())
    x = torch.randn(1, 3, 224, 224)
    torch.testing.assert_close(features(x), [y.permute(0, 3, 1, 2) for y in reference(x)])


@torch.no_grad()
def test_stitched_maps_equal_those_of_separate_windows():
    features = TimmFeatures("test_vit_relpos", (1,)).eval()  # Windows of 160 pixels, or 10 cells.
    x = torch.randn(2, 3, 320, 352)
    (stitched,) = features(x)
    torch.testing.assert_close(stitched[1:, :, 10:, :10], features(x[1:, :, 160:, :160])[0])
    torch.testing.assert_close(stitched[:1, :, :10, 20:], features(x[:1, :, :160, 320:])[0])


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_trunk_weight_names_are_those_of_timm(name):
    reference = timm.create_model(name, features_only=True, out_indices=(1, 2))
    assert list(Trunk(name, (1, 2), "random", 16).state_dict()) == [
        f"model.{key}" for key in reference.state_dict()
    ]


def test_detail_model_is_read_at_stride_8():
    trunk = Trunk("test_vit", (1,), "random", 32, ("test_convnext", 8))
    assert [x.shape[2:] for x in trunk.compute_maps(create_images((64, 96)))] == [(8, 12), (4, 6)]


@pytest.mark.parametrize(
    ("backbone_type", "settings", "message"),
    [
        (FrozenPyramid, {"model": "test_resnt"}, "timm has no model .* test_resnet"),
        (FrozenPyramid, {"model": "test_resnet.typo"}, r"backbone\.model.* test_resnet\.r160_in1k"),
        (FrozenPyramid, {"model": SWIN}, r"backbone\.outputs = \[5, 11\].* 0 to 3.*\[4, 8, 16, 32\]"),
        (FrozenPyramid, {"model": SWIN, "outputs": (1, 3)}, r"backbone\.strides .* Use \[8, 16, 32\]"),
        (FrozenPyramid, {"model": "test_vit", "outputs": (5, -1)}, "distinct indices"),
        (FrozenPyramid, {"model": "test_vit", "outputs": ()}, r"backbone\.outputs = \[\]"),
        (FrozenPyramid, {"model": "test_vit", "outputs": (1,), "strides": ()}, r"Use \[8, 16, 32\]"),
        (
            FrozenPyramid,
            {"model": "test_vit", "outputs": (1,), "strides": (8, 16), "detail_model": "test_vit"},
            r"backbone\.detail_model .* stride 8",
        ),
        (TimmPyramid, {"model": "test_vit", "strides": (7, 14)}, r"Use \[8, 16, 32\]"),
        (TimmPyramid, {"model": "test_resnet", "strides": (8, 32)}, "must double"),
        (TimmPyramid, {"model": "test_resnet", "outputs": (1, 2), "strides": (8, 16)}, r"outputs = \[2\]"),
        (TimmPyramid, {"model": "pit_ti_224"}, r"not supported.*backbone\.outputs = \[1, 2\]"),
    ],
)
def test_invalid_setting_is_reported_with_valid_values(backbone_type, settings, message):
    with pytest.raises(StudyError, match=message):
        backbone_type(weights="random", **settings)


@pytest.mark.parametrize(
    ("settings", "strides"),
    [
        ({"model": "test_resnet"}, (8, 16, 32)),
        ({"model": "test_convnext", "outputs": (1, 3), "strides": (4, 8, 16, 32, 64)}, (4, 8, 16, 32, 64)),
        ({"model": "test_vit"}, (8, 16, 32)),
        ({"model": "test_vit", "outputs": (0, 1, 2, 3), "strides": (4, 8, 16, 32)}, (4, 8, 16, 32)),
        ({"model": "test_vit_relpos", "outputs": (1,)}, (8, 16, 32)),
    ],
)
def test_every_parameter_of_trained_pyramid_gets_a_gradient(settings, strides):
    backbone = TimmPyramid(weights="random", channels=8, **settings)
    levels = backbone(create_images((60, 100), (50, 128)))
    assert backbone.strides == strides
    assert [x.shape for x in levels] == [(2, 8, 64 // stride, 128 // stride) for stride in strides]
    sum(x.square().mean() for x in levels).backward()
    assert [name for name, x in backbone.named_parameters() if x.grad is None] == []
    assert next(backbone.body.parameters()).grad.any()


@pytest.mark.parametrize("freeze_batch_norm", [True, False])
def test_batch_norm_statistics_change_only_when_unfrozen(freeze_batch_norm):
    backbone = TimmPyramid(model="test_resnet", weights="random", freeze_batch_norm=freeze_batch_norm).train()
    backbone(create_images((64, 64)))
    assert bool(backbone.body.bn1.running_mean.any()) != freeze_batch_norm


def test_stochastic_depth_is_disabled_in_training():
    backbone = TimmPyramid(model=SWIN, weights="random", outputs=(1,), channels=8).train()
    first, *others = backbone(Images.of(create_images((32, 32)).pixels * 32))[0]
    torch.testing.assert_close(others, [first] * 31, atol=1e-4, rtol=1e-4)


def test_stage_can_freeze_and_scale_the_body():
    stage = {"frozen": ["backbone.body.layer1"], "lr_scales": {"backbone.body": 0.1}}
    settings = resolve_settings("tfa", "tiny", variant={"backbone": TRAINED, "base": stage})
    model, other_model = (build_model(settings.parts, 2) for _ in range(2))
    freeze_modules(model, settings.base.frozen)
    groups = group_parameters(model, settings.base)
    scaled = {x for group in groups if group["lr"] < settings.base.lr for x in group["params"]}
    body = model.backbone.body
    assert scaled == set(body.parameters()) - set(body.layer1.parameters())
    assert all(x.requires_grad for x in other_model.backbone.body.parameters())


@pytest.mark.parametrize("method", ["meta_rcnn", "frw"])
@pytest.mark.parametrize(
    "backbone",
    [TRAINED, {"model": SWIN, "outputs": [0], "strides": [4, 8, 16]}],
    ids=["trained", "frozen_swin"],
)
def test_both_detectors_pass_conformance_checks(method, backbone, monkeypatch):
    monkeypatch.delitem(conformance.CHECKS, "overfits_two_images")
    assert set(conformance.check_method(method, {"backbone": backbone}).values()) == {None}


def test_model_file_holds_trained_weights_and_no_path(tmp_path):
    weights_path, model_path = tmp_path / "private-weights.safetensors", tmp_path / "model"
    expected = save_weights(weights_path, "test_resnet", num_classes=3)["layer1.0.conv1.weight"]
    variant = {"backbone": TRAINED | {"weights": str(weights_path)}}
    fixture = conformance.Fixture(resolve_settings("meta_rcnn", "tiny", variant=variant))
    model = fixture.build_model()
    assert not torch.equal(model.backbone.body.layer1[0].conv1.weight, expected)
    load_pretrained(model)
    assert model.list_pretraining() == ["test_resnet (private-weights.safetensors)"]
    save_model(model_path, SavedModel(model, fixture.settings, ("a", "b", "c"), fixture.support))
    weights_path.unlink()

    assert b"private-weights" not in model_path.read_bytes()
    loaded = load_model(model_path).model
    assert torch.equal(loaded.backbone.body.layer1[0].conv1.weight, expected)
    torch.testing.assert_close(*(fixture.detect_objects(x)[0].scores for x in (loaded, model)))


def test_weights_of_another_model_are_rejected(tmp_path):
    save_weights(path := tmp_path / "weights.safetensors", "test_vit")
    for part in (
        Trunk("test_resnet", (2,), str(path), 8),
        TimmPyramid(model="test_resnet", weights=str(path)),
    ):
        with pytest.raises(StudyError, match=r"backbone\.weights"):
            part.load_pretrained()


def test_pretraining_includes_the_default_tag():
    assert TimmPyramid(model="test_resnet").pretraining == "test_resnet.r160_in1k"
