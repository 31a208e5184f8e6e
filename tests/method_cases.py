"""Small replacements for the recipes' backbones, and an isolated registry for tests."""

import copy
import sys
from contextlib import contextmanager
from unittest import mock

from fsodbench.methods import registry
from fsodbench.methods.config.resolution import list_recipe_methods, resolve_settings
from fsodbench.methods.plugins.loader import PluginLoader

_RESNET = {"depth": 14, "width": 4, "weights": "random"}
_FROZEN = {"model": "test_resnet", "weights": "random", "outputs": [2, 3], "strides": [8, 16, 32]}
_PVT = {"weights": "random", "widths": [4, 4, 8, 8], "depths": [1, 1, 1, 1], "heads": [1, 1, 2, 2]}
_TRANSFORMER = {"width": 16, "hidden": 16, "encoder_layers": 2, "decoder_layers": 2, "queries": 8}
_SMALL_FROZEN = {"backbone": _FROZEN | {"principal": 32}, "support": {"side_px": 64}}
_SMALL_FPN = {"backbone": {"channels": 8}, "regions": {"hidden": 16}}

# Study settings, by recipe, that keep the recipe's parts and download nothing.
SMALL_BACKBONES = {
    "paper": {
        "support": {"side_px": 64},
        "methods": {
            **dict.fromkeys(("tfa", "fsce", "retentive", "fadi", "dcnet"), _SMALL_FPN),
            "mpsr": _SMALL_FPN | {"detector": {"scales": [(32, 0, 0), (48, 2, 1)]}},
            "meta_frcnn": {"backbone": _RESNET},
            "fct": {"backbone": _PVT},
            "meta_detr": {"backbone": _RESNET, "transformer": _TRANSFORMER},
            "defrcn": {"rescorer": {"model": "test_resnet", "weights": "random"}},
        },
        "detectors": {
            "rcnn": {
                "backbone": _RESNET,
                "rpn": {"width": 16, "anchor_strides": [1.5, 2], "candidates": 60, "proposals": 12},
                "detector": {"samples": 16},
            },
            "conditioned_rcnn": {
                "rpn": {"width": 16, "anchor_strides": [1.5, 2], "candidates": 60, "proposals": 4},
                "detector": {"samples": 8},
            },
            "fcos": {"backbone": _RESNET | {"channels": 16}, "head": {"width": 16, "groups": 4}},
        },
    },
    "laptop": _SMALL_FROZEN,
    "demo": _SMALL_FROZEN,
}


def list_trained_methods(recipe):
    """The recipe's methods that have a `loss`."""
    return [name for name in list_recipe_methods(recipe) if resolve_settings(name, recipe).stages]


@contextmanager
def isolate_registry(extra_path=None):
    """Registrations, plug-in modules and `sys.path` entries made inside are discarded afterwards."""
    registry.get_methods()
    parts = {slot: copy.copy(table) for slot, table in registry._parts.items()}
    initial_modules = set(sys.modules)
    loader = PluginLoader(registry._parts, registry._methods)
    with (
        mock.patch.dict(registry._methods),
        mock.patch.dict(registry._parts, parts),
        mock.patch.object(registry, "_plugins", loader),
        mock.patch.object(sys, "meta_path", list(sys.meta_path)),
        mock.patch.object(sys, "path", sys.path + ([str(extra_path)] if extra_path else [])),
    ):
        try:
            yield
        finally:
            loader._modules.unload_modules(loader._modules.sources.keys() - initial_modules)
