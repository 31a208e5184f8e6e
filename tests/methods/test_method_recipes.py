"""Settings for one method in one recipe or study, by shot count in custom stages, and `base_stage_kind`."""

from dataclasses import asdict

import pytest
from method_cases import isolate_registry

from fsodbench.errors import StudyError
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import Settings
from fsodbench.methods.rcnn.detector import RCNN
from fsodbench.methods.registry import Method, register, register_method
from fsodbench.validation import parse_dataclass


@pytest.fixture
def probe_method():
    recipes = {name: {"base": {"steps": steps}} for name, steps in (("laptop", 11), ("own", 12), ("*", 13))}
    with isolate_registry():
        register_method(Method("probe", detector="rcnn", fusion="product", recipes=recipes))
        yield "probe"


@pytest.mark.parametrize(
    ("filename", "text", "expected"),
    [
        ("short.toml", 'extends = "laptop"', 11),
        ("own.toml", 'extends = "laptop"', 12),
        ("short.toml", 'extends = "tiny"', 13),
        ("short.toml", 'extends = "laptop"\nmethods.probe.base.steps = 14', 14),
    ],
)
def test_recipe_file_selects_its_name_then_its_parent_then_the_fallback(
    probe_method, tmp_path, filename, text, expected
):
    (tmp_path / filename).write_text(text, encoding="utf-8")
    assert resolve_settings(probe_method, str(tmp_path / filename)).base.steps == expected


def test_study_overrides_a_methods_recipe_table_and_can_address_one_method(probe_method):
    study = {"base": {"steps": 20}}
    assert [resolve_settings(probe_method, "laptop", x).base.steps for x in ({}, study)] == [11, 20]
    study["methods"] = {probe_method: {"base": {"steps": 21}}}
    assert [resolve_settings(name, "laptop", study).base.steps for name in (probe_method, "ffa")] == [21, 20]
    assert resolve_settings(probe_method, "laptop", study, {"base": {"steps": 22}}).base.steps == 22


def test_another_detector_gets_none_of_the_methods_recipe_table(probe_method):
    settings = resolve_settings(probe_method, "laptop", variant={"detector": {"kind": "fcos"}})
    assert settings.base == resolve_settings("frw", "laptop").base


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"tfaa": {}}, "did you mean 'tfa'"),
        ({"tfa": 3}, "a table of settings"),
        (["tfa"], "`methods` needs its section"),
        ({"tfa": {"steps": 3}}, "needs its section"),
        ({"tfa": {"detector": {"kind": "fcos"}}}, "defines a method"),
    ],
)
def test_invalid_method_table_is_rejected(methods, message):
    with pytest.raises(StudyError, match=message):
        resolve_settings("ffa", "paper", {"methods": methods})


def test_custom_stage_has_settings_by_shot_count_which_a_later_layer_overrides():
    def list_steps(settings):
        return [settings.select_shots(shots).custom_stages["association"].steps for shots in (1, 3, 30)]

    settings = resolve_settings("fadi", "paper")
    assert list_steps(settings) == [4000, 12_000, 20_000]
    assert list_steps(resolve_settings("fadi", "paper", variant={"association": {"steps": 2}})) == [2, 2, 2]
    assert parse_dataclass(Settings, asdict(settings), "") == settings


def test_base_stage_kind_keeps_only_the_base_classes_settings():
    base, finetune = resolve_settings("retentive", "tiny", variant={"detector": {"samples": 9}}).list_stages()
    assert [stage.parts["detector"]["kind"] for stage in (base, finetune)] == ["rcnn", "retentive"]
    assert base.parts["detector"]["samples"] == 9
    assert "consistency_weight" in finetune.parts["detector"].keys() - base.parts["detector"].keys()


def test_base_stage_kind_must_name_a_base_class():
    with isolate_registry():
        register("detector", "faulty")(type("Faulty", (RCNN,), {"base_stage_kind": "fcos"}))
        register_method(Method("faulty", detector="faulty"))
        with pytest.raises(StudyError, match="must name one of its base classes"):
            resolve_settings("faulty", "tiny")
