"""Frozen features that stay in a device's memory, shared by all the jobs of a process."""

from functools import cache

import torch
from torch import Tensor

_CPU_BUDGET_BYTES = 2**28
_GPU_BUDGET_FRACTION = 0.3


class ResidentFeatures:
    """Entries are never evicted while jobs run, because another CUDA stream may be reading them."""

    def __init__(self, device: str) -> None:
        self.entries: dict[str, list[Tensor]] = {}
        self._device = device
        self._used_bytes = 0
        self._budget_bytes = (
            _CPU_BUDGET_BYTES
            if device == "cpu"
            else _GPU_BUDGET_FRACTION * torch.cuda.mem_get_info(device)[0]
        )

    def add_entry(self, key: str, maps: list[Tensor]) -> None:
        if self._used_bytes < self._budget_bytes:
            if self._device != "cpu":
                torch.cuda.current_stream(
                    self._device
                ).synchronize()  # Other streams may read it from now on.
            self._used_bytes += sum(x.nbytes for x in maps)
            self.entries[key] = maps

    def clear_if_full(self) -> None:
        """Call it only between jobs."""
        if self._used_bytes >= self._budget_bytes:
            self.entries = {}
            self._used_bytes = 0


get_resident_features = cache(ResidentFeatures)
