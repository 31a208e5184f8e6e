"""Keeping a child process from outliving its parent."""

import os
import threading
from collections.abc import Callable


def exit_after_event(event: Callable[[], object]) -> None:
    """End this process as soon as `event` returns, so that it never outlives its parent."""

    def wait_and_exit() -> None:
        try:
            event()
        finally:
            os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
