"""This module checks a finished data set's tables and metadata against those that assembly would write.

A file that differs is damaged, and is mended; or holds corrected task texts, which the ledger then keeps; or
was changed in a way that the next assembly would undo.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embodia.datasets import layout
from embodia.datasets.card import Card
from embodia.datasets.convert.ledger import Ledger
from embodia.errors import InputError
from embodia.platform.config.dotted import flatten, is_within
from embodia.platform.storage.files import move, read_json, remove, write_json
from embodia.platform.storage.output import scratch
from embodia.stages.ingest import assembling
from embodia.stages.ingest.checksums import Checksums, is_table
from embodia.stages.ingest.stored_tasks import StoredTasks, parse_table
from embodia.wording import counted

# LeRobot writes these keys of info.json whenever it corrects a task. The others report on the episodes.
_DERIVED_KEYS = ("total_tasks", "data_files_size_in_mb", "video_files_size_in_mb", "notes", "rejected")
_DERIVED_COLUMNS = ("task_index", "tasks", "findings")


@dataclass
class Review:
    """A review says what was found in the tables, and what was done about it."""

    notes: list[str] = field(default_factory=list)
    outside_changes: dict[str, str] = field(default_factory=dict)  # what differs in each file, as a phrase
    mended: bool = False

    def explain(self, out: Path) -> str:
        """Return the sentences that name the first outside change, and say how to go on."""
        name, change = next(iter(self.outside_changes.items()))
        others = list(self.outside_changes)[1:]
        also = f" So was {', '.join(others)}." if others else ""
        return (
            f"{out / name} was changed outside Embodia ({change}), and writing the tables again would undo "
            f"that.{also} To keep the change, ingest {out} and any new recordings into another folder. To "
            "give it up, delete what was changed and repeat this command."
        )


def review(out: Path, ledger: Ledger, card: Card) -> Review:
    """Mend the damaged tables, store corrected task texts in the ledger, and list any other changes."""
    checksums = Checksums(out)
    suspects = checksums.suspects(sorted({*checksums.tables, *filter(_is_read, checksums.present)}))
    if checksums.tables and not suspects:
        checksums.save()
        return Review()
    rebuilt = scratch(out) / "rebuilt"
    remove(rebuilt)
    staged = assembling.read_staged(out, ledger.episodes.values())
    write_json(rebuilt / layout.INFO, assembling.write_tables(out, rebuilt, ledger, card, staged))
    expected = list(Checksums(rebuilt).present)
    suspects = sorted({*suspects, *checksums.suspects(expected)})

    damaged = [name for name in suspects if name in expected and _is_damaged(out / name, rebuilt / name)]
    readable = [name for name in suspects if name not in damaged and name in checksums.present]
    if not checksums.tables and layout.STATS in readable:  # an earlier release computed them otherwise
        readable.remove(layout.STATS)
    changes = {
        name: _change(out / name, rebuilt / name) if name in expected else "it is new" for name in readable
    }
    result = Review(outside_changes={name: change for name, change in changes.items() if change})

    if not checksums.tables and layout.SIDE_FILE in readable:
        result.notes += _further_notes(out, rebuilt)

    recorded = [staged[version].task for version in ledger.episodes.values()]
    tasks = StoredTasks(out, rebuilt, unusable=[*damaged, *result.outside_changes])
    result.outside_changes |= tasks.contradictions(recorded, suspects)
    corrected = {number: text for number, text in enumerate(tasks.texts) if text != recorded[number]}
    if corrected != ledger.corrected_tasks and not result.outside_changes:
        ledger = ledger.but(corrected_tasks=corrected)
        ledger.write(out)
        result.notes.append(f"Kept the corrected task text of {counted('episode', len(corrected))}.")

    if damaged:
        result.mended = True
        result.notes.append(f"Mended what was damaged or missing: {', '.join(damaged)}.")
    if damaged and not tasks.are_as_rebuilt:  # a single rebuilt table would number the tasks otherwise
        if result.outside_changes:
            raise InputError(f"{out / damaged[0]} is damaged. {result.explain(out)}")
        assembling.unfinish(out)
        assembling.assemble(out, ledger, card, staged)
        result.notes.append("All tables were written again, so runs in progress may not resume on them.")
    else:
        for name in damaged:
            move(rebuilt / name, out / name)
        checksums = Checksums(out)
        checksums.accept(damaged if result.outside_changes else expected)
        checksums.save()
    remove(rebuilt)
    return result


def _further_notes(out: Path, rebuilt: Path) -> list[str]:
    """Return the notes of today's assembly that an earlier release did not make, as on differing units."""
    stored = read_json(out / layout.SIDE_FILE).get("notes", {})
    return [note for note in read_json(rebuilt / layout.SIDE_FILE)["notes"] if note not in stored]


def _is_read(name: str) -> bool:
    """Tell whether a file lies where a reader takes whatever it finds for frames or episodes."""
    return is_table(name) and name.startswith(("data/", "meta/episodes/"))


def _is_damaged(path: Path, rebuilt: Path) -> bool:
    """Tell whether a file is missing, cannot be parsed, or has bytes overwritten where it lies."""
    if not path.exists():
        return True
    data = path.read_bytes()
    try:
        if path.suffix == ".json":
            return not isinstance(json.loads(data), dict)
        parse_table(data)
    except (ValueError, OSError, pa.ArrowException):
        return True
    sound = rebuilt.read_bytes()
    if data == sound or len(data) != len(sound):
        return False
    stored_bytes = np.frombuffer(data, np.uint8)
    if not stored_bytes[stored_bytes != np.frombuffer(sound, np.uint8)].any():  # it is zeroed in part
        return True
    # A program that changes frames also changes the sizes or the statistics in the footer.
    has_same_footer = pq.read_metadata(pa.BufferReader(data)) == pq.read_metadata(pa.BufferReader(sound))
    return has_same_footer and path.parent.parent.name == "data" and _change(path, rebuilt) is not None


def _change(path: Path, rebuilt: Path) -> str | None:
    """Describe what a file holds that the rebuilt one does not, apart from task texts.

    A key or a column of the metadata that only the rebuilt one has may be one that a later release added.
    """
    if path.suffix == ".json":
        sound = flatten(read_json(rebuilt))
        for key, value in flatten(read_json(path)).items():
            if not is_within(key, _DERIVED_KEYS) and not _is_held_in(value, sound.get(key)):
                return f"in {key}"
        return None
    table = parse_table(path.read_bytes())
    if path.name == Path(layout.TASKS).name:
        return None if "task_index" in table.column_names else "it has no column task_index"
    sound_table = parse_table(rebuilt.read_bytes())
    if len(table) != len(sound_table):
        return f"it has {len(table)} rows, and had {len(sound_table)}"
    needed = sound_table.column_names if path.parent.parent.name == "data" else ["tasks"]
    for name in dict.fromkeys([*table.column_names, *needed]):
        if name not in table.column_names or name not in sound_table.column_names:
            return f"in having the column {name}"
        if name not in _DERIVED_COLUMNS and not _have_same_values(table[name], sound_table[name]):
            return f"in the column {name}"
    return None


def _is_held_in(value: Any, sound: Any) -> bool:
    """Tell whether a JSON value equals the sound one, which may have further keys at any depth."""
    if isinstance(value, dict) and isinstance(sound, dict):
        return all(_is_held_in(inner, sound.get(key)) for key, inner in value.items())
    if isinstance(value, list) and isinstance(sound, list):
        return len(value) == len(sound) and all(map(_is_held_in, value, sound))
    if isinstance(value, float) and isinstance(sound, float):  # sums round otherwise on other machines
        return bool(np.isclose(value, sound, rtol=1e-9, atol=1e-12))
    return value == sound


def _have_same_values(column: pa.ChunkedArray, sound: pa.ChunkedArray) -> bool:
    """Compare columns whatever their types, as pandas changes those when it writes a table again."""
    try:
        column = column.cast(sound.type)
    except pa.ArrowException:
        return False
    if pa.types.is_fixed_size_list(sound.type):
        column = pc.list_flatten(column)
        sound = pc.list_flatten(sound)
    if pa.types.is_floating(sound.type):  # a gap is NaN, which equals nothing, and pandas makes it null
        return np.array_equal(column.to_numpy(), sound.to_numpy(), equal_nan=True)
    return column.equals(sound)
