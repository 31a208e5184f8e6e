"""Copies of a shared frozen model, one for each device and dtype.

`nn.Module.to` replaces a module's storage in place. Another thread that is reading the module would then read
freed memory, and a CUDA graph would keep a stale address. A shared model is therefore never converted.
"""

import copy
import threading
from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

# All the replicas of a model map to one dictionary. A replica is freed with the last trunk that holds it.
_replicas = WeakKeyDictionary[nn.Module, WeakValueDictionary[tuple[torch.device, torch.dtype], nn.Module]]()
_lock = threading.Lock()


def get_replica(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """`model`, or its copy, with the device and dtype that `convert` gives to its parameters."""
    source = next(model.parameters()).new_empty(0)
    target = convert(source)
    with _lock:
        replicas = _replicas.setdefault(model, WeakValueDictionary({(source.device, source.dtype): model}))
        replica = replicas.get((target.device, target.dtype))
        if replica is None:
            replica = copy.deepcopy(model).to(target.device, target.dtype)
            replicas[target.device, target.dtype] = replica
            _replicas[replica] = replicas
        return replica
