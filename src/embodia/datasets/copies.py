"""This module records which episode an augmented or replayed one is a copy of."""

from typing import TYPE_CHECKING, Any

from embodia.schema import Schema

if TYPE_CHECKING:
    import pyarrow as pa

COPY_OF = "copy_of"  # a column of meta/episodes, which a data set without copies lacks


class CopyOf(Schema):
    """This record ties a copy to its original, so that both take one side of the held-out split.

    In a copy of a copy, `episode` and `checksum` are still those of the first original.
    """

    episode: int  # the original's number in its own data set
    checksum: int  # that of the original's recorded actions and states
    mode: str  # the --mode of `embodia augment`, or "replay under VARIATION"
    draw: str = ""  # this tells apart the copies that one mode makes of one episode
    # A replay leaves the following empty.
    data: str = ""  # the location of the data set that was augmented
    fingerprint: str = ""  # the fingerprint of `data`, without any card
    model: str = ""  # the model that made the masks or the pictures, if any did


def parse(value: Any) -> CopyOf | None:
    """Parse one value of the column, or return None if it is not a record that we wrote."""
    is_ours = isinstance(value, dict) and value.keys() == CopyOf.model_fields.keys()
    return CopyOf(**value) if is_ours else None


def of_table(episodes: "pa.Table") -> list[CopyOf | None]:
    """Return each episode's record, or None for one that is no copy."""
    if COPY_OF not in episodes.column_names:
        return [None] * len(episodes)
    return [parse(value) for value in episodes[COPY_OF].to_pylist()]
