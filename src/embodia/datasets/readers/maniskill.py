"""This module reads ManiSkill's trajectory files, and says what its robots' numbers mean."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from embodia.datasets import copies
from embodia.datasets.card import Card, CardPart, guess_camera, side_by_side, unlabelled_part
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.origin import Origin
from embodia.datasets.readers import Entry, Reader, hdf5, maniskill_setup
from embodia.datasets.readers.maniskill_setup import JOINTS, PANDA_JOINT_COUNT, UNKNOWN_ROBOT, is_panda
from embodia.datasets.recording import Recording
from embodia.datasets.subtasks import Subtask, in_order
from embodia.embodiment import Embodiment, Part, gripper_conversion, is_convertible, width
from embodia.errors import InputError, Unreachable
from embodia.platform.storage import Source

# The files store no instruction, so these tasks get one here.
INSTRUCTIONS = {
    "PushCube-v1": "Push the cube to the target",
    "PullCube-v1": "Pull the cube to the target",
    "PickCube-v1": "Pick up the cube and carry it to the target",
    "StackCube-v1": "Stack the red cube on the green cube",
    "PressButtons-v1": "Press the buttons that the card names",
}
NOMINAL = "nominal"  # the variation that changes nothing
VARIED = "embodia_variation"  # the reset option that holds a replay's `name`, `draw` and `original`
EXTRA_STATE = "embodia_extra_state"  # the reset option that adds the `extra` observations to the state
SUBTASKS = "embodia_subtasks"  # an episode's key in the JSON file, with the fields of each `Subtask`
DROID_PREFIX = "Droid"  # starts the name of a task that has been given DROID's cameras and rate

# A camera's colours are called `Color` if they come straight from the shader. A wrapper may flatten them.
_CAMERA_STREAM = re.compile(r"obs/(?:[^/]+/(?P<camera>[^/]+)/)?(?:rgb|Color)")
_EXTRAS = "obs/extra/"
_POSITION = {"name": "position", "size": 3, "meaning": "position_delta", "unit": "0.1 m"}
_ROTATION = {
    "name": "rotation",
    "size": 3,
    "meaning": "rotation_delta",
    "unit": "-0.1 rad",
    "rotation": "euler_xyz",
}
_GRIPPER = {"name": "gripper", "size": 1, "meaning": "gripper", "unit": "command", "open": 1, "closed": -1}
_PANDA_JOINTS: dict[str, Any] = {"name": "joints", "size": 7, "meaning": "joint_position", "unit": "rad"}
_PANDA_FINGERS: dict[str, Any] = {
    "name": "fingers",
    "size": 2,
    "meaning": "gripper",
    "unit": "m",
    "open": 0.04,
    "closed": 0,
}
# The parts of the Panda's action, for each control mode.
_PANDA_ACTIONS: dict[str, list[dict[str, Any]]] = {
    "pd_ee_delta_pos": [_POSITION, _GRIPPER],
    "pd_ee_delta_pose": [_POSITION, _ROTATION, _GRIPPER],  # in 3.0.1 the arm turns against the command
    "pd_joint_delta_pos": [
        {"name": "joints", "size": 7, "meaning": "joint_delta", "unit": "0.1 rad"},
        _GRIPPER,
    ],
    "pd_joint_pos": [_PANDA_JOINTS, _GRIPPER],
}
_POSE_WIDTH = 7  # a position and a quaternion
_DROID_STATE_WIDTH = 8  # seven joints and one finger
_DROID_PARTS: list[dict[str, Any]] = [
    {"name": "joint", "size": 7, "meaning": "joint_position", "unit": "rad"},
    {"name": "gripper", "size": 1, "meaning": "gripper", "unit": "fraction", "open": 0, "closed": 1},
]
# The card of the tasks that have DROID's cameras and rate.
DROID = Card(
    format="maniskill",
    robot="panda",
    fps=15,
    cameras=tuple(
        guess_camera(name, f"obs/sensor_data/{name}/rgb")
        for name in ("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left")
    ),
    state=side_by_side("droid/state", _DROID_PARTS),
    action=side_by_side("droid/action", _DROID_PARTS),
)


def _panda_action(control_mode: str) -> tuple[Part, ...]:
    return tuple(Part(**part) for part in _PANDA_ACTIONS[control_mode])


def _panda_action_width(control_mode: str) -> int | None:
    return width(_panda_action(control_mode)) if control_mode in _PANDA_ACTIONS else None


# These convert ManiSkill's numbers to DROID's. Of the two fingers, the state takes the first.
DROID_STATE = gripper_conversion(
    (Part(**_PANDA_JOINTS), Part(**_PANDA_FINGERS | {"size": 1})), DROID.embodiment.state
)
DROID_ACTION = gripper_conversion(_panda_action("pd_joint_pos"), DROID.embodiment.action)


def robot_card(
    robot: str,
    control_mode: str,
    cameras: Sequence[str],
    fps: float,
    joints: int,
    actions: int,
    extras: Mapping[str, int] | None = None,
) -> Card:
    """Return what a robot's numbers mean in ManiSkill, in its recordings and the running simulator alike.

    `joints` and `actions` are the widths of the state and the action. With no joints, the card has no state.
    `extras` has the width of each of ManiSkill's `extra` observations that the state is to hold too.
    """
    if not joints:
        state: tuple[CardPart, ...] = ()
    elif is_panda(robot) and joints == PANDA_JOINT_COUNT:
        state = side_by_side(JOINTS, [_PANDA_JOINTS, _PANDA_FINGERS])
    else:
        state = unlabelled_part("joints", JOINTS, joints)
    for name, size in sorted((extras or {}).items()):
        state += _extra_parts(name, size)
    if is_panda(robot) and _panda_action_width(control_mode) == actions:
        robot = "panda"
        action = side_by_side("actions", _PANDA_ACTIONS[control_mode])
    else:
        action = unlabelled_part(control_mode, "actions", actions)
    return Card(
        format="maniskill",
        robot=robot,
        fps=fps,
        cameras=tuple(guess_camera(name, f"obs/sensor_data/{name}/rgb") for name in cameras),
        state=state,
        action=action,
    )


def _extra_parts(name: str, size: int) -> tuple[CardPart, ...]:
    """Return the parts of an `extra` observation. ManiSkill ends the names of poses and positions alike."""
    position = {"name": name, "size": 3, "meaning": "position", "unit": "m"}
    if name.endswith("_pose") and size == _POSE_WIDTH:
        rotation = {"name": f"{name}_rotation", "size": 4, "meaning": "rotation", "rotation": "quat_wxyz"}
        return side_by_side(_EXTRAS + name, [position, rotation])
    if name.endswith("_pos") and size == position["size"]:
        return side_by_side(_EXTRAS + name, [position])
    return unlabelled_part(name, _EXTRAS + name, size)


def has_extra_state(embodiment: Embodiment) -> bool:
    """Tell whether an embodiment's state has the usual `extra` observations, as `robot_card` names them."""
    return any(part.name in ("tcp_pose", "goal_pos") for part in embodiment.state)


def control_mode_of(embodiment: Embodiment) -> str:
    """Return the control mode that takes this embodiment's action, as `robot_card` describes it."""
    for mode in _PANDA_ACTIONS:
        parts = _panda_action(mode)
        if len(parts) == len(embodiment.action) and all(map(is_convertible, parts, embodiment.action)):
            return mode
    return embodiment.action[0].name


class ManiSkillReader(Reader):
    """This reader takes files of many trajectories, each <name>.h5 with <name>.json beside it."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        keys = (entry.key for entry in self.episodes() if not entry.damage)
        self._first: dict[str, Any] = next(keys, {})

    @staticmethod
    def recognises(source: Source) -> bool:
        return any(name.startswith("traj_") for name in hdf5.top_names(source))

    def episodes(self) -> Iterator[Entry]:
        for name in self.source.ending(".h5"):
            try:
                with reading("the JSON file beside it"):
                    metadata = _read_metadata(self.source, name)
                    episodes = metadata["episodes"]
                    entries = [_entry(name, metadata["env_info"] or {}, episode) for episode in episodes]
            except Unreachable:
                raise
            except (BadEpisode, InputError) as error:
                entries = [Entry((name,), damage=str(error))]
            yield from entries

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        key = entry.key
        mode = key["control_mode"]
        first_mode = self._first["control_mode"]
        if mode != first_mode:
            raise BadEpisode(f"its control mode is {mode}, and the first episode's is {first_mode}.")
        arguments = _environment_arguments(self.source, entry.file)
        with hdf5.open_file(self.source, entry.file) as file:
            trajectory = hdf5.group(file, entry.label)
            recording = hdf5.read(trajectory)
            numbers = recording.numbers
            maniskill_setup.join_agents(numbers)
            hdf5.drop_last_row(recording, "obs", "env_states", rows=len(numbers.get("actions", ())))
            robot = maniskill_setup.robot_name(arguments, key["task"], trajectory, numbers)
            robot = robot or ("panda" if _could_be_panda(recording, mode) else UNKNOWN_ROBOT)
            maniskill_setup.add_joints(numbers, robot)
            if "robot_uids" in arguments and not key["robot"].startswith(self._first["robot"]):
                recording.notes.append(f"Its robot is {robot}, unlike the first episode's.")

            simulator = "maniskill"
            task = key["task"]
            if task.startswith(DROID_PREFIX) and {JOINTS, "actions"} <= numbers.keys():
                simulator = "maniskill-droid"
                task = task.removeprefix(DROID_PREFIX)
                numbers["droid/state"] = DROID_STATE(numbers[JOINTS][:, :_DROID_STATE_WIDTH])
                numbers["droid/action"] = DROID_ACTION(numbers["actions"])

            if task and key["seed"] is not None:
                variation, draw = key.get("varied", (NOMINAL, None))
                recording.episode_id = str(Origin(f"{simulator}:{task}", variation, key["seed"], draw))
            recording.copy_of = copies.parse(key.get("original"))
            recording.implied_task = INSTRUCTIONS.get(task, task)
            recording.subtasks = in_order(Subtask(**{"by": "expert"} | own) for own in key.get(SUBTASKS, ()))
            recording.texts["robot"] = robot
            recording.fps = maniskill_setup.stored_rate(arguments)
            recording.success = key["success"]
            if recording.success is None and len(numbers.get("success", ())):
                recording.success = bool(numbers["success"][-1, 0])
            yield recording

    def usual_card(self, first: Recording) -> Card | None:
        if "actions" not in first.numbers:
            return None
        if "droid/action" in first.numbers:
            return DROID
        robot = first.texts["robot"]
        fps = first.fps or maniskill_setup.default_rate(self._first["task"])
        extras = {
            stream.removeprefix(_EXTRAS): values.shape[1]
            for stream, values in first.numbers.items()
            if stream.startswith(_EXTRAS) and self._first.get("extra_state")
        }
        card = robot_card(
            robot,
            self._first["control_mode"],
            cameras=(),
            fps=fps,
            joints=first.numbers[JOINTS].shape[1] if JOINTS in first.numbers else 0,
            actions=first.numbers["actions"].shape[1],
            extras=extras,
        )
        streams = filter(None, map(_CAMERA_STREAM.fullmatch, first.pictures))
        sources = {stream["camera"] or "camera": stream[0] for stream in streams}
        assumed = {}
        if not first.fps:
            assumed["fps"] = f"{fps}, ManiSkill's default, as the files name no rate."
        if robot == UNKNOWN_ROBOT:
            assumed["robot"] = "unknown, as the files name none. Name it with --set robot=NAME."
        cameras = tuple(guess_camera(name, source) for name, source in sources.items())
        return card.model_copy(update={"cameras": cameras, "assumed": assumed})


def _could_be_panda(recording: Recording, control_mode: str) -> bool:
    """Tell whether the widths of the joints and the action fit a Panda, which most tasks use."""
    expected = {JOINTS: PANDA_JOINT_COUNT, "actions": _panda_action_width(control_mode)}
    stored = {name: values.shape[1] for name, values in recording.numbers.items()}
    return all(size is None or stored.get(name, size) == size for name, size in expected.items())


def _read_metadata(source: Source, file: str) -> dict[str, Any]:
    return source.read_json(file.removesuffix(".h5") + ".json")


@lru_cache(maxsize=1)
def _environment_arguments(source: Source, file: str) -> dict[str, Any]:
    """Return what a file's environment was made with. One that Gymnasium did not make has no record."""
    return (_read_metadata(source, file)["env_info"] or {}).get("env_kwargs") or {}


def _entry(file: str, env_info: dict[str, Any], episode: dict[str, Any]) -> Entry:
    """Make the entry of one trajectory, from what the JSON file says of it and of its environment."""
    env_kwargs = env_info.get("env_kwargs") or {}
    sim_config = env_kwargs.get("sim_config")
    # The key is hashed into stored data sets, so it keeps this form although `open` reads the rate anew.
    key = {
        "task": env_info.get("env_id", ""),
        "robot": str(env_kwargs.get("robot_uids", "panda")),
        "fps": sim_config.get("control_freq") if isinstance(sim_config, dict) else None,
        "seed": int(episode["episode_seed"]) if episode.get("episode_seed") is not None else None,
        "control_mode": str(episode["control_mode"]),
        "success": bool(episode["success"]) if episode.get("success") is not None else None,
    }
    reset_kwargs = episode.get("reset_kwargs") or {}
    reset_options = reset_kwargs.get("options") or {}
    variation = reset_options.get(VARIED)
    if variation:
        key["varied"] = [str(variation["name"]), int(variation["draw"])]
        if variation.get("original"):
            key["original"] = variation["original"]
    if reset_options.get(EXTRA_STATE):
        key["extra_state"] = True
    if episode.get(SUBTASKS):
        key[SUBTASKS] = episode[SUBTASKS]
    return Entry((file,), f"traj_{episode['episode_id']}", key)
