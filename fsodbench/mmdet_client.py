"""Calling MMDetection in its own Python environment, through `standalone/mmdet_server.py`."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fsodbench.errors import UserError
from fsodbench.standalone.messages import HANDSHAKE, read_message, write_message

_SCRIPT = Path(__file__).parent / "standalone" / "mmdet_server.py"
_PYTHON_HINT = "Give --python the interpreter of an environment with MMDetection 3, such as ENV/bin/python."
_EXIT_TIMEOUT_SECONDS = 10
_LOG_LINE_COUNT = 10


class MMDetServer:
    """A running server process. `log` receives everything that it prints."""

    def __init__(self, python: str, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self._python = python
        self._process = process
        self._log = log
        self._requests = process.stdin
        self._replies = process.stdout

    def wait_until_ready(self) -> None:
        if HANDSHAKE not in self._replies:  # Skips what a wrapper script or sitecustomize prints first.
            status, lines = self._wait_for_exit()
            reason = lines[-1] if lines else status
            raise UserError(f"{self._python} cannot import MMDetection ({reason}). {_PYTHON_HINT}")

    def call_method(self, method: str, **arguments: Any) -> Any:
        """The result of a method of the script's `Handler`. Any failure is a UserError."""
        try:
            write_message(self._requests, (method, arguments))
            error, result = read_message(self._replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            status, lines = self._wait_for_exit()
            summary = f"MMDetection's process ({self._python}) ended during {method}, with {status}."
            raise UserError("\n  ".join([summary, *lines[-_LOG_LINE_COUNT:]])) from None
        if error is not None:
            raise UserError(error)
        return result

    def _wait_for_exit(self) -> tuple[str, list[str]]:
        """How the process ended, and the lines of its log."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        self._process.kill()
        code = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return (f"signal {-code}" if code < 0 else f"exit status {code}"), lines


@contextmanager
def start_server(python: str | Path | None) -> Iterator[MMDetServer]:
    """`python` is an interpreter's path or command name; None is this process's interpreter."""
    executable = os.path.expanduser(python or sys.executable)  # noqa: PTH111 (Path drops a leading `./`)
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                [executable, _SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        except OSError as error:
            raise UserError(f"Cannot run {executable}: {error.strerror}. {_PYTHON_HINT}") from None
        try:
            server = MMDetServer(executable, process, log)
            server.wait_until_ready()
            yield server
        finally:
            process.kill()
            process.wait()
            for stream in filter(None, (process.stdin, process.stdout)):
                with suppress(OSError):  # Closing flushes any request that the process did not read.
                    stream.close()
