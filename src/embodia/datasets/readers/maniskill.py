"""ManiSkill's trajectory files: <name>.h5 with <name>.json beside it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from embodia.datasets.card import Card, camera, side_by_side, whole
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.origin import Origin
from embodia.datasets.readers import Entry, Reader, hdf5
from embodia.datasets.recording import Recording
from embodia.embodiment import Embodiment, Part, gripper_conversion
from embodia.errors import InputError
from embodia.platform.storage import Source

# The files store no text.
INSTRUCTIONS = {
    "PushCube-v1": "Push the cube to the target",
    "PullCube-v1": "Pull the cube to the target",
    "PickCube-v1": "Pick up the cube and carry it to the target",
    "StackCube-v1": "Stack the red cube on the green cube",
}
NOMINAL = "nominal"  # the variation that changes nothing
VARIED = "embodia_variation"  # among the options of a replay's reset: the `name` and the `draw`
DROID_PREFIX = "Droid"  # of a task's name, once it has DROID's cameras and rate
_DEFAULT_RATE = 20
_JOINTS = "obs/agent/qpos"
_POSITION = {"name": "position", "size": 3, "meaning": "position_delta", "unit": "0.1 m"}
_ROTATION = {
    "name": "rotation",
    "size": 3,
    "meaning": "rotation_delta",
    "unit": "-0.1 rad",
    "rotation": "euler_xyz",
}
_GRIPPER = {"name": "gripper", "size": 1, "meaning": "gripper", "unit": "command", "open": 1, "closed": -1}
_PANDA_ACTIONS: dict[str, list[dict[str, Any]]] = {
    "pd_ee_delta_pos": [_POSITION, _GRIPPER],
    "pd_ee_delta_pose": [_POSITION, _ROTATION, _GRIPPER],  # in 3.0.1 the arm turns against the command
    "pd_joint_delta_pos": [
        {"name": "joints", "size": 7, "meaning": "joint_delta", "unit": "0.1 rad"},
        _GRIPPER,
    ],
    "pd_joint_pos": [{"name": "joints", "size": 7, "meaning": "joint_position", "unit": "rad"}, _GRIPPER],
}
_PANDA_STATE: list[dict[str, Any]] = [
    {"name": "joints", "size": 7, "meaning": "joint_position", "unit": "rad"},
    {"name": "fingers", "size": 2, "meaning": "gripper", "unit": "m", "open": 0.04, "closed": 0},
]
_DROID_PARTS: list[dict[str, Any]] = [
    {"name": "joint", "size": 7, "meaning": "joint_position", "unit": "rad"},
    {"name": "gripper", "size": 1, "meaning": "gripper", "unit": "fraction", "open": 0, "closed": 1},
]
DROID = Card(
    format="maniskill",
    robot="panda",
    fps=15,
    cameras=tuple(
        camera(name, f"obs/sensor_data/{name}/rgb")
        for name in ("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left")
    ),
    state=side_by_side("droid/state", _DROID_PARTS),
    action=side_by_side("droid/action", _DROID_PARTS),
)
# From ManiSkill's numbers to DROID's. Of the two fingers, the state takes the first.
DROID_STATE = gripper_conversion(
    (Part(**_PANDA_STATE[0]), Part(**_PANDA_STATE[1] | {"size": 1})), DROID.embodiment.state
)
DROID_ACTION = gripper_conversion(
    tuple(Part(**part) for part in _PANDA_ACTIONS["pd_joint_pos"]), DROID.embodiment.action
)


def robot_card(
    robot: str, control_mode: str, cameras: Sequence[str], fps: float, joints: int, actions: int
) -> Card:
    """What a robot's numbers mean in ManiSkill, in its recordings and in the running simulator alike."""
    known = _is_panda(robot) and control_mode in _PANDA_ACTIONS
    state = side_by_side(_JOINTS, _PANDA_STATE) if _is_panda(robot) else whole("joints", _JOINTS, joints or 1)
    return Card(
        format="maniskill",
        robot="panda" if known else robot,
        fps=fps,
        cameras=tuple(camera(name, f"obs/sensor_data/{name}/rgb") for name in cameras),
        state=state if joints else (),
        action=side_by_side("actions", _PANDA_ACTIONS[control_mode])
        if known
        else whole(control_mode, "actions", actions),
    )


def control_mode_of(embodiment: Embodiment) -> str:
    """Undoes `robot_card`."""
    known = {tuple(Part(**part) for part in parts): mode for mode, parts in _PANDA_ACTIONS.items()}
    return known.get(embodiment.action, embodiment.action[0].name)


class ManiSkillReader(Reader):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._control_mode = next((e.key["control_mode"] for e in self.episodes() if not e.damage), "")

    @staticmethod
    def recognises(source: Source) -> bool:
        return any(name.startswith("traj_") for name in hdf5.top_names(source))

    def episodes(self) -> Iterator[Entry]:
        for name in self.source.ending(".h5"):
            try:
                with reading("the JSON file beside it"):
                    about = self.source.read_json(name.removesuffix(".h5") + ".json")
                    entries = [_entry(name, about["env_info"], episode) for episode in about["episodes"]]
            except (BadEpisode, InputError) as error:
                entries = [Entry((name,), damage=str(error))]
            yield from entries

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        mode = entry.key["control_mode"]
        if mode != self._control_mode:
            raise BadEpisode(f"its control mode is {mode}, and the first episode's is {self._control_mode}.")
        with hdf5.open_file(self.source, entry.file) as file:
            recording = hdf5.read(hdf5.group(file, entry.label))
            hdf5.drop_last_row(recording, "obs", "env_states", rows=len(recording.numbers.get("actions", ())))
            if "obs" in recording.numbers and _is_panda(entry.key["robot"]):
                recording.numbers[_JOINTS] = recording.numbers["obs"][:, :9]  # the flat form starts with them
            simulator, task = "maniskill", entry.key["task"]
            if task.startswith(DROID_PREFIX) and {_JOINTS, "actions"} <= recording.numbers.keys():
                simulator, task = "maniskill-droid", task.removeprefix(DROID_PREFIX)
                recording.numbers["droid/state"] = DROID_STATE(recording.numbers[_JOINTS][:, :8])
                recording.numbers["droid/action"] = DROID_ACTION(recording.numbers["actions"])
            if entry.key["seed"] is not None:
                variation, draw = entry.key.get("varied", (NOMINAL, None))
                recording.episode_id = str(Origin(f"{simulator}:{task}", variation, entry.key["seed"], draw))
            recording.implied_task = INSTRUCTIONS.get(task, task)
            recording.texts["robot"] = entry.key["robot"]
            recording.fps, recording.success = entry.key["fps"], entry.key["success"]
            yield recording

    def usual_card(self, first: Recording) -> Card | None:
        if "actions" not in first.numbers:
            return None
        if "droid/action" in first.numbers:
            return DROID
        cameras = [
            name.split("/")[2] for name in first.pictures if name.endswith("/rgb") and name.count("/") == 3
        ]
        joints, actions = (
            first.numbers[key].shape[1] if key in first.numbers else 0 for key in (_JOINTS, "actions")
        )
        card = robot_card(
            first.texts["robot"], self._control_mode, cameras, first.fps or _DEFAULT_RATE, joints, actions
        )
        assumed = {"fps": f"{_DEFAULT_RATE}, ManiSkill's default, as the files name no rate."}
        return card if first.fps else card.model_copy(update={"assumed": assumed})


def _is_panda(robot: str) -> bool:
    return robot in ("panda", "panda_wristcam")


def _entry(name: str, environment: dict[str, Any], episode: dict[str, Any]) -> Entry:
    options = environment.get("env_kwargs", {})
    key = {
        "task": environment["env_id"],
        "robot": str(options.get("robot_uids", "panda")),
        "fps": options.get("sim_config", {}).get("control_freq"),
        "seed": int(episode["episode_seed"]) if episode.get("episode_seed") is not None else None,
        "control_mode": str(episode["control_mode"]),
        "success": bool(episode["success"]) if episode.get("success") is not None else None,
    }
    if varied := ((episode.get("reset_kwargs") or {}).get("options") or {}).get(VARIED):
        key["varied"] = [str(varied["name"]), int(varied["draw"])]
    return Entry((name,), f"traj_{episode['episode_id']}", key)
