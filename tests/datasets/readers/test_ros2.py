import re
import sqlite3

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap.writer import IndexType
from mcap.writer import Writer as McapWriter
from pytest import approx
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from embodia.datasets.readers import ros_messages
from embodia.errors import InputError
from embodia.tools.inspect.recordings import inspect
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


def test_a_draft_names_no_stream_that_only_the_flag_gives(tmp_path, convert):
    write_bag(tmp_path / "bag")
    with pytest.raises(InputError, match="draft"):
        convert(tmp_path / "bag", task="Pick")
    draft = next(tmp_path.glob("*.card.yaml")).read_text()
    assert 'task: ["/task.data"]' in draft and '{name: "front", source: "/front/compressed"' in draft


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("/command.data, size: 1", "/command.data, names: [pan]", "have no names. Give `start` and `size`"),
        (
            "/joint_states.position",
            "/joint_states",
            "Choose from: /joint_states.|Did you mean '/joint_states.pos",
        ),
        ("[/task.data]", "Pick the ball", "line 5: task: .*use --task"),
    ],
)
def test_a_newcomers_card_is_put_right(tmp_path, convert, old, new, message):
    write_bag(tmp_path / "bag")
    (tmp_path / "card.yaml").write_text(CARD.replace(old, new))
    with pytest.raises(InputError, match=message):
        convert(tmp_path / "bag", card=str(tmp_path / "card.yaml"))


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


def rewrite(bag, target, broken=None, **options):
    """With the MCAP library's own writer. The type `broken` gets a definition that nothing can parse."""
    target.parent.mkdir(exist_ok=True)
    with next(bag.glob("*.mcap")).open("rb") as old, target.open("wb") as new:
        writer, channels = McapWriter(new, chunk_size=20_000, **options), {}
        writer.start("ros2")
        for schema, channel, message in make_reader(old).iter_messages():
            if channel.id not in channels:
                text = b"?!" if schema.name == broken else schema.data
                kind = writer.register_schema(schema.name, schema.encoding, text)
                channels[channel.id] = writer.register_channel(channel.topic, "cdr", kind)
            writer.add_message(channels[channel.id], message.log_time, message.data, message.log_time)
        writer.finish()


def test_an_mcap_file_needs_no_summary_and_one_that_was_cut_off_is_named(tmp_path, convert, card):
    write_bag(bag := tmp_path / "bag")
    bare = dict.fromkeys(
        ["repeat_channels", "repeat_schemas", "use_statistics", "use_summary_offsets"], False
    )
    forms = [
        bare | {"index_types": IndexType.NONE},
        bare | {"index_types": IndexType.NONE, "use_chunking": False},
        {"use_chunking": False},
        {"index_types": IndexType.NONE},
        {"broken": "sensor_msgs/msg/JointState"},
    ]
    for number, options in enumerate(forms, start=2):
        rewrite(bag, tmp_path / f"bags/{number}.mcap", **options)
    (tmp_path / "bags/0.mcap").touch()
    (tmp_path / "bags/1.mcap").write_bytes((tmp_path / "bags/2.mcap").read_bytes()[:-3000])
    result, clean = convert(tmp_path / "bags", card=card), convert(bag, "clean", card=card)
    empty, cut = reasons(result)
    assert "0.mcap is empty" in empty and "`mcap recover`" in cut
    assert column(result.out, "action").tolist() == column(clean.out, "action").tolist() * len(forms)


TEAM_TYPES = {
    "acme/msg/Motor": "string name\nfloat32 q  # rad\nfloat32 dq\n",
    "acme/msg/Arm": "uint8 IDLE=0\nstd_msgs/Header header\nMotor[] motors\nfloat64[2] goal\n",
}
TEAM_CARD = """
format: ros2
robot: arm
fps: 10
state: [{name: arm, meaning: other, source: /arm.motors.q, names: [knee, hip]}]
action: [{name: arm, meaning: other, source: /arm.goal, size: 2}]
"""


@pytest.mark.parametrize("defined_in_the_bag", [True, False])
def test_a_teams_own_message_types_are_read(tmp_path, convert, defined_in_the_bag):
    store = get_typestore(Stores.LATEST)
    for kind, text in TEAM_TYPES.items():
        store.register(get_types_from_msg(text, kind))
    types, card = store.types, tmp_path / "card.yaml"
    card.write_text(TEAM_CARD)
    with Writer(bag := tmp_path / "bag", version=9) as writer:
        arm = writer.add_connection("/arm", "acme/msg/Arm", typestore=store)
        for n in range(5):
            header = types["std_msgs/msg/Header"](types["builtin_interfaces/msg/Time"](1, n * 10**8), "")
            motors = [types["acme/msg/Motor"](name, q, 0) for name, q in (("hip", n), ("knee", -n))]
            message = types["acme/msg/Arm"](header, motors[:: (-1) ** n], np.array([n, 7.0]))
            writer.write(arm, 10**9 + n * 10**8, store.serialize_cdr(message, arm.msgtype))
    if not defined_in_the_bag:  # as up to ROS 2 Humble
        with sqlite3.connect(bag / "bag.db3") as database:
            database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version = 3")
        database.close()
        with pytest.raises(InputError, match=r"put acme/msg/Arm\.msg"):
            convert(bag, card=str(card))
        (bag / "acme/msg").mkdir(parents=True)
        for kind, text in TEAM_TYPES.items():
            (bag / f"{kind}.msg").write_text(text, newline="\r\n")
    out = convert(bag, card=str(card)).out
    assert column(out, "observation.state").tolist() == [[-n, n] for n in range(5)]
    assert column(out, "action").tolist() == [[n, 7] for n in range(5)]


def test_a_list_of_nameless_messages_goes_by_place():
    points = [STORE.types["geometry_msgs/msg/Point32"](n, 2 * n, 0.0) for n in (1.0, 2.0)]
    found = ros_messages.fields(STORE.types["geometry_msgs/msg/Polygon"](points), "/p")
    assert {name: (row.tolist(), labels) for name, row, labels in found} == {
        "/p.points.x": ([1, 2], ()),
        "/p.points.y": ([2, 4], ()),
        "/p.points.z": ([0, 0], ()),
    }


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
    names = re.search(r"/joint_states.position: 1,866 rows of 10 at 20 Hz: (.*)", draft.read_text())[1]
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
