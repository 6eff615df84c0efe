"""Faults that stop a command, each with its BIDS App exit status."""

import errno
import os
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class BrainbraidError(Exception):
    """Something that was asked for could not be done. The message is for the user."""

    exit_status = 1


class InvalidBidsError(BrainbraidError):
    """The input is not a BIDS directory."""

    exit_status = 16


class UnknownLevelError(BrainbraidError):
    """The analysis level is neither participant nor group."""

    exit_status = 17


class NothingMatchedError(BrainbraidError):
    """The labels or filters match no scan."""

    exit_status = 18


class UsageError(BrainbraidError):
    """An option is wrong or missing."""

    exit_status = 64


class DataError(BrainbraidError):
    """A file's content cannot be used."""

    exit_status = 65


class DamagedError(DataError):
    """A file of brainbraid's own is not as it was written."""


class NoInputError(BrainbraidError):
    """A file or folder that was named is not there."""

    exit_status = 66


class CannotWriteError(BrainbraidError):
    """The output cannot be written."""

    exit_status = 73


class InputOutputError(BrainbraidError):
    """Reading or writing failed."""

    exit_status = 74


def explain(error: OSError) -> BrainbraidError:
    """Put the system's fault in a user's words."""
    path = Path(os.fsdecode(error.filename)) if isinstance(error.filename, str | bytes | Path) else None
    if path and path.suffix == ".part":  # The name of a draft would mean nothing.
        path = path.parent
    cause = f"{path}: {error.strerror}." if path else f"{error.strerror or error}."
    if error.errno in DISK_FULL:
        return CannotWriteError(f"{cause} Make room, and the same command takes up the work again.")
    unreadable = path and os.access(path, os.F_OK) and not os.access(path, os.R_OK)
    if error.errno in (errno.ENOENT, errno.EISDIR) or unreadable:
        return NoInputError(cause)
    if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM, errno.EEXIST, errno.ENOTDIR):
        return CannotWriteError(f"{cause} The output must be a folder that you can write in.")
    return InputOutputError(cause)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, after a space, that names what a typing slip was meant to be; or nothing."""
    close = get_close_matches(word.lower(), list(choices), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""
