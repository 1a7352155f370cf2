"""Errors that are the user's to fix, and how they are worded."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """Bad input. The message says what, where and what to do; commands exit with status 2."""


class RunError(Exception):
    """The run could not go on. Commands print the message and exit with status 1."""


def suggest(word: object, options: Iterable[str]) -> str:
    """The end of an error message: the nearest option, or else all of them."""
    known = list(options)
    nearest = get_close_matches(str(word).lower(), known, n=1)
    if nearest:
        return f'did you mean "{nearest[0]}"?'
    return "choose from " + ", ".join(known)
