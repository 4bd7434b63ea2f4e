import numpy as np
import pytest
from pytest import approx

from embodia.errors import InputError
from tests.datasets.helpers import column
from tests.datasets.readers.bags import Bag, card

TIMES = np.arange(20) / 10
RAMP = {0: [0, 0], 1: [1, -1], 2: [2, -2]}


@pytest.fixture
def action(tmp_path, convert):
    def run(bag, source="/plan.points.positions, hold: true"):
        path = bag.with_camera().write(tmp_path / "a.bag" if bag.ros1 else tmp_path / "bag")
        return column(convert(path, card=card(tmp_path, action=f"source: {source}")).out, "action")

    return run


@pytest.mark.parametrize("hold", ["true", "false"])
def test_the_action_follows_a_plans_points(action, hold):
    bag = Bag()
    bag.add("/plan", 0, bag.plan(0, {0: [0, 0], 0.25: [1, -1], 1: [2, -2]}))
    expected = np.interp(TIMES, [0, 0.25, 1], [0, 1, 2])
    assert action(bag, f"/plan.points.positions, hold: {hold}") == approx(np.outer(expected, [1, -1]))


def test_a_plan_inside_a_ros1_goal_is_followed(action):
    bag = Bag(ros1=True)
    bag.add("/goal", 0.5, bag.make("acme/Goal", bag.plan(None, RAMP)))
    found = action(bag, "/goal.trajectory.points.positions, hold: true")
    assert found[:, 0] == approx(np.maximum(TIMES - 0.5, 0))


@pytest.mark.parametrize(
    ("arrival", "stamp", "points", "knots"),
    [
        (1, None, {0: [-1, 1], 0.5: [0, 0]}, {0: 0, 1: 1, 1.5: 0}),  # it starts on arrival
        (0.2, 1, {0: [-1, 1], 0.5: [0, 0]}, {0: 0, 1: 1, 1.5: 0}),  # it waits for its stamp
        (
            1,
            1,
            {0.5: [0, 0], 0.7: [-2, 2]},
            {0: 0, 1: 1, 1.5: 0, 1.7: 2},
        ),  # it leads on from the last command
        (1, 0, {0: [-2, 2], 2: [0, 0]}, {0: 0, 1: 1, 2: 0}),  # its first half is past
        (1, 1e6, {0: [-1, 1], 0.5: [0, 0]}, {0: 0, 1: 1, 1.5: 0}),  # its stamp is on another clock
        (1, None, {}, {0: 0, 1: 1}),  # it stops the arm
    ],
)
def test_a_later_plan_replaces_an_earlier_one(action, arrival, stamp, points, knots):
    bag = Bag()
    bag.add("/plan", 0, bag.plan(None, RAMP)).add("/plan", arrival, bag.plan(stamp, points, names=("b", "a")))
    expected = np.interp(TIMES, list(knots), list(knots.values()))
    assert action(bag) == approx(np.outer(expected, [1, -1]), abs=1e-6)


def test_a_plan_for_some_joints_leaves_the_others_on_their_way(action):
    bag = Bag()
    bag.add("/plan", 0, bag.plan(0, RAMP)).add("/plan", 1, bag.plan(1, {0: [1], 1: [0]}, names=["a"]))
    assert action(bag) == approx(np.stack([1 - abs(TIMES - 1), -TIMES], axis=1), abs=1e-6)


def test_single_points_are_commands_from_the_moment_they_are_sent(action):
    bag = Bag()
    for time in TIMES:
        bag.add("/plan", time, bag.plan(time, {0.5: [time, 7]}))
    assert action(bag)[:, 0] == approx(TIMES)


def test_a_planned_pose_turns_the_short_way(tmp_path, convert):
    bag = Bag().with_camera()
    points = []
    for time, z, w in [(0, 0, 1), (2, -np.sin(0.5), -np.cos(0.5))]:
        parts = (
            bag.make("geometry_msgs/Vector3", time, 0, 0),
            bag.make("geometry_msgs/Quaternion", 0, 0, z, w),
        )
        pose = bag.make("geometry_msgs/Transform", *parts)
        points.append(
            bag.make("trajectory_msgs/MultiDOFJointTrajectoryPoint", [pose], [], [], bag.duration(time))
        )
    bag.add("/plan", 0, bag.make("trajectory_msgs/MultiDOFJointTrajectory", bag.header(0), ["base"], points))
    out = convert(bag.with_joints().write(tmp_path / "bag"), card=card(tmp_path)).out
    assert column(out, "extra.plan.points.transforms.translation")[:, 0] == approx(TIMES)
    assert column(out, "extra.plan.points.transforms.rotation")[10] == approx(
        [0, 0, np.sin(0.25), np.cos(0.25)]
    )


def test_a_joint_that_rests_at_pi_stays_there_when_two_nodes_share_the_topic(action):
    bag = Bag()
    for n, time in enumerate(np.arange(-0.05, 2.05, 0.03)):
        bag.joints(time, a=time).joints(time + 0.01, b=3.141 * (-1) ** n)
    found = action(bag, "/joints.position")
    assert found[:, 0] == approx(TIMES, abs=1e-6)
    assert np.abs(found[:, 1]) == approx(np.pi, abs=0.001)


def rarely_sent():
    bag = Bag().joints(0, b=0).joints(1.55, b=1)
    for time in TIMES:
        bag.joints(time, a=time)
    return bag


def test_a_joint_that_is_sent_only_when_it_changes_holds(action):
    assert action(rarely_sent(), "/joints.position, hold: true") == approx(np.stack([TIMES, TIMES > 1.55], 1))


def test_a_joint_that_falls_silent_on_a_busy_topic_is_not_made_up(action):
    with pytest.raises(InputError, match=r"'/joints\.position\.b' has no sample within"):
        action(rarely_sent(), "/joints.position")


def test_stamps_that_start_again_give_way_to_arrival_times(action):
    bag = Bag()
    for time in TIMES:
        bag.joints(time, stamp=time % 1, a=time, b=0)
    assert action(bag, "/joints.position")[:, 0] == approx(TIMES)
