"""What job keys hash of a method's settings: user-facing names, non-default values, and code revisions."""

from pathlib import Path
from typing import Any

from fsodbench.data.digests import compute_file_digest
from fsodbench.errors import StudyError
from fsodbench.methods.registry import find_part, get_revision
from fsodbench.methods.stages import PartSettings, StageSpec
from fsodbench.validation import select_changed_settings, serialise_settings


def compute_weights_digest(weights: str) -> str:
    """Weights given as a path are identified by their content."""
    if weights in ("pretrained", "random"):
        return weights
    if not (path := Path(weights).expanduser()).is_file():
        raise StudyError(
            f'`weights` must be "pretrained", "random" or a file, and there is no file {weights}.'
        )
    return compute_file_digest(path)


def _describe_checkpoint(checkpoint: str) -> object:
    """A directory is identified by the content of its files, and a repository by its name."""
    if not (directory := Path(checkpoint)).is_dir():
        return checkpoint
    return {path.name: compute_file_digest(path) for path in sorted(directory.iterdir()) if path.is_file()}


def describe_parts(parts: PartSettings) -> dict[str, Any]:
    description = {}
    for slot, settings in parts.items():
        options = dict(settings)
        kind = options.pop("kind")
        part_type = find_part(slot, kind)
        changed = select_changed_settings(part_type, options, slot)
        if "weights" in changed:
            changed["weights"] = compute_weights_digest(changed["weights"])
        if "checkpoint" in changed:
            changed["checkpoint"] = _describe_checkpoint(changed["checkpoint"])
        description[slot] = (kind, get_revision(part_type), changed)
    return description


def describe_stage(stage: StageSpec) -> dict[str, Any]:
    schedule = serialise_settings(stage.schedule)
    schedule.pop("parts", None)  # Already applied to `stage.parts`.
    return {
        "name": stage.name,
        "schedule": schedule,
        "parts": describe_parts(stage.parts),
        "rewind": stage.interpolation_weight,
        "mining": serialise_settings(stage.mining),
    }
