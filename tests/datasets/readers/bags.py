"""Writes small ROS 2 and ROS 1 bags with rosbags, and cards for them."""

from functools import cache

import av
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from tests.datasets.helpers import jpeg, numbered, video_of

START = 1_700_000_000 * 10**9
NOTHING = np.zeros(0)
CARD = """
format: ros2
robot: arm
fps: 10
cameras: [%s]
action: [{name: arm, meaning: joint_position, unit: rad, names: [a, b], %s}]
"""
OTHER_TYPES = {
    "foxglove_msgs/msg/CompressedVideo": "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\n"
    "string format",
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": "std_msgs/Header header\nint32 width\nint32 height\n"
    "string encoding\nuint64 pts\nuint8 flags\nbool is_bigendian\nuint8[] data",
    "acme/msg/Goal": "trajectory_msgs/JointTrajectory trajectory",
}


def card(folder, camera="{name: front, source: /front}", action="source: /joints.position"):
    (folder / "card.yaml").write_text(CARD % (camera, action))
    return str(folder / "card.yaml")


@cache
def store(ros1):
    types = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.LATEST)
    for kind, text in OTHER_TYPES.items():
        types.register(get_types_from_msg(text, kind))
    return types


class Bag:
    """Times are in seconds since START."""

    def __init__(self, ros1=False):
        self.ros1, self.store, self.messages = ros1, store(ros1), []

    def make(self, kind, *values, **fields):
        return self.store.types[kind.replace("/", "/msg/")](*values, **fields)

    def time(self, seconds):
        stamp = 0 if seconds is None else START + round(seconds * 1e9)
        return self.make("builtin_interfaces/Time", *divmod(stamp, 10**9))

    def duration(self, seconds):
        return self.make("builtin_interfaces/Duration", *divmod(round(seconds * 1e9), 10**9))

    def header(self, seconds):
        return self.make("std_msgs/Header", *[0] * self.ros1, self.time(seconds), "")

    def add(self, topic, time, message):
        self.messages.append((START + round(time * 1e9), topic, message))
        return self

    def joints(self, time, stamp=None, **positions):
        header = self.header(time if stamp is None else stamp)
        values = np.array(list(positions.values()), float)
        message = self.make("sensor_msgs/JointState", header, list(positions), values, NOTHING, NOTHING)
        return self.add("/joints", time, message)

    def compressed(self, time, data, format):
        return self.make(
            "sensor_msgs/CompressedImage", self.header(time), format, np.frombuffer(data, np.uint8)
        )

    def image(self, time, rows, encoding, size=(32, 48), big_endian=0):
        data = np.frombuffer(rows.tobytes(), np.uint8)
        step = len(data) // len(rows)
        return self.make("sensor_msgs/Image", self.header(time), *size, encoding, big_endian, step, data)

    def plan(self, stamp, points, names=("a", "b")):
        """`points` gives the positions at each time from the start."""
        kind = "trajectory_msgs/JointTrajectoryPoint"
        made = [
            self.make(kind, np.array(row, float), NOTHING, NOTHING, NOTHING, self.duration(time))
            for time, row in points.items()
        ]
        return self.make("trajectory_msgs/JointTrajectory", self.header(stamp), list(names), made)

    def with_joints(self, frames=range(20)):
        """Joint a is the time, and b its negative."""
        for n in frames:
            self.joints(n / 10, a=n / 10, b=-n / 10)
        return self

    def with_camera(self, frames=range(20)):
        for n in frames:
            self.add("/front", n / 10, self.compressed(n / 10, jpeg(numbered(n)), "jpeg"))
        return self

    def records(self):
        serialize = self.store.serialize_ros1 if self.ros1 else self.store.serialize_cdr
        for time, topic, message in sorted(self.messages, key=lambda m: m[0]):
            yield time, topic, message.__msgtype__, bytes(serialize(message, message.__msgtype__))

    def write(self, path, compression=None, storage="MCAP", change=lambda number, data: data):
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.ros1:
            writer = rosbag1.Writer(path)
            if compression:
                writer.set_compression(writer.CompressionFormat[compression])
        else:
            writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
        connections = {}
        with writer:
            for number, (time, topic, kind, data) in enumerate(self.records()):
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, kind, typestore=self.store)
                writer.write(connections[topic], time, change(number, data))
        return path


@cache
def video_packets(codec, b_frames=0):
    """Twenty numbered frames with a keyframe every ten, as (frame, data) in the order of decoding."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.framerate = 64, 64, "yuv420p", 10
    settings = f"keyint=10:min-keyint=10:scenecut=0:b-adapt=0:bframes={b_frames}:repeat-headers=1"
    if codec == "libx265":
        settings += ":log-level=none:pools=none"
    encoder.options = {f"{codec[3:]}-params": settings}
    frames = [av.VideoFrame.from_ndarray(numbered(n, 64, 64), "rgb24") for n in range(20)]
    for n, frame in enumerate(frames):
        frame.pts, frame.pict_type = n, av.video.frame.PictureType.NONE
    return [(packet.pts, bytes(packet)) for frame in [*frames, None] for packet in encoder.encode(frame)]


def shown(out):
    """The pictures that a data set stores for the camera `front`."""
    with av.open(str(video_of(out, "front"))) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
