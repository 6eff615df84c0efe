"""Wording that flags, warnings and errors share."""

from collections.abc import Iterable


def some(names: Iterable[object], most: int = 8) -> str:
    """List names in a message, cut short if they are many."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")
