"""RLDS as TensorFlow Datasets stores it: one TFRecord record for each episode."""

import io
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from embodia.datasets.card import Card
from embodia.datasets.episode import BadEpisode, Episode
from embodia.datasets.readers import Entry, tfrecord
from embodia.errors import InputError
from embodia.platform import settings
from embodia.platform.files import read_json


class RldsReader:
    def __init__(self, source: Path, card: Card | None) -> None:
        folders = _version_folders(source)
        if len(folders) > 1:
            raise InputError(
                f"{source} holds several data sets. Give one of: {', '.join(map(str, folders))}."
            )
        if card is None:
            raise InputError(
                f"{source} is RLDS, which does not say which streams are the action and the state. "
                f"Add --card with a YAML file or one of: {', '.join(settings.builtins('card'))}."
            )
        self.card = card
        self._folder = folders[0]
        self._info = read_json(self._folder / "dataset_info.json")
        if self._info.get("fileFormat", "tfrecord") != "tfrecord":
            raise InputError(f"{self._folder} is stored as {self._info['fileFormat']}. Get it as tfrecord.")
        self._features = dict(_leaves(read_json(self._folder / "features.json")))

    @staticmethod
    def recognises(source: Path) -> bool:
        return bool(_version_folders(source))

    def episodes(self) -> list[Entry]:
        # Users often hold a few of the listed shards, so the folder says which there are.
        splits = [f"-{split.get('name')}.tfrecord" for split in self._info.get("splits", [])]
        files = sorted(self._folder.iterdir())
        shards = [file for split in splits for file in files if split in file.name and file.name[0] != "."]
        return [
            Entry(shard, f"record {number}", offset)
            for shard in shards
            for number, offset in enumerate(tfrecord.record_offsets(shard))
        ]

    def open(self, entry: Entry) -> Episode:
        numbers, pictures, texts = {}, {}, {}
        wanted = {part.source for part in self.card.state + self.card.action}
        for name, values in tfrecord.read_example(entry.file, entry.key).items():
            feature = self._features.get(name, {})
            if "image" in feature:
                pictures[name] = _decode_pictures(name, values)
            elif "text" in feature or feature.get("tensor", {}).get("dtype") == "string":
                texts[name] = next((value for value in values if value), b"").decode(errors="replace")
            elif "tensor" in feature and name in wanted:
                numbers[name] = _decode_tensor(name, values, feature["tensor"])
        return self.card.episode(numbers, pictures, texts)


def _version_folders(source: Path) -> list[Path]:
    """TFDS lays a data set out as <name>/<version>/, and users give any level of that."""
    found = (info.parent for depth in ("", "*/", "*/*/") for info in source.glob(f"{depth}dataset_info.json"))
    return sorted(folder for folder in found if (folder / "features.json").exists())


def _leaves(node: dict[str, Any], name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    if "featuresDict" in node:
        for key, child in node["featuresDict"]["features"].items():
            yield from _leaves(child, f"{name}/{key}" if name else key)
    elif "sequence" in node:
        yield from _leaves(node["sequence"]["feature"], name)
    else:
        yield name, node


def _decode_tensor(name: str, values: Sequence[Any], spec: dict[str, Any]) -> np.ndarray:
    shape = [int(size) for size in spec.get("shape", {}).get("dimensions", [])]
    encoding = spec.get("encoding", "none")
    try:
        if encoding == "none":
            return np.array(values, np.float64).reshape(-1, *shape)
        raw = b"".join(map(zlib.decompress, values) if encoding == "zlib" else values)
        return np.frombuffer(raw, np.dtype(spec["dtype"]).newbyteorder("<")).reshape(-1, *shape)
    except (ValueError, zlib.error) as error:
        raise BadEpisode(f"'{name}' does not have the shape {shape} that features.json gives.") from error


def _decode_pictures(name: str, encoded: Sequence[bytes]) -> Iterator[np.ndarray]:
    for step, data in enumerate(encoded):
        try:
            yield np.asarray(Image.open(io.BytesIO(data), formats=["JPEG", "PNG"]).convert("RGB"))
        except (OSError, Image.DecompressionBombError) as error:
            raise BadEpisode(f"picture {step} of '{name}' cannot be decoded.") from error
