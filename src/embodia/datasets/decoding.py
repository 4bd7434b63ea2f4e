"""Reads a run of frames from a video."""

from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from embodia.errors import InputError


def decode(path: Path, start: float, fps: float, out: np.ndarray) -> None:
    """Fills `out`, [frames, height, width, 3], with the RGB frames from `start` seconds on."""
    filled, slack = 0, 0.5 / fps
    reformatter = VideoReformatter()  # a frame would otherwise set up a colour conversion of its own
    try:
        with av.open(str(path)) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1  # the loader's threads each decode a video
            assert stream.time_base is not None
            container.seek(int((start + slack) / stream.time_base), stream=stream)
            for frame in container.decode(stream):
                wanted = start + filled / fps
                if frame.time < wanted - slack:
                    continue
                if frame.time > wanted + slack or (frame.height, frame.width) != out.shape[1:3]:
                    break
                out[filled] = reformatter.reformat(frame, format="rgb24").to_ndarray()
                filled += 1
                if filled == len(out):
                    return
    except (av.FFmpegError, IndexError) as error:
        raise InputError(f"{path} cannot be decoded ({error}). Ingest or copy the data set again.") from error
    raise InputError(
        f"{path} has no {out.shape[2]}x{out.shape[1]} frame at {start + filled / fps:.3f} s, where the data "
        "set's metadata puts one. Ingest or copy the data set again."
    )
