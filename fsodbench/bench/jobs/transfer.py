"""Transferring a source model to a target dataset, whose classes replace those of the source."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fsodbench.errors import StudyError
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.io.model_file import read_model_file
from fsodbench.methods.registry import find_part
from fsodbench.methods.stages import PartSettings
from fsodbench.methods.state import get_model_state
from fsodbench.validation import select_changed_settings

REVISION = 1


def remove_classes(weights: Mapping[str, Tensor], parts: PartSettings) -> dict[str, Tensor]:
    """`weights` for the model of `parts` with no class, to which `add_classes` then adds the target's.

    A tensor whose size depends on the class count keeps its last entries: a classifier's background row.
    """
    shapes = {key: x.shape for key, x in get_model_state(build_model(parts, class_count=0)).items()}
    return {
        key: x[tuple(slice(size - kept, None) for size, kept in zip(x.shape, shapes[key], strict=True))]
        for key, x in weights.items()
        if key in shapes
    }


def validate_source_model(path: Path, parts: PartSettings) -> None:
    """Raise `StudyError` unless the model file at `path` can initialise the model of `parts`.

    The detector and the backbone must match. A part that only one of the two models has is allowed.
    """
    if not path.is_file():
        raise StudyError(f"`source_model` must be a model file, and there is no file {path}.")
    tensors, header = read_model_file(path)
    stored, expected = (_describe_architecture(table) for table in (header["settings"]["parts"], parts))
    for name in sorted(stored.keys() | expected.keys()):
        if stored.get(name) != expected.get(name):
            raise StudyError(
                f"`{name}` is {stored.get(name, 'the default')} in {path}, but "
                f"{expected.get(name, 'the default')} in the study; set it as the model file does."
            )
    for key, x in get_model_state(build_model(parts, len(header["classes"]))).items():
        if key in tensors and tensors[key].shape != x.shape:
            raise StudyError(
                f"{key} has the shape {list(tensors[key].shape)} in {path}, but {list(x.shape)} in the "
                "study; use the recipe and settings of the model file."
            )


def _describe_architecture(parts: PartSettings) -> dict[str, object]:
    """The detector's kind and the backbone's non-default settings, by user-facing name."""
    description: dict[str, object] = {"detector.kind": parts["detector"]["kind"]}
    if backbone := dict(parts.get("backbone", {})):
        kind = backbone.pop("kind")
        changed = select_changed_settings(find_part("backbone", kind), backbone, "backbone")
        changed.pop("weights", None)  # A shared model file omits the path of local weights.
        description |= {f"backbone.{name}": value for name, value in (changed | {"kind": kind}).items()}
    return description
