"""This module words counts and lists of numbers, so that all commands write them alike."""

from collections.abc import Sequence

_NUMBERS_SHOWN = 12


def counted(noun: str, count: int) -> str:
    """Return a count with its noun, as in "1 episode" or "1,200 frames"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Name a few things by their numbers, as in "episodes 2, 5", and many by their count."""
    if len(numbers) > _NUMBERS_SHOWN:
        return counted(noun, len(numbers))
    plural = noun if len(numbers) == 1 else f"{noun}s"
    return f"{plural} {', '.join(map(str, numbers))}"
