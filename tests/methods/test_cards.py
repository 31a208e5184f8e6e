"""The method cards and the guides are consistent with the code."""

import re
import tomllib

import pytest
from checkout import ROOT
from method_cases import isolate_registry
from tiny import write_study

from fsodbench.bench.config.study import read_study
from fsodbench.methods.catalogue import list_built_in_methods
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.registry import load_plugin


@pytest.mark.parametrize("method", list_built_in_methods())
def test_every_method_has_a_card_in_the_index(method):
    assert (ROOT / "methods" / f"{method}.md").is_file()
    assert f"({method}.md)" in (ROOT / "methods" / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["adding-a-method.md", "papers.md"])
def test_documented_study_variants_build(tmp_path, page):
    (example,) = re.findall(
        r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL
    )
    study, _ = read_study(write_study(tmp_path / "example.toml", **tomllib.loads(example)))
    with isolate_registry():
        load_plugin(ROOT / "methods" / "template.py")
        for variant in study.list_variants():
            assert build_model(
                resolve_settings(variant.method, "tiny", variant=variant.settings).parts, class_count=2
            ).uses_support
