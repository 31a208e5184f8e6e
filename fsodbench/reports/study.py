"""A cached, validated view of one results directory."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from fsodbench.analysis.storage import flags
from fsodbench.analysis.storage.csv_tables import get_shots_sort_key
from fsodbench.analysis.storage.results import Results, StudyInfo
from fsodbench.analysis.summary import summarise
from fsodbench.data.catalog import TEST_IMAGE_COUNTS
from fsodbench.errors import UserError
from fsodbench.reports.formatting import (
    DAGGER,
    IMPORTED_SUFFIX,
    METRIC_NAMES,
    Record,
    format_count,
    format_list,
    format_shots,
)
from fsodbench.reports.frames import TABLE_COLUMNS, select_rows, to_records, validate_table
from fsodbench.reports.style import PlotStyle, PlotStyles, assign_styles
from fsodbench.reports.sweeps import group_sweep_labels

_DEMONSTRATION_WARNING = (
    "Demonstration: this study shows that the suite runs. Its numbers do not rank the methods."
)
_DEVELOPMENT_WARNING = "Development run: scored on held-out training images, not on the test set."
_MAX_HEADLINE_SETTINGS = 3
_SCORE_KEYS = ("method", "split", "shots", "group", "size", "metric")

Setting = tuple[str, int | str]  # A split and a shot count, which may be 0 or "all".


@dataclass(frozen=True, eq=False)
class StudyResults:
    """The tables of a results directory. Each is read on first access and then cached."""

    directory: Path
    overview_directory: Path | None = None  # The ancestor of `directory` whose overview lists this study.

    @property
    def name(self) -> str:
        """The directory's name or, in an overview, its relative path, such as `cd-fsod/uodd`."""
        return self.directory.relative_to(self.overview_directory or self.directory.parent).as_posix()

    @cached_property
    def info(self) -> StudyInfo:
        return Results(self.directory).info

    def get_table(self, name: str) -> pd.DataFrame:
        """Return a stored table's current rows. A missing file gives the columns without rows."""
        return self._load_table(name)[0]

    def get_outdated_rows(self, name: str) -> pd.DataFrame:
        """Return the rows that `get_table` omits, with the columns `outdated` and `archive`."""
        return self._load_table(name)[1]

    def _load_table(self, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
        if name not in self._table_cache:
            stored = Results(self.directory).read_table(name).dropna(how="all")
            stored = flags.mask_contended_timings(stored) if name == "cost" else stored
            rows = validate_table(stored, name, self.directory / f"{name}.csv")
            rows = flags.set_archive_names(rows, flags.get_archive_names(stored))
            self._table_cache[name] = flags.select_current(rows), rows.loc[rows["outdated"]]
        return self._table_cache[name]

    @cached_property
    def _table_cache(self) -> dict[str, tuple[pd.DataFrame, pd.DataFrame]]:
        return {}

    @cached_property
    def outdated_runs(self) -> pd.DataFrame:
        columns = ["method", "split", "shots", "seed", "archive"]
        return self.get_outdated_rows("scores")[columns].drop_duplicates()

    @cached_property
    def outdated_summary(self) -> pd.DataFrame:
        return summarise(self.get_outdated_rows("scores"))

    @cached_property
    def summary(self) -> pd.DataFrame:
        return summarise(self.get_table("scores"))

    @cached_property
    def paired_differences(self) -> pd.DataFrame:
        paired = self.get_table("paired")
        return paired.assign(low=paired["low"].clip(lower=-1), high=paired["high"].clip(upper=1))

    def get_score(
        self, method: str, setting: Setting, group: str = "novel", size: str = "all", metric: str = "ap50"
    ) -> Record | None:
        """Return one row of `summary`, or None if it was not run."""
        return self._score_index.get((method, *setting, group, size, metric))

    @cached_property
    def _score_index(self) -> dict[tuple[Any, ...], Record]:
        index = {tuple(row[key] for key in _SCORE_KEYS): row for row in to_records(self.summary)}
        if len(index) < len(self.summary):
            raise UserError(
                f"{self.directory / 'scores.csv'} has one method label under two sources or datasets; "
                "give each a distinct label."
            )
        return index

    def get_seed_deviation(self, method: str, setting: Setting, group: str, size: str, metric: str) -> float:
        """Return the sample standard deviation over the seeds of a score that was run."""
        return self._seed_deviations[method, *setting, group, size, metric]

    @cached_property
    def _seed_deviations(self) -> dict[Any, float]:
        return self.get_table("scores").groupby(list(_SCORE_KEYS), sort=False)["value"].std().to_dict()

    def get_costs(self, setting: Setting) -> pd.DataFrame:
        """Return each method's cost row for `setting`. An empty split, shots or classes matches any value."""
        costs = self.get_table("cost")
        split, shots = setting
        class_count = sum(map(len, self.info.splits.get(split, {}).values()))
        for column, value in (("split", split), ("shots", shots), ("classes", class_count)):
            costs = costs.loc[costs[column].isna() | (costs[column].to_numpy(object) == value)]
        return costs.drop_duplicates("method")

    def _list_values(self, column: str, expected: tuple[Any, ...]) -> list[Any]:
        """Return `expected`, followed by the other distinct values of `column` in `scores.csv`."""
        stored = [value for rows in self._load_table("scores") for value in rows[column].unique().tolist()]
        return list(dict.fromkeys([*expected, *stored]))

    @cached_property
    def methods(self) -> list[str]:
        """The methods in `study.json`, and any others with a current run."""
        return list(dict.fromkeys([*self.info.methods, *self.get_table("scores")["method"].unique()]))

    @cached_property
    def splits(self) -> list[str]:
        return self._list_values("split", tuple(self.info.splits))

    @cached_property
    def shots(self) -> list[int | str]:
        return sorted(self._list_values("shots", self.info.shots), key=get_shots_sort_key)

    @cached_property
    def groups(self) -> list[str]:
        splits = self.info.splits.values()
        expected = [group for group in ("novel", "base") if any(split.get(group) for split in splits)]
        empty = {"novel", "base"} - set(expected) if expected else set()
        return [group for group in self._list_values("group", tuple(expected)) if group not in empty]

    @cached_property
    def sizes(self) -> list[str]:
        return self._list_values("size", ("all", *self.info.protocol.size_names))

    @cached_property
    def metrics(self) -> list[str]:
        return [metric for metric in METRIC_NAMES if metric in self._list_values("metric", ("ap50",))]

    @cached_property
    def settings(self) -> list[Setting]:
        return list(product(self.splits, self.shots))

    @cached_property
    def headline_settings(self) -> list[Setting]:
        """The settings that get findings and figures: every scored one, or `main_settings` if too many."""
        is_within_limit = len(self._scored_settings) <= _MAX_HEADLINE_SETTINGS
        return self._scored_settings if is_within_limit else self.main_settings

    @cached_property
    def main_settings(self) -> list[Setting]:
        """Each scored split with its highest shot count, or with "all" if it has no other."""
        return list(dict(sorted(self._scored_settings, key=lambda setting: setting[1] != "all")).items())

    @cached_property
    def _scored_settings(self) -> list[Setting]:
        return [
            (split, shots)
            for split, shots in self.settings
            if len(select_rows(self.summary, split=split, shots=shots))
        ]

    @cached_property
    def imported_methods(self) -> set[str]:
        tables = self._load_table("scores")
        return {method for rows in tables for method in select_rows(rows, source="imported")["method"]}

    @cached_property
    def styles(self) -> PlotStyles:
        """A style for every method in any table. The name marks other pre-training and imports."""
        table_names = [name for name in TABLE_COLUMNS if not name.startswith("heatmaps")]
        columns = [rows["method"] for name in table_names for rows in self._load_table(name)]
        columns.append(self.get_table("paired")["baseline"])
        stored_methods = (method for column in columns for method in column.dropna().unique())
        styles = assign_styles(list(dict.fromkeys([*self.methods, *stored_methods])))
        return {method: self._add_name_suffix(style, [method]) for method, style in styles.items()}

    def assign_sweep_styles(self, labels: Iterable[str], setting: str) -> PlotStyles:
        """Return a style for each line of the sweep of `setting`, with the name suffixes of its variants."""
        variants = group_sweep_labels(labels, setting)
        styles = assign_styles(list(variants))
        return {line: self._add_name_suffix(style, variants[line]) for line, style in styles.items()}

    def _add_name_suffix(self, style: PlotStyle, labels: list[str]) -> PlotStyle:
        suffix = DAGGER * any(label in self.info.pretraining for label in labels)
        suffix += IMPORTED_SUFFIX * any(label in self.imported_methods for label in labels)
        return replace(style, name=style.name + suffix)

    @cached_property
    def scored_seeds(self) -> dict[tuple[str, Setting], set[int]]:
        """The seeds in `scores.csv`, by method and setting."""
        seeds: dict[tuple[str, Setting], set[int]] = {}
        runs = self.get_table("scores")[["method", "split", "shots", "seed"]].drop_duplicates()
        for run in to_records(runs):
            seeds.setdefault((run["method"], (run["split"], run["shots"])), set()).add(run["seed"])
        return seeds

    @cached_property
    def missing_seeds(self) -> dict[tuple[str, Setting], list[int]]:
        """The seeds that are in `study.json` but not in `scores.csv`, by method and setting."""
        info = self.info
        missing = {
            cell: [seed for seed in info.seeds if seed not in self.scored_seeds.get(cell, ())]
            for cell in product(info.methods, product(info.splits, info.shots))
        }
        return {cell: seeds for cell, seeds in missing.items() if seeds}

    def format_seed_count(self, method: str, setting: Setting) -> str:
        """Return, for example, "3", or "2 of 3" if one seed is missing."""
        scored_count = len(self.scored_seeds.get((method, setting), ()))
        missing_count = len(self.missing_seeds.get((method, setting), ()))
        return f"{scored_count} of {scored_count + missing_count}" if missing_count else str(scored_count)

    def has_unequal_seeds(self, setting: Setting) -> bool:
        """Return whether the methods' means at `setting` cover different seeds, and so different shots."""
        return len({frozenset(seeds) for cell, seeds in self.scored_seeds.items() if cell[1] == setting}) > 1

    def format_pretraining_notes(self, methods: Container[str] | None = None) -> list[str]:
        """Return the footnotes for the daggers after the names of `methods`, by default all."""
        names_by_pretraining: dict[str, list[str]] = {}
        for method, style in self.styles.items():
            if method in self.info.pretraining and (methods is None or method in methods):
                names = names_by_pretraining.setdefault(self.info.pretraining[method], [])
                names.append(style.name.removesuffix(DAGGER))
        prefix = f"{self.info.protocol.pretraining} and "
        return [
            f"{DAGGER}More pre-training in {format_list(names)}: also {pretraining.removeprefix(prefix)}."
            if pretraining.startswith(prefix)
            else f"{DAGGER}Pre-training of {format_list(names)}: {pretraining}."
            for pretraining, names in names_by_pretraining.items()
        ]

    def format_footer(self, *details: str, methods: Container[str] | None = None) -> str:
        """Return the note that every table and figure carries, so that it is valid outside the report.

        `methods` are the labels that it shows, by default all.
        """
        parts = [self.scale_description, *details]
        if self.info.has_fixed_shots:
            parts.append("the shots are fixed, so seeds and intervals cover the variation of training only")
        if outdated_count := len(self.outdated_runs):
            parts.append(f"{format_count(outdated_count, 'outdated run')} not counted")
        return " ".join(["; ".join(parts) + ".", *self.format_pretraining_notes(methods)])

    @property
    def warnings(self) -> list[str]:
        """The reasons, if any, why these scores must not be cited."""
        info = self.info
        return [_DEMONSTRATION_WARNING] * info.demonstration + [_DEVELOPMENT_WARNING] * info.protocol.dev

    @property
    def scale_description(self) -> str:
        """The dataset, the recipe and the size of the test set."""
        protocol = self.info.protocol
        if not protocol.test_count:
            recipes = self.get_table("cost").reindex(columns=["recipe"])["recipe"].dropna()
            other_recipes = sorted(set(recipes) - {protocol.recipe})
            exceptions = f" ({format_list(other_recipes)} for some methods)" if other_recipes else ""
            return f"Cost alone, {protocol.recipe} recipe{exceptions}, synthetic weights and images"
        images = f"{protocol.test_count:,} {'held-out training' if protocol.dev else 'test'} images"
        prefix = "Demonstration: " if self.info.demonstration else ""
        is_subset = not protocol.dev and protocol.test_count < TEST_IMAGE_COUNTS.get(self.info.dataset, 0)
        return f"{prefix}{self.info.dataset}{' subset' * is_subset}, {protocol.recipe} recipe, {images}"

    def format_setting(self, setting: Setting) -> str:
        """Return, for example, "10 shots", preceded by the split if the study has several."""
        split, shots = setting
        return f"split {split}, " * (len(self.splits) > 1) + format_shots(shots)

    def format_title(self, text: str, split: str) -> str:
        return f"{text}, split {split}" if len(self.splits) > 1 else text

    def get_file_name(self, stem: str, split: str, shots: int | str | None = None) -> str:
        """Return, for example, "ap50" or "errors_split2_10shot".

        Unless every split's name is numeric, the split's index is used, so no name can escape the directory.
        """
        is_numeric = all(name.isascii() and name.isdigit() for name in self.splits)
        split_number = split if is_numeric else self.splits.index(split) + 1
        split_suffix = f"_split{split_number}" * (len(self.splits) > 1)
        return stem + split_suffix + ("" if shots is None else f"_{shots}shot")
