"""This module computes the checksum by which a recorded episode is known again in another data set."""

import zlib

import numpy as np

TRIMMED_FROM = "trimmed_from"  # in meta/episodes of a copy: the checksum of the recording before its trim


def of_rows(actions: np.ndarray, states: np.ndarray | None) -> int:
    """Return the CRC-32 of an episode's actions and states, as float32."""
    vectors = [actions] if states is None else [actions, states]
    return zlib.crc32(b"".join(vector.astype(np.float32, copy=False).tobytes() for vector in vectors))
