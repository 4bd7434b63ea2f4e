"""This module turns the features of an RLDS record into streams, as features.json declares them."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from embodia.datasets import limits, stills
from embodia.datasets.episode import reading
from embodia.datasets.pictures import Stills
from embodia.datasets.recording import DEPTH, Recording, is_named_as_depth

type Feature = dict[str, Any]  # a leaf of the tree in features.json

_RAGGED = "/ragged_"  # TFDS stores a list within a step as NAME/ragged_flat_values, with the lists' lengths
_RATES = ("fps", "frame_rate", "control_freq", "control_frequency")
_VARIES = "its size varies"


def leaves(node: Feature, name: str = "") -> Iterator[tuple[str, Feature]]:
    """Yield each leaf of the tree in features.json, under the name that a record gives it."""
    if "featuresDict" in node:
        for key, child in node["featuresDict"].get("features", {}).items():
            yield from leaves(child, f"{name}/{key}" if name else key)
    elif "sequence" in node or "optional" in node:
        wrapper = node.get("sequence") or node["optional"]
        yield from leaves(wrapper["feature"], name)
    else:
        yield name, node


def to_recording(example: Mapping[str, Sequence[Any]], features: Mapping[str, Feature]) -> Recording:
    """Return a record's streams. Each feature that cannot become one is listed as unusable."""
    recording = Recording()
    for name, values in sorted(example.items()):  # a record lists them in any order
        if name not in features:
            whole = name.partition(_RAGGED)[0] if _RAGGED in name else name.rpartition("/")[0]
            if whole in features:
                recording.unusable[whole] = _VARIES
            else:
                recording.unusable[name] = "features.json does not describe it"
            continue
        try:
            _add_feature(recording, name, values, features[name])
        except UnicodeDecodeError:
            recording.unusable[name] = "it is not UTF-8 text"
        except (ValueError, TypeError, AttributeError, OverflowError, zlib.error):
            recording.unusable[name] = "it does not have the type and shape that features.json gives"
    for name, numbers in recording.numbers.items():
        if name.rpartition("/")[2] in _RATES and numbers.size and 0 < numbers[0, 0] < math.inf:
            recording.fps = float(numbers[0, 0])
    return recording


def _add_feature(recording: Recording, name: str, values: Sequence[Any], feature: Feature) -> None:
    if "image" in feature and _is_depth_image(feature["image"], values):
        recording.unusable[name] = DEPTH
    elif "image" in feature:
        recording.pictures[name] = Stills(len(values), partial(iter, values))
    elif "text" in feature or feature.get("tensor", {}).get("dtype") == "string":
        recording.add_text(name, [value.decode() for value in values])
    elif "tensor" in feature:
        _add_tensor(recording, name, values, feature["tensor"])
    elif "classLabel" in feature:
        recording.add_numbers(name, np.array(values, np.int64))
    else:
        kind = str(feature.get("pythonClassName", "unknown")).rpartition(".")[2]
        recording.unusable[name] = f"its kind of feature, {kind}, is not read"


def _is_depth_image(spec: Feature, files: Sequence[bytes]) -> bool:
    """Tell whether an image feature is declared with deep pixels, or holds them all the same."""
    return spec.get("dtype", "uint8") != "uint8" or (len(files) > 0 and stills.is_depth(files[0]))


def _add_tensor(recording: Recording, name: str, values: Sequence[Any], spec: Feature) -> None:
    shape = [int(size) for size in spec.get("shape", {}).get("dimensions", [])]
    dtype = np.dtype(spec.get("dtype", "float32"))
    encoding = spec.get("encoding", "none").lower()
    is_wide = math.prod(shape) > limits.WIDEST_STREAM
    if min(shape, default=1) < 1:
        recording.unusable[name] = _VARIES
    elif is_wide and is_named_as_depth(name):
        recording.unusable[name] = DEPTH
    elif is_wide and dtype == np.uint8 and shape[2:] == [3]:
        _add_pixels(recording, name, values, encoding, shape)
    elif recording.admits(name, math.prod(shape)):
        numbers = _rows(values, encoding, dtype, shape)
        recording.add_numbers(name, numbers)
        if name.endswith("instruction") and dtype == np.int32 and len(shape) == 1:
            # Language Table stores its instruction as the bytes of its text, padded with zeros.
            recording.add_text(name, [bytes(row[row > 0].tolist()).decode() for row in numbers])


def _add_pixels(
    recording: Recording, name: str, values: Sequence[Any], encoding: str, shape: list[int]
) -> None:
    """Add a tensor of RGB pixels as a camera, whose pictures are decoded one at a time."""
    height, width, _ = shape
    limits.check_picture(width, height)
    values_per_picture = math.prod(shape) if encoding == "none" else 1

    def read() -> Iterator[np.ndarray]:
        for start in range(0, len(values), values_per_picture):
            with reading(f"'{name}'"):
                [picture] = _rows(
                    values[start : start + values_per_picture], encoding, np.dtype(np.uint8), shape
                )
            yield picture

    recording.pictures[name] = Stills(len(values) // values_per_picture, read)


def _rows(values: Sequence[Any], encoding: str, dtype: np.dtype, shape: list[int]) -> np.ndarray:
    """Return a tensor as [rows, *shape], from a list of numbers or from each row's raw or zipped bytes."""
    if encoding == "none":
        # A record holds only float32 and int64, and a uint64 as the int64 with the same bits.
        flat = np.array(values, np.float32) if dtype.kind == "f" else np.array(values, np.int64).astype(dtype)
        return flat.reshape(-1, *shape)
    if encoding == "zlib":
        row_bytes = math.prod(shape) * dtype.itemsize
        limits.check_record("a tensor", row_bytes * len(values))
        # One byte more shows a row that is too long.
        values = [zlib.decompressobj().decompress(row, row_bytes + 1) for row in values]
    return np.frombuffer(b"".join(values), dtype.newbyteorder("<")).reshape(-1, *shape)
