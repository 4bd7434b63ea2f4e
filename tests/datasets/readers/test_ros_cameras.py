"""The expected pictures come from OpenCV, with which cv_bridge and image_transport read these messages."""

import sqlite3
from contextlib import closing

import cv2
import numpy as np
import pytest
from pytest import approx

from embodia.datasets.readers import ros_images
from embodia.errors import InputError
from tests.datasets.helpers import RED, column, number_in
from tests.datasets.readers.bags import Bag, card, shown, video_packets

COLOUR = np.full((32, 48, 3), (200, 90, 30), np.uint8)
COLOUR_16 = COLOUR.astype(int) * 256 + 7


def mosaic(pattern):
    tile = COLOUR[0, 0, ["rgb".index(colour) for colour in pattern]].reshape(2, 2)
    return np.tile(tile, (16, 24))


def semi_planar(order, side=2):
    planes = cv2.cvtColor(COLOUR, cv2.COLOR_RGB2YUV_I420)
    chroma = np.uint8([planes[32, 0], planes[-1, 0]])[order]
    return np.vstack([planes[:32], np.tile(chroma, (64 // side**2, 24))])


RAW = {
    "rgb8": COLOUR,
    "bgr8": COLOUR[..., ::-1],
    "rgba8": cv2.cvtColor(COLOUR, cv2.COLOR_RGB2RGBA),
    "bgra8": cv2.cvtColor(COLOUR, cv2.COLOR_RGB2BGRA),
    "rgb16": COLOUR_16.astype("<u2"),
    "bgr16": COLOUR_16[..., ::-1].astype(">u2"),
    "yuv422": cv2.cvtColor(COLOUR, cv2.COLOR_RGB2YUV_UYVY),
    "yuv422_yuy2": cv2.cvtColor(COLOUR, cv2.COLOR_RGB2YUV_YUY2),
    "nv12": semi_planar([0, 1]),
    "nv21": semi_planar([1, 0]),
    "nv24": semi_planar([0, 1], side=1),
    "bayer_grbg16": (mosaic("grbg").astype(int) * 256).astype(">u2"),
    **{f"bayer_{pattern}8": mosaic(pattern) for pattern in ("rggb", "bggr", "gbrg", "grbg")},
}


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("encoding", RAW)
def test_each_encoding_gives_the_true_colour(encoding, padding):
    pixels = RAW[encoding]
    rows = np.frombuffer(pixels.tobytes(), np.uint8).reshape(len(pixels), -1)
    message = Bag().image(0, np.pad(rows, [(0, 0), (0, padding)]), encoding, big_endian=pixels.dtype == ">u2")
    assert ros_images.why_no_picture(message) is None
    assert np.abs(ros_images.picture(message).astype(int) - COLOUR).max() <= 3


def encoded(pixels, suffix=".jpg"):
    return cv2.imencode(suffix, pixels)[1].tobytes()


def bag_of(make):
    bag = Bag().with_joints(range(3))
    for time in (0, 0.1, 0.2):
        bag.add("/front", time, make(bag, time))
    return bag


@pytest.mark.parametrize(
    ("format", "stored", "colour"),
    [
        ("8UC3", RED[..., ::-1], "null"),
        ("8UC3", RED[..., ::-1], "bgr"),
        ("8UC3", RED, "rgb"),
        ("8UC4", cv2.cvtColor(RED, cv2.COLOR_RGB2BGRA), "bgr"),
        ("bgr8", RED[..., ::-1], "bgr"),
        ("bgr8", RED[..., ::-1], "rgb"),
        ("rgb8; jpeg compressed bgr8", encoded(RED[..., ::-1]), "null"),
        ("rgb8; jpeg compressed rgb8", encoded(RED), "null"),
        ("rgb8; jpeg compressed rgb8", encoded(RED), "bgr"),
        ("bgra8; png compressed rgb8", encoded(RED, ".png"), "null"),
        ("jpeg", encoded(RED), "bgr"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_red_is_stored_as_red(tmp_path, convert, format, stored, colour):
    make = Bag.compressed if isinstance(stored, bytes) else Bag.image
    path = bag_of(lambda bag, time: make(bag, time, stored, format)).write(tmp_path / "bag")
    result = convert(path, card=card(tmp_path, f"{{name: front, source: /front, colour: {colour}}}"))
    assert shown(result.out)[0][0, 0] == approx((220, 30, 30), abs=8)
    assert ("names no colour order" in str(result.summary["notes"])) == format.startswith("8UC")


def test_a_compressed_bayer_mosaic_gives_colour():
    message = Bag().compressed(0, encoded(mosaic("gbrg"), ".png"), "bayer_gbrg8; png compressed ")
    assert (ros_images.picture(message) == COLOUR).all()


DEPTH = np.full((32, 48), 1000, np.uint16)


@pytest.mark.parametrize(
    ("format", "stored", "cause"),
    [
        ("16UC1", DEPTH, "holds depth"),
        ("mono16", DEPTH, "holds depth"),
        ("32FC1", DEPTH.astype(np.float32), "holds depth"),
        ("16UC1; compressedDepth png", bytes(12) + encoded(DEPTH, ".png"), "holds depth"),
        ("png", encoded(DEPTH, ".png"), "holds depth"),
        ("av1", b"\x12\x00", "its format is 'av1'"),
        ("h264", b"\0\0\0\1\x41\x9a\x3b\x11", "it has no H.264 keyframe"),
        ("rgb8", DEPTH, "are no 48x32 picture in rgb8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_camera_that_is_not_kept_is_named_with_its_cause(tmp_path, convert, format, stored, cause):
    make = Bag.compressed if isinstance(stored, bytes) else Bag.image
    path = bag_of(lambda bag, time: make(bag, time, stored, format)).write(tmp_path / "bag")
    with pytest.raises(InputError, match=f"'/front' is unusable: .*{cause}"):
        convert(path, card=card(tmp_path))
    notes = convert(path, "without", card=card(tmp_path, camera="")).summary["notes"]
    assert any("'/front' is not kept" in note and cause in note for note in notes)


def packet(bag, kind, time, data, codec):
    array = np.frombuffer(data, np.uint8)
    format = codec.replace("libx", "h")
    if kind == "foxglove":
        return bag.make("foxglove_msgs/CompressedVideo", bag.time(time), "", array, format)
    if kind == "ffmpeg":
        fields = (bag.header(time), 64, 64, f"{codec};yuv420p;bgr8;rgb8", 0, 0, False, array)
        return bag.make("ffmpeg_image_transport_msgs/FFMPEGPacket", *fields)
    return bag.compressed(time, data, format)


@pytest.mark.parametrize(
    ("kind", "codec", "b_frames", "skipped"),
    [
        ("foxglove", "libx264", 0, 0),
        ("foxglove", "libx265", 0, 3),
        ("ffmpeg", "libx264", 2, 3),
        ("ffmpeg", "libx265", 3, 3),
        ("compressed", "libx264", 0, 3),
    ],
)
def test_video_is_read_from_its_first_keyframe_at_its_own_times(
    tmp_path, convert, kind, codec, b_frames, skipped
):
    first = 10 if skipped else 0
    bag = Bag().with_joints(range(max(first - 2, 0), 20))
    for position, (n, data) in list(enumerate(video_packets(codec, b_frames)))[skipped:]:
        bag.add("/front", position / 10 + 0.3, packet(bag, kind, n / 10, data, codec))
    path = bag.write(tmp_path / "bag", storage="SQLITE3")
    with closing(sqlite3.connect(path / "bag.db3")) as database:  # as up to ROS 2 Humble
        database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version = 3")
    out = convert(path, card=card(tmp_path)).out
    assert list(map(number_in, shown(out))) == [*range(first, 20)]
    assert column(out, "action")[:, 0] == approx(np.arange(first, 20) / 10)


def test_topics_that_fit_no_table_are_named(tmp_path, convert):
    bag = Bag().with_joints()
    vector, turn = (
        bag.make("geometry_msgs/Vector3", 0, 0, 0),
        bag.make("geometry_msgs/Quaternion", 0, 0, 0, 1),
    )
    link = bag.make(
        "geometry_msgs/TransformStamped", bag.header(0), "", bag.make("geometry_msgs/Transform", vector, turn)
    )
    bag.add("/tf", 0, bag.make("tf2_msgs/TFMessage", [link])).add("/go", 0, bag.make("std_msgs/Empty"))
    notes = str(convert(bag.write(tmp_path / "bag"), card=card(tmp_path, camera="")).summary["notes"])
    assert "'/tf.transforms' is not kept: it is a list of messages" in notes
    assert "'/go' is not kept: its messages hold no number" in notes
