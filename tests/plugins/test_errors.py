"""A mistake in a plug-in or its settings is reported by name when the study is planned."""

import pytest
from method_cases import isolate_registry
from plugin_cases import make_variant, plan_methods

from fsodbench.errors import StudyError

PLUGIN_TEMPLATE = """
from fsodbench.methods.contract import FewShotDetector
from fsodbench.methods.registry import Method, register, register_method

@register("detector", "faulty")
class Faulty(FewShotDetector):
    stages = ()

    def __init__(self, *parts, nms_iou: float = 0.5):
        super().__init__()

    def detect(self, images, memory):
        return []

    {member}

register_method(Method("faulty", detector="faulty"))
"""


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("weighted", {"detector": {"sample": 4}}, r"did you mean 'detector\.samples'"),
        ("weighted", {"detector": {"loss_weight": "high"}}, r"`detector\.loss_weight` cannot be 'high'"),
        ("tfa", {"stages": "base"}, "`stages` must be a list of distinct names"),
        ("tfa", {"stages": ["base", "base"]}, "`stages` must be a list of distinct names"),
        ("tfa", {"stages": ["finetune", "base"]}, "base data must precede"),
        ("tfa", {"stages": ["base", "rpn"]}, "`stages` cannot hold 'rpn'"),
        ("tfa", {"refine": {"steps": 1}}, "section.*'refine'"),
        ("staged", {"refine": {"data": "novel"}}, r"`refine\.data` cannot be 'novel'"),
        ("staged", {"refine": {"rewind": 0.5}}, r"key 'refine\.rewind'"),
        ("tfa", {"finetune": {"frozen": ["backbon"]}}, "'backbon'; did you mean 'backbone'"),
        ("tfa", {"finetune": {"lr_scales": {"rpm": 2}}}, "`lr_scales`.*'rpm'; did you mean 'rpn'"),
        ("tfa", {"finetune": {"lr_scales": {"rpn": 0}}}, r"`finetune\.lr_scales` cannot be"),
        ("tfa", {"finetune": {"drop_factor": -1}}, r"`finetune\.drop_factor` cannot be -1"),
        ("tfa", {"finetune": {"parts": {"rpm": {"samples": 1}}}}, r"`finetune\.parts`.*did you mean 'rpn'"),
        ("tfa", {"finetune": {"parts": {"rpn": {"sample": 1}}}}, r"'finetune\.parts\.rpn\.sample'"),
        (
            "tfa",
            {"finetune": {"parts": {"region_loss": {"weight": 1}}}},
            r"`finetune\.parts\.region_loss\.kind`",
        ),
        (
            "tfa",
            {"finetune": {"parts": {"regions": {"hidden": 8}}}},
            r"'finetune'.*changes the shape of regions",
        ),
        ("tfa", {"base": {"parts": {"detector": {"kind": "fcos"}}}}, r"`base\.parts\.detector\.kind`"),
        ("tfa", {"detector": {"rpn_gradient_scale": -1}}, r"`detector\.rpn_gradient_scale` cannot be -1"),
        ("tfa", {"region_loss": {"weight": 1}}, r"`region_loss\.kind` is missing"),
        ("frw", {"region_loss": {"kind": "auxiliary"}}, "section.*'region_loss'"),
        ("tfa", {"rescorer": {"kind": "color"}}, "rescorer 'color'; did you mean 'colour'"),
        ("tfa", {"rescorer": {"kind": "colour", "weigth": 1}}, r"did you mean 'rescorer\.weight'"),
        ("open_vocabulary", {"backbone": {"principal": 8}}, "section.*'backbone'"),
        ("nearest_prototype", {"stages": ["finetune"]}, "'finetune' needs a `loss` method"),
        ("nearest_prototype", {"finetune": {"steps": 5}}, r"`finetune` is set, but `stages` = \[\]"),
    ],
)
def test_invalid_setting_is_rejected(tmp_path, method, settings, message):
    with pytest.raises(StudyError, match=message):
        plan_methods(tmp_path, [make_variant("variant", method, **settings)])


def test_zero_shots_are_rejected_for_a_detector_that_needs_supports(tmp_path):
    with pytest.raises(StudyError, match="`shots` cannot hold 0: nearest_prototype"):
        plan_methods(tmp_path, ["open_vocabulary", "nearest_prototype"], shots=[0])


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ('stages = ("base", "finetune")', "'base' needs a `loss` method"),
        ("detect = FewShotDetector.detect", "Faulty must define `detect`"),
        ('slots = ("backbone",)', r"Faulty\.slots must .*'detector'"),
        ('slots = ("backbone", "detector")', r"Faulty\.assemble does not make .*'backbone'"),
        (
            'assemble = classmethod(lambda cls, make, _: make("backbone"))',
            r"'backbone'.* not in Faulty\.slots",
        ),
        ('inference_settings = ("nms",)', r"Faulty\.inference_settings.*'nms'"),
    ],
)
def test_invalid_detector_class_is_rejected(tmp_path, member, message):
    plugin = tmp_path / "faulty_plugin.py"
    plugin.write_text(PLUGIN_TEMPLATE.format(member=member))
    with isolate_registry(), pytest.raises(StudyError, match=message):
        plan_methods(tmp_path, ["faulty"], plugins=[plugin])
