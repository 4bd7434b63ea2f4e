"""Tests each kind of RLDS feature, and feeds mutated records to the TFRecord parser."""

import io
import struct
import zlib

import cv2
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboardX.record_writer import masked_crc32c

from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers import rlds_features, tfrecord
from tests.datasets.helpers import number_in, numbered
from tests.datasets.readers.test_rlds import field


def tensor(dtype, *shape, encoding="none"):
    return {"tensor": {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}, "encoding": encoding}}


def test_each_feature_is_kept_or_named_with_the_cause():
    pixels = [zlib.compress(numbered(step).tobytes()) for step in range(2)]
    declared_and_stored = {
        "pixels": (tensor("uint8", 32, 48, 3, encoding="zlib"), pixels),
        "instruction": (tensor("int32", 4), [*b"go\0\0"] * 2),
        "counter": (tensor("uint64"), [-1, 1]),
        "label": ({"classLabel": {"numClasses": "3"}}, [2, 1]),
        "fps": (tensor("float32"), [12.5]),
        "subtask": ({"text": {}}, [b"", b"reach", b"lift"]),
        "comment": ({"text": {}}, ["拿起".encode("gbk")]),
        "depth": (tensor("float32", 64, 64), []),
        "depth_png": ({"image": {"dtype": "uint16"}}, [b""]),
        "range": ({"image": {}}, [cv2.imencode(".png", np.ones((4, 4), np.uint16))[1].tobytes()]),
        "sound": ({"pythonClassName": "tfds.Audio", "audio": {}}, [1]),
    }
    features = {name: feature for name, (feature, _) in declared_and_stored.items()} | {
        "boxes": tensor("float32")
    }
    example = {name: values for name, (_, values) in declared_and_stored.items()}
    recording = rlds_features.to_recording(
        example | {"boxes/ragged_flat_values": [1.0], "other": [1]}, features
    )

    assert [number_in(picture) for picture in recording.pictures["pixels"]] == [0, 1]
    assert recording.texts == {"instruction": "go", "subtask": "reach"}
    assert recording.numbers["counter"].tolist() == [[2**64 - 1], [1]]
    assert recording.numbers["label"].tolist() == [[2], [1]]
    assert recording.fps == 12.5
    assert "'subtask' is text that changes" in recording.notes[0]
    causes = {"boxes": "varies", "comment": "UTF-8", "depth": "depth", "depth_png": "depth"}
    causes |= {"other": "does not describe", "range": "depth", "sound": "Audio"}
    assert recording.unusable.keys() == causes.keys()
    assert all(cause in recording.unusable[name] for name, cause in causes.items())


FEATURES = {"q": tensor("float32", 2), "task": {"text": {}}, "z": tensor("float64", 1, encoding="zlib")}
LISTS = {
    b"q": field(2, field(1, np.arange(4, dtype="<f4").tobytes())),
    b"task": field(1, field(1, b"lift")),
    b"z": field(1, field(1, zlib.compress(bytes(8)))),
}
PAYLOAD = field(1, b"".join(field(1, field(1, name) + field(2, values)) for name, values in LISTS.items()))
EDITS = st.lists(
    st.tuples(st.integers(0, 200), st.sampled_from([1, 1, 1, 0, 9]), st.binary(max_size=1)), max_size=3
)
SEEDED = settings(max_examples=300, derandomize=True, database=None, deadline=None)


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return (
        length
        + struct.pack("<I", masked_crc32c(length))
        + payload
        + struct.pack("<I", masked_crc32c(payload))
    )


def mutated(data, edits):
    for position, removed, inserted in edits:
        start = position % len(data)
        data = data[:start] + inserted + data[start + removed :]
    return data


@SEEDED
@given(EDITS)
def test_a_mutated_file_gives_its_true_records_or_a_clear_error(edits):
    file = io.BytesIO(mutated(framed(PAYLOAD) * 2, edits))
    for offset in list(tfrecord.record_offsets(file)):
        try:
            assert list(tfrecord.read_example(file, offset)["q"]) == [0, 1, 2, 3]
        except BadEpisode as error:
            assert str(error).endswith("again.")


@SEEDED
@given(EDITS)
def test_a_mutated_record_with_sound_checksums_loses_no_feature_silently(edits):
    try:
        example = tfrecord.read_example(io.BytesIO(framed(mutated(PAYLOAD, edits))), 0)
    except BadEpisode as error:
        assert "not a tf.train.Example" in str(error)
    else:
        assert rlds_features.to_recording(example, FEATURES).describe().keys() == example.keys()
