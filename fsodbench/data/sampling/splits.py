"""Splitting classes into base and novel, and images into training and held-out sets."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

from fsodbench.data.boxes import compute_usable_mask
from fsodbench.data.catalog import CLASSES, NOVEL_CLASSES
from fsodbench.data.names import find_class
from fsodbench.data.validation.copy_groups import assign_scene_groups
from fsodbench.errors import DataError, StudyError, format_unknown_name
from fsodbench.types import ImageSet


@dataclass(frozen=True)
class ClassSplit:
    """Base classes are fully labelled and novel classes have K shots. Other classes are excluded."""

    name: str
    base: tuple[str, ...]
    novel: tuple[str, ...]

    @property
    def classes(self) -> tuple[str, ...]:
        return self.base + self.novel


def get_named_split(dataset: str, split: str) -> ClassSplit:
    """A split from the literature, such as `named_split("voc", "1")`."""
    if dataset not in NOVEL_CLASSES:
        raise StudyError(format_unknown_name("dataset", dataset, NOVEL_CLASSES))
    novel = NOVEL_CLASSES[dataset].get(str(split))
    if novel is None:
        raise StudyError(format_unknown_name(f"{dataset} split", str(split), NOVEL_CLASSES[dataset]))
    return ClassSplit(str(split), tuple(name for name in CLASSES[dataset] if name not in novel), novel)


def resolve_split(split: ClassSplit, classes: Sequence[str], *, all_other_base: bool = False) -> ClassSplit:
    """The split with the spellings of `classes`. With `all_other_base`, `base` defaults to the rest."""
    base, novel = (tuple(find_class(name, classes) for name in names) for names in (split.base, split.novel))
    if all_other_base and not base:
        base = tuple(name for name in classes if name not in novel)
    for name, count in Counter(base + novel).items():
        if count > 1:
            raise StudyError(
                f"Class {name!r} is named twice in split {split.name!r}; list it once, as base or novel."
            )
    return ClassSplit(split.name, base, novel)


def hold_out_images(images: ImageSet, fraction: float, seed: int) -> tuple[ImageSet, ImageSet]:
    """The remaining images and about `fraction` of them held out, independent of their order.

    Classes are stratified from the rarest to the most frequent, so one with two images is in both sets.
    Copies of one file and tiles of one scene stay in the same set.
    """
    if not 0 < fraction < 1:
        raise StudyError(f"The fraction of images to hold out must be between 0 and 1, got {fraction}.")
    image_groups = assign_scene_groups(images.images)
    group_hashes = {
        group: blake2b(f"{seed}/{group}".encode(errors="replace")).digest() for group in image_groups
    }
    if len(group_hashes) < 2:
        raise DataError("Holding images out takes at least two different scenes; add more labelled images.")
    by_class = defaultdict(set)
    objects = images.objects[compute_usable_mask(images.objects)]
    for image, label in zip(objects.image.tolist(), objects.label.tolist(), strict=True):
        by_class[images.classes[label]].add(image_groups[image])
    strata = [by_class[name] for name in sorted(by_class, key=lambda name: (len(by_class[name]), name))]

    is_held_out: dict[str, bool] = {}
    for groups in [*strata, set(group_hashes)]:
        target_count = min(max(round(fraction * len(groups)), 1), len(groups) - 1)
        remaining_count = target_count - sum(is_held_out.get(group, False) for group in groups)
        for rank, group in enumerate(sorted(groups - is_held_out.keys(), key=group_hashes.__getitem__)):
            is_held_out[group] = rank < remaining_count
    if not any(is_held_out.values()):  # Every scene is the only one of some class.
        is_held_out[min(group_hashes, key=group_hashes.__getitem__)] = True
    kept, held_out = (
        [i for i, group in enumerate(image_groups) if is_held_out[group] == side] for side in (False, True)
    )
    return images.with_images(kept), images.with_images(held_out)
