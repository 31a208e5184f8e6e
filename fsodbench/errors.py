"""Errors in user input. The command line prints one message and exits with status 2."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Invalid input. The message names the cause and the fix."""


class DataError(UserError):
    """A dataset, shot list or detection file cannot be used."""


class StudyError(UserError):
    """A study file, method or setting cannot be used."""


def format_unknown_name(kind: str, name: str, valid_names: Iterable[str]) -> str:
    """An error message for an unknown `name`, with the closest match or else all `valid_names`."""
    choices = sorted(valid_names)
    matches = get_close_matches(name, choices, n=1)
    hint = f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(choices) or 'nothing'}."
    return f"Unknown {kind} {name!r}; {hint}"
