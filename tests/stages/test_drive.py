"""`embodia drive` on a mock robot behind LeRobot's interface, on a simulated clock."""

import json
import signal
import termios
from contextlib import closing

import numpy as np
import pytest

import embodia
from embodia import InputError, Unfinished, simulators
from embodia.datasets.convert import writer
from embodia.embodiment import Part
from embodia.policies.profile import Columns, Profile
from embodia.policies.remote import wire
from embodia.robots import lerobot_devices
from tests import driving
from tests.drive_bench import Bench
from tests.driving import ARM, FPS, NAMES, PROFILE, server
from tests.eval import toy
from tests.mock_arm import MockArm


@pytest.fixture
def bench(monkeypatch, tmp_path):
    bench = Bench(monkeypatch, tmp_path)
    with closing(bench.operator):
        yield bench


def constant(*action):
    return lambda request: [action] * driving.CHUNK


def test_at_30_hz_with_answers_of_250_ms_the_robot_gets_the_policys_action_at_every_tick(bench):
    with server() as served:
        summary = bench.drive(served, settings={"seconds": 5})
    assert (summary["episodes"], summary["frames"]) == (1, 5 * FPS)
    moving = np.flatnonzero(bench.arm.sent("wheel.vel"))
    np.testing.assert_array_equal(bench.arm.sent("elbow.pos")[moving], np.arange(5 * FPS) / 2)
    np.testing.assert_allclose(np.diff(np.array(bench.arm.times)[moving]), 1 / FPS)
    assert np.diff(bench.arm.times).max() == pytest.approx(1 / FPS)  # while it waits and saves, too
    last = served.requests[-1]
    assert last["delay"] == 8
    np.testing.assert_array_equal(
        wire.array("", last["previous_actions"])[:, 0], (last["step"] + np.arange(8)) / 2
    )


def test_when_the_server_is_killed_the_robot_holds_still_and_the_episode_is_kept(bench):
    killed_at = []
    with server() as served:

        def kill():
            served.kill()
            killed_at.append(len(bench.arm.commands))

        with pytest.raises(Unfinished, match="cannot be reached"):
            bench.drive(served, script=[("Episode 0", 50, kill)], settings={"seconds": 60})
    last_move = np.flatnonzero(bench.arm.sent("wheel.vel"))[-1]
    assert last_move < killed_at[0] + driving.CHUNK
    held = bench.arm.commands[last_move + 1 :]
    assert held and held == [bench.arm.commands[last_move] | {"wheel.vel": 0}] * len(held)
    assert bench.column("action")[-1, 0] == held[0]["elbow.pos"] > 0
    assert not bench.arm.is_connected and not bench.arm.config.disable_torque_on_disconnect


def test_a_late_policy_is_waited_for_and_one_that_hangs_is_given_up(bench):
    bench.clock.latency = 1
    script = [("Episode 0", 140, lambda: setattr(bench.clock, "latency", 1000))]
    with server() as served, pytest.raises(Unfinished, match="no answer in 3 s"):
        bench.drive(served, script=script, settings={"seconds": 60, "timeout": 3})
    elbow, _, wheel = bench.column("action").T
    np.testing.assert_array_equal(elbow[wheel > 0], np.arange((wheel > 0).sum()) / 2)
    assert (wheel > 0).sum() > driving.CHUNK and not np.diff(elbow)[wheel[1:] == 0].any()
    assert "for late answers" in bench.said


def test_an_action_that_is_not_finite_is_never_sent(bench):
    with server(constant(np.nan, 0, 1)) as served, pytest.raises(Unfinished, match="not finite"):
        bench.drive(served)
    assert not bench.arm.sent("elbow.pos").any() and not bench.arm.sent("wheel.vel").any()


def test_the_robot_glides_to_the_first_action_and_stays_in_the_range(bench):
    with server(constant(500, 0, 7)) as served:
        bench.drive(served)
    elbow, _, wheel = bench.column("action").T
    # Half of the range takes a second, in which the wheel stands.
    np.testing.assert_allclose(elbow, np.minimum(3 * np.arange(1, 61), 90), atol=1e-3)
    assert wheel.tolist() == [0] * 29 + [1] * 31


@pytest.mark.parametrize(("settings", "step"), [({}, 4), ({"limits.max_step.elbow.pos": 0.5}, 0.5)])
def test_no_step_is_larger_than_the_limit_even_from_outside_the_range(bench, settings, step):
    with server(lambda request: [[80, 0, 0]] * 8 + [[-80, 0, 0]] * 8) as served:
        bench.drive(served, settings={"robot.start": 400, "seconds": 4, **settings})
    steps = np.abs(np.diff(bench.arm.sent("elbow.pos"), prepend=400))
    assert steps.max() == pytest.approx(step, abs=1e-3)
    assert "warning: The state" in bench.said


def test_the_recording_opens_in_lerobot_with_each_picture_beside_its_state(bench):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    with server(lambda request: driving.sweep(request) * [6, 1, 1]) as served:
        bench.drive(served, settings={"seconds": 1})
    dataset = LeRobotDataset("local/drive", root=bench.out, video_backend="pyav")
    assert dataset.features["action"]["names"] == dataset.features["observation.state"]["names"] == [*NAMES]
    assert dataset.features["intervention"] == {"dtype": "bool", "shape": (1,), "names": None}
    for step in (1, 12, 29):
        frame = dataset[step]
        assert (frame["task"], frame["action"][0], frame["observation.state"][0]) == (
            "Wave",
            3 * step,
            3 * step - 3,
        )
        assert 255 * frame["observation.images.front"][:, 20:].mean() == pytest.approx(97 + 3 * step, abs=1.5)
    assert len(embodia.open_dataset(bench.out)) == 1


def test_a_repeat_adds_what_is_missing_and_finishes_what_a_crash_broke_off(bench, monkeypatch):
    with server() as first, server(identity="b") as second:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(writer, "assemble", lambda *_: 1 / 0)
            bench.drive(first, second)
        assert bench.drive(first, second, episodes=1)["frames"] == 2 * FPS
        assert bench.arm.connections == 0
        assert json.loads((bench.out / "meta/info.json").read_text())["total_episodes"] == 1
        assert bench.drive(first, second, episodes=3)["episodes"] == 3
        assert bench.episodes("source") == [first.address, second.address, first.address]
        assert bench.column("observation.state")[4 * FPS, 0] == 0  # it went back between the episodes
        with pytest.raises(InputError, match=r"gives 64x32, and .* holds 64x48"):
            bench.drive(first, second, episodes=4, settings={"robot.height": 32})
        with pytest.raises(InputError, match="holds other work"):
            bench.drive(second, first)


def test_an_operator_starts_judges_and_ends_the_episodes(bench):
    before = termios.tcgetattr(bench.operator.terminal)
    script = [
        ("Episode 0", 5, "\n"),
        ("Driving", 20, "S"),
        ("Episode 1", 0, "h"),
        ("Episode 1", 0, "\n"),
        ("The time is up", 3, "f"),
        ("Episode 2", 0, "\n"),
        ("Driving", 20, "\x1b"),
    ]
    with server() as served:
        summary = bench.drive(served, script=script, at_terminal=True)
    assert (summary["episodes"], summary["successes"]) == (3, 1)
    assert bench.episodes("success") == [True, False, None]
    assert bench.episodes("length") == [12, 2 * FPS, 12]  # the first answer takes 8 of the 20 steps
    assert bench.arm.commands[-1]["wheel.vel"] == 0
    assert termios.tcgetattr(bench.operator.terminal) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_robot_at_the_next_step_and_the_recording_is_whole(bench, number):
    sent = []

    def interrupt():
        sent.append(len(bench.arm.commands))
        signal.raise_signal(number)
        signal.raise_signal(number)

    before = signal.signal(number, signal.default_int_handler)
    try:
        with server() as served, pytest.raises(KeyboardInterrupt):
            bench.drive(served, script=[("Episode 0", 40, interrupt)])
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    wheel = bench.arm.sent("wheel.vel")
    assert wheel[sent[0] - 1] and len(wheel) > sent[0] and not wheel[sent[0] :].any()
    assert bench.episodes("length") == [np.count_nonzero(wheel)]


def test_a_robot_that_fails_is_told_to_hold_and_its_episode_is_kept(bench):
    with server() as served, pytest.raises(Unfinished, match=r"mock_arm failed \(division by zero"):
        bench.drive(served, script=[("Episode 0", 40, lambda: 1 / 0)])
    assert bench.arm.commands[-1]["wheel.vel"] == 0
    assert bench.episodes("length") == [np.count_nonzero(bench.arm.sent("wheel.vel"))]


@pytest.mark.parametrize("motors", [False, True])
def test_the_frames_in_which_the_operator_drives_are_marked_and_nothing_jumps(bench, monkeypatch, motors):
    monkeypatch.setattr("lerobot.common.control_utils.time", driving.Clock())
    script = [
        ("Episode 0", 0, "\n"),
        ("Driving", 28, "\t"),
        ("You drive", 10, "\t"),
        ("Paused", 100, " "),
        ("The policy drives", 18, "q"),
    ]
    with server() as served:
        bench.drive(
            served, script=script, at_terminal=True, teleop="mock_leader", settings={"teleop.motors": motors}
        )
    marked = bench.column("intervention")
    assert marked.tolist() == [False] * 20 + [True] * 10 + [False] * 10
    assert set(bench.column("action")[marked, 0]) == {9.5 if motors else -60}
    assert np.abs(np.diff(bench.arm.sent("elbow.pos"))).max() <= 4


UNLABELLED = ARM.model_copy(
    update=dict.fromkeys(("state", "action"), (Part(name="all", size=3, meaning="other"),))
)


def named(*names):
    return Profile(state=Columns(names=names), action=Columns(names=names))


@pytest.mark.parametrize(
    ("embodiment", "profile", "settings", "message"),
    [
        (ARM, PROFILE, {"robot.keys": ["knee.pos", *NAMES[1:]]}, "has elbow.pos, which the robot lacks"),
        (ARM, PROFILE, {"robot.keys": ["knee.pos", *NAMES]}, "also takes knee.pos"),
        (ARM, PROFILE, {"robot.camera": "top"}, "needs the camera 'front', and the robot has top"),
        (ARM, None, {}, "has joint_0, gripper_0, wheel_0, which the robot lacks.*match.state"),
        (ARM, PROFILE, {"match.action": NAMES[::-1]}, "gives a joint_position for wheel.vel"),
        (ARM, PROFILE, {"match.action": NAMES[:1] * 3}, "needs 3 different keys"),
        (UNLABELLED, named("a", "b", "c"), {"robot.keys": ["a", "b", "c"]}, "could not be held still"),
        (ARM, PROFILE, {"robot.hieght": 3}, "Did you mean 'height'"),
        (ARM, PROFILE, {"robot.height": "tall"}, "do not suit mock_arm"),
        (ARM, PROFILE, {"robot.type": "so101_folower"}, "Did you mean 'so101_follower'"),
        (ARM, PROFILE, {"robot.type": "so101_follower"}, "Add --set robot.port="),
        (ARM, PROFILE, {"teleop.type": "mock_leader"}, "run this in a terminal"),
    ],
)
def test_a_mismatch_is_refused_before_anything_is_connected(bench, embodiment, profile, settings, message):
    with server(embodiment=embodiment, profile=profile) as served, pytest.raises(InputError, match=message):
        bench.drive(served, settings=settings)
    assert not any(arm.connections for arm in MockArm.built) and not bench.out.exists()


def test_a_file_describes_the_robot_and_older_names_and_unlabelled_columns_are_matched(bench, tmp_path):
    file = tmp_path / "robot.yaml"
    file.write_text("type: mock_arm\ncamera: top\n")
    with server(embodiment=UNLABELLED, profile=named("main_elbow", "Main_Gripper", "wheel.vel")) as served:
        bench.drive(served, robot=file, settings={"match.cameras.front": "top"})
    assert bench.arm.commands[-1] == {"elbow.pos": 29.5, "gripper.pos": 0, "wheel.vel": 0}
    assert "Nothing limits the actions" in bench.said


def test_a_simulator_gives_the_task_and_judges_each_episode(bench, monkeypatch):
    monkeypatch.setattr(simulators, "create", toy.Simulator)
    profile = Profile.unknown(toy.POINT).model_copy(
        update={"action": Columns(names=["x"], low=[0], high=[1])}
    )

    def policy(request):  # it solves every other scene
        return (request["step"] + np.arange(16)[:, None]) / 4 * (request["seed"] % 2)

    with server(policy, toy.POINT, profile) as served:
        summary = bench.drive(served, robot="toy:Reach 1", task=None, episodes=2)
    assert summary["successes"] == 1
    assert (bench.episodes("success"), bench.episodes("length")) == ([False, True], [toy.STEPS, 5])
    assert [list(tasks) for tasks in bench.episodes("tasks")] == [["Reach 1"]] * 2


def test_after_a_long_wait_for_the_policy_the_operator_is_asked_again(bench):
    bench.clock.latency = 6
    script = [("Episode 0", 0, "\n"), ("The policy is ready", 400, "q")]
    with server() as served:
        assert bench.drive(served, script=script, at_terminal=True)["episodes"] == 0
    assert not bench.arm.sent("wheel.vel").any()


def test_a_robot_with_its_own_way_to_hold_still_uses_that(bench, monkeypatch):
    holds = []
    monkeypatch.setattr(MockArm, "supports_command_hold", True)
    monkeypatch.setattr(MockArm, "hold", lambda arm: holds.append(len(arm.commands)))
    with server(embodiment=UNLABELLED, profile=named("a", "b", "c")) as served:
        bench.drive(served, settings={"robot.keys": ["a", "b", "c"]})
    np.testing.assert_array_equal(bench.arm.sent("a"), np.arange(2 * FPS) / 2)
    assert set(holds) == {0, 2 * FPS}


def test_lerobots_own_classes_read_the_keys_and_an_arm_goes_limp_only_on_request(monkeypatch):
    monkeypatch.setattr("lerobot.robots.make_robot_from_config", lambda config: config)
    camera = {"type": "opencv", "index_or_path": 2, "width": 640, "height": 480, "fps": 30}
    config = lerobot_devices.build_robot(
        {
            "type": "bi_so_follower",
            "left_arm_config": {"port": "left", "cameras": {"wrist": camera}},
            "right_arm_config": {"port": "right", "disable_torque_on_disconnect": True},
        }
    )
    assert config.left_arm_config.cameras["wrist"].index_or_path == 2
    assert not config.left_arm_config.disable_torque_on_disconnect
    assert config.right_arm_config.disable_torque_on_disconnect
