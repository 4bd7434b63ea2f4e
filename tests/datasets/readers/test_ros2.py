import re

import numpy as np
import pytest
from pytest import approx
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from embodia.errors import InputError
from embodia.pipelines.inspect import inspect
from tests.datasets import helpers
from tests.datasets.helpers import (
    RED,
    column,
    numbered,
    numbers_shown,
    open_in_lerobot,
    pixels,
    reasons,
    sample,
)

STORE = get_typestore(Stores.LATEST)
CARD = """
format: ros2
robot: arm
fps: 10
task: [/task.data]
cameras: [{name: front, source: /front/compressed}, {name: side, source: /side}]
state: [{name: arm, meaning: joint_position, source: /joint_states.position, names: [shoulder, finger]}]
action:
  - {name: arm, meaning: joint_position, source: /command.data, size: 1}
  - {name: gripper, meaning: gripper, source: /grip.data, size: 1, hold: true}
"""


def write_bag(path, storage=StoragePlugin.MCAP, silent=(0, 0)):
    """Three seconds. Headers count from a simulator's start, and pictures arrive 80 ms late."""
    types, messages = STORE.types, []

    def add(topic, kind, time, delay=0.0, **fields):
        if "header" in types[kind].__dataclass_fields__:
            stamp = types["builtin_interfaces/msg/Time"](*divmod(100 * 10**9 + round(time * 1e9), 10**9))
            fields["header"] = types["std_msgs/msg/Header"](stamp, "")
        messages.append(
            (1746806463 * 10**9 + round((time + delay) * 1e9), topic, kind, types[kind](**fields))
        )

    rows = np.pad(RED[..., ::-1].reshape(32, -1), [(0, 0), (0, 16)]).ravel()
    for n in range(30):
        data = np.frombuffer(helpers.jpeg(numbered(n)), np.uint8)
        add("/front/compressed", "sensor_msgs/msg/CompressedImage", n / 10, 0.08, format="jpeg", data=data)
        shape = {"height": 32, "width": 48, "step": 160, "encoding": "bgr8", "is_bigendian": 0}
        add("/side", "sensor_msgs/msg/Image", n / 10, 0.08, data=rows, **shape)
    empty = {"velocity": np.zeros(0), "effort": np.zeros(0)}
    for time in np.arange(-0.1, 3.1, 0.03):
        joints = {"name": ["wheel", "shoulder"], "position": np.array([7, time])}
        add("/joint_states", "sensor_msgs/msg/JointState", time, **joints, **empty)
        add(
            "/joint_states",
            "sensor_msgs/msg/JointState",
            time + 0.01,
            name=["finger"],
            position=np.array([-time - 0.01]),
            **empty,
        )
        if not silent[0] < time < silent[1]:
            layout = types["std_msgs/msg/MultiArrayLayout"]([], 0)
            add("/command", "std_msgs/msg/Float64MultiArray", time, layout=layout, data=np.array([2 * time]))
    add("/grip", "std_msgs/msg/Float64", 0.25, data=0.0)
    add("/grip", "std_msgs/msg/Float64", 1.95, data=1.0)
    add("/task", "std_msgs/msg/String", 0, data="Wave")
    with Writer(path, version=9, storage_plugin=storage) as writer:
        topics = {topic: kind for _, topic, kind, _ in messages}
        connections = {
            topic: writer.add_connection(topic, kind, typestore=STORE) for topic, kind in topics.items()
        }
        for time, topic, kind, message in sorted(messages, key=lambda m: m[0]):
            writer.write(connections[topic], time, STORE.serialize_cdr(message, kind))


@pytest.fixture
def card(tmp_path):
    (tmp_path / "card.yaml").write_text(CARD)
    return str(tmp_path / "card.yaml")


@pytest.mark.parametrize("storage", [StoragePlugin.MCAP, StoragePlugin.SQLITE3])
def test_topics_are_aligned_by_their_stamps(tmp_path, convert, card, storage):
    write_bag(tmp_path / "bag", storage)
    result = convert((tmp_path / "bag").rename(tmp_path / "抓取 [1] #2?"), card=card)
    data, time = open_in_lerobot(result.out), np.arange(30) / 10
    assert numbers_shown(data, "front") == [*range(30)]
    assert pixels(data[0]["observation.images.side"]) == approx(RED, abs=8)
    assert column(result.out, "observation.state") == approx(np.stack([time, -time], 1), abs=1e-6)
    assert column(result.out, "action") == approx(np.stack([2 * time, time > 1.95], 1), abs=1e-6)
    assert (data[0]["task"], data[0]["extra.joint_states.position.wheel"]) == ("Wave", 7)
    assert result.summary["worst_skew"] == approx(0.01, abs=1e-6)


def test_a_lower_rate_takes_the_nearest_pictures(tmp_path, convert, card):
    write_bag(tmp_path / "bag")
    assert numbers_shown(open_in_lerobot(convert(tmp_path / "bag", card=card, fps=5).out), "front") == [
        *range(0, 30, 2)
    ]


def test_gaps_and_cuts_are_set_aside_and_lost_metadata_is_not(tmp_path, convert, card):
    (bags := tmp_path / "bags").mkdir()
    for name, silent in {"a": (0, 0), "b": (1, 2.5), "c": (1, 9), "d": (0, 0)}.items():
        write_bag(bags / name, silent=silent)
    (bags / "a/metadata.yaml").unlink()
    (bags / "d/d.mcap").write_bytes((bags / "d/d.mcap").read_bytes()[:9000])
    result = convert(bags, card=card)
    gap, early, cut = reasons(result)
    assert result.summary["frames"] == 30
    assert (
        "'/command.data' has no sample within" in gap
        and "'/command.data' ends first" in early
        and "truncated" in cut
    )


def test_the_draft_becomes_a_card_once_its_lines_are_filled_in(tmp_path, convert):
    source, draft = sample("ros2mcap-jointstates-sim"), tmp_path / "out.card.yaml"
    with pytest.raises(InputError, match="Fill in lines") as error:
        convert(source)
    lines = draft.read_text().splitlines()
    rate, state, action = (
        int(n) - 1 for n in re.search(r"lines (\d+), (\d+), (\d+),", str(error.value)).groups()
    )
    with pytest.raises(InputError, match=f"line {rate + 1}: fps: replace FILL_IN"):
        convert(source, card=str(draft))
    names = re.search(r"/joint_states.position: 1866 rows of 10 at 20 Hz: (.*)", draft.read_text())[1]
    lines[rate] = "fps: 20"
    for line in (state, action):
        lines[line] = lines[line].replace("FILL_IN", "/joint_states.position", 1).replace("FILL_IN", names)
    draft.write_text(filled := "\n".join(lines))
    with pytest.raises(InputError, match="is there already"):
        convert(source)
    assert draft.read_text() == filled
    data = open_in_lerobot(convert(source, card=str(draft)).out)
    first = [0, 0, -0.0098, 0.00195, 0, 0, -0.00294, 0.00386, 0.00221, 0]
    assert data[0]["observation.state"].numpy() == approx(first, abs=1e-5)
    assert len(data) == 1866


@pytest.mark.parametrize(
    ("name", "counts", "total"),
    [
        ("ros2mcap-jointstates-sim", {"/joint_states": 1866, "/imu/data": 4712}, 6578),
        ("ros2mcap-talker", {"/topic": 10, "/rosout": 10, "/parameter_events": 0}, 20),
        ("ros2db3-talker", {"/topic": 10, "/rosout": 10, "/parameter_events": 0}, 20),
        ("ros2mcap-split", {"AAA": 804}, 6074),
        ("ros2db3-split-old", {"AAA": 804}, 6074),
        ("ros2db3-cdr-types", {"/test_topic": 3, "/array_topic": 4}, 7),
        ("ros2mcap-zstd-file", {"/rosout": 6, "/events/write_split": 0}, 6),
        ("ros2db3-zstd-file", {"/rosout": 6, "/events/write_split": 0}, 6),
    ],
)
def test_sample_bags_give_their_message_counts(tmp_path, name, counts, total):
    summary = inspect(sample(name), out=tmp_path / "page.html")
    assert counts.items() <= summary["messages"].items()
    assert (sum(summary["messages"].values()), summary["rejected"]) == (total, [])
