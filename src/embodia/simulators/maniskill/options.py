"""This module defines the `simulator` section of a suite for ManiSkill."""

from pydantic import PositiveInt

from embodia.schema import Schema


class Options(Schema):
    """These options change a task, or how it is run."""

    as_registered: bool = False  # a task with an expert keeps its own robot, cameras and control too
    control_mode: str | None = None
    steps: PositiveInt | None = None  # instead of the task's limit
    instruction: str | None = None
    gpu_physics: bool = True  # where there is a GPU
    block: PositiveInt | None = None  # how many episodes step together
    module: str | None = None  # imported first, to register tasks
    extra_state: bool = False  # the state also has ManiSkill's `extra` observations, such as the goal
    reward_mode: str | None = None  # such as "normalized_dense"; by default no rewards are computed
    light_meshes: bool = False  # the robot is drawn with fewer triangles
    rebuild: bool = True  # each reset rebuilds the scene, so that no episode depends on an earlier one
