"""This module defines the `simulator` section of a suite for ManiSkill."""

from pydantic import PositiveInt

from embodia.schema import Schema


class Options(Schema):
    """These options change a task, or how it is run."""

    as_registered: bool = False
    """Lets a task with a scripted expert keep ManiSkill's own robot, cameras and control mode, as in
    ManiSkill's demonstrations. Every other task keeps them anyway."""
    control_mode: str | None = None
    """One of ManiSkill's control modes, such as `pd_joint_pos`. None means `pd_ee_delta_pos` in a task with a
    scripted expert, and the task's own default in any other."""
    steps: PositiveInt | None = None
    """The most steps of an episode. None keeps the task's limit, which is 225 in `maniskill-droid`."""
    instruction: str | None = None
    """The text that the policy is given. None means Embodia's sentence for the task, or else its name."""
    gpu_physics: bool = True
    """Runs the physics on the GPU, where there is one. A seed gives another scene there than on a CPU."""
    block: PositiveInt | None = None
    """How many episodes step together, and so share a batch of the policy. None means 5, or 10 on a GPU."""
    module: str | None = None
    """A Python module to import first, which registers your own tasks."""
    extra_state: bool = False
    """Adds to the state what ManiSkill tells its own camera policies, and hides goal markers from the cameras
    as it does. For PickCube, that is the goal's position, whether the cube is grasped, and the hand's pose.
    """
    reward_mode: str | None = None
    """One of ManiSkill's rewards, such as `normalized_dense`. With None, no reward is computed. `reinforce`
    sets this when it needs rewards."""
    light_meshes: bool = False
    """Draws the robot and the floor with fewer triangles, which makes pictures much cheaper on a CPU. The
    robot looks slightly different, and the physics does not change."""
    rebuild: bool = True
    """Rebuilds the scene at each reset, so that no episode depends on an earlier one. Without this, resets
    are much quicker, but a repeated evaluation may differ in a few episodes."""
