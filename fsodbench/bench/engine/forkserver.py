"""The process from which workers are forked.

It imports torch once and computes nothing, so forking it is safe where forking the caller, with its thread
pools and CUDA context, would not be. This module loads quickly, so both can import torch at the same time.
"""

import multiprocessing
import signal
import threading
from importlib import import_module
from typing import Any


def get_worker_context() -> Any:
    """The multiprocessing context that starts workers. Its server starts now, if it has not yet."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"fsodbench.bench.{name}" for name in ("engine.preload", "jobs.tasks")])
    start_server = import_module("multiprocessing.forkserver").ensure_running
    if threading.current_thread() is not threading.main_thread():
        start_server()
        return context
    # The server inherits SIG_IGN, so Ctrl-C during its imports prints no traceback.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        start_server()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    return context
