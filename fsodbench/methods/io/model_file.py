"""The model file: settings, classes, weights and, for `predict`, encoded supports."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import Tensor

from fsodbench.data.files import format_truncated_list
from fsodbench.data.overwrite import OVERWRITE_HINT
from fsodbench.errors import UserError
from fsodbench.methods.backbones.pvt import PVT
from fsodbench.methods.backbones.resnet import CaffeResNet
from fsodbench.methods.backbones.timm_pyramid import TimmPyramid
from fsodbench.methods.config.parts import find_detector_type
from fsodbench.methods.config.settings import Settings
from fsodbench.methods.contract import FewShotDetector, Images, Memory, Support
from fsodbench.methods.inference import encode_support
from fsodbench.methods.io.tensor_file import FORMAT_VERSION, read_tensors, select_prefix, write_tensors
from fsodbench.methods.state import get_cacheable_trunk, get_model_state, restore_model
from fsodbench.validation import parse_dataclass

_MEMORY_PREFIX, _TRUNK_PREFIX = "/memory/", "/trunk/"
_MODEL_HEADER_KEYS = frozenset({"settings", "classes", "notes", "max_detections"})


@dataclass(frozen=True)
class SavedModel:
    """A model file's content."""

    model: FewShotDetector
    settings: Settings
    classes: tuple[str, ...]
    # Pixel crops in label order: `save_model` encodes them, and `load_model` sets them only for version 1.
    # A study's models have no supports; they are loaded from the study's data.
    support: Support | None = None
    notes: dict[str, Any] = field(default_factory=dict)  # Plain values, such as a suggested threshold.
    memory: Memory | None = None  # The encoded supports of a loaded version 2 file.
    shot_count: int = 0  # Supports per class in a loaded file.


def check_output(
    out: Path,
    classes: Sequence[str] | None = None,
    converted_from: str | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Raise unless a model file can be written to `out`. Call it before any work.

    Without `overwrite`, an existing file must be a model with the same `converted_from` note (None for
    `fit`) and the same `classes`. Pass None for `classes` until they are known.
    """
    if out.is_dir():
        raise UserError(f"{out} is a directory; name a file such as {out / 'model.safetensors'}.")
    if out.exists() and not out.is_file():
        raise UserError(f"{out} is not a regular file; choose another path.")
    if not overwrite and out.exists() and out.stat().st_size:
        try:
            _, header = read_model_file(out)
        except UserError:
            raise UserError(f"{out} exists and is not a model; {OVERWRITE_HINT}.") from None
        if classes is not None and set(header["classes"]) != set(classes):
            raise UserError(
                f"{out} is a model of other classes ({format_truncated_list(header['classes'])}); "
                f"{OVERWRITE_HINT}."
            )
        if (source := header["notes"].get("converted_from")) != converted_from:
            origin = f"converted from {source}" if source else "trained by fsodbench"
            raise UserError(f"{out} is a model {origin}; {OVERWRITE_HINT}.")
    out.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=out.parent).close()


def check_shareable(settings: Settings) -> None:
    """Raise if a file with this detector's encoded supports would hold pixels of the training images."""
    kind = settings.parts["detector"]["kind"]
    if find_detector_type(kind).keeps_support_pixels:
        raise UserError(
            f"The {kind} detector needs its supports' pixels, and a model or ONNX file must not hold "
            "training images. Run it in a study, and pass that study to `fsodbench predict`."
        )


def save_model(path: Path, saved: SavedModel) -> None:
    """Write a model file. One with supports is made to be shared: it holds no pixels and no local path.

    Call it outside autocast, so that the supports are encoded in float32 and serve either precision.
    """
    tensors = get_model_state(saved.model)
    settings = saved.settings
    support = saved.support
    header = {"classes": saved.classes, "notes": saved.notes, "max_detections": saved.model.max_detections}
    if support is None:
        write_tensors(path, tensors, {"settings": asdict(settings), **header})
        return
    check_shareable(settings)
    memory = encode_support(saved.model.eval(), support)
    shot_count = support.boxes.shape[1]
    settings, trunk_tensors = _embed_local_weights(saved.model, settings)
    tensors |= {_TRUNK_PREFIX + key: x for key, x in trunk_tensors.items()}
    tensors[f"{_MEMORY_PREFIX}labels"] = memory.labels
    for name, table in memory.get_tables().items():
        tensors |= {f"{_MEMORY_PREFIX}{name}/{key}": x for key, x in table.items()}
    write_tensors(
        path, tensors, {"settings": asdict(settings), **header, "shot_count": shot_count}, FORMAT_VERSION
    )


def _embed_local_weights(model: FewShotDetector, settings: Settings) -> tuple[Settings, dict[str, Tensor]]:
    """Settings without a `backbone.weights` path, and the frozen trunk's tensors that replace that file."""
    trunk = get_cacheable_trunk(model)
    backbone = settings.parts.get("backbone", {})
    has_path = backbone.get("weights") not in (None, "pretrained", "random")
    if not has_path or not (
        trunk or isinstance(getattr(model, "backbone", None), CaffeResNet | PVT | TimmPyramid)
    ):
        return settings, {}
    parts = settings.parts | {"backbone": backbone | {"weights": "random"}}
    return replace(settings, parts=parts), trunk.state_dict() if trunk else {}


def read_model_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header, without building the model."""
    tensors, header = read_tensors(path)
    if not header.keys() >= _MODEL_HEADER_KEYS:
        raise UserError(f"{path} is not a model file.")
    return tensors, header


def load_model(path: Path) -> SavedModel:
    """The model on the CPU, in evaluation mode. Opening the file runs no code."""
    tensors, header = read_model_file(path)
    settings = parse_dataclass(Settings, header["settings"], "")
    classes = tuple(header["classes"])
    weights = {key: x for key, x in tensors.items() if not key.startswith("/")}
    model = restore_model(settings.parts, len(classes), weights)
    model.max_detections = header["max_detections"]
    if (trunk := get_cacheable_trunk(model)) and (trunk_tensors := select_prefix(tensors, _TRUNK_PREFIX)):
        for name, child in trunk.named_children():  # All trunks of a process share these modules.
            setattr(trunk, name, copy.deepcopy(child))
        trunk.load_state_dict(trunk_tensors)
    saved = SavedModel(model, settings, classes, notes=header["notes"])
    if "/crops" in tensors:  # Version 1.
        crops = Images.of(tensors["/crops"].unbind())
        support = Support(crops, tensors["/boxes"], torch.arange(len(classes)), class_names=classes)
        return replace(saved, support=support, shot_count=support.boxes.shape[1])
    if encoded := select_prefix(tensors, _MEMORY_PREFIX):
        memory = Memory(encoded["labels"], class_names=classes)
        for name, table in memory.get_tables().items():
            table.update(select_prefix(encoded, f"{name}/"))
        return replace(saved, memory=memory, shot_count=header["shot_count"])
    return saved
