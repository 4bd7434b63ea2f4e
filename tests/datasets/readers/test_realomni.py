"""The files are written by the MCAP library, with the schemas that the makers' tools describe."""

import av
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from mcap_protobuf.writer import Writer
from pytest import approx

from embodia.datasets.dataset import Dataset
from tests.datasets import helpers
from tests.datasets.helpers import column, episodes, numbered, numbers_shown, open_in_lerobot, reasons

START = 1765432905975666000
SEGMENT = {"start_time_s": (2, "double"), "end_time_s": (3, "double"), "fine_label": (4, "string")}
SCHEMAS = {
    "Header": {"timestamp": (3, "uint64")},
    "Vector": {"x": (1, "double"), "y": (2, "double"), "z": (3, "double"), "w": (4, "double")},
    "Pose": {"position": (1, "Vector"), "orientation": (2, "Vector")},
    "PoseInFrame": {"pose": (3, "Pose"), "header": (6, "Header"), "pose_valid": (7, "bool")},
    "MagneticEncoderMeasurement": {"header": (1, "Header"), "value": (3, "double")},
    "IMUMeasurement": {
        "header": (1, "Header"),
        "angular_velocity": (3, "Vector"),
        "linear_acceleration": (4, "Vector"),
    },
    "CompressedImage": {"data": (2, "bytes"), "format": (3, "string"), "header": (8, "Header")},
    "SubSegmentsInfo": SEGMENT,
    "SegmentsInfo": SEGMENT | {"sub_segments_info": (7, "SubSegmentsInfo")},
    "VideoAnnotationV2": {
        "bold_mark": (2, "string"),
        "segments_info": (4, "SegmentsInfo"),
        "header": (5, "Header"),
    },
}


def message_classes():
    file = descriptor_pb2.FileDescriptorProto(name="foxglove.proto", package="foxglove", syntax="proto3")
    for name, fields in SCHEMAS.items():
        message = file.message_type.add(name=name)
        for key, (number, kind) in fields.items():
            typed = (
                {"type_name": f".foxglove.{kind}"} if kind in SCHEMAS else {"type": f"TYPE_{kind.upper()}"}
            )
            label = "LABEL_REPEATED" if key.endswith("_info") else "LABEL_OPTIONAL"
            message.field.add(name=key, number=number, label=label, **typed)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"foxglove.{name}"))
        for name in SCHEMAS
    }


def h264(frames, first):
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.framerate = 48, 32, "yuv420p", 30
    encoder.options = {"g": "10", "bf": "0", "sc_threshold": "0"}
    pictures = [av.VideoFrame.from_ndarray(numbered(first + n), "rgb24") for n in range(frames)]
    return [bytes(packet) for picture in [*pictures, None] for packet in encoder.encode(picture)]


def write_mcap(path, skipped=0, without=None, annotation=None):
    """Two seconds. A hand's x is the time plus its number, it turns about z at 2 rad/s, and it closes."""
    classes, messages = message_classes(), []

    def add(topic, kind, time, **fields):
        stamp = START + round(time * 1e9)
        messages.append((stamp, topic, classes[kind](header={"timestamp": stamp}, **fields)))

    if annotation:
        add("/robot0/annotation_v2", "VideoAnnotationV2", -0.05, **annotation)
    for hand in (0, 1):
        for n, data in list(enumerate(h264(60, 100 * hand)))[skipped:]:
            add(
                f"/robot{hand}/sensor/camera0/compressed", "CompressedImage", n / 30 + 0.004 * hand, data=data
            )
        for n, time in enumerate(np.arange(-0.05, 2.1, 1 / 29)):
            sign, valid = (-1) ** n, n != 20  # q and -q are the same rotation
            pose = {
                "position": {"x": time + hand if valid else 99},
                "orientation": {"z": sign * np.sin(time), "w": sign * np.cos(time)},
            }
            add(f"/robot{hand}/vio/eef_pose", "PoseInFrame", time, pose=pose, pose_valid=valid)
        for time in np.arange(-0.05, 2.1, 1 / 50):
            add(
                f"/robot{hand}/sensor/magnetic_encoder",
                "MagneticEncoderMeasurement",
                time,
                value=0.1 - time / 50,
            )
            add(f"/robot{hand}/sensor/imu", "IMUMeasurement", time, linear_acceleration={"z": 0.859})
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, Writer(file) as writer:
        for number, (stamp, topic, message) in enumerate(sorted(messages, key=lambda m: m[0])):
            if topic != without:
                writer.write_message(topic, message, log_time=stamp + 10**8 + number % 3 * 10**7)


@pytest.mark.parametrize(("skipped", "first"), [(0, 0), (6, 10)])
def test_both_hands_are_put_on_the_left_cameras_clock(tmp_path, convert, skipped, first):
    write_mcap(tmp_path / "omni/Clutter Tidy-Up [Stage2]/00001/01751.mcap", skipped)
    result = convert(tmp_path / "omni")
    data, frames = open_in_lerobot(result.out), np.arange(first, 59)
    assert numbers_shown(data, "left_wrist") == frames.tolist()
    assert numbers_shown(data, "right_wrist") == (frames + 100).tolist()
    for key, time in {"observation.state": frames / 30, "action": (frames + 1) / 30}.items():
        for hand, values in enumerate(np.split(column(result.out, key), 2, axis=1)):
            assert values[:, 0] == approx(time + hand, abs=1e-6)
            turn = np.stack([np.sin(time), np.cos(time)], axis=1)
            assert values[:, 5:7] * np.sign(values[0, 6]) == approx(turn, abs=1e-6)
            assert values[:, 7] == approx(0.1 - time / 50, abs=1e-6)
    assert data[0]["task"] == "Clutter Tidy-Up"
    assert data[0]["extra.robot1.sensor.imu"][5] == approx(0.859)
    assert 0.5 / 29 < result.summary["worst_skew"] < 1 / 29  # beside the pose that is marked invalid
    assert len(helpers.packets(helpers.video_of(result.out, "left_wrist"))) == len(frames)


def test_the_finest_segments_of_the_annotation_are_the_subtasks(tmp_path, convert):
    def segment(start, end, label, *finer):
        return {"start_time_s": start, "end_time_s": end, "fine_label": label} | (
            {"sub_segments_info": finer} if finer else {}
        )

    segments = [
        segment(0, 1.05, "Take the bowl", segment(0, 0.55, "Reach"), segment(0.55, 1.05, "Grasp")),
        segment(1.55, 2, "Wipe it"),
        segment(9, 10, "After the end"),
    ]
    write_mcap(
        tmp_path / "omni/1.mcap", 6, annotation={"bold_mark": "Clean a bowl", "segments_info": segments}
    )
    result = convert(tmp_path / "omni")
    data = Dataset(result.out)
    # The recording starts 0.05 s before picture 0, and the episode with picture 10.
    assert [(own.start, own.text) for own in data.subtasks(0)] == [
        (0, "Reach"),
        (5, "Grasp"),
        (35, "Wipe it"),
    ]
    assert data.goal(0) == "Clean a bowl"
    assert "holds until the next" in " ".join(result.summary["notes"])


def test_a_missing_hand_and_a_cut_file_are_set_aside(tmp_path, convert):
    folder = tmp_path / "omni/Kitchen/clean_bowl"
    write_mcap(folder / "00001/00001.mcap", without="/robot1/vio/eef_pose")
    write_mcap(folder / "00002/00001.mcap")
    (folder / "00002/00002.mcap").write_bytes((folder / "00002/00001.mcap").read_bytes()[:5000])
    result = convert(tmp_path / "omni")
    assert [row["tasks"] for row in episodes(result.out)] == [["clean bowl"]]
    assert "no stream '/robot1/vio/eef_pose'" in reasons(result)[0] and "truncated" in reasons(result)[1]
