"""An MMDetection 3 detector, from its config and checkpoint. The model runs in MMDetection's environment.

A config is a Python file and runs as one. The checkpoint is read in this process, without running anything in
it, which the older torch of that environment may be unable to do.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fsodbench.errors import UserError
from fsodbench.methods.io.checkpoints import Checkpoint, read_checkpoint
from fsodbench.mmdet_client import MMDetServer, start_server
from fsodbench.standalone.usage import Usage


@dataclass(frozen=True)
class MMDetector:
    """Its methods take [H, W, 3] RGB pixels."""

    server: MMDetServer
    classes: tuple[str, ...]
    unused_keys: list[str]  # Of the checkpoint.
    offset_px: int  # mmdet's VOC reader subtracts 1 from every coordinate, and its models learn that.

    def detect_objects(self, pixels: NDArray[np.uint8]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Labels, boxes in the image's original pixels, and scores."""
        labels, boxes, scores = self.server.call_method("detect_objects", bgr_pixels=pixels[..., ::-1])
        return labels, boxes + self.offset_px, scores

    def measure_cost(self, images: Sequence[NDArray[np.uint8]], threads: int | None) -> Any:
        return self.server.call_method(
            "measure_cost", bgr_images=[x[..., ::-1] for x in images], threads=threads
        )

    def time_images(self, repeats: int) -> Any:
        """The milliseconds of `repeats` detections on the images of `measure_cost`."""
        return self.server.call_method("time_images", repeats=repeats)

    def read_usage(self) -> Usage:
        return Usage(**self.server.call_method("read_usage"))


@contextmanager
def open_detector(
    config: Path, checkpoint: Path, classes: Sequence[str], device: str, python: str | Path | None
) -> Iterator[MMDetector]:
    """`classes` names the model's outputs in order; by default they come from the checkpoint."""
    for path in (config, checkpoint):
        if not path.is_file():
            raise UserError(f"There is no file {path}.")
    if config.suffix != ".py":
        raise UserError(f"{config} is not a config: give the .py file first, then the checkpoint.")
    with torch.serialization.safe_globals(_TRAINING_LOG):
        stored = read_checkpoint(checkpoint)
    with start_server(python) as server:
        model = server.call_method("build_model", config_path=str(config.absolute()), device=device)
        if model["warning"]:
            print(model["warning"], file=sys.stderr)
        _check_shapes(model["shapes"], stored, f"{checkpoint} does not fit {config}")
        names = tuple(map(str, classes or _get_class_names(stored, checkpoint)))
        _check_class_names(names, model["class_counts"])
        # NumPy has no bfloat16.
        tensors = {key: x.float() if x.is_floating_point() else x for key, x in stored.tensors.items()}
        unused_keys = server.call_method(
            "load_weights", arrays={key: x.numpy(force=True) for key, x in tensors.items()}
        )
        yield MMDetector(server, names, unused_keys, int(model["reads_voc_xml"]))


class _Stub:
    def __init__(self, *_: object) -> None:
        pass


# mmengine pickles its training log into a checkpoint, with calls to `getattr`. These stubs discard it.
_TRAINING_LOG: list[Any] = [
    (_Stub, "mmengine.logging.history_buffer.HistoryBuffer"),
    (_Stub, "builtins.getattr"),
]


def _check_shapes(shapes: Mapping[str, tuple[int, ...]], stored: Checkpoint, message_prefix: str) -> None:
    """Require every weight, where mmdet would warn and leave some random."""
    if mismatched_keys := [
        key for key, x in stored.tensors.items() if key in shapes and shapes[key] != x.shape
    ]:
        key = mismatched_keys[0]
        actual = tuple(stored.tensors[key].shape)
        raise UserError(f"{message_prefix}: {key} has shape {actual}, expected {shapes[key]}.")
    if missing := [key for key in shapes if key not in stored.tensors and "num_batches_tracked" not in key]:
        raise UserError(f"{message_prefix}: it lacks {len(missing)} tensors, such as {missing[0]}.")


def _get_class_names(stored: Checkpoint, path: Path) -> Sequence[str]:
    metadata = {key.lower(): value for key, value in stored.meta.get("dataset_meta", {}).items()}
    names: Sequence[str] = metadata.get("classes") or stored.meta.get("CLASSES") or ()
    if not names:
        raise UserError(f"{path} does not name its classes; give them in order with --classes.")
    return names


def _check_class_names(names: Sequence[str], class_counts: Mapping[str, int]) -> None:
    """`class_counts` holds `num_classes` by module name."""
    if len(set(names)) < len(names):
        raise UserError("The model has duplicate class names; give distinct ones with --classes.")
    head_counts = {count for module, count in class_counts.items() if "bbox_head" in module.split(".")[-2:]}
    if head_counts - {len(names)}:
        raise UserError(
            f"The model has {max(head_counts)} classes but {len(names)} names; give all with --classes."
        )
