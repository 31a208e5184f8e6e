"""Any detector, with its supports, as one ONNX graph from an image's bytes to its detections."""

import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from typing import NoReturn

import torch
from onnxscript import ir
from torch import Tensor, nn

from fsodbench.errors import UserError
from fsodbench.methods.contract import FewShotDetector, Images, Memory, Size
from fsodbench.methods.inference import apply_rescorer
from fsodbench.methods.io.onnx_operators import OPSET_VERSION, build_translation_table, letterbox
from fsodbench.methods.ops.backend import StaticBackend, use_backend
from fsodbench.methods.ops.constants import TensorCache

_MAX_WEIGHT_BYTES = 2**31 - 2**24  # Protocol Buffers encode at most 2 GiB.


class _DetectionGraph(nn.Module):
    def __init__(
        self, model: FewShotDetector, memory: Memory, size: Size, antialias: bool, box_offset_px: float
    ) -> None:
        super().__init__()
        self.model = model
        self.memory = memory
        self.size = size
        self.antialias = antialias
        self.box_offset_px = box_offset_px

    def detect(self, images: Images) -> tuple[Tensor, Tensor, Tensor]:
        (result,) = apply_rescorer(self.model, self.model.detect(images, self.memory), images, self.memory)
        return result.boxes + self.box_offset_px, result.scores, result.labels

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pixels, extents, original_extents = letterbox(image, *self.size, self.antialias)
        return self.detect(Images(extents, original_extents, pixels, get_sources=_reject_source_access))


def _reject_source_access() -> NoReturn:
    raise NotImplementedError(
        "It reads the image at its original resolution, but a graph has one fixed size."
    )


@torch.no_grad()
def encode_onnx_model(
    model: FewShotDetector,
    memory: Memory,
    size: Size,
    metadata: Mapping[str, object],
    *,
    antialias: bool,
    box_offset_px: float = 0.0,
) -> bytes:
    """The file's content, for a model on the CPU that runs at `size`. `metadata` values become JSON."""
    graph = _DetectionGraph(model, memory, size, antialias, box_offset_px).eval()
    with use_backend(StaticBackend()), TensorCache(is_inference=True).activate():
        # An eager pass fills the caches of derived tensors, which tracing would fill with fake ones.
        graph.detect(Images.of([torch.zeros(3, *size)]))
        try:
            with _silence_exporter():
                program = torch.onnx.export(
                    graph,
                    (torch.zeros(*size, 3, dtype=torch.uint8),),
                    input_names=["image"],
                    output_names=["boxes", "scores", "labels"],
                    opset_version=OPSET_VERSION,
                    dynamic_shapes=({0: "height", 1: "width"},),
                    custom_translation_table=build_translation_table(),
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(
                f"{type(model).__name__} cannot be exported to ONNX. Its `detect` must not read tensor "
                f"values on the host, and must use only operators that ONNX has. The cause: {cause}"
            ) from error
    assert program is not None
    exported = program.model
    ir.passes.common.ClearMetadataAndDocStringPass()(exported)  # Its stack traces hold local paths.
    weights = [value.const_value for value in exported.graph.initializers.values()]
    if (weight_bytes := sum(x.nbytes for x in weights if x is not None)) > _MAX_WEIGHT_BYTES:
        raise UserError(f"The weights take {weight_bytes / 2**30:.1f} GiB, but an ONNX file holds 2 GiB.")
    exported.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    return bytes(program.model_proto.SerializeToString())


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """The exporter logs its passes and deprecations, and prints the partial graph of a failure."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
