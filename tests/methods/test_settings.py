"""Precedence of settings layers, validation messages, class pairing and ablation settings."""

import pytest
import torch

from fsodbench.errors import StudyError
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.conformance import Fixture
from fsodbench.methods.contract import Batch, Target, Targets
from fsodbench.methods.rcnn.sampling import draw_pairs
from fsodbench.methods.registry import find_part, get_methods


def test_later_layers_override_earlier_layers():
    study = {"base": {"steps": 7, "lr": 0.5}, "detectors": {"fcos": {"base": {"steps": 8}}}}
    assert resolve_settings("ffa", "paper").base.steps == 20_000
    assert resolve_settings("ffa", "paper", study).base.steps == 7
    assert resolve_settings("xqsa", "paper", study).base.steps == 8
    base = resolve_settings("xqsa", "paper", study, {"base": {"steps": 9}}).base
    assert (base.steps, base.lr, base.batch) == (9, 0.5, 8)


def test_part_table_applies_only_to_its_kind():
    study = {"parts": {"ffa": {"key_width": 12}}}
    assert resolve_settings("ffa", "paper", study).parts["aggregator"]["key_width"] == 12
    assert resolve_settings("drd", "paper", study).parts["aggregator"]["key_width"] == 256
    assert (
        resolve_settings("ffa", "paper", study, {"aggregator": {"key_width": 3}}).parts["aggregator"][
            "key_width"
        ]
        == 3
    )


def test_paper_recipe_has_fpd_schedule_for_each_shot_count():
    stages = [resolve_settings("ffa", "paper").select_shots(shots).finetune for shots in (1, 2, 3, 5, 10)]
    assert [x.steps for x in stages] == [800, 1200, 1600, 2000, 3000]
    assert ["rpn.conv" in x.frozen for x in stages] == [True, True, False, False, False]


def test_finetune_override_applies_to_every_shot_count():
    overrides = {"finetune": {"steps": 5, "by_shots": {"2": {"steps": 6}}}}
    for settings in (
        resolve_settings("ffa", "paper", overrides),
        resolve_settings("ffa", "paper", variant=overrides),
    ):
        assert [settings.select_shots(shots).finetune.steps for shots in (1, 2, 10)] == [5, 6, 5]
        assert "rpn.conv" in settings.select_shots(1).finetune.frozen
    assert resolve_settings("tfa", "paper").select_shots(1).finetune.frozen == ("backbone", "rpn", "regions")


def test_detector_override_selects_that_detectors_defaults():
    settings = resolve_settings("ffa", "paper", variant={"detector": {"kind": "fcos"}})
    assert [settings.parts[slot]["kind"] for slot in ("backbone", "aggregator", "fusion")] == [
        "resnet_fpn",
        "ffa",
        "nlf",
    ]
    assert settings.base == resolve_settings("xqsa", "paper").base


@pytest.mark.parametrize("recipe", ["paper", "laptop", "demo", "tiny"])
def test_methods_of_one_detector_have_equal_data_settings_and_schedule(recipe):
    for detector in ("rcnn", "fcos"):
        method_settings = [
            resolve_settings(name, recipe)
            for name, x in get_methods().items()
            if issubclass(find_part("detector", x.detector), find_part("detector", detector))
            and not (recipe == "paper" and recipe in x.recipes)  # Those follow their own papers.
        ]
        assert (
            len({(x.query, x.support, x.base, x.finetune.steps, x.finetune.lr) for x in method_settings}) == 1
        )


@pytest.mark.parametrize(
    ("study", "variant", "message"),
    [
        ({}, {"aggregator": {"queries_per_clas": 3}}, "did you mean 'aggregator.queries_per_class'"),
        ({}, {"agregator": {"shots": "mean"}}, "did you mean 'aggregator'"),
        ({}, {"aggregator": {"kind": "xqas"}}, "did you mean 'xqsa'"),
        ({}, {"aggregator": {"kind": ["ffa"]}}, "Unknown aggregator"),
        ({}, {"aggregator": {"shots": "median"}}, "'weighted' or 'mean'"),
        ({}, {"aggregator": {"kind": "drd", "key_width": 0}}, "greater than 0"),
        ({}, {"queries_per_class": 3}, "`aggregator.queries_per_class`"),
        ({"base": {"lr": float("nan")}}, {}, "`base.lr` cannot be nan"),
        ({"base": {"steps": True}}, {}, "not true or false"),
        ({"base": {"drops": 100}}, {}, "a list, in square brackets"),
        ({"base": {"augment": {"flip": 2}}}, {}, "`base.augment.flip`"),
        ({"finetune": {"by_shots": {"ten": {}}}}, {}, "takes shot counts"),
        ({"finetune": {"by_shots": {"10": 500}}}, {}, "a table of settings"),
        ({"parts": {"xqas": {}}}, {}, "did you mean 'xqsa'"),
        ({"parts": {"xqsa": {"merg": "none"}}}, {}, "did you mean 'parts.xqsa.merge'"),
        ({"parts": {"ffa": 3}}, {}, "a table of settings"),
        ({"detectors": {"rcn": {}}}, {}, "did you mean 'rcnn'"),
        ({"fusion": {"kind": "product"}}, {}, "that method's own `settings`"),
        ({"other_objects": "skip"}, {}, "'ignore' or 'background'"),
    ],
)
def test_invalid_setting_error_names_the_correction(study, variant, message):
    with pytest.raises(StudyError) as error:
        resolve_settings("ffa", "paper", study, variant)
    assert message in str(error.value)


def test_build_model_is_seeded_and_preserves_global_rng_state():
    settings = resolve_settings("ffa", "tiny")
    state = torch.get_rng_state()
    first, repeated, other = (build_model(settings.parts, 3, seed).aggregator.queries for seed in (1, 1, 2))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("pairing", "expected"),
    [("class_specific", [{1}]), ("random", [{0, 1, 2}]), ("balanced", [{1}, {0, 1, 2}])],
)
def test_pairing_samples_present_class_random_class_or_both(pairing, expected):
    objects = [Target(torch.ones(2, 4), torch.tensor([5, 5]), torch.zeros(0, 4), seed) for seed in range(40)]
    pairs = draw_pairs(Targets.stack(objects, box_capacity=4), torch.tensor([2, 5, 7]), pairing)
    assert [set(column) for column in pairs.T.tolist()] == expected


ABLATIONS = {
    "meta_rcnn": ["detector.pairing=random", "detector.pairing=balanced", "fusion.kind=nlf"],
    "ffa": [
        "fusion.kind=product",
        "aggregator.queries_per_class=2",
        "aggregator.transfer=false",
        "aggregator.shots=mean",
        "aggregator.form=equations",
    ],
    "xqsa": [
        "aggregator.cross_scale=false",
        "aggregator.merge=concat_linear",
        "aggregator.merge=none",
        "aggregator.attenuation=support",
        "aggregator.attenuation=off",
        "aggregator.shots=per_shot",
    ],
    "dana": ["aggregator.spatial=false"],
}


@pytest.mark.parametrize("method", ABLATIONS)
def test_each_ablation_gives_a_distinct_finite_loss(method):
    totals = []
    for override in [None, *ABLATIONS[method]]:
        slot, key, value = override.replace("=", ".").split(".") if override else (None,) * 3
        fixture = Fixture(resolve_settings(method, "tiny", variant=override and {slot: {key: value}}))
        loss = sum(
            fixture.build_model().loss(Batch(fixture.images, fixture.targets, fixture.support)).values()
        )
        loss.backward()
        assert loss.isfinite()
        totals.append(loss.item())
    assert len(set(totals)) == len(totals)
