"""The settings that must be equal before two results may be ranked together."""

from dataclasses import asdict, dataclass, fields
from pathlib import PureWindowsPath
from typing import Any, Literal, Self

from fsodbench.errors import UserError

Rule = Literal["coco", "voc07", "voc"]
SizeRule = Literal["area", "box"]


@dataclass(frozen=True)
class Protocol:
    """How a result was obtained and scored."""

    test_images: str  # A digest of the test set's content.
    test_count: int
    shot_source: str
    rule: Rule
    max_detections: int | None  # For each class in each image, as in pycocotools.
    size_rule: SizeRule
    size_names: tuple[str, ...]
    size_edges_px: tuple[float, ...]  # Side lengths between the bins: one fewer than `size_names`.
    other_objects: Literal["ignore", "background"]
    scoring: Literal["whole-set", "episodic"]
    recipe: str
    pretraining: str
    dev: bool

    def __post_init__(self) -> None:
        # Results are shared, so an absolute directory of shot lists is recorded by its last component.
        prefix, separator, directory = self.shot_source.partition(" in ")
        if (path := PureWindowsPath(directory)).root:
            object.__setattr__(self, "shot_source", prefix + separator + path.name)

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`."""
        return asdict(self)

    def check_compatibility(self, other: Self, subject: str = "These results") -> None:
        """Raise `UserError`, starting with `subject`, that names each field in which `other` differs."""
        differences = [
            f"`{field.name}` is {getattr(self, field.name)!r} against {getattr(other, field.name)!r}"
            for field in fields(self)
            if getattr(self, field.name) != getattr(other, field.name)
        ]
        if differences:
            raise UserError(
                f"{subject} have different protocols and are not ranked together: {'; '.join(differences)}."
            )
