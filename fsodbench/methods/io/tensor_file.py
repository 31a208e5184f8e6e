"""Safetensors files with a versioned JSON header: models, checkpoints and feature-cache entries."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fsodbench.data.files import write_file
from fsodbench.errors import UserError

FORMAT_VERSION = 2  # The newest that can be read. Only a model file with encoded supports needs it.


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any], version: int = 1
) -> None:
    """Write the file atomically."""
    packed = {key: x.detach().cpu().contiguous() for key, x in tensors.items()}
    write_file(path, save(packed, {"fsodbench": json.dumps({"format_version": version, **header})}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["fsodbench"])
            if header["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer fsodbench; upgrade to read it.")
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, header
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise UserError(f"{path} is corrupt, or is not a file that fsodbench wrote ({error}).") from None


def select_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
