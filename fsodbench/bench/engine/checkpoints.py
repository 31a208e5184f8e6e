"""Training checkpoints: weights, optimiser state and losses, with a checksum."""

import logging
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from fsodbench.errors import UserError
from fsodbench.methods.contract import FewShotDetector
from fsodbench.methods.io.tensor_file import read_tensors, write_tensors
from fsodbench.methods.state import get_model_state, set_model_state


def get_checkpoint_interval() -> float:
    """In seconds."""
    text = os.environ.get("FSODBENCH_CHECKPOINT_SECONDS", "120")
    try:
        return float(text)
    except ValueError:
        raise UserError(f"FSODBENCH_CHECKPOINT_SECONDS must be a number, not {text!r}.") from None


def save_checkpoint(
    path: Path, model: FewShotDetector, optimiser: torch.optim.Optimizer, losses: list[float]
) -> None:
    states = optimiser.state_dict()["state"]
    tensors = {f"/{index}/{name}": x for index, state in states.items() for name, x in state.items()}
    tensors = {key: x.detach().cpu() for key, x in (tensors | get_model_state(model)).items()}
    write_tensors(path, tensors, {"losses": losses, "crc32": _compute_crc(tensors, losses)})


def restore_checkpoint(path: Path, model: FewShotDetector, optimiser: torch.optim.Optimizer) -> list[float]:
    """Returns the losses of the completed steps; none if the file is corrupt."""
    try:
        tensors, header = read_tensors(path)
        is_intact = header.get("crc32") == _compute_crc(tensors, header.get("losses"))
    except UserError:
        is_intact = False
    if not is_intact:
        logging.getLogger("fsodbench").warning(
            "The checkpoint %s is corrupt, so its training starts again.", path
        )
        return []
    set_model_state(model, {key: x for key, x in tensors.items() if not key.startswith("/")})
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    for key, x in tensors.items():
        if key.startswith("/"):
            _, index, name = key.split("/")
            parameter = parameters[int(index)]
            # Not by `load_state_dict`, which would replace the learning-rate tensors.
            template = (
                parameter.new_empty((), dtype=x.dtype) if name == "step" else torch.empty_like(parameter)
            )
            optimiser.state[parameter][name] = template.copy_(x)
    return list(header["losses"])


def _compute_crc(tensors: Mapping[str, Tensor], losses: object) -> int:
    crc = zlib.crc32(repr(losses).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).contiguous().view(torch.uint8).numpy().data, crc)
    return crc
