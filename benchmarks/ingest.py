"""This benchmark times `ingest` beside LeRobot's fastest writer and bare PyAV, and shows how it scales."""

import argparse
import json
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil

from benchmarks.ingest_sources import (
    CAMERAS,
    EPISODES,
    FPS,
    HEIGHT,
    WIDTH,
    as_frames,
    bare_encode,
    footage,
    joints,
    repeated,
    write_arrays,
    write_parquet,
    write_videos,
)
from embodia.datasets.card import Encoding
from embodia.datasets.convert.ledger import Ledger, list_tasks
from embodia.datasets.convert.sources import open_source
from embodia.platform import cluster, progress
from embodia.platform.storage import Source
from embodia.stages.ingest.converting import Converter, convert, spread

FASTEST = Encoding(crf=30, preset="ultrafast", keyframe_every=2)  # LeRobot's, with its quickest preset
AS_LEROBOT = {"encoding": FASTEST.model_dump(), "fps": FPS}
RECUT = {"pictures.shift": 1}  # the cut is no longer at a keyframe, so the video is encoded again
type Row = tuple[str, float, float]


def bare_from_arrays(episodes: list[dict[str, np.ndarray]], out: Path) -> None:
    out.mkdir()
    for number, pictures in enumerate(pictures for episode in episodes for pictures in episode.values()):
        bare_encode(out / f"{number}.mp4", as_frames(pictures), FASTEST)


def bare_from_videos(source: Path, out: Path) -> None:
    def all_but_the_first(container: Any) -> Iterator[av.VideoFrame]:
        container.streams.video[0].thread_count = 1
        for number, frame in enumerate(container.decode(video=0)):
            frame.pict_type = av.video.frame.PictureType.NONE
            if number:
                yield frame

    out.mkdir()
    for number, video in enumerate(source.glob("*/*.mp4")):
        with av.open(str(video)) as container:
            bare_encode(out / f"{number}.mp4", all_but_the_first(container), Encoding())


def lerobot(episodes: list[dict[str, np.ndarray]], out: Path) -> None:
    from lerobot.configs.video import RGBEncoderConfig
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    picture = {"dtype": "video", "shape": (HEIGHT, WIDTH, 3), "names": ["height", "width", "channels"]}
    vector = {"dtype": "float32", "shape": (14,), "names": None}
    data = LeRobotDataset.create(
        "local/benchmark",
        FPS,
        {"action": vector, "observation.state": vector}
        | {f"observation.images.{c}": picture for c in CAMERAS},
        root=out,
        rgb_encoder=RGBEncoderConfig(
            "h264", g=FASTEST.keyframe_every, crf=FASTEST.crf, preset=FASTEST.preset
        ),
        streaming_encoding=True,
        encoder_drop_on_full=False,
        encoder_threads=1,
    )
    for episode in episodes:
        for step, row in enumerate(joints(len(episode["wrist"]))):
            pictures = {f"observation.images.{name}": episode[name][step] for name in CAMERAS}
            data.add_frame(pictures | {"action": row, "observation.state": row, "task": "Sway"})
        data.save_episode()
    data.finalize()


def ours(source: Path, overrides: dict[str, Any], out: Path, spread: Any = map) -> None:
    """Run all of `ingest`, from finding the format to the last file, but for starting Ray and MLflow."""
    card = source / "card.yaml"
    recordings = open_source(Source(source), str(card) if card.exists() else None, overrides, "Sway")
    convert(Converter(recordings, recordings.card, out), list_tasks(recordings, None), Ledger(), spread, True)


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def timed(
    theirs: Callable[[Path], None],
    own: Callable[[Path], None],
    out: Path,
    clock: Callable[[], float],
    rounds: int = 3,
) -> tuple[float, float]:
    """Time both sides in turns, so that they meet the same load. Return the round with the median ratio."""

    def seconds(case: Callable[[Path], None]) -> float:
        start = clock()
        case(out)
        spent = clock() - start
        shutil.rmtree(out)
        return spent

    pairs = [(seconds(theirs), seconds(own)) for _ in range(rounds)]
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[rounds // 2]


def worker_megabytes(source: Path, overrides: dict[str, Any], out: Path) -> float:
    """Return the peak memory of a new process that converts every episode, as a lone worker would."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_work, source, overrides, out).result()


def _work(source: Path, overrides: dict[str, Any], out: Path) -> float:
    peak = 0

    def watched(converter: Converter, jobs: Any) -> Iterator[Any]:
        nonlocal peak
        yield from map(converter, jobs)
        status = Path("/proc/self/status").read_text()  # getrusage would count the parent's memory in
        peak = int(status.split("VmHWM:")[1].split()[0])

    progress.console.quiet = True
    ours(source, overrides, out, watched)
    shutil.rmtree(out)
    return peak / 1024


class Cases:
    """Each case returns what is compared, the yardstick, and our figure."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._out = folder, folder / "out"
        self._episodes = [{c: footage(3 * n + i) for i, c in enumerate(CAMERAS)} for n in range(EPISODES)]
        self._cpu = partial(timed, out=self._out, clock=cpu_seconds)
        self._memory = partial(worker_megabytes, out=self._out)

    @cached_property
    def _arrays(self) -> Path:
        return write_arrays(self._folder / "arrays", self._episodes)

    @cached_property
    def _arrays_tenfold(self) -> Path:
        return repeated(self._arrays, 10)

    @cached_property
    def _videos(self) -> Path:
        return write_videos(self._folder / "videos", self._episodes)

    @cached_property
    def _lerobot(self) -> Callable[[Path], None]:
        lerobot([{name: pictures[:4] for name, pictures in self._episodes[0].items()}], self._folder / "warm")
        return partial(lerobot, self._episodes)

    def encode(self) -> Row:
        return "CPU s: LeRobot", *self._cpu(self._lerobot, partial(ours, self._arrays, AS_LEROBOT))

    def copy(self) -> Row:
        return "CPU s: LeRobot", *self._cpu(self._lerobot, partial(ours, self._videos, {}))

    def bare_encode(self) -> Row:
        sides = partial(bare_from_arrays, self._episodes), partial(ours, self._arrays, AS_LEROBOT)
        return "CPU s: bare PyAV, same settings", *self._cpu(*sides)

    def bare_default(self) -> Row:
        sides = partial(bare_from_videos, self._videos), partial(ours, self._videos, RECUT)
        return "CPU s: bare PyAV, default codec", *self._cpu(*sides, rounds=7)

    def tenfold_time(self) -> Row:
        few, many = self._cpu(*(partial(ours, s, AS_LEROBOT) for s in (self._arrays, self._arrays_tenfold)))
        return "CPU s: ten times that of a tenth", 10 * few, many

    def tenfold_memory(self) -> Row:
        few, many = (self._memory(source, AS_LEROBOT) for source in (self._arrays, self._arrays_tenfold))
        return "MB: a tenth of the episodes", few, many

    def long_arrays_memory(self) -> Row:
        return self._lengths(write_arrays, AS_LEROBOT)

    def long_video_memory(self) -> Row:
        return self._lengths(write_videos, RECUT)

    def long_parquet_memory(self) -> Row:
        return self._lengths(write_parquet, AS_LEROBOT)

    def _lengths(self, write: Callable[..., Path], overrides: dict[str, Any]) -> Row:
        sources = (write(self._folder / f"{write.__name__}-{n}", self._episodes[:1], n) for n in (1, 10))
        short, long = (self._memory(source, overrides) for source in sources)
        return "MB: a tenth of the length", short, long

    def workers(self) -> Row:
        many = repeated(self._videos, 9)

        def seconds(workers: int) -> float:
            # Ray ends a worker that idles, so start-up is paid again before each run.
            ours(self._videos, RECUT, self._out, partial(spread, workers=2))
            shutil.rmtree(self._out)
            start, _ = time.perf_counter(), psutil.cpu_percent()
            ours(many, RECUT, self._out, partial(spread, workers=workers))
            spent, busy = time.perf_counter() - start, psutil.cpu_percent() / 100 * psutil.cpu_count()
            shutil.rmtree(self._out)
            print(f"  {workers} worker(s): {spent:.1f} s, with {busy:.2f} cores busy", flush=True)
            return spent

        try:
            pairs = [(seconds(1), seconds(2)) for _ in range(3)]
            return "wall s: one worker", *sorted(pairs, key=lambda pair: pair[0] / pair[1])[1]
        finally:
            cluster.disconnect()


def main() -> None:
    known = [name for name in vars(Cases) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=known, help="by default all")
    names, ratios = parser.parse_args().cases or known, {}
    progress.console.quiet = True
    print(f"{'case':<20}{'against':<36}{'that':>9}{'ours':>9}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as folder:
        cases = Cases(Path(folder))
        for name in names:
            against, theirs, own = getattr(cases, name)()
            ratios[name] = round(theirs / own, 3)
            print(f"{name:<20}{against:<36}{theirs:>9.2f}{own:>9.2f}{theirs / own:>8.2f}", flush=True)
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
