"""A server that fails for a moment costs no episode, and one that keeps failing is blamed itself."""

import itertools

import numpy as np
import pytest

from embodia.errors import Unreachable
from embodia.platform.storage import Source, remote_folder
from tests.datasets.helpers import column, convert, packets, video_of, write_aloha
from tests.lerobot_v3 import write_v3

FRAMES = 6


def fail_when(server, fault, is_due):
    """Give the fault to each request whose number, counted from 0, is due."""
    numbers = itertools.count()
    server.fault = lambda *_: fault if is_due(next(numbers)) else None
    return numbers


@pytest.mark.parametrize("fault", [503, 429, "reset", "cut", "short"])
def test_every_other_request_may_fail(tmp_path, server, fault):
    write_v3(server.root, episodes=2, frames=FRAMES)
    fail_when(server, fault, lambda number: number % 3 < 2)
    result = convert(server.url, tmp_path / "out")
    assert (result.summary["episodes"], result.summary["rejected"]) == (2, [])
    np.testing.assert_array_equal(column(result.out, "action")[:, 0], np.arange(2 * FRAMES))
    copied = [packet for episode in (0, 1) for packet in packets(video_of(result.out, "front", episode))]
    assert copied == packets(next(server.root.glob("videos/*/*/*")))


def test_a_silent_server_is_asked_again(server, monkeypatch):
    monkeypatch.setattr(remote_folder, "_SILENT_SECONDS", 0.2)
    server.root.mkdir()
    (server.root / "a.txt").write_text("text")
    source = Source(server.url)
    source.stamp("a.txt")
    fail_when(server, "silence", lambda number: number == 0)
    assert source.read("a.txt") == b"text"


@pytest.mark.parametrize("format", ["lerobot", "hdf5"])
def test_an_outage_from_any_request_on_blames_no_episode(tmp_path, server, monkeypatch, capfd, format):
    monkeypatch.setattr(remote_folder, "_USUAL_REQUEST_BYTES", 16 << 10)  # so that libraries meet the outage
    if format == "lerobot":
        write_v3(server.root, episodes=2, frames=FRAMES)
    else:
        for number in range(2):
            write_aloha(server.root / f"day_{number}/episode.hdf5", seed=number)
    numbers = fail_when(server, None, lambda _: False)
    convert(server.url, tmp_path / "healthy")
    for first in range(next(numbers)):
        fail_when(server, 503, lambda number, first=first: number >= first)
        with pytest.raises(Unreachable, match="the server answers 503 Service Unavailable"):
            convert(server.url, tmp_path / f"out-{first}")
    server.fault = lambda *_: None
    summary = convert(server.url, tmp_path / f"out-{first}").summary
    assert (summary["episodes"], summary["rejected"]) == (2, [])
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(("status", "words"), [(401, "401 Unauthorized"), (403, "403 Forbidden")])
def test_a_refusal_is_named_and_not_retried(tmp_path, server, status, words):
    write_v3(server.root, episodes=1, frames=FRAMES)
    asked = []

    def refuse_videos(method, path):
        if not path.endswith(".mp4"):
            return None
        asked.append(method)
        return status

    server.fault = refuse_videos
    with pytest.raises(Unreachable, match=rf"file-000\.mp4 cannot be read .*{words}.*credentials"):
        convert(server.url, tmp_path / "out")
    assert asked == ["HEAD", "GET"]


def test_a_failure_that_a_library_swallows_is_raised_after_all(server):
    server.root.mkdir()
    (server.root / "a.bin").write_bytes(bytes(2 << 20))
    with pytest.raises(Unreachable, match="502"), Source(server.url).open("a.bin") as file:
        server.fault = lambda *_: 502
        try:
            file.read(10)
        except Exception:
            raise ValueError("the file is damaged") from None


def test_a_server_without_ranges_gives_small_files_and_is_named_for_large_ones(server):
    server.serves_ranges = False
    server.root.mkdir()
    (server.root / "small").write_bytes(b"0123456789")
    (server.root / "large").write_bytes(bytes(5 << 20))
    source = Source(server.url)
    with source.open("small", read_ahead=False) as file:
        file.seek(4)
        assert file.read(3) == b"456"
    with pytest.raises(Unreachable, match="range requests"), source.open("large") as file:
        file.seek(100)
        file.read(1)
