"""Stage lists, stage hooks, and the settings of single stages."""

import pytest
import torch
from plugin_cases import (
    BASE_CLASSES,
    NOVEL_CLASSES,
    list_failed_checks,
    make_variant,
    plan_methods,
    run_methods,
)

from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.registry import find_part

CLASS_COUNT = len(BASE_CLASSES) + len(NOVEL_CLASSES)
AUXILIARY_LOSS = {"kind": "auxiliary"}
# One step of plain SGD changes each weight by its learning rate times its gradient.
SGD_STEP = {"steps": 1, "optimiser": "sgd", "lr": 0.5, "weight_decay": 0.0}


@pytest.fixture(scope="module")
def study(run_module_study):
    return run_module_study(
        [
            "meta_rcnn",
            make_variant(
                "three_stages", "meta_rcnn", stages=["base", "finetune", "refine"], refine={"lr": 0.01}
            ),
            make_variant("base_only", "frw", stages=["base"]),
            make_variant("base_parts", "meta_rcnn", base={"parts": {"detector": {"samples": 4}}}),
            make_variant("finetune_parts", "meta_rcnn", finetune={"parts": {"detector": {"samples": 4}}}),
            make_variant("auxiliary", "meta_rcnn", region_loss=AUXILIARY_LOSS),
            make_variant(
                "frozen",
                "meta_rcnn",
                region_loss=AUXILIARY_LOSS,
                finetune={"frozen": ["region_loss.norm", "rpn"]},
            ),
            make_variant("late_loss", "meta_rcnn", finetune={"parts": {"region_loss": AUXILIARY_LOSS}}),
            make_variant("sgd", "meta_rcnn", finetune=SGD_STEP),
            make_variant(
                "scaled", "meta_rcnn", finetune=SGD_STEP | {"lr_scales": {"rpn": 0.5, "rpn.conv": 2}}
            ),
            make_variant("dropped", "meta_rcnn", finetune=SGD_STEP | {"drops": [0], "drop_factor": 0.25}),
        ]
    )


def list_changed_weights(before, after, prefix=""):
    names = [name for name in before if name.startswith(prefix)]
    assert names
    return [name for name in names if not torch.equal(before[name], after[name])]


def compute_update(study, label, module):
    """What fine-tuning added to the weights of a module, as one vector."""
    before, after = study.read_stage_weights(label)
    return torch.cat([(after[x] - before[x]).flatten() for x in before if x.startswith(f"{module}.")])


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("staged", None),
        ("meta_rcnn", {"region_loss": AUXILIARY_LOSS}),
        ("meta_rcnn", {"finetune": {"parts": {"region_loss": AUXILIARY_LOSS}}}),
    ],
    ids=["hooks", "region_loss", "finetune_region_loss"],
)
def test_staged_method_passes_conformance_checks(method, settings):
    assert list_failed_checks(method, settings) == []


def test_hooks_enclose_each_stage_and_their_changes_are_stored(tmp_path):
    plan_methods(tmp_path, ["staged"])  # Loads the plug-in.
    events = find_part("detector", "staged").events
    events.clear()
    study = run_methods(tmp_path, ["staged"])
    expected = []
    for name, data, step_count, class_count in [
        ("base", "base", 3, len(BASE_CLASSES)),
        ("refine", "base", 2, len(BASE_CLASSES)),
        ("finetune", "shots", 3, CLASS_COUNT),
    ]:
        steps = [("step", name, step, class_count) for step in range(step_count)]
        expected += [("start", name, data), *steps, ("finish", name, data)]
    assert events == expected
    assert [int(x["finished_stage_count"]) for x in study.read_stage_weights("staged")] == [1, 2, 3]


def test_random_values_in_start_stage_depend_only_on_the_seed(run_module_study):
    first, second = (run_module_study(["staged"]).read_stage_weights("staged")[-1] for _ in range(2))
    assert first["random_value"] > 0
    assert list_changed_weights(first, second) == []


def test_seeds_share_a_custom_stage_on_base_data(tmp_path):
    first, second = plan_methods(tmp_path, ["staged"], seeds=[0, 1]).runs.values()
    assert [a.key == b.key for a, b in zip(first.trainings, second.trainings, strict=True)] == [
        True,
        True,
        False,
    ]


def test_custom_stage_on_shots_continues_from_shared_stages(study):
    assert study.list_training_keys("three_stages")[:2] == study.list_training_keys("meta_rcnn")
    _, finetuned, refined = study.read_stage_weights("three_stages")
    assert list_changed_weights(finetuned, refined, "head.")
    # Three AdamW steps at lr = 0.01 bound the change, so no weight was initialised again.
    assert max((refined[name] - finetuned[name]).abs().max() for name in refined) < 0.031


def test_base_only_method_detects_novel_classes_with_base_weights(study):
    assert list_changed_weights(*study.read_stage_weights("base_only")) == []
    assert CLASS_COUNT - 1 in set(study.read_detections("base_only")["label"])


def test_stage_parts_affect_only_their_stage(study):
    base, finetuned = study.read_stage_weights("meta_rcnn")
    assert list_changed_weights(base, study.read_stage_weights("base_parts")[0])
    assert study.list_training_keys("finetune_parts")[0] == study.list_training_keys("meta_rcnn")[0]
    assert list_changed_weights(finetuned, study.read_stage_weights("finetune_parts")[1])


def test_part_that_a_stage_adds_gets_the_defaults_of_its_kind():
    variant = {"finetune": {"parts": {"aggregator": {"kind": "drd", "support_pool": 4}}}}
    aggregator = resolve_settings("meta_rcnn", "tiny", variant=variant).list_stages()[-1].parts["aggregator"]
    assert (aggregator["key_width"], aggregator["support_pool"]) == (16, 4)  # The recipe's are 16 and 2.


def test_frozen_modules_keep_weights_and_batch_norm_statistics(study):
    assert "region_loss.norm.running_mean" in list_changed_weights(*study.read_stage_weights("auxiliary"))
    base, finetuned = study.read_stage_weights("frozen")
    assert list_changed_weights(base, finetuned, ("region_loss.norm.", "rpn.")) == []
    assert list_changed_weights(base, finetuned, "regions.")


def test_region_loss_is_trained_and_grows_with_the_classes(study):
    base, finetuned = study.read_stage_weights("auxiliary")
    assert [len(x["region_loss.rows"]) for x in (base, finetuned)] == [len(BASE_CLASSES), CLASS_COUNT]
    assert finetuned["region_loss.rows"][-1].any()
    assert list_changed_weights(study.read_stage_weights("meta_rcnn")[0], base, "regions.")


def test_region_loss_in_finetune_parts_reuses_base_training(study):
    assert study.list_training_keys("late_loss")[0] == study.list_training_keys("meta_rcnn")[0]
    rows = study.read_stage_weights("late_loss")[1]["region_loss.rows"]
    assert len(rows) == CLASS_COUNT
    assert rows.any()


@pytest.mark.parametrize(
    ("label", "module", "factor"),
    [
        ("scaled", "rpn.conv", 2),
        ("scaled", "rpn.objectness", 0.5),
        ("scaled", "regions", 1),
        ("dropped", "rpn", 0.25),
        ("dropped", "regions", 0.25),
    ],
)
def test_learning_rate_factor_scales_the_sgd_update(study, label, module, factor):
    expected = factor * compute_update(study, "sgd", module)
    assert expected.abs().max() > 1e-4
    torch.testing.assert_close(compute_update(study, label, module), expected, rtol=1e-3, atol=1e-6)
