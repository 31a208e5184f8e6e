"""A size-limited disk cache of frozen features and support crops.

An entry is named after its content's digest, so every method, seed and study shares it. At capacity, entries
that this run has not read are evicted, least recently read first; if there are none, new entries are not
stored. Nor are they stored on a nearly full disk, whose space is reserved for checkpoints and results.
"""

import os
import shutil
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from fsodbench.errors import UserError
from fsodbench.methods.io.tensor_file import read_tensors, write_tensors
from fsodbench.store import get_home_directory
from fsodbench.store_files import list_feature_files

_DEFAULT_GB = 20
_RECOUNT_FRACTION = 0.01  # Other processes write too, so usage is recounted after this much of the capacity.
_USABLE_FRACTION = 0.9  # The rest of the capacity absorbs their writes between recounts.
_RESERVED_DISK_BYTES = 10**9
_HEADER_BYTES = 512
_TIMESTAMP_RESOLUTION_SECONDS = 1  # The timestamp resolution of some file systems.


def get_capacity_bytes() -> int:
    text = os.environ.get("FSODBENCH_CACHE_GB", str(_DEFAULT_GB))
    try:
        return int(float(text) * 1e9)
    except (ValueError, OverflowError):
        raise UserError(f"FSODBENCH_CACHE_GB must be a number of gigabytes, not {text!r}.") from None


class FeatureCache:
    def __init__(self, directory: Path, capacity_bytes: int) -> None:
        self.directory = directory
        self.capacity_bytes = capacity_bytes
        self.run_start_time = time.time()  # Entries read since then are in use.
        self._allowance_bytes = 0.0
        self.is_full = capacity_bytes <= 0
        self.written_bytes = 0

    def start_run(self) -> None:
        """Mark every entry as unused, and evict entries that exceed a lowered `capacity_bytes`."""
        self.run_start_time = time.time()
        self._allowance_bytes = 0.0
        self.is_full = self.capacity_bytes <= 0
        if not self.is_full:
            self._evict_entries(0, self.run_start_time + 1)

    def get_entry_path(self, key: str) -> Path:
        return self.directory / key[:2] / f"{key}.safetensors"

    def touch_entry(self, key: str) -> bool:
        """Mark an entry as in use; returns False if it does not exist."""
        try:
            os.utime(self.get_entry_path(key))
        except OSError:
            return self.get_entry_path(key).exists()  # Another user may own it.
        return True

    def read_entry(self, key: str) -> list[Tensor] | None:
        """The entry's maps [C, H, W], or None if it is absent or corrupt."""
        if self.capacity_bytes <= 0 or not self.touch_entry(key):
            return None
        with suppress(UserError, FileNotFoundError):
            tensors, header = read_tensors(self.get_entry_path(key))
            maps = [tensors[name] for name in sorted(tensors)]
            if _compute_checksums(maps) == header.get("crc32"):
                return [x.permute(2, 0, 1) for x in maps]
        return None

    def write_entry(self, key: str, maps: Sequence[Tensor]) -> None:
        channels_last = [x.permute(1, 2, 0).cpu().contiguous() for x in maps]
        size_bytes = sum(x.nbytes for x in channels_last) + _HEADER_BYTES
        if size_bytes > self._allowance_bytes and not self.is_full:
            required_bytes = max(size_bytes, self.capacity_bytes * _RECOUNT_FRACTION)
            free_bytes = self._evict_entries(
                required_bytes, self.run_start_time - _TIMESTAMP_RESOLUTION_SECONDS
            )
            self._allowance_bytes = min(free_bytes, required_bytes)
            self.is_full = free_bytes < size_bytes
        if self.is_full:
            return
        try:
            write_tensors(
                self.get_entry_path(key),
                {f"{index:02}": x for index, x in enumerate(channels_last)},
                {"crc32": _compute_checksums(channels_last)},
            )
        except OSError:
            self.is_full = True
        self._allowance_bytes = self._allowance_bytes - size_bytes
        self.written_bytes = self.written_bytes + size_bytes

    def _evict_entries(self, required_bytes: float, unread_since: float) -> float:
        """Evict entries last read before `unread_since` to free `required_bytes`. Returns the free bytes."""
        self.directory.mkdir(parents=True, exist_ok=True)
        entries = []
        for path in list_feature_files(self.directory):
            with suppress(FileNotFoundError):
                entries.append(((status := path.stat()).st_mtime, status.st_size, path))
        free_bytes = self.capacity_bytes * _USABLE_FRACTION - sum(entry[1] for entry in entries)
        for last_read, entry_size, path in sorted(entries):
            if free_bytes >= required_bytes or last_read >= unread_since:
                break
            path.unlink(missing_ok=True)
            free_bytes += entry_size
        return min(free_bytes, shutil.disk_usage(self.directory).free - _RESERVED_DISK_BYTES)


def get_feature_cache() -> FeatureCache:
    return _open_cache(get_home_directory() / "features", get_capacity_bytes())


_open_cache = cache(FeatureCache)


def _compute_checksums(maps: Sequence[Tensor]) -> list[int]:
    return [zlib.crc32(x.view(-1).view(torch.uint8).numpy().data) for x in maps]
