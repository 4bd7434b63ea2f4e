"""This module sets the sizes beyond which input is refused, before the memory or the time is spent."""

from typing import Annotated

from pydantic import Field

from embodia.datasets.episode import BadEpisode

LONGEST_SIDE = 8192  # pixels
LARGEST_RECORD = 2**31 - 1  # bytes, which is also the most that protobuf parses
MOST_FRAMES = 500_000
MOST_SAMPLES = 20 * MOST_FRAMES  # for a stream that runs faster than the frames
WIDEST_STREAM = 1024  # values a row. Wider streams are depth maps and point clouds, which suit no table
LONGEST_WINDOW = 16_384  # frames in a policy's chunk of actions, or in its history
MOST_SAMPLING_STEPS = 100_000

Side = Annotated[int, Field(gt=0, le=LONGEST_SIDE)]  # a picture's height or width in a recipe


def check_picture(width: int, height: int) -> None:
    """Raise `BadEpisode` if a picture of this many pixels is too large."""
    if max(width, height) > LONGEST_SIDE:
        raise BadEpisode(f"a picture is {width}x{height}, over the limit of {LONGEST_SIDE} a side.")


def check_record(what: str, size: int) -> None:
    """Raise `BadEpisode` if a record or an array of `size` bytes is too large to read at once."""
    if size > LARGEST_RECORD:
        raise BadEpisode(f"{what} takes {size / 2**30:.1f} GiB, over the limit of 2 GiB.")


def check_length(frames: int, most: int = MOST_FRAMES) -> None:
    """Raise `BadEpisode` if an episode, or one of its streams, has more than `most` steps."""
    if frames > most:
        raise BadEpisode(f"it has {frames:,} steps, over the limit of {most:,}. Split it.")
