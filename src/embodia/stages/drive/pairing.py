"""This module fits a drive's policies to its robot, and refuses a mismatch before anything is connected."""

from collections.abc import Sequence
from dataclasses import dataclass

from embodia import simulators
from embodia.checkpoints.policy_ref import PolicyRef, StoredPolicy
from embodia.datasets.card import Card
from embodia.embodiment import Camera, Embodiment
from embodia.errors import InputError
from embodia.eval.eval_policy import simulated_robot
from embodia.lineage import profiles
from embodia.platform.progress import say
from embodia.policies.profile import Profile
from embodia.realtime.limits import Limits
from embodia.realtime.watcher import Watcher
from embodia.robots import Robot, lerobot_devices, matching
from embodia.robots.lerobot_robot import LeRobotRobot, Teleoperator
from embodia.robots.simulated import SimulatedRobot
from embodia.stages.drive.recorder import recording_card
from embodia.stages.drive.settings import DriveSettings


@dataclass(frozen=True)
class Candidate:
    """A candidate is a policy with the one of its robots that is to be driven."""

    ref: PolicyRef
    robot: int  # an index into the policy's embodiments
    profile: Profile

    @property
    def embodiment(self) -> Embodiment:
        """What the policy expects of the robot."""
        return self.ref.embodiments[self.robot]


@dataclass(frozen=True)
class Pairing:
    """A pairing holds policies, and a robot that fits them all and is not connected yet."""

    policies: Sequence[Candidate]
    robot: Robot
    teleoperator: Teleoperator | None
    card: Card  # of the recording
    limits: Sequence[Limits]  # for each policy
    watcher: Watcher

    @property
    def trained_task(self) -> str | None:
        """The instruction of all the policies' training data, if there was only one."""
        tasks = {policy.profile.task for policy in self.policies}
        return tasks.pop() if len(tasks) == 1 else None


def pair(policies: Sequence[PolicyRef], settings: DriveSettings, card: str | None) -> Pairing:
    """Build the robot that `settings` describe for the policies. `card` may name their training data."""
    if settings.is_simulated:
        return _with_simulator(policies, settings, card)
    return _with_lerobot(policies, settings, card)


def _with_simulator(policies: Sequence[PolicyRef], settings: DriveSettings, card: str | None) -> Pairing:
    name = settings.robot_type
    simulator = simulators.create(name, settings.simulator)
    try:
        simulated = simulator.embodiment
    finally:
        simulator.close()
    candidates = []
    for policy in policies:
        fix = "Rehearse in a simulator of its robot."
        index, _ = simulated_robot(policy.name, policy.embodiments, name, simulated, settings.simulator, fix)
        candidates.append(Candidate(policy, index, profiles.of_policy(policy, index, card)))
    embodiment = _common_embodiment(candidates)
    profile = candidates[0].profile
    recorded = recording_card(embodiment, profile.state.names, profile.action.names)
    robot = SimulatedRobot(simulator, embodiment, profile)
    for phrase in robot.conversion.describe():
        say(f"Converting the {phrase}.")
    return _pairing(candidates, robot, None, recorded, settings)


def _with_lerobot(policies: Sequence[PolicyRef], settings: DriveSettings, card: str | None) -> Pairing:
    candidates = []
    for policy in policies:
        index = policy.only_robot()[0] if isinstance(policy, StoredPolicy) else 0
        candidates.append(Candidate(policy, index, profiles.of_policy(policy, index, card)))
    embodiment = _common_embodiment(candidates)
    device = lerobot_devices.build_robot(settings.robot)
    keys, *other_keys = (
        matching.match(embodiment, candidate.profile, device, settings.match) for candidate in candidates
    )
    if any(other != keys for other in other_keys):
        raise InputError(
            "The policies have the robot's joints in different orders. Drive them one at a time."
        )
    parts = matching.with_meanings(embodiment.action, keys.action, device, settings.match)
    teleoperator = None
    if settings.teleop:
        teleoperator = Teleoperator(lerobot_devices.build_teleoperator(settings.teleop), keys.action)

    if not matching.is_same_model(embodiment.robot, device):
        say(f"warning: The policy was trained on the robot {embodiment.robot}, and this is {device.name}.")
    for name, camera in candidates[0].profile.cameras.items():
        if camera.flip != "none" and not (settings.match.orientation and name in embodiment.orientations):
            say(f"warning: The training data's camera {name} was flipped ({camera.flip}). This one is not.")
    for name, (given, wanted) in keys.flips.items():
        say(f"Converting the camera {name} from {given} to {wanted}.")
    recorded = recording_card(embodiment, keys.state, keys.action)
    return _pairing(candidates, LeRobotRobot(device, keys, parts), teleoperator, recorded, settings)


def _common_embodiment(candidates: Sequence[Candidate]) -> Embodiment:
    """Return the embodiment that the policies share, with the cameras of them all."""

    def columns_of(embodiment: Embodiment) -> str:
        state = " + ".join(map(str, embodiment.state)) or "nothing"
        return f"{state} to {' + '.join(map(str, embodiment.action))} at {embodiment.fps:g} Hz"

    first = candidates[0]
    for other in candidates[1:]:
        if columns_of(other.embodiment) != columns_of(first.embodiment):
            raise InputError(
                f"{first.ref.name} maps {columns_of(first.embodiment)}, and {other.ref.name} maps "
                f"{columns_of(other.embodiment)}. One recording cannot hold both, so drive them apart."
            )
    cameras: dict[str, Camera] = {}
    for candidate in candidates:
        for camera in candidate.embodiment.cameras:
            if cameras.get(camera.name, camera).orientation != camera.orientation:
                raise InputError(
                    f"The policies take the pictures of {camera.name} in different orientations, or only "
                    "some say which. One recording cannot hold both, so drive them apart."
                )
            cameras[camera.name] = camera
    return first.embodiment.model_copy(update={"cameras": tuple(cameras.values())})


def _pairing(
    candidates: Sequence[Candidate],
    robot: Robot,
    teleoperator: Teleoperator | None,
    recorded: Card,
    settings: DriveSettings,
) -> Pairing:
    embodiment = recorded.embodiment.model_copy(update={"action": robot.action_parts})
    limits = [Limits(embodiment, candidate.profile, settings.limits) for candidate in candidates]
    for candidate, its_limits in zip(candidates, limits, strict=True):
        if its_limits.are_unknown:
            say(
                f"warning: Nothing limits the actions of {candidate.ref.name}, whose data is unknown. "
                "Give the data set as --card, or set limits.low, limits.high and limits.max_step."
            )
    watcher = Watcher(embodiment, candidates[0].profile)
    return Pairing(candidates, robot, teleoperator, recorded, limits, watcher)
