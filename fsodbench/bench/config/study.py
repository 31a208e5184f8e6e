"""The schema of a study file: a dataset, a recipe, shots, seeds and methods."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from fsodbench.analysis.metrics.protocol import Rule, SizeRule
from fsodbench.bench.config.shipped_studies import find_study, list_shipped_paths
from fsodbench.data.files import read_text
from fsodbench.errors import StudyError
from fsodbench.validation import parse_dataclass

Shots = NonNegativeInt | Literal["all"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
PaperTable = Literal["fpd:1", "fpd:2", "fpd:3", "fpd:4", "fpd:5", "fpd:figure5", "xqsa:1", "xqsa:2"]
StudySource = str | Path | Mapping[str, Any]  # A shipped study's name, a file, or a file's parsed content.
_MAX_BYTES = 2**20
_MAX_VARIANTS = 1000


@dataclass(frozen=True, kw_only=True)
class Scenes:
    train_images: PositiveInt
    test_images: PositiveInt
    size_px: PositiveInt = 256
    seed: NonNegativeInt = 0


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    name: str
    path: str | None = None  # Relative to the study file; `--data` overrides it.
    scenes: Scenes | None = None  # Generate the images instead.
    train: str | None = None
    test: str | None = None
    splits: tuple[str, ...] = ()  # Named class splits. The alternative is `novel` and an optional `base`.
    novel: tuple[str, ...] | Literal["all"] = ()  # "all" is every class that `base` does not list.
    base: tuple[str, ...] | None = None
    shot_lists: str | None = None  # A directory of published lists, relative to the dataset's directory.
    listed: Literal["all", "novel"] = "all"  # The classes that `shot_lists` covers.
    allow_fewer_shots: bool = False  # A class with fewer objects than `shots` contributes them all.
    partly_labelled: bool = False  # The shots' images hold objects that no annotation marks.
    tile_px: PositiveInt | None = None
    tile_overlap: Annotated[float, Field(ge=0, lt=1)] = 0.2

    def __post_init__(self) -> None:
        if self.splits and (self.novel or self.base):
            raise StudyError("`splits` already names the classes; remove it, or `novel` and `base`.")

    @property
    def has_base_classes(self) -> bool:
        return bool(self.base or self.splits) or (self.base is None and self.novel != "all")


@dataclass(frozen=True, kw_only=True)
class SuiteSpec:
    """`dataset` then names the suite, and holds the keys that its datasets share."""

    # Names, or tables of `dataset` keys. Without any, each subdirectory of the suite's root is a dataset.
    datasets: tuple[str | dict[str, Any], ...] = ()
    size: PositiveInt | None = None  # The number of datasets in the complete suite, if they are not listed.


@dataclass(frozen=True, kw_only=True)
class Scoring:
    rule: Rule = "coco"
    sizes: str | tuple[float, ...] = "coco"  # Quantiles are those of the training set.
    size_rule: SizeRule = "box"
    max_detections: PositiveInt | None = None


@dataclass(frozen=True, kw_only=True)
class _MethodEntry:
    name: str
    label: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, Any] = field(default_factory=dict)
    reseed: Seed = 0
    source_model: str | None = None


@dataclass(frozen=True)
class Variant:
    """A method with some settings changed. `label` identifies it in results."""

    label: str
    method: str
    settings: dict[str, Any]
    reseed: int = 0  # A nonzero value trains on the same shots with different training seeds.
    source_model: str | None = None  # A model file that replaces base training; relative to the study file.

    def flatten_settings(self) -> dict[str, Any]:
        """The settings by dotted name, for results: an absolute path is reduced to its last component."""
        return {
            ".".join(path): Path(value).name
            if isinstance(value, str) and Path(value).is_absolute()
            else value
            for path, value in _iterate_leaves(self.settings)
        }


@dataclass(frozen=True, kw_only=True)
class Study:
    title: str = ""
    notes: tuple[str, ...] = ()
    demonstration: bool = False
    paper_table: PaperTable | None = None
    dataset: DatasetSpec
    suite: SuiteSpec | None = None
    source: DatasetSpec | None = None  # Base training uses this dataset's base classes.
    scoring: Scoring = Scoring()
    recipe: str = "laptop"
    # Overrides by recipe name, so that `--recipe` selects the matching ones.
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    shots: tuple[Shots, ...]
    seeds: tuple[Seed, ...]
    base_seeds: tuple[Seed, ...] = (0,)
    methods: tuple[str | dict[str, Any], ...]  # Empty if the study consists of imports.

    def __post_init__(self) -> None:
        labels = [variant.label for variant in self.list_variants()]
        list_keys = {
            "shots": self.shots,
            "seeds": self.seeds,
            "base_seeds": self.base_seeds,
        } | ({"methods": labels} if labels else {})
        for name, values in list_keys.items():
            require_distinct(name, values)
        specs = self.list_suite_datasets()
        if not all(spec.splits or spec.novel or spec.scenes for spec in specs or [self.dataset]):
            raise StudyError(
                '`dataset` needs `novel` classes, `novel = "all"`, or the `splits` of a named dataset.'
            )
        if self.suite:
            self._validate_suite(self.suite, specs)
        if self.source:
            _validate_source(self.source)
        has_source = self.source or any(variant.source_model for variant in self.list_variants())
        if has_source and any(spec.has_base_classes for spec in specs or [self.dataset]):
            raise StudyError(
                "With a `source` or a `source_model`, the target has no base classes; "
                'set `dataset.novel = "all"`, or `dataset.base = []`.'
            )

    def _validate_suite(self, suite: SuiteSpec, specs: Sequence[DatasetSpec]) -> None:
        if any(spec.scenes for spec in (self.dataset, *specs)):
            raise StudyError("A suite reads its datasets from directories, so it takes no `dataset.scenes`.")
        if not specs:
            return
        if suite.size:
            raise StudyError("`suite.datasets` already gives the suite's size; remove `suite.size`.")
        require_distinct("suite.datasets", [spec.name.casefold() for spec in specs])
        for spec in specs:  # Each names a results directory.
            if not re.fullmatch(r"\w(?:[\w .+-]{0,98}\w)?", spec.name):
                raise StudyError(
                    f"The name {spec.name!r} in `suite.datasets` must be a valid directory name; "
                    "give the dataset's location as `path`."
                )

    def list_suite_datasets(self) -> list[DatasetSpec]:
        """Each entry of `suite.datasets` over the keys of `dataset`. Its `path` is relative to the root."""
        shared_keys = {key: value for key, value in vars(self.dataset).items() if key not in ("name", "path")}
        return [
            parse_dataclass(
                DatasetSpec,
                shared_keys | ({"name": item} if isinstance(item, str) else item),
                "suite.datasets",
            )
            for item in (self.suite.datasets if self.suite else ())
        ]

    def list_variants(self) -> list[Variant]:
        variants = []
        for item in self.methods:
            entry = parse_dataclass(
                _MethodEntry, {"name": item} if isinstance(item, str) else item, "methods"
            )
            if entry.label is not None and not (entry.label.strip() and entry.label.isprintable()):
                raise StudyError(f"{entry.name}'s `label` must be a name on one line, not {entry.label!r}.")
            axes = dict(_iterate_leaves(entry.grid))
            if not all(isinstance(values, list) and values for values in axes.values()):
                raise StudyError(f"Each setting in {entry.name}'s `grid` needs a list of values.")
            for values in product(*axes.values()):
                point = dict(zip(axes, values, strict=True))
                names = ",".join(
                    f"{_format_axis_name(path, axes)}={_format_value(value)}" for path, value in point.items()
                )
                label = (entry.label or entry.name) + (f"[{names}]" if names else "")
                settings = _build_nested_table(dict(_iterate_leaves(entry.settings)) | point)
                variants.append(Variant(label, entry.name, settings, entry.reseed, entry.source_model))
                if len(variants) > _MAX_VARIANTS:
                    raise StudyError(
                        f"The study has more than {_MAX_VARIANTS} variants; make its grids smaller."
                    )
        return variants

    def get_base_seed(self, seed: int) -> int:
        """Shot seeds are assigned to `base_seeds` round-robin."""
        return self.base_seeds[seed % len(self.base_seeds)]


def _validate_source(source: DatasetSpec) -> None:
    if len(source.splits) > 1:
        raise StudyError(f"`source.splits` must name one split, not {len(source.splits)}.")
    if not source.has_base_classes:
        raise StudyError("`source` needs base classes. Without `novel` and `base`, every class is one.")


def read_study(study: StudySource) -> tuple[Study, Path]:
    """The validated study, and the path of its file.

    A mapping is read as the file `NAME.toml` in the working directory. `NAME` is its `name`, or `study`.
    """
    if isinstance(study, Mapping):
        keys = dict(study)
        name = keys.pop("name", "study")
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w .+-]{0,99}", name)):
            raise StudyError(f"The study's `name` must be a valid directory name, not {name!r}.")
        return parse_dataclass(Study, keys, ""), Path(f"{name}.toml")
    path = find_study(study)
    try:
        return parse_dataclass(Study, tomllib.loads(read_text(path, _MAX_BYTES)), ""), path
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise StudyError(f"{path} is not valid TOML: {error}.") from None
    except StudyError as error:
        raise StudyError(f"{path}: {error}") from None


def is_altered(study: Study) -> bool:
    """Whether the training settings differ from those of every shipped study with the same `paper_table`."""

    def describe_training(source: Study) -> object:
        dataset = source.dataset
        tiles = (dataset.tile_px, dataset.tile_overlap)
        settings = dict(source.settings.get("paper", {}))
        by_method = settings.pop("methods", {})
        if isinstance(by_method, dict):  # Only the tables of the methods that `study` runs matter.
            by_method = [by_method.get(variant.method) for variant in study.list_variants()]
        return source.paper_table, settings, by_method, dataset.name, tiles

    def matches_original(original: Study) -> bool:
        original_variants = {variant.label: variant for variant in original.list_variants()}
        has_same_variants = all(
            original_variants.get(variant.label, variant) == variant for variant in study.list_variants()
        )
        return describe_training(original) == describe_training(study) and has_same_variants

    return study.paper_table is not None and not any(
        matches_original(read_study(path)[0]) for path in list_shipped_paths().values()
    )


def require_distinct(name: str, values: Sequence[object]) -> None:
    if not values:
        raise StudyError(f"`{name}` needs at least one value.")
    value, count = Counter(values).most_common(1)[0]
    if count > 1:
        hint = " Give each variant its own `label`." if name == "methods" else ""
        raise StudyError(f"`{name}` holds {value!r} more than once.{hint}")


def _iterate_leaves(table: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each leaf value with its key path. A dotted key means the same whether or not it is quoted."""
    for key, value in table.items():
        # An empty table is a value too: it enables `mining` or `closeups` with their defaults.
        children = (
            (list(_iterate_leaves(value)) or [((), {})]) if isinstance(value, Mapping) else [((), value)]
        )
        yield from ((_join_module_name((*key.split("."), *path)), leaf) for path, leaf in children)


def _join_module_name(path: tuple[str, ...]) -> tuple[str, ...]:
    """A key of `lr_scales` is a module name, such as `rpn.conv`, whose dots do not nest tables."""
    if "lr_scales" not in path[:-1]:
        return path
    name_start = path.index("lr_scales") + 1
    return *path[:name_start], ".".join(path[name_start:])


def _build_nested_table(leaves: Mapping[tuple[str, ...], Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in sorted(leaves.items(), key=lambda leaf: len(leaf[0])):
        table = tree
        for key in path[:-1]:
            table = table.setdefault(key, {})
            if not isinstance(table, dict):
                raise StudyError(f"`{key}` is given both a value and settings; remove one of them.")
        table[path[-1]] = value
    return tree


def _format_axis_name(path: tuple[str, ...], axes: Iterable[tuple[str, ...]]) -> str:
    """The last component of `path` if it is unique and not `kind`; otherwise the dotted path."""
    is_unambiguous = path[-1] != "kind" and sum(other[-1] == path[-1] for other in axes) == 1
    return path[-1] if is_unambiguous else ".".join(path)


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
