"""Runs MMDetection for fsodbench, in MMDetection's own environment: `python mmdet_server.py`.

A request on standard input is `(method, arguments)`, for a method of `Handler`. Its reply on standard output
is `(error, result)`, where `error` is a message or None. The script ends when its input does.
"""

from __future__ import annotations

import copy
import os
import sys
from collections import OrderedDict
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from itertools import cycle, islice
from pathlib import Path
from typing import Any

_DIRECTORY = Path(__file__).resolve().parent


class RequestError(Exception):
    """An error whose message is shown to the user unchanged."""


class Handler:
    """Holds one model. Each method imports what it needs, since `eval_map` runs without a compiled mmcv."""

    def eval_map(self, **arguments: Any) -> list[dict[str, Any]]:
        """The AP and the object count of each class."""
        from mmdet.evaluation import eval_map

        _, by_class = eval_map(logger="silent", nproc=1, **arguments)
        return [{"ap": result["ap"], "num_gts": result["num_gts"]} for result in by_class]

    def build_model(self, config_path: str, device: str) -> dict[str, Any]:
        """Build the model and its test pipeline, and describe them."""
        from mmdet.datasets import XMLDataset
        from mmdet.registry import DATASETS, MODELS
        from mmdet.utils import get_test_pipeline_cfg, register_all_modules
        from mmengine import Config
        from mmengine.dataset import Compose
        from mmengine.model import revert_sync_batchnorm

        register_all_modules()
        devices = _import_sibling("devices")
        try:
            self.device, warning = devices.resolve_device(device)
        except ValueError as error:
            raise RequestError(str(error)) from None
        devices.disable_tf32()
        try:
            config = Config.fromfile(config_path)
            self.model = revert_sync_batchnorm(MODELS.build(config.model))
            steps = copy.deepcopy(get_test_pipeline_cfg(config))
            steps[0]["type"] = "mmdet.LoadImageFromNDArray"
            self.pipeline = Compose([step for step in steps if "LoadAnnotations" not in str(step["type"])])
            dataset = config.test_dataloader.dataset
            while "pipeline" not in dataset:
                dataset = dataset.get("dataset") or dataset.datasets[0]
            reader = DATASETS.get(dataset.type) if isinstance(dataset.type, str) else dataset.type
            reads_voc_xml = issubclass(reader, XMLDataset)
        except Exception as error:  # A config is arbitrary code.
            message = f"MMDetection cannot use {config_path}: {type(error).__name__}: {error}"
            raise RequestError(message) from None
        return {
            "shapes": {key: tuple(x.shape) for key, x in self.model.state_dict().items()},
            "class_counts": {
                name: module.num_classes
                for name, module in self.model.named_modules()
                if _has_classes(module)
            },
            "reads_voc_xml": reads_voc_xml,
            "warning": warning,
        }

    def load_weights(self, arrays: dict[str, Any]) -> list[str]:
        """Returns the keys of `arrays` that the model does not use."""
        import torch

        state: Any = OrderedDict((key, torch.from_numpy(array)) for key, array in arrays.items())
        state._metadata = self.model.state_dict()._metadata  # Without versions, heads rename keys.
        unused_keys = list(self.model.load_state_dict(state, strict=False).unexpected_keys)
        self.model.to(self.device).eval()
        return unused_keys

    def detect_objects(self, bgr_pixels: Any) -> list[Any]:
        """Labels, boxes in the image's original pixels, and scores."""
        instances = self._run_model(self._prepare_batch(bgr_pixels))
        return [x.cpu().numpy() for x in (instances.labels, instances.bboxes, instances.scores)]

    def measure_cost(self, bgr_images: list[Any], threads: int | None) -> dict[str, Any]:
        """Counts for each image, from resized pixels to detections. It also warms up `time_images`."""
        import torch

        if torch.__version__ < "2.1":
            raise RequestError(
                f"Profiling needs torch 2.1 or later; {sys.executable} has {torch.__version__}."
            )
        measurement = _import_sibling("measurement")
        batches = [self._prepare_batch(pixels) for pixels in bgr_images]
        self.calls = calls = [partial(self._run_model, batch) for batch in batches]
        measurement.keep_freed_memory()
        if threads:
            torch.set_num_threads(threads)
        test_config = getattr(self.model, "test_cfg", None) or {}
        return {
            "sizes": [tuple(batch["inputs"][0].shape[1:]) for batch in batches],
            "parameters": measurement.count_parameters(self.model),
            "macs": [measurement.count_macs(call).macs for call in calls],
            "working_bytes": max(measurement.measure_peak_bytes(call, self.device) for call in calls),
            "weight_bytes": sum(x.nbytes for x in self.model.state_dict().values()),
            "proposals": test_config.get("rpn", {}).get("max_per_img"),
            "gpu_name": None if self.device == "cpu" else torch.cuda.get_device_name(self.device),
            "threads": torch.get_num_threads(),
        }

    def time_images(self, repeats: int) -> list[float]:
        """The milliseconds of `repeats` detections, on the images of `measure_cost` in turn."""
        time_call = _import_sibling("measurement").time_call
        return [time_call(call, self.device) for call in islice(cycle(self.calls), repeats)]

    def read_usage(self) -> dict[str, Any]:
        return dict(vars(_import_sibling("usage").read_usage()))

    def _prepare_batch(self, bgr_pixels: Any) -> dict[str, Any]:
        sample = self.pipeline({"img": bgr_pixels, "img_id": 0})
        return {key: [sample[key]] for key in ("inputs", "data_samples")}

    def _run_model(self, batch: dict[str, Any]) -> Any:
        import torch

        with torch.no_grad():
            return self.model.test_step(batch)[0].pred_instances


@lru_cache(maxsize=None)
def _import_sibling(name: str) -> Any:
    """Import a module of this directory under a private name, so that no import of a config collides."""
    spec: Any = spec_from_file_location(f"_fsodbench_{name}", _DIRECTORY / f"{name}.py")
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _has_classes(module: Any) -> bool:
    return isinstance(getattr(module, "num_classes", None), int)


def _describe_error(error: Exception) -> str:
    if isinstance(error, RequestError):
        return str(error)
    hint = " Its models need an mmcv compiled for that torch." if isinstance(error, ImportError) else ""
    return f"MMDetection failed in {sys.executable} ({type(error).__name__}: {error}).{hint}"


def serve_requests() -> None:
    # Libraries and configs print to standard output, so the replies move to a private descriptor.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _DIRECTORY]
    import_module("mmdet")
    messages = _import_sibling("messages")
    handler = Handler()
    replies.write(b"\n" + messages.HANDSHAKE)
    replies.flush()
    reply: tuple[str | None, Any]
    while True:
        try:
            method, arguments = messages.read_message(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = None, getattr(handler, method)(**arguments)
        except Exception as error:
            reply = _describe_error(error), None
        messages.write_message(replies, reply)


if __name__ == "__main__":
    serve_requests()
