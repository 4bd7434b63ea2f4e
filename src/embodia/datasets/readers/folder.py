"""This module reads a plain folder of tables, with videos or numbered pictures."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

from embodia.datasets import limits, plain_text
from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers import Entry, Reader, csv_table, frames, parquet_table
from embodia.datasets.recording import TASK, Recording, note_on_changing_text
from embodia.datasets.subtasks import SUBTASK
from embodia.platform.storage import Source
from embodia.platform.storage.source import beside

VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
_TEXT_SUFFIX = ".txt"
_NOT_DATA = (".md", ".py", ".sh", ".html", "card.yaml", "readme", "license", "thumbs.db", "desktop.ini")
_SEPARATORS = "_-. /"  # between a table's name and a file's role, as in ep1_front.mp4
_NOT_READ = (
    f"only tables, texts, videos ({', '.join(VIDEO_SUFFIXES)}) and numbered JPEG or PNG files are read"
)
_LONGEST_TEXT = 1 << 16  # bytes


class FolderReader(Reader):
    """This reader takes one CSV or Parquet table for each episode, and each camera's video or pictures.

    Any other file belongs to the table whose name its own starts with, or else to the only table in a folder
    above it. The rest of its name is its role, such as a camera's name or "task". An entry's key maps each
    video and text file to its role. Its `stream_files` hold each camera's pictures, and list without any
    file whatever else was found.
    """

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(source.ending(*_TABLE_SUFFIXES))

    def episodes(self) -> Iterator[Entry]:
        files_by_table = self._files_by_table()
        for table in self.source.ending(*_TABLE_SUFFIXES):
            files = files_by_table[table]
            roles = {
                name: _role(path)
                for path, name in files.items()
                if name.lower().endswith((*VIDEO_SUFFIXES, _TEXT_SUFFIX))
            }
            others = {path: name for path, name in files.items() if name not in roles}
            yield Entry((table, *roles), key=roles, stream_files=_streams(others, taken=set(roles.values())))

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        table_bytes, _ = self.source.stamp(entry.file)
        limits.check_record("its table", table_bytes)
        read_table = parquet_table.read if entry.file.lower().endswith(".parquet") else csv_table.read
        recording = read_table(self.source.read(entry.file), entry.file)
        self._add_videos(
            recording,
            {name: role for name, role in entry.key.items() if name.lower().endswith(VIDEO_SUFFIXES)},
        )
        for name, role in entry.key.items():
            if name.lower().endswith(_TEXT_SUFFIX):
                self._add_text(recording, name, role)
        for stream, files in entry.stream_files.items():
            if files:
                frames.add_camera(recording, stream, self.source, files)
            else:
                recording.unusable[stream] = _NOT_READ
        yield recording

    def problems(self) -> list[str]:
        strays = list(self._files_by_table()[None].values())
        if not strays:
            return []
        return [
            f"Files such as {strays[0]} belong to no table and are not read ({len(strays)} in all). "
            "Give each table a folder of its own, or start their names with its name."
        ]

    def _files_by_table(self) -> dict[str | None, dict[str, str]]:
        """Return the names of each table's other files, by their paths relative to it. Strays go by None."""
        table_by_prefix = _tables_by_prefix(self.source.ending(*_TABLE_SUFFIXES))
        files: dict[str | None, dict[str, str]] = defaultdict(dict)
        for name in self.source.names:
            if name.lower().endswith(_TABLE_SUFFIXES + _NOT_DATA):
                continue
            prefix = _longest_prefix(name, table_by_prefix)
            if prefix is None:
                files[None][name] = name
                continue
            table = table_by_prefix[prefix]
            path = name.removeprefix(prefix)
            while path in files[table]:  # ep1_front.mp4 and ep1/front.mp4
                path = f"./{path}"
            files[table][path] = name
        return files

    def _add_videos(self, recording: Recording, roles: dict[str, str]) -> None:
        """Add each video under its role. If several share one, all but the last go by their paths."""
        last_with_role = {role: name for name, role in roles.items()}
        for name, role in roles.items():
            stream = role or "video"
            if name != last_with_role[role]:
                longer = _beside_its_namesake(name, last_with_role[role])
                recording.notes.append(
                    f"Several videos are called '{stream}'. The last has that name; another is '{longer}'."
                )
                stream = longer
            recording.add_video(stream, self.source, name)

    def _add_text(self, recording: Recording, name: str, role: str) -> None:
        if role in ("", TASK):
            recording.texts[TASK] = self._read_text(name)
            if TASK in recording.row_texts:  # the file names the whole task, and the column its steps
                recording.row_texts.setdefault(SUBTASK, recording.row_texts.pop(TASK))
                recording.notes.remove(note_on_changing_text(TASK))
            return
        try:
            recording.texts.setdefault(role, self._read_text(name))
        except BadEpisode as error:
            recording.unusable[f"{role}{_TEXT_SUFFIX}"] = str(error).removesuffix(".")
        else:
            recording.notes.append(f"'{role}{_TEXT_SUFFIX}' is kept only if the card's `task` lists {role}.")

    def _read_text(self, name: str) -> str:
        size, _ = self.source.stamp(name)
        if size > _LONGEST_TEXT:
            raise BadEpisode(f"{name} is over {_LONGEST_TEXT:,} bytes, too long for an instruction.")
        return plain_text.decode(self.source.read(name), name).strip() if size else ""


def _role(path: str) -> str:
    file = PurePosixPath(path)
    return file.stem.casefold() if file.suffix else ""


def _beside_its_namesake(name: str, namesake: str) -> str:
    """Return a file's path from the deepest folder that holds its namesake too."""
    shared_folder = posixpath.commonpath([name, namesake])
    return name.removeprefix(shared_folder).lstrip("/").casefold()


def _streams(files: dict[str, str], taken: set[str]) -> dict[str, tuple[str, ...]]:
    """Return the files of each camera, and no files under a pattern such as depth/*.npy for all the rest."""
    pictures = [path for path in files if path.lower().endswith(frames.SUFFIXES)]
    cameras = frames.by_camera(pictures, taken)
    streams = {camera: tuple(files[path] for path in paths) for camera, paths in cameras.items()}
    in_cameras = {path for paths in cameras.values() for path in paths}
    for path in files:
        if path not in in_cameras:
            stem, suffix = os.path.splitext(path if "." in path else f"*.{path}")  # noqa: PTH122
            streams[re.sub(r"\d+", "*", stem) + suffix] = ()
    return streams


def _tables_by_prefix(tables: list[str]) -> dict[str, str]:
    """Map each start of a path that ties a file to a table, to that table."""
    tables_in_folder = defaultdict(list)
    for table in tables:
        tables_in_folder[beside(table, "")].append(table)
    by_prefix = {folder: names[0] for folder, names in tables_in_folder.items() if len(names) == 1}
    for table in tables:
        stem = os.path.splitext(table)[0]  # noqa: PTH122
        for separator in _SEPARATORS:
            by_prefix[stem + separator] = table
    return by_prefix


def _longest_prefix(name: str, table_by_prefix: dict[str, str]) -> str | None:
    for end in range(len(name), -1, -1):
        if name[:end] in table_by_prefix:
            return name[:end]
    return None
