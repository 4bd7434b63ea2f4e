"""LeRobot data sets, v2.0 to v3.0. A source may hold several of one layout, as NVIDIA's DROID does."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embodia.datasets import layout
from embodia.datasets.card import Card, CardCamera, CardPart, camera, load_card, side_by_side
from embodia.datasets.episode import ACTION, IMAGES, STATE, BadEpisode
from embodia.datasets.pictures import Stills
from embodia.datasets.readers import Entry, Reader, arrow, droid_labels
from embodia.datasets.readers.lerobot_checks import disagreements
from embodia.datasets.readers.lerobot_meta import Metadata
from embodia.datasets.recording import TASK, Recording
from embodia.platform.storage import Source
from embodia.platform.storage.files import parse_stored
from embodia.platform.storage.source import beside

_BOOKKEEPING = ("frame_index", "episode_index", "index", "task_index")
_DROID_CARDS = {
    "observation.image.exterior_image_1_left": "cosmos3-droid",
    "observation.images.exterior_1_left": "droid-lerobot",
}
_CAMERA_PREFIX = re.compile(r"^(observation\.images?|observation|video)\.")


class LeRobotReader(Reader):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._sets = [Metadata(source, name.removesuffix(layout.INFO)) for name in source.called(layout.INFO)]
        self._tasks = [meta.tasks() for meta in self._sets]

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(source.called(layout.INFO))

    def episodes(self) -> Iterator[Entry]:
        for number, meta in enumerate(self._sets):
            tables = [name for name in self.source.ending(".parquet") if name.startswith(f"{meta.root}data/")]
            following = dict(pairwise(tables)) if meta.shares_files else {}
            for row in meta.episodes():
                data, videos = meta.data_file(row), {key: meta.video(row, key) for key in meta.keys("video")}
                key = {
                    "set": number,
                    "episode": int(row["episode_index"]),
                    "videos": videos,
                    "following": following.get(data),
                    **{
                        name: row.get(name)
                        for name in ("length", "tasks", "success", "episode_id", "keep_ranges", "generated")
                    },
                }
                yield Entry(
                    (data, *(video[0] for video in videos.values())), f"episode {key['episode']}", key
                )

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        meta, key = self._sets[entry.key["set"]], entry.key
        if meta.fps != self._sets[0].fps:
            raise BadEpisode(
                f"its data set runs at {meta.fps:g} Hz, and the first at {self._sets[0].fps:g} Hz."
            )
        recording = Recording(fps=meta.fps, keep_ranges=key["keep_ranges"])
        recording.episode_id = None if key["episode_id"] is None else str(key["episode_id"])
        recording.generated = layout.origin_of(key["generated"])
        file, table = entry.file, self._rows(entry.file, key["episode"])
        if not len(table) and key["following"]:  # a known fault of LeRobot's converter
            file, table = key["following"], self._rows(key["following"], key["episode"])
            recording.notes.append("Its rows are in the file after the one that the metadata names.")
        if len(table) != (key["length"] or len(table)) or not len(table):
            raise BadEpisode(f"it has {len(table)} rows, and the metadata says {key['length']}.")
        arrow.add_columns(recording, table)
        self._take_task(recording, entry)
        _drop_bookkeeping(recording, meta.fps)
        for name, values in recording.numbers.items():
            if names := meta.column_names(name, values.shape[1]):
                recording.labels[name] = names
        for name in meta.keys("image"):
            recording.pictures[name] = Stills(len(table), partial(self._images, file, name, entry))
        for name, (video, start, end) in key["videos"].items():
            if meta.is_depth(name):
                recording.unusable[name] = "it is a depth video"
            elif not self.source.exists(video):
                recording.unusable[name] = f"its video is missing from {beside(video, '')}"
            elif start is None:
                recording.add_video(name, self.source, video)
            else:  # half a frame early, as the times are rounded
                end = start + len(table) / meta.fps if end is None else end
                recording.add_video(name, self.source, video, start - 0.5 / meta.fps, end - 0.5 / meta.fps)
        recording.success = key["success"] if isinstance(key["success"], bool) else _droid_success(meta, key)
        yield recording

    def usual_card(self, first: Recording) -> Card | None:
        meta = self._sets[0]
        if self.source.exists(meta.root + layout.SIDE_FILE):
            return _own_card(meta)
        if name := next((name for key, name in _DROID_CARDS.items() if key in meta.features), None):
            return load_card(name)
        if ACTION not in first.numbers:
            return None
        # A camera that no episode has a file for is left out. One that only some lack sets those aside.
        videos = [key for key in meta.keys("video") if any(f"/{key}/" in name for name in self.source.names)]
        keys = [key for key in meta.features if key in [*videos, *first.pictures] and not meta.is_depth(key)]
        return Card(
            format="lerobot",
            robot=str(meta.info.get("robot_type") or "unknown"),
            fps=meta.fps,
            cameras=tuple(camera(_CAMERA_PREFIX.sub("", key), key) for key in keys),
            state=_parts(meta, first, STATE, "state") if STATE in first.numbers else (),
            action=_parts(meta, first, ACTION, "action"),
        )

    def problems(self) -> list[str]:
        return [f"{meta.root}{layout.INFO}: {text}" for meta in self._sets for text in disagreements(meta)]

    def _rows(self, name: str, episode: int) -> pa.Table:
        """By their episode's number: the row ranges in the metadata are sometimes wrong."""
        if not self.source.exists(name):
            raise BadEpisode(f"the file {name} is missing.")
        with arrow.open_parquet(self.source, name) as file:
            groups = _row_groups(file, episode)
        table = _read_groups(self.source, name, self.source.stamp(name), groups)
        if "episode_index" not in table.column_names or not self._sets[0].shares_files:
            return table
        return table.filter(pc.equal(table["episode_index"], episode))

    def _take_task(self, recording: Recording, entry: Entry) -> None:
        used = dict.fromkeys(recording.numbers.get("task_index", np.empty(0)).ravel().tolist())
        texts = (
            [self._tasks[entry.key["set"]].get(int(index)) for index in used] or entry.key["tasks"] or [""]
        )
        recording.texts[TASK] = texts[0] or ""
        if len(used) > 1:
            recording.notes.append("The task changes within the episode, and only the first is kept.")

    def _images(self, name: str, column: str, entry: Entry) -> Iterator[bytes]:
        meta, episode = self._sets[entry.key["set"]], entry.key["episode"]
        with arrow.open_parquet(self.source, name) as file:
            leaves = arrow.leaf_paths(file)
            leaf = next((leaf for leaf in (column, f"{column}.bytes") if leaf in leaves), None)
            for group in _row_groups(file, episode):
                count = file.metadata.row_group(group).num_rows
                cells = partial(arrow.read_column, file, group)
                owners = cells("episode_index") if meta.shares_files else repeat(episode, count)
                paths = cells(path) if (path := f"{column}.path") in leaves else repeat(None)
                images = arrow.stream_column(file, group, leaf) if leaf else repeat(None)
                for owner, image, where in zip(owners, images, paths, strict=False):
                    if owner == episode:
                        yield image or self.source.read(_image_file(meta.root, where or ""))


def _image_file(root: str, path: str) -> str:
    if path.startswith("/") or ".." in path.split("/"):
        raise BadEpisode(f"it names the picture {path}, which lies outside the data set.")
    return root + path


def _row_groups(file: pq.ParquetFile, episode: int) -> tuple[int, ...]:
    """Those that may hold the episode's rows."""
    paths = arrow.leaf_paths(file)

    def may_hold(group: int) -> bool:
        if "episode_index" not in paths:
            return True
        span = file.metadata.row_group(group).column(paths.index("episode_index")).statistics
        return not (span and span.has_min_max) or span.min <= episode <= span.max

    groups = range(file.num_row_groups)
    return tuple(filter(may_hold, groups)) or tuple(groups)


@lru_cache(maxsize=1)  # the next episode is most often in the same groups
def _read_groups(source: Source, name: str, stamp: tuple[int, str], groups: tuple[int, ...]) -> pa.Table:
    with arrow.open_parquet(source, name) as file:
        wanted = [f.name for f in file.schema_arrow if arrow.is_numeric(f.type) or arrow.is_text(f.type)]
        return file.read_row_groups(groups, wanted, use_threads=False)


def _drop_bookkeeping(recording: Recording, fps: float) -> None:
    """The writer makes these anew. Times are kept only if they say more than the rate does."""
    for name in _BOOKKEEPING:
        recording.numbers.pop(name, None)
    times = recording.numbers.get("timestamp")
    if times is not None and np.allclose(times[:, 0], np.arange(len(times)) / fps, atol=1e-3):
        del recording.numbers["timestamp"]


def _droid_success(meta: Metadata, key: dict[str, Any]) -> bool | None:
    known = droid_labels.succeeded(droid_labels.episode_id(str(key["episode_id"])))
    if known is None and meta.features.keys() & _DROID_CARDS.keys():
        return {"success": True, "failure": False}.get(
            meta.source.locate(meta.root).rstrip("/").split("/")[-1]
        )
    return known


def _parts(meta: Metadata, first: Recording, key: str, kind: str) -> tuple[CardPart, ...]:
    """LeRobot stores no meanings. GR00T's data sets at least say where each body part lies."""
    width, names = first.numbers[key].shape[1], first.labels.get(key, [])
    spans = {kind: (0, width)}
    if meta.source.exists(modality := f"{meta.root}meta/modality.json"):
        listed = meta.source.read_json(modality).get(kind, {})
        found = {name: (part.get("start", 0), part.get("end", 0)) for name, part in listed.items()}
        if [i for span in found.values() for i in range(span[0], min(span[1], width + 1))] == list(
            range(width)
        ):
            spans = found
    return tuple(
        CardPart(name=name, meaning="other", source=key, start=a, size=b - a, names=tuple(names[a:b]))
        for name, (a, b) in spans.items()
    )


def _own_card(meta: Metadata) -> Card:
    name = meta.root + layout.SIDE_FILE
    side_file = parse_stored(meta.source.locate(name), meta.source.read_json(name), layout.SideFile)
    embodiment = side_file.embodiment
    return Card(
        format="lerobot",
        robot=embodiment.robot,
        fps=embodiment.fps,
        cameras=tuple(CardCamera(**c.model_dump(), source=IMAGES + c.name) for c in embodiment.cameras),
        state=side_by_side(STATE, [part.model_dump() for part in embodiment.state]),
        action=side_by_side(ACTION, [part.model_dump() for part in embodiment.action]),
        assumed=side_file.card.assumed if side_file.card else {},
    )
