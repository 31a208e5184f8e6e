"""Reading the checkpoints of FPD and MMFewShot, and mapping their state-dict keys to fsodbench's."""

import pickle
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsodbench.errors import UserError

_RPN = r"(roi_head\.)?rpn_head\."
_DISTIL = "roi_head.prototypes_distillation."
_ASSIGN = "roi_head.prototypes_assignment."
NOVEL_QUERIES = _DISTIL + "query_embed_novel.weight"
_PREFIXES = {
    "backbone.meta_conv.": "backbone.support_conv.",
    "roi_head.shared_head.": "regions.",
    _RPN + "rpn_conv.": "rpn.conv.",
    _RPN + "rpn_cls.": "rpn.objectness.",
    _RPN + "rpn_reg.": "rpn.regressor.",
    "roi_head.bbox_head.fc_cls.": "head.classifier.",
    "roi_head.bbox_head.fc_reg.": "head.regressor.",
    "roi_head.bbox_head.fc_meta.": "head.meta.",
    _DISTIL + "query_embed.weight": "aggregator.queries",
    _DISTIL + "w_qk.": "aggregator.distil.",
    _ASSIGN + "w_qk.": "aggregator.match.",
    _ASSIGN + "dummy": "aggregator.background",
    _ASSIGN + "linear.": "aggregator.background_key.",
    _ASSIGN + "gamma": "aggregator.gate",
    "roi_head.linear1.0.": "fusion.product.",
    "roi_head.linear2.0.": "fusion.difference.",
    "roi_head.linear4.0.": "fusion.pair.",
    "roi_head.linear3.": "fusion.merge.",
}


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]  # Without aliases of the backbone and batch-norm step counters.
    meta: Mapping[str, Any]


def convert_key(key: str) -> str:
    """The fsodbench key for a published state-dict key. The backbone's keys are the same in both."""
    for pattern, prefix in _PREFIXES.items():
        if match := re.match(pattern, key):
            return prefix + key[match.end() :]
    return key


def read_checkpoint(path: Path) -> Checkpoint:
    """Tensors, NumPy arrays and plain values are read. A file that holds anything else is rejected."""
    try:
        with torch.serialization.safe_globals(_list_numpy_globals()):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, struct.error) as error:
        if match := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(f"{path} holds a {match[1]}, and reading that could run code.") from None
        raise UserError(f"{path} is corrupt, or is not a PyTorch checkpoint.") from None
    state = stored.get("state_dict", stored) if isinstance(stored, dict) else None
    if not isinstance(state, dict):
        raise UserError(f"{path} holds no state dict, so it is not a checkpoint of FPD or MMFewShot.")
    tensors = {str(key).removeprefix("module."): x for key, x in state.items() if isinstance(x, Tensor)}

    def is_alias(key: str) -> bool:
        original = tensors.get(key.removeprefix("support_"))
        return (
            key.startswith("support_backbone.")
            and original is not None
            and torch.equal(original, tensors[key])
        )

    kept = {
        key: x for key, x in tensors.items() if not (key.endswith("num_batches_tracked") or is_alias(key))
    }
    meta = stored.get("meta")
    return Checkpoint(kept, meta if isinstance(meta, dict) else {})


def _list_numpy_globals() -> list[Any]:
    """What pickles of numeric arrays and scalars call, under the module names of NumPy 1 and 2."""
    constructors: list[Any] = [np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0]]
    renamed = [
        (function, f"numpy.{core}.multiarray.{function.__name__}")
        for function in constructors
        for core in ("core", "_core")
    ]
    return [*renamed, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}]
