"""The results directory of a study, as `docs/results.md` describes it."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from filelock import BaseFileLock, FileLock
from pydantic import TypeAdapter, ValidationError

from fsodbench.analysis.failures.outcomes import match_at_iou50, tabulate_detections, tabulate_outcomes
from fsodbench.analysis.metrics.matching import Convention
from fsodbench.analysis.metrics.protocol import Protocol
from fsodbench.analysis.metrics.scores import RunScores
from fsodbench.analysis.storage import flags, journal
from fsodbench.analysis.storage.csv_tables import get_shots_sort_key, read_csv, write_csv
from fsodbench.analysis.storage.parquet import load_detections, load_truth, save_detections, save_truth
from fsodbench.data.files import write_file
from fsodbench.errors import UserError, format_unknown_name
from fsodbench.types import Detections, ImageSet

__all__ = [
    "Results",
    "Run",
    "StudyInfo",
    "find_results",
    "load_detections",
    "load_results",
    "save_detections",
]

FORMAT_VERSION = 2
ENTRY_PATTERN = r"archive/([0-9]+)"
PER_RUN_TABLES = (  # Their rows can be outdated.
    *("scores", "class_scores", "errors", "keys", "curves", "query_overlap"),
    *("cost", "map_scores", "level_draw", "heatmaps/maps"),
)
SEARCH_ROOTS = (Path("runs"), Path("reports"))
Shots = int | Literal["all"]
_RUN_TABLES = {"scores": "groups", "class_scores": "classes", "errors": "errors"}
_RUN_KEY_COLUMNS = ["method", "split", "shots", "seed"]


@dataclass(frozen=True)
class SuiteInfo:
    """The suite of which a study is one dataset."""

    name: str
    title: str
    size: int  # The number of datasets in the complete suite.


@dataclass(frozen=True)
class VariantInfo:
    """The registered method behind a label, and the settings that its entry changes, by dotted name."""

    method: str
    settings: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class StudyInfo:
    """The content of `study.json`."""

    format_version: int = FORMAT_VERSION
    name: str
    title: str = ""
    notes: tuple[str, ...] = ()
    demonstration: bool = False
    dataset: str
    splits: dict[str, dict[str, tuple[str, ...]]]  # Split, then "base" or "novel", then class names.
    shots: tuple[Shots, ...]
    seeds: tuple[int, ...]
    methods: tuple[str, ...]
    protocol: Protocol
    environment: dict[str, Any] = field(default_factory=dict)
    paper_table: str | None = None
    altered: bool = False  # Whether a paper's study has other settings than the one that ships.
    train_count: int | None = None
    variants: dict[str, VariantInfo] = field(default_factory=dict)  # By label, unless it is a plain method.
    pretraining: dict[str, str] = field(default_factory=dict)  # By method, where it is not the protocol's.
    repeats: dict[str, str] = field(default_factory=dict)  # Each reseeded method's original.
    has_fixed_shots: bool = False  # Whether every seed has the same shots, and so varies training only.
    suite: SuiteInfo | None = None

    def get_pretraining(self, method: str) -> str:
        return self.pretraining.get(method, self.protocol.pretraining)


def _migrate_pretraining(info: StudyInfo) -> StudyInfo:
    """Migrates a `study.json` of 0.1.0, which named `proto_rcnn`'s second model in the protocol."""
    names = info.protocol.pretraining.split(" and ")
    if names[0] == names[-1] or len(set(names)) != 2 or "proto_rcnn" not in info.methods:
        return info
    protocol = replace(info.protocol, pretraining=names[0])
    return replace(info, protocol=protocol, pretraining={"proto_rcnn": f"{names[0]} and {names[-1]}"})


@dataclass(frozen=True)
class Run:
    """One scored model. Method, split, shots and seed identify it."""

    method: str
    split: str
    shots: Shots
    seed: int
    base_seed: int
    source: Literal["measured", "imported"] = "measured"

    @property
    def key(self) -> tuple[str, str, Shots, int]:
        return self.method, self.split, self.shots, self.seed


@dataclass(frozen=True)
class Results:
    """A results directory. Nothing is cached: each call reads or writes the files."""

    directory: Path
    staging_directory: Path | None = None  # Set inside `begin_transaction`.

    @contextmanager
    def begin_transaction(self) -> Iterator["Results"]:
        """Yield a `Results` whose writes all take effect when the block ends, or none does."""
        with self.get_lock(), journal.stage_files(self.directory) as staging_directory:
            yield Results(self.directory, staging_directory)

    def get_write_path(self, path: str | Path) -> Path:
        """Where to write `path`, which is a relative name or a `Path` that starts with `directory`."""
        name = path.relative_to(self.directory) if isinstance(path, Path) else path
        return (self.staging_directory or self.directory) / name

    def get_read_path(self, path: str | Path) -> Path:
        """Where to read `path`, given as for `get_write_path`. Completes an interrupted commit first."""
        if journal.has_pending_commit(self.directory):
            with self.get_lock():
                journal.apply_commit(self.directory)
        if (staged_path := self.get_write_path(path)).exists():
            return staged_path
        return path if isinstance(path, Path) else self.directory / path

    def delete_file(self, path: Path) -> None:
        if self.staging_directory:
            journal.stage_deletion(self.get_write_path(path))
        else:
            path.unlink(missing_ok=True)

    def open_archive(self, entry: str) -> "Results | None":
        """The archive entry that a row's `archive` column names, or None if it was deleted."""
        directory = self.directory / entry
        exists = re.fullmatch(ENTRY_PATTERN, entry) and (directory / "study.json").is_file()
        return Results(directory) if exists else None

    @property
    def info(self) -> StudyInfo:
        path = self.get_read_path("study.json")
        try:
            text = path.read_text(encoding="utf-8-sig")
            if (stored := json.loads(text))["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer fsodbench; upgrade to read it.")
            info = _INFO_ADAPTER.validate_json(text)
            return info if "pretraining" in stored else _migrate_pretraining(info)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"{path}: `{'.'.join(map(str, first['loc']))}`: {first['msg']}.") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UserError(f"{path} is not a valid study.json: {error!r}.") from None

    def write_info(self, info: StudyInfo) -> None:
        """Write `study.json`, unless the directory holds scores of another protocol."""
        if self.get_read_path("study.json").exists() and self.list_runs():
            try:
                self.info.protocol.check_compatibility(
                    info.protocol, f"The scores in {self.directory} and this study"
                )
            except UserError as error:
                raise UserError(f"{error} Choose another --out, or delete that directory.") from None
        content = json.dumps(asdict(info), indent=2, ensure_ascii=False).encode() + b"\n"
        write_file(self.get_write_path("study.json"), content)

    def read_table(self, name: str) -> pd.DataFrame:
        """`NAME.csv`; an empty frame, without columns, when there is none."""
        path = self.get_read_path(f"{name}.csv")
        frame = read_csv(path) if path.exists() else pd.DataFrame()
        if name in _RUN_TABLES and len(frame.columns):
            _check_run_table(frame, name, path)
        return frame

    def write_table(self, name: str, frame: pd.DataFrame) -> None:
        """Write `NAME.csv`, with the columns `outdated` and `archive` only if a row is outdated."""
        entries = flags.get_archive_names(frame)
        frame = flags.set_archive_names(frame, entries) if any(entries) else flags.select_current(frame)
        write_csv(frame, self.get_write_path(f"{name}.csv"))

    def read_truth(self, split: str) -> ImageSet:
        return load_truth(self._require_file(self.get_truth_path(split)))

    def write_truth(self, split: str, truth: ImageSet) -> None:
        save_truth(self.get_write_path(self.get_truth_path(split)), truth)

    def get_truth_path(self, split: str) -> Path:
        return self.directory / "truth" / f"{_make_file_name(split)}.parquet"

    def read_detections(self, run: Run) -> Detections:
        return load_detections(self._require_file(self.get_detections_path(run)))

    def write_detections(self, run: Run, detections: Detections) -> None:
        save_detections(self.get_write_path(self.get_detections_path(run)), detections)

    def get_detections_path(self, run: Run) -> Path:
        prefix = f"{_make_file_name(run.method)}.{_make_file_name(run.split)}"
        name = f"{prefix}.{run.shots}shot.seed{run.seed}.parquet"
        return self.directory / "detections" / name

    def get_shots_path(self, run: Run) -> Path:
        return self.directory / "shots" / f"split{run.split}-{run.shots}shot-seed{run.seed}.json"

    def has_detections(self, run: Run) -> bool:
        """Whether the run can be scored again; committed results directories have only scores."""
        paths = (self.get_detections_path(run), self.get_truth_path(run.split))
        return all(self.get_read_path(path).exists() for path in paths)

    def list_runs(self) -> list[Run]:
        """The runs in `scores.csv`, current and outdated, in its order."""
        return list(self._read_archive_names())

    def list_current_runs(self) -> list[Run]:
        return [run for run, entry in self._read_archive_names().items() if not entry]

    def list_outdated_runs(self) -> dict[Run, str]:
        """Each outdated run in `scores.csv`, with the name of its archive entry."""
        return {run: entry for run, entry in self._read_archive_names().items() if entry}

    def require_current_method(self, method: str) -> None:
        """Raise `UserError` unless `method` has a current run."""
        entries = self._read_archive_names()
        method_entries = {entry for run, entry in entries.items() if run.method == method}
        if not method_entries:
            raise UserError(
                f"{self.directory}: {format_unknown_name('method', method, {run.method for run in entries})}"
            )
        if all(method_entries):
            raise UserError(
                f"Every run of {method!r} in {self.directory} is outdated. Repeat `fsodbench run`, or pass "
                f"{self.directory / max(method_entries)} as the study."
            )

    def _read_archive_names(self) -> dict[Run, str]:
        scores = self.read_table("scores")
        if scores.empty:
            return {}
        rows = scores.drop_duplicates(columns := [*_RUN_KEY_COLUMNS, "base_seed", "source"])
        runs = [Run(*row) for row in rows[columns].itertuples(index=False, name=None)]
        return dict(zip(runs, flags.get_archive_names(rows), strict=True))

    def add_runs(self, scored: Sequence[tuple[Run, RunScores]]) -> None:
        """Merge runs into the three score tables, replacing rows of the same run and keeping all others."""
        dataset = self.info.dataset
        replaced_keys = {run.key for run, _ in scored}
        with self.get_lock():
            # `scores.csv` is written last, so a run that it lists is in the other tables too.
            for name, attribute in reversed(_RUN_TABLES.items()):
                frames = [
                    _add_run_columns(getattr(scores, attribute), run, dataset) for run, scores in scored
                ]
                if len((old_rows := self.read_table(name)).columns):
                    frames.append(old_rows.loc[[key not in replaced_keys for key in _get_run_keys(old_rows)]])
                if frames:
                    rows = pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)
                    keys = [
                        (method, split, get_shots_sort_key(shots), seed)
                        for method, split, shots, seed in _get_run_keys(rows)
                    ]
                    self.write_table(name, rows.iloc[sorted(range(len(rows)), key=keys.__getitem__)])

    def get_lock(self) -> BaseFileLock:
        """The reentrant lock to hold between reading a table and writing it back."""
        return FileLock(self.directory.resolve() / ".lock", is_singleton=True)

    def _require_file(self, path: Path) -> Path:
        if not (path := self.get_read_path(path)).exists():
            raise UserError(
                f"{path} is missing: committed results hold only scores. `fsodbench run` writes it."
            )
        return path


_INFO_ADAPTER = TypeAdapter(StudyInfo)


def _get_run_keys(frame: pd.DataFrame) -> list[tuple[Any, ...]]:
    return list(zip(*(frame[name].tolist() for name in _RUN_KEY_COLUMNS), strict=True))


def _add_run_columns(frame: pd.DataFrame, run: Run, dataset: str) -> pd.DataFrame:
    labels = {"method": run.method, "dataset": dataset} | asdict(run)
    source = labels.pop("source")
    return pd.DataFrame({**labels, **{name: frame[name] for name in frame.columns}, "source": source})


def _check_run_table(frame: pd.DataFrame, name: str, path: Path) -> None:
    numeric_columns = ["seed", "base_seed", "objects", "ap50_lost" if name == "errors" else "value"]
    for column in [*_RUN_KEY_COLUMNS, "dataset", "group", "size", "source", *numeric_columns]:
        if column not in frame.columns:
            raise UserError(
                f"{path} has no column `{column}`; its first line must name comma-separated columns."
            )
        is_invalid = frame[column].isna() & (column != numeric_columns[-1])
        if column in [*numeric_columns, "shots"]:
            cells = frame[column].where(frame[column].ne("all") | (column != "shots"))
            is_invalid |= cells.notna() & pd.to_numeric(cells, errors="coerce").isna()
        if is_invalid.any():
            row = int(is_invalid.argmax())
            raise UserError(f"{path}, row {row + 1}: `{column}` cannot be {frame[column].tolist()[row]!r}.")


def _make_file_name(name: str) -> str:
    """A safe file name that is unique to `name`, even on a case-insensitive file system."""
    safe = re.sub(r"[^a-z0-9_-]+", "-", name.lower())[:60]
    return safe if safe == name else f"{safe}~{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def find_results(study_or_dir: str | Path) -> Results:
    """A results directory by its path, or by a study's name or file: under `runs/`, else under `reports/`."""
    path_argument = Path(study_or_dir)
    name = path_argument.stem if path_argument.suffix.lower() == ".toml" else str(path_argument)
    for directory in (path_argument, *(root / name for root in SEARCH_ROOTS)):
        if (directory / "study.json").is_file():
            return Results(directory)
    known_names = _list_all_results().keys()
    hint = (
        f" {format_unknown_name('study', name, known_names)}"
        if known_names and not path_argument.is_dir()
        else ""
    )
    raise UserError(f"No results in {path_argument}, runs/ or reports/; `fsodbench run` writes them.{hint}")


def is_study(path: str | Path) -> bool:
    """Whether a name or path refers to a study rather than to a dataset."""
    directories = (Path(path), *(root / path for root in SEARCH_ROOTS))
    return Path(path).suffix.lower() == ".toml" or any(
        (directory / "study.json").is_file() for directory in directories
    )


def list_study_directories(directory: Path) -> list[Path]:
    """Return the results directories in `directory`, and in its subdirectories that are not studies."""
    children = [path.parent for path in directory.glob("*/study.json")]
    nested = [path.parent for path in directory.glob("*/*/study.json") if path.parents[1] not in children]
    return sorted([*children, *nested])


def _list_all_results() -> dict[str, Results]:
    """By relative path, such as `cd-fsod/uodd`. `runs/` takes precedence, as in `find_results`."""
    directories = {
        path.relative_to(root).as_posix(): path
        for root in reversed(SEARCH_ROOTS)
        for path in list_study_directories(root)
    }
    return {name: Results(directories[name]) for name in sorted(directories)}


def _tabulate_boxes(results: Results, table: str, selection: dict[str, Any]) -> pd.DataFrame:
    """The table `objects` or `detections` of the current runs that match `selection`."""
    if unknown_names := selection.keys() - set(_RUN_KEY_COLUMNS):
        raise UserError(format_unknown_name("run column", min(unknown_names), _RUN_KEY_COLUMNS))
    convention = Convention.from_protocol(results.info.protocol)
    read_truth = cache(results.read_truth)
    frames = []
    for run in results.list_current_runs():
        if all(str(getattr(run, name)) == str(value) for name, value in selection.items()):
            truth, detections = read_truth(run.split), results.read_detections(run)
            frame = (
                tabulate_outcomes(match_at_iou50(truth, detections, convention), detections)
                if table == "objects"
                else tabulate_detections(truth, detections)
            )
            frames.append(
                pd.DataFrame(dict(zip(_RUN_KEY_COLUMNS, run.key, strict=True)) | dict(frame.items()))
            )
    if not frames:
        raise UserError(f"{results.directory} has no current run with {selection}.")
    return pd.concat(frames, ignore_index=True)


def load_results(study_or_dir: str | Path | None = None, table: str = "scores", **run: Any) -> pd.DataFrame:
    """One study's table as a tidy frame, or that of every study under `runs/` and `reports/`.

    Each row carries its `study` (the directory's name, or `SUITE/DATASET`) and the fields of its protocol,
    with its method's `pretraining`. A run's rows also carry `outdated` and, if that is true, the `archive`
    entry that identifies their configuration.

    The tables `objects` and `detections` have a row for each box, of one study or of a directory that
    `fsodbench errors` wrote. `run` selects a study's by `method`, `split`, `shots` and `seed`.
    """
    is_box_table = table in ("objects", "detections")
    directory = Path(study_or_dir or "")
    is_explorer = study_or_dir and (directory / "objects.csv").is_file() and not is_study(directory)
    if run and (is_explorer or not is_box_table):
        raise UserError(f"`{min(run)}` selects only among a study's objects or detections; filter the frame.")
    if is_explorer:
        if table not in (table_names := [path.stem for path in directory.glob("*.csv")]):
            raise UserError(f"{directory}: {format_unknown_name('table', table, table_names)}")
        return read_csv(directory / f"{table}.csv")
    if is_box_table:
        if study_or_dir is None:
            raise UserError(f"The table {table!r} needs `study_or_dir`.")
        return _tabulate_boxes(find_results(study_or_dir), table, run)
    if study_or_dir is None:
        studies = _list_all_results()
    else:
        results = find_results(study_or_dir)
        path = results.directory.resolve()
        studies = {f"{path.parent.name}/{path.name}" if results.info.suite else path.name: results}
    frames = []
    for study_name, results in studies.items():
        frame = results.read_table(table)
        if not frame.empty:
            entries = flags.get_archive_names(frame)
            if table in PER_RUN_TABLES:
                frame = flags.set_archive_names(frame, entries)
            if table == "cost":
                frame = flags.mask_contended_timings(frame)
            frame.insert(0, "study", study_name)
            info = results.info
            for name, value in info.protocol.to_json().items():
                frame[name] = [value] * len(frame)
            if "method" in frame:
                infos = {entry: (results.open_archive(entry) or results).info for entry in set(entries)}
                methods = zip(entries, frame["method"], strict=True)
                frame["pretraining"] = [infos[entry].get_pretraining(method) for entry, method in methods]
            frames.append(frame)
    if not frames:
        paths = (path for results in studies.values() for path in results.directory.glob("*.csv"))
        known_names = {path.stem for path in paths} - {table}
        hint = f" {format_unknown_name('table', table, known_names)}" if known_names else ""
        raise UserError(f"No rows of {table}.csv were found in {study_or_dir or 'runs/ or reports/'}.{hint}")
    return pd.concat(frames, ignore_index=True)
