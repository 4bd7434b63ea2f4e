"""Sizes beyond which an episode is refused, before the memory or the time is spent."""

from embodia.datasets.episode import BadEpisode

LONGEST_SIDE = 8192
LARGEST_RECORD = 2**31 - 1  # bytes; also the most that protobuf parses
MOST_FRAMES = 500_000
MOST_SAMPLES = 20 * MOST_FRAMES  # of a stream that runs faster than the frames
WIDEST_STREAM = 1024  # wider ones are depth maps and point clouds, which a table does not hold well


def check_picture(width: int, height: int) -> None:
    if max(width, height) > LONGEST_SIDE:
        raise BadEpisode(f"a picture is {width}x{height}, over the limit of {LONGEST_SIDE} a side.")


def check_record(what: str, size: int) -> None:
    if size > LARGEST_RECORD:
        raise BadEpisode(f"{what} takes {size / 2**30:.1f} GiB, over the limit of 2 GiB.")


def check_length(frames: int, most: int = MOST_FRAMES) -> None:
    if frames > most:
        raise BadEpisode(f"it has {frames:,} steps, over the limit of {MOST_FRAMES:,} frames. Split it.")
