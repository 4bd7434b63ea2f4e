"""This module hands a data set's videos to the browser, a range of bytes at a time."""

import tempfile
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path

from werkzeug.http import parse_range_header

from embodia.datasets.card import Encoding
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode_view import each_picture
from embodia.datasets.video.encoding import encode
from embodia.errors import InputError
from embodia.platform.storage.files import read_range
from embodia.serving.page_server import Reply

_BYTES_PER_REPLY = 2 * 2**20  # the browser asks again for the rest
_QUICK = Encoding(crf=23, preset="ultrafast")
_CONVERSIONS_KEPT = 8


def stored(dataset: Dataset, episode: int, camera: str, range_header: str | None) -> Reply:
    """Answer with part of the file that holds an episode's pictures. The file may hold other episodes too."""
    path, _ = dataset.video(camera, episode)
    try:
        size = path.stat().st_size
        start, stop = _bytes_wanted(range_header, size)
        return _reply(read_range(path, start, stop), start, size)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Repeat `embodia ingest`.") from error


def converted(dataset: Dataset, episode: int, camera: str, range_header: str | None) -> Reply:
    """Answer with part of the episode as plain H.264, for a browser that cannot play the stored file."""
    video = _as_h264(dataset, episode, camera)
    start, stop = _bytes_wanted(range_header, len(video))
    return _reply(video[start:stop], start, len(video))


@lru_cache(_CONVERSIONS_KEPT)
def _as_h264(dataset: Dataset, episode: int, camera: str) -> bytes:
    height, width = dataset.picture_size(camera)
    # Only even sizes can be stored as 4:2:0, which every browser plays.
    even = (
        picture[: height // 2 * 2, : width // 2 * 2] for picture in each_picture(dataset, episode, camera)
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        encode(path, even, dataset.embodiment.fps, _QUICK)
        return path.read_bytes()


def _bytes_wanted(range_header: str | None, size: int) -> tuple[int, int]:
    """Return the start and the stop of the bytes to send. They are none if the range lies beyond the end."""
    asked = parse_range_header(range_header or "bytes=0-")
    start, stop = (asked and asked.range_for_length(size)) or (0, 0)
    return start, min(stop, start + _BYTES_PER_REPLY)


def _reply(body: bytes, start: int, size: int) -> Reply:
    if not body:
        status = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        return Reply(b"", status=status, headers={"Content-Range": f"bytes */{size}"})
    headers = {"Accept-Ranges": "bytes", "Content-Range": f"bytes {start}-{start + len(body) - 1}/{size}"}
    return Reply(body, "video/mp4", HTTPStatus.PARTIAL_CONTENT, headers)
