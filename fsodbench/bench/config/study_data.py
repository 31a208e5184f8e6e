"""A study's dataset, opened and validated once, and the subset of it that each job receives."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fsodbench.analysis.metrics.difficult import apply_difficult_policy
from fsodbench.analysis.metrics.protocol import Rule
from fsodbench.bench.config.study import DatasetSpec, Scenes, Shots
from fsodbench.data import scenes
from fsodbench.data.boxes import compute_usable_mask
from fsodbench.data.datasets import open_listed_dataset
from fsodbench.data.digests import compute_file_digests, compute_image_set_digest
from fsodbench.data.files import format_truncated_list
from fsodbench.data.names import find_class
from fsodbench.data.sampling.shot_lists import import_shots
from fsodbench.data.sampling.shots import sample_shots, shuffle_rows
from fsodbench.data.sampling.splits import ClassSplit, get_named_split, hold_out_images, resolve_split
from fsodbench.data.sampling.training_sets import OtherObjects, TrainingSet, build_base_set, build_shot_set
from fsodbench.data.shot_files import find_shot_files, read_shot_file, restore_test_boxes
from fsodbench.data.transforms.tiling import TileConfig, Tiling
from fsodbench.data.validation.leaks import exclude_leaks, find_leaks
from fsodbench.errors import DataError, StudyError
from fsodbench.store import Store, make_key
from fsodbench.types import ImageSet, Ints, Problem

DEV_FRACTION = 0.3


@dataclass(frozen=True, eq=False)
class SplitData:
    """Labels here index the split's classes: base, then novel."""

    split: ClassSplit
    train: ImageSet
    test: ImageSet
    tiles: TileConfig | None
    shot_lists: Path | None
    unlisted: tuple[str, ...] = ()  # The base classes, if the lists omit them and they are sampled by seed.
    listed_train: ImageSet | None = None  # `train` before its duplicates of test images were excluded.
    allow_fewer_shots: bool = False
    has_partly_labelled_shots: bool = False
    by_shot_file: dict[int, "SplitData"] = field(default_factory=dict)  # By K: `train` is the K-shot file.
    is_shot_file: bool = False  # Every object of `train` is a shot.

    def select_shot_source(self, shots: Shots) -> "SplitData":
        """The split whose `train` holds these shots: that of their shot file, or this one."""
        if not self.by_shot_file or shots in (0, "all"):
            return self
        if shots not in self.by_shot_file:
            counts = format_truncated_list(self.by_shot_file, 10)
            raise DataError(f"The dataset has no {shots}-shot file; it has files for {counts} shots.")
        return self.by_shot_file[int(shots)]

    @cached_property
    def _tiling(self) -> Tiling | None:
        return self.tiles.tile_images(self.train) if self.tiles else None

    @property
    def train_inputs(self) -> ImageSet:
        """The training images, or their tiles."""
        return self._tiling.tiles if self._tiling else self.train

    @property
    def exported_train(self) -> ImageSet:
        """`train` with the test set's category ids, by which `import` reads detections."""
        return replace(self.train, category_ids=self.test.category_ids)

    def build_base_set(self, other_objects: OtherObjects) -> TrainingSet:
        return build_base_set(self.train_inputs, self.split.base, other_objects)

    def select_shot_rows(
        self, shots: Shots, seed: int, side_range_px: tuple[float, float] | None = None
    ) -> Ints:
        if shots == "all" or (self.is_shot_file and not side_range_px):
            return np.flatnonzero(compute_usable_mask(self.train.objects))
        if shots == 0:
            return np.zeros(0, np.int64)
        allow_fewer = self.allow_fewer_shots
        if self.shot_lists and not side_range_px:
            classes = self.split.classes[len(self.unlisted) :]
            source = self.listed_train or self.train
            listed = import_shots(source, self.shot_lists, classes, shots, seed, allow_fewer=allow_fewer)
            if source is not self.train:
                listed = _replace_leaked_shots(source, listed, self.train, seed)
            sampled = sample_shots(self.train, self.unlisted, shots, seed, allow_fewer=allow_fewer)
            return np.concatenate([sampled, listed])
        return sample_shots(
            self.train, self.split.classes, shots, seed, side_range_px=side_range_px, allow_fewer=allow_fewer
        )

    def build_shot_set(
        self, shots: Shots, seed: int, side_range_px: tuple[float, float] | None, other_objects: OtherObjects
    ) -> TrainingSet:
        if shots == 0:
            return TrainingSet(self.train.with_images([]))
        images = replace(self.train_inputs, is_partly_labelled=self.has_partly_labelled_shots)
        if shots == "all":  # Each object counts in every tile that contains it, as in base training.
            rows = np.flatnonzero(compute_usable_mask(images.objects))
        else:
            rows = self.select_shot_rows(shots, seed, side_range_px)
            if self._tiling:  # Each shot is used once, in the tile that contains the largest part of it.
                rows = self._tiling.find_largest_fragments(rows)
        return build_shot_set(images, rows, other_objects)


@dataclass(frozen=True, eq=False)
class StudyData:
    directory: Path
    train: ImageSet
    test: ImageSet
    splits: dict[str, SplitData]
    digests: dict[Path, str]
    problems: tuple[Problem, ...]
    shot_source: str  # As the protocol records it.
    notes: tuple[str, ...]  # Caveats for the report.

    def compute_digest(self, images: ImageSet) -> str:
        return compute_image_set_digest(images, self.digests)


def list_class_splits(spec: DatasetSpec, classes: Sequence[str] = ()) -> list[ClassSplit]:
    """The splits as the study file specifies them. `novel = "all"` selects from `classes`."""
    if spec.splits:
        return [get_named_split(spec.name, name) for name in spec.splits]
    if spec.novel == "all":
        base = tuple(find_class(name, classes) for name in spec.base or ()) if classes else ()
        return [ClassSplit("1", base, tuple(name for name in classes if name not in base))]
    return [ClassSplit("1", spec.base or (), spec.novel or (tuple(scenes.NOVEL) if spec.scenes else ()))]


def open_data(
    spec: DatasetSpec, study_directory: Path, data: Path | None, dev: bool, rule: Rule = "coco"
) -> StudyData:
    """With `dev`, held-out training images replace the test set."""
    directory = data or (study_directory / spec.path if spec.path else None)
    if spec.scenes:
        if data:
            raise StudyError("This study generates its images with `dataset.scenes`, so it takes no --data.")
        directory = _generate_scenes(spec.scenes)
    if directory is None:
        raise StudyError(
            f"This study needs the {spec.name} dataset; give its directory with --data (DATA= for make)."
        )
    if not directory.exists():
        raise DataError(f"There is no dataset at {directory}.")
    lists_directory = directory / spec.shot_lists if spec.shot_lists else None
    shot_files = find_shot_files(directory.absolute(), lists_directory)
    train_name = spec.train or (shot_files[max(shot_files)].stem if shot_files else None)
    is_partly_labelled = spec.partly_labelled or any(train_name == path.stem for path in shot_files.values())
    dataset = open_listed_dataset(directory.absolute(), train=train_name, test=spec.test)
    # Published shots name images that `dev` may have held out, so its shots are sampled by seed.
    if dev or (spec.train and not lists_directory):
        shot_files = {}
    if dev or shot_files:
        lists_directory = None
    if shot_files:
        dataset = restore_test_boxes(dataset, directory.absolute(), spec.test or "test")
    problems = list(dataset.problems)
    shot_sets = {}
    for count, path in shot_files.items():
        shot_sets[count], file_problems = read_shot_file(path, dataset.train.classes)
        problems += file_problems
    image_sets = (dataset.train, dataset.test, *shot_sets.values())
    digests = compute_file_digests(image for images in image_sets for image in images.images)
    test = dataset.test
    train, leaks = exclude_leaks(dataset.train, test, directory, digests)
    if dev:
        train, test = hold_out_images(train, DEV_FRACTION, seed=0)
        train, held_out_leaks = exclude_leaks(train, test, directory, digests)
        leaks += held_out_leaks
    test = apply_difficult_policy(test, rule)  # Before hashing, so that job keys cover the scored objects.

    tiles = TileConfig(spec.tile_px, spec.tile_overlap) if spec.tile_px else None
    notes = [
        f"{len(copies)} images of {shot_files[count].name} duplicate a test image, and are used as published."
        for count, images in shot_sets.items()
        if (copies := find_leaks(images, test, digests))
    ]
    if shot_files:
        leaks = []  # The shot files keep those images.
    if lists_directory and leaks:
        note = "Any listed shot in such an image is replaced by an object of its class, drawn by seed."
        leaks = [replace(problem, message=f"{problem.message} {note}") for problem in leaks]
    splits = {}
    for named_split in list_class_splits(spec, _list_labelled_classes(image_sets)):
        split = resolve_split(named_split, train.classes, all_other_base=spec.has_base_classes)
        labelled = train.with_classes(split.classes), test.with_classes(split.classes)
        listed_train = dataset.train.with_classes(split.classes) if lists_directory and leaks else None
        split_data = SplitData(
            split,
            *labelled,
            tiles,
            lists_directory,
            split.base if spec.listed == "novel" else (),
            listed_train,
            spec.allow_fewer_shots,
            is_partly_labelled,
        )
        by_shot_file = {
            count: replace(
                split_data,
                train=images.with_classes(split.classes),
                has_partly_labelled_shots=True,
                is_shot_file=True,
            )
            for count, images in shot_sets.items()
        }
        splits[split.name] = replace(split_data, by_shot_file=by_shot_file)
    shot_source = "published shot files" if shot_files else _describe_lists(spec, lists_directory)
    problems = list(dict.fromkeys((*leaks, *problems)))
    return StudyData(
        directory.absolute(), train, test, splits, digests, tuple(problems), shot_source, tuple(notes)
    )


def _describe_lists(spec: DatasetSpec, lists_directory: Path | None) -> str:
    lists = "novel classes' lists" if spec.listed == "novel" else "lists"
    return f"{lists} in {spec.shot_lists}" if lists_directory else "drawn by seed"


def _list_labelled_classes(image_sets: Sequence[ImageSet]) -> list[str]:
    """The classes with an object in any of `image_sets`, which share one class list."""
    labels = np.unique(np.concatenate([images.objects.label for images in image_sets]))
    return [image_sets[0].classes[label] for label in labels]


def _replace_leaked_shots(listed_train: ImageSet, listed_rows: Ints, train: ImageSet, seed: int) -> Ints:
    """`listed_rows` as rows of `train`. A shot in an excluded image is resampled from its class."""
    kept_images = set(train.images)
    is_kept = np.array([image in kept_images for image in listed_train.images])[listed_train.objects.image]
    rows = np.where(is_kept, np.cumsum(is_kept) - 1, -1)[listed_rows]
    labels = listed_train.objects.label[listed_rows]
    for label in np.unique(labels[rows < 0]):
        name = train.classes[label]
        is_missing = (rows < 0) & (labels == label)
        unused = np.setdiff1d(
            np.flatnonzero(compute_usable_mask(train.objects) & (train.objects.label == label)), rows
        )
        if len(unused) < (missing_count := is_missing.sum()):
            raise DataError(
                f"{missing_count} listed shots of {name!r} are in images that repeat a test image, and the "
                f"training set has only {len(unused)} other usable objects to replace them; lower `shots`."
            )
        rows[is_missing] = shuffle_rows(train, unused, name, seed)[:missing_count]
    return rows


def _generate_scenes(spec: Scenes) -> Path:
    store = Store()
    key = make_key("scenes", scenes.REVISION, asdict(spec))
    directory = store.root / "scenes" / key
    if directory.exists():
        return directory
    with store.get_lock(key):
        if not directory.exists():
            partial_directory = directory.with_suffix(".partial")
            scenes.write_scenes(partial_directory, **asdict(spec))
            partial_directory.rename(directory)
    return directory
