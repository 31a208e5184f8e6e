"""The contract between the runner and every method: these base classes, and the types in `batches`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from fsodbench.methods.batches import (
    Batch,
    BoxBatch,
    Boxes,
    Images,
    Memory,
    Pyramid,
    Size,
    Support,
    SupportFeatures,
    Target,
    Targets,
)
from fsodbench.methods.stages import StageSpec

__all__ = [
    "Batch",
    "BoxBatch",
    "Boxes",
    "ExternalModel",
    "FewShotDetector",
    "Images",
    "Make",
    "Memory",
    "Part",
    "Pyramid",
    "Rescorer",
    "Size",
    "StageSpec",
    "Support",
    "SupportFeatures",
    "Target",
    "Targets",
]
Make = Callable[..., Any]  # make(slot, *context) builds the part that the settings name for a slot.


class Part(nn.Module):
    """A registered component. Its keyword-only constructor arguments are its settings."""

    revision: ClassVar[int] = 1  # Increment it when a change alters the numbers: job keys depend on it.
    # Settings that no training reads, and settings that base training does not read. Those stages get their
    # defaults, so varying one repeats no such stage. Subclasses do not inherit either list.
    inference_settings: ClassVar[tuple[str, ...]] = ()
    finetune_settings: ClassVar[tuple[str, ...]] = ()

    def load_pretrained(self) -> None:
        """Fetch the weights that training starts from. Construction alone downloads nothing."""

    def start_stage(self, stage: StageSpec) -> None:
        """Called before a stage's first step, after any new classes were added."""

    def finish_stage(self, stage: StageSpec) -> None:
        """Called after a stage's last step, before its weights are stored."""


class ExternalModel(Part):
    """A frozen third-party model. Checkpoints and model files omit it, and call `load_pretrained` instead."""

    pretraining = "none"  # Names its weights in reports.

    def train(self, mode: bool = True) -> Self:
        self.requires_grad_(False)
        return super().train(False)


class Rescorer(Part, ABC):
    """Changes the detections of any detector at test time. It takes no part in training."""

    def encode(self, support: Support) -> dict[str, Tensor]:
        """Becomes `memory.rescorer`. Row n of every tensor depends on class n alone."""
        return {}

    @abstractmethod
    def forward(self, detections: Boxes, image: Images, memory: Memory) -> Boxes:
        """New detections for one image, in its original pixels and in any order."""


class FewShotDetector(Part, ABC):
    """The contract of every method. A model keeps no support state, so it serves any episode.

    Only `detect` is required. A detector with `stages` also needs `loss`.
    """

    slots: ClassVar[tuple[str, ...]] = ("detector",)  # The parts that `assemble` makes.
    optional_slots: ClassVar[
        tuple[str, ...]
    ] = ()  # `make` returns None for these, unless settings name a kind.
    stages: ClassVar[tuple[str, ...]] = ("base", "finetune")  # Empty for a training-free method.
    stored_names: ClassVar[dict[str, str]] = {}  # Child modules whose name in model files differs.
    # The kind of a base class that replaces this detector in stages on base data, so that methods share
    # those jobs. Subclasses do not inherit it.
    base_stage_kind: ClassVar[str | None] = None
    conformance_settings: ClassVar[dict[str, Any]] = {}  # Defaults that `check_method` adds.
    uses_support = True
    keeps_support_pixels = False  # Whether `encode` returns pixels, which no shareable file may hold.
    # Whether every suppression in `detect` but the last selects proposals, in resized pixels.
    selects_proposals_by_nms = False
    is_deterministic = False  # Whether no seed affects it, so that runs on the same shots share their jobs.
    allows_zero_shots = False  # Whether it can detect from `class_names` alone.
    max_detections = 100  # For each image. The runner raises it where the training images are denser.
    rescorer: Rescorer | None

    @classmethod
    def assemble(cls, make: Make, classes: int) -> Self:
        """Build the parts, then the detector, with heads for this many classes."""
        detector: Self = make("detector")
        return detector

    def calibrate(self, batches: Iterable[Images]) -> None:
        """Compute statistics of unlabelled training images, once, before any training."""
        if "backbone" in self.slots:
            self.get_submodule("backbone").calibrate(batches)  # type: ignore[operator]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Named scalars whose sum is minimised."""
        raise NotImplementedError(f"{type(self).__name__} needs a `loss` method, or `stages = ()`.")

    def add_classes(self, support: Support) -> None:
        """Grow to all the classes of `support`, which is in label order. Called once, after base training."""

    def fit_shots(self, examples: Iterable[tuple[Images, Target]]) -> None:
        """Fit what needs no gradient, after `add_classes`.

        `examples` yields each shot image once, alone and not augmented, and can be iterated repeatedly.
        """

    def encode(self, support: Support) -> Memory:
        """Encode a support set, once for any number of images."""
        return Memory(support.labels)

    @abstractmethod
    def detect(self, images: Images, memory: Memory) -> Sequence[Boxes]:
        """Detect the classes of `memory`."""

    @property
    def proposals(self) -> int | None:
        """The maximum number of regions that are scored in an image; None for a dense detector."""
        return None

    def list_pretraining(self) -> list[str]:
        """Its pretrained models. The first is part of the protocol: it may have seen the novel classes."""
        names = (getattr(module, "pretraining", "none") for module in self.modules())
        models = dict.fromkeys(model for name in names for model in name.split(" and "))
        return [model for model in models if model != "none"] or ["none"]

    @property
    def region_parts(self) -> tuple[str, ...]:
        """The parts that compute an image's regions independently of the supports, if there are such.

        Where all stages on shots freeze them, the runner splits `detect` into the two calls below, and caches
        the result of the first for all shot counts and seeds.
        """
        return ()

    def find_regions(self, images: Images) -> tuple[Tensor, ...]:
        """Tensors [B, R, D] that describe each image's regions."""
        raise NotImplementedError

    def classify_regions(
        self, regions: tuple[Tensor, ...], images: Images, memory: Memory
    ) -> Sequence[Boxes]:
        """The rest of `detect`. It reads only the sizes of `images`."""
        raise NotImplementedError
