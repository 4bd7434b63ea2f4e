"""Ingest beside LeRobot's fastest writer and bare PyAV, and how it scales. See docs/data.md."""

import json
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import av
import h5py
import numpy as np
from PIL import Image

from embodia.datasets.card import Encoding
from embodia.datasets.sources import open_source
from embodia.pipelines.ingest import Converter, convert
from embodia.pipelines.ingest_ledger import Ledger, list_jobs
from embodia.platform import cluster, progress
from embodia.platform.storage import Source

EPISODES, FRAMES, FPS, WIDTH, HEIGHT = 4, 150, 15, 320, 180
CAMERAS = ("left", "right", "wrist")
FASTEST = Encoding(crf=30, preset="ultrafast", keyframe_every=2)  # LeRobot's, with its quickest preset
FOLDER_CARD = {
    "format": "folder",
    "robot": "arm",
    "fps": FPS,
    "cameras": [{"name": name, "source": name} for name in CAMERAS],
    "state": [{"name": "arm", "meaning": "joint_position", "size": 14, "source": "table"}],
    "action": [{"name": "arm", "meaning": "joint_position", "size": 14, "source": "table"}],
}


def footage(seed: int) -> np.ndarray:
    """A camera that sways over a scene with detail at several scales, and has a little noise."""
    generator, size = np.random.default_rng(seed), (2 * WIDTH, 2 * HEIGHT)
    layers = (generator.integers(256, size=(n, 2 * n, 3), dtype=np.uint8) for n in (4, 16, 64))
    scene = np.average([Image.fromarray(layer).resize(size) for layer in layers], axis=0, weights=(4, 2, 1))
    sway = (np.sin(np.arange(FRAMES)[:, None] / (30, 40) + seed) + 1) / 2 * (HEIGHT, WIDTH)
    views = np.array([scene[y : y + HEIGHT, x : x + WIDTH].astype(np.uint8) for y, x in sway.astype(int)])
    return np.minimum(views, 252) + generator.integers(4, size=views.shape, dtype=np.uint8)


def joints(frames: int) -> np.ndarray:
    return np.sin(np.arange(frames)[:, None] / 20 + np.arange(14), dtype=np.float32)


def bare_encode(path: Path, frames: Any, encoding: Encoding) -> None:
    options = {"crf": encoding.crf, "preset": encoding.preset, "g": encoding.keyframe_every, "bf": 0}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {key: str(value) for key, value in options.items()})
        stream.width, stream.height, stream.thread_count = WIDTH, HEIGHT, 1
        for frame in frames:
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def as_frames(pictures: Any) -> Iterator[av.VideoFrame]:
    return (av.VideoFrame.from_numpy_buffer(picture, "rgb24") for picture in pictures)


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
    """All of `ingest`, from finding the format to the last file, but for starting Ray and MLflow."""
    card = source / "card.yaml"
    recordings = open_source(Source(source), str(card) if card.exists() else None, overrides, "Sway")
    convert(Converter(recordings, recordings.card, out), list_jobs(recordings, None), Ledger(), spread, True)


def write_arrays(folder: Path, episodes: list[dict[str, np.ndarray]], repeats: int = 1) -> Path:
    folder.mkdir()
    for number, episode in enumerate(episodes):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = joints(FRAMES * repeats)
            for name, pictures in episode.items():
                file[f"observations/images/{name}"] = np.tile(pictures, (repeats, 1, 1, 1))
    return folder


def write_videos(folder: Path, episodes: list[dict[str, np.ndarray]], repeats: int = 1) -> Path:
    for number, episode in enumerate(episodes):
        (folder / str(number)).mkdir(parents=True)
        np.savetxt(folder / f"{number}/log.csv", joints(FRAMES * repeats), "%.6f", ",")
        for name, pictures in episode.items():
            frames = as_frames([*pictures] * repeats)
            bare_encode(folder / f"{number}/{name}.mp4", frames, Encoding(crf=23, keyframe_every=15))
    (folder / "card.yaml").write_text(json.dumps(FOLDER_CARD))
    return folder


def repeated(source: Path, times: int) -> Path:
    """The same episodes again and again, as links."""
    folder = source.with_name(f"{source.name}-{times}")
    for number in range(times):
        shutil.copytree(source, folder / str(number), copy_function=os.link)
    if (source / "card.yaml").exists():
        shutil.copy(source / "card.yaml", folder)
    return folder


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def best_times(
    cases: dict[str, Callable[[Path], None]], out: Path, clock: Callable[[], float], rounds: int = 3
) -> dict[str, float]:
    """Other load only ever adds time. The cases take turns, so that each meets a quiet spell."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            shutil.rmtree(out, ignore_errors=True)
            start = clock()
            case(out)
            seconds[name].append(clock() - start)
    shutil.rmtree(out)
    return {name: min(values) for name, values in seconds.items()}


def worker_megabytes(source: Path, overrides: dict[str, Any], out: Path) -> float:
    """The peak of a new process that converts every episode, as a lone worker would."""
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


def measure(folder: Path) -> dict[str, tuple[str, float, float]]:
    """For each case: what is compared, the yardstick, and our figure."""
    episodes = [{name: footage(3 * n + i) for i, name in enumerate(CAMERAS)} for n in range(EPISODES)]
    arrays, videos = write_arrays(folder / "arrays", episodes), write_videos(folder / "videos", episodes)
    arrays_tenfold, out = repeated(arrays, 10), folder / "out"
    fastest = {"encoding": FASTEST.model_dump(), "fps": FPS}
    recut = {"pictures.shift": 1}  # the cut is no longer at a keyframe, so the video is encoded again
    lerobot([{name: pictures[:4] for name, pictures in episodes[0].items()}], folder / "warm")
    cpu = best_times(
        {
            "lerobot": partial(lerobot, episodes),
            "encode": partial(ours, arrays, fastest),
            "bare encode": partial(bare_from_arrays, episodes),
            "copy": partial(ours, videos, {}),
            "default": partial(ours, videos, recut),
            "bare default": partial(bare_from_videos, videos),
            "tenfold": partial(ours, arrays_tenfold, fastest),
        },
        out,
        cpu_seconds,
    )

    long_arrays = write_arrays(folder / "long-arrays", episodes[:1], 10)
    long_videos = write_videos(folder / "long-videos", episodes[:1], 10)
    memory = partial(worker_megabytes, out=out)
    few = memory(arrays, fastest)
    rows = {
        "encode": ("CPU s: LeRobot", cpu["lerobot"], cpu["encode"]),
        "copy": ("CPU s: LeRobot", cpu["lerobot"], cpu["copy"]),
        "bare_encode": ("CPU s: bare PyAV, same settings", cpu["bare encode"], cpu["encode"]),
        "bare_default": ("CPU s: bare PyAV, default codec", cpu["bare default"], cpu["default"]),
        "tenfold_time": ("CPU s: ten times that of a tenth", 10 * cpu["encode"], cpu["tenfold"]),
        "tenfold_memory": ("MB: a tenth of the episodes", few, memory(arrays_tenfold, fastest)),
        "long_arrays_memory": ("MB: a tenth of the length", few, memory(long_arrays, fastest)),
        "long_video_memory": ("MB: a tenth of the length", memory(videos, recut), memory(long_videos, recut)),
    }

    many = repeated(videos, 6)
    on_ray = {
        f"{n}": partial(ours, many, recut, spread=partial(cluster.map_stream, workers=n)) for n in (1, 2)
    }
    try:
        ours(videos, recut, folder / "started", cluster.map_stream)
        wall = best_times(on_ray, out, time.perf_counter, rounds=2)
    finally:
        cluster.disconnect()
    return rows | {"workers": ("wall s: one worker", wall["1"], wall["2"])}


def main() -> None:
    progress.console.quiet = True
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(Path(folder))
    print(f"{'case':<20}{'against':<36}{'that':>9}{'ours':>9}{'ratio':>8}")
    for name, (against, theirs, own) in rows.items():
        print(f"{name:<20}{against:<36}{theirs:>9.2f}{own:>9.2f}{theirs / own:>8.2f}")
    print(json.dumps({"ratios": {name: round(theirs / own, 3) for name, (_, theirs, own) in rows.items()}}))


if __name__ == "__main__":
    main()
