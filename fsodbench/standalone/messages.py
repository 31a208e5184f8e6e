"""The wire format between fsodbench and `mmdet_server.py`: pickles of built-in values and NumPy arrays.

An array is serialised as its dtype, shape and bytes, because NumPy 1 cannot unpickle the arrays of NumPy 2.
"""

from __future__ import annotations

import pickle
from typing import IO, Any

import numpy as np

HANDSHAKE = b"fsodbench mmdet server\n"


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)):
            return value.dtype.str, value.shape, value.tobytes()
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, value: Any) -> Any:
        dtype, shape, content = value
        return np.frombuffer(content, dtype).reshape(shape).copy()


def write_message(stream: IO[bytes], message: object) -> None:
    _Pickler(stream, protocol=4).dump(message)
    stream.flush()


def read_message(stream: IO[bytes]) -> Any:
    """Raises EOFError if the other process has closed `stream`."""
    return _Unpickler(stream).load()
