"""Faults that stop a command, each with its BIDS App exit status."""

import errno

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class BrainbraidError(Exception):
    """Something that was asked for could not be done. The message is for the user."""

    exit_status = 1


class InvalidBidsError(BrainbraidError):
    """The input is not a BIDS directory."""

    exit_status = 16


class NothingMatchedError(BrainbraidError):
    """The labels or filters match no scan."""

    exit_status = 18


class UsageError(BrainbraidError):
    """An option is wrong or missing."""

    exit_status = 64


class DataError(BrainbraidError):
    """A file's content cannot be used."""

    exit_status = 65


class NoInputError(BrainbraidError):
    """A file or folder that was named is not there."""

    exit_status = 66


class CannotWriteError(BrainbraidError):
    """The output cannot be written."""

    exit_status = 73
