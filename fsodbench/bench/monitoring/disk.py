"""The store's disk usage, and deletion of the entries that no study references."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from fsodbench import store_files
from fsodbench.analysis.storage.results import Results
from fsodbench.bench.monitoring.status import read_manifests
from fsodbench.store import Store


@dataclass(frozen=True)
class Usage:
    items: int
    size_bytes: int
    unneeded_items: int
    unneeded_bytes: int


def disk_use(*, clear: bool = False, features: bool = False) -> dict[str, Usage]:
    """The size of each part of the store, and how much of it no study needs. `clear` deletes that much.

    A study needs the jobs of its latest `run` and those that produced the rows of its results directory,
    while that directory exists. The feature cache counts as needed, unless `features` is set. Files that
    fsodbench did not write are neither counted nor deleted.
    """
    store = Store()
    usage = {}
    with store.lock_exclusively() if clear else nullcontext():
        referenced_names = _collect_referenced_names(store)
        for part, items in _list_items(store).items():
            sizes = {path: _sum_file_sizes(files) for path, files in items.items()}
            unreferenced_paths = [
                path
                for path in sizes
                if (features if part == "feature cache" else path.name not in referenced_names)
                or (part == "unfinished jobs" and store.is_done(path.name))
            ]
            usage[part] = Usage(
                len(sizes),
                sum(sizes.values()),
                len(unreferenced_paths),
                sum(map(sizes.__getitem__, unreferenced_paths)),
            )
            for path in unreferenced_paths if clear else ():
                store_files.delete_files(path.parent if part == "feature cache" else path, items[path])
        for path, manifest in read_manifests(store).items() if clear else ():
            if not Path(manifest.output_directory).exists():
                path.unlink()
    return usage


def _list_items(store: Store) -> dict[str, dict[Path, list[Path]]]:
    """By part of the store, each item's path and the files in it that fsodbench wrote."""

    def list_directories(name: str, suffix_pattern: str = "") -> list[Path]:
        pattern = store_files.KEY_PATTERN + suffix_pattern
        return store_files.list_entries(store.root / name, pattern, directories=True)

    def list_owned_files(
        paths: Iterable[Path], pattern: str, *, atomic: bool = False
    ) -> dict[Path, list[Path]]:
        """With `atomic`, a directory that also holds a user's file is omitted, so it stays complete."""
        partitions = {path: store_files.partition_files(path, pattern) for path in paths}
        return {
            path: owned
            for path, (owned, foreign) in partitions.items()
            if not foreign or (owned and not atomic)
        }

    job_directories = store_files.list_job_directories(store.root / "jobs")
    scene_directories = list_directories("scenes", r"(\.partial)?")
    return {
        "finished jobs": list_owned_files(job_directories, store_files.OUTPUT_PATTERN),
        "unfinished jobs": list_owned_files(list_directories("work"), store_files.WORK_PATTERN),
        # A scenes directory that exists is assumed to be a complete dataset.
        "generated scenes": list_owned_files(scene_directories, store_files.SCENES_PATTERN, atomic=True),
        "SLURM logs": list_owned_files(list_directories("slurm"), store_files.SLURM_PATTERN),
        "feature cache": {path: [path] for path in store_files.list_feature_files(store.root / "features")},
    }


def _collect_referenced_names(store: Store) -> set[str]:
    """The names of the store's directories that a study references."""
    referenced_names = set()
    unvisited_keys = []
    for path, manifest in read_manifests(store).items():
        if Path(manifest.output_directory).exists():
            referenced_names |= {path.stem, Path(manifest.data_directory).name}
            unvisited_keys += [job.key for job in manifest.jobs]
            unvisited_keys += list(Results(Path(manifest.output_directory)).read_table("keys").get("key", ()))
    job_directories = store_files.list_job_directories(store.root / "jobs")
    records = {path.name: store.read_job_record(path.name) or {} for path in job_directories}
    while unvisited_keys:
        if (key := unvisited_keys.pop()) not in referenced_names:
            referenced_names.add(key)
            unvisited_keys += records.get(key, {}).get("parents", ())
    return referenced_names | {
        key
        for key, record in records.items()
        if record.get("kind") in ("attention", "cost") and referenced_names.issuperset(record["parents"])
    }


def _sum_file_sizes(paths: Iterable[Path]) -> int:
    total_bytes = 0
    for path in paths:
        with suppress(FileNotFoundError):  # A running study renames files.
            total_bytes += path.lstat().st_size
    return total_bytes
