"""Error messages for resource failures: disk space, permissions, memory and time limits."""

import errno

from fsodbench.errors import UserError

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_MEMORY_HINT = "Use fewer --workers, or a smaller `batch` or image size."
KILLED_MESSAGE = f"The job's process was killed, most likely for lack of memory. {_MEMORY_HINT}"


def explain_error(error: BaseException) -> str | None:
    """The message for the user, or None if `error` indicates a bug."""
    if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS:
        location = f" at {error.filename}" if error.filename else ""
        return (
            f"The disk is full{location}. Finished jobs are kept: free some space (see `fsodbench disk`) "
            "and repeat the command."
        )
    if isinstance(error, OSError) and error.errno == errno.EROFS:
        return f"{error.filename} is read-only. Results and FSODBENCH_HOME need writable directories."
    if isinstance(error, UserError | OSError):
        return str(error)
    if type(error).__name__ == "UncompletedJobError":  # submitit's, raised in a task that it stops requeuing.
        return "The job reached SLURM's time limit too many times. Repeat it with a longer --sbatch time."
    # torch reports a failed allocation as a RuntimeError, on the CPU and on a GPU.
    phrases = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    ):
        return f"The job ran out of memory. {_MEMORY_HINT}"
    return None


def is_fatal_error(error: BaseException) -> bool:
    """Whether `error` would also fail every other job, so that the run must stop."""
    return isinstance(error, OSError) and error.errno in (*_DISK_FULL_ERRNOS, errno.EROFS, errno.EACCES)
