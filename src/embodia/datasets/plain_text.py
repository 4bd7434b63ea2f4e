"""This module turns the bytes of a user's text file into text.

An encoding without a byte order mark is never guessed, because a sentence is too short to tell it from.
"""

import json

from embodia.datasets.episode import BadEpisode

NOT_UTF8 = "is not UTF-8 text. Save it as UTF-8, which Excel calls 'CSV UTF-8'"
UNDECODED = "\N{REPLACEMENT CHARACTER}"


def decode(data: bytes, name: str, errors: str = "strict") -> str:
    """Decode the file `name` from UTF-8, or from the UTF-16 or UTF-32 that its first bytes announce.

    With `errors="replace"`, any other byte becomes `UNDECODED` and raises no `BadEpisode`.
    """
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise BadEpisode(f"{name} {NOT_UTF8}.") from error
