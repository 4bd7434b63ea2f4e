"""This module decides what `imagine` is to do. Whatever can be refused is refused here, before any work."""

from collections.abc import Mapping

from embodia.checkpoints.policy_ref import StoredPolicy
from embodia.datasets.dataset import Dataset
from embodia.embodiment import Embodiment
from embodia.errors import InputError, unknown_name
from embodia.eval.eval_policy import EvalPolicy, matching_robot
from embodia.lineage import records
from embodia.lineage.splits import exposure, unseen_episodes
from embodia.platform.storage import Source
from embodia.policies import PredictionMode, WorldModel
from embodia.stages.imagine.episodes import StateSource, state_source, stops_after_one_chunk
from embodia.stages.imagine.sources import DatasetSource, EpisodeSource, episode_source, open_data
from embodia.stages.imagine.worker import ImaginePlan, ImagineTask, world_model_of

MODES: tuple[PredictionMode, ...] = ("forward_dynamics", "policy", "inverse_dynamics")

_SCORED_EPISODES_SHOWN = 8
_WRITTEN_EPISODES_SHOWN = 3
_NOTES_ON_SCORING = {
    "held_out": "The errors are of episodes that training held out, which the new data set lacks.",
    "other_data": "The checkpoint was not trained on this data set, so any episode can be scored.",
    "unknown": "Training may have seen the episodes that are scored: the checkpoint does not name its data.",
    None: "Nothing is scored. That takes a data set with episodes that training never saw, as the "
    "recipe's data.held_out keeps.",
}


def make_plan(
    policy: StoredPolicy,
    data: str,
    *,
    mode: str | None,
    seed: int,
    task: str | None,
    card: str | None,
) -> tuple[ImaginePlan, EpisodeSource]:
    """Open the data, check that the policy can predict it, and return the plan and the real episodes."""
    models = {index: world_model_of(policy, index) for index in policy.embodiments}
    opened = open_data(data, card)
    chosen_mode = _choose_mode(mode, policy.name, next(iter(models.values())), opened)
    robot_index = _choose_robot(policy, models, opened)
    robot = policy.spec.robots[robot_index].embodiment
    model = models[robot_index]
    source = episode_source(opened, robot, model, task)
    state = state_source(chosen_mode, robot, isinstance(opened, Dataset))
    plan = ImaginePlan(
        policy=policy,
        robot_index=robot_index,
        mode=chosen_mode,
        seed=seed,
        data=source.location,
        card=card,
        task=task,
        state=state,
        output_embodiment=_output_embodiment(source.embodiment, chosen_mode, state, model),
    )
    return plan, source


def _output_embodiment(
    embodiment: Embodiment, mode: PredictionMode, state: StateSource, model: WorldModel
) -> Embodiment:
    """Return the source's embodiment, less the state and the cameras that generated episodes lack."""
    if state == "absent":
        embodiment = embodiment.model_copy(update={"state": ()})
    if mode != "inverse_dynamics":
        predicted_cameras = tuple(camera for camera in embodiment.cameras if camera.name in model.cameras)
        embodiment = embodiment.model_copy(update={"cameras": predicted_cameras})
    return embodiment


def _choose_mode(
    requested: str | None, policy_name: str, model: WorldModel, data: Dataset | Source
) -> PredictionMode:
    """Return the requested mode, or else the first that suits the data and that the model was trained in."""
    if requested and requested not in MODES:
        raise unknown_name("mode", requested, MODES)
    possible = MODES if isinstance(data, Dataset) else ("inverse_dynamics",)
    if requested and requested not in possible:
        raise InputError(
            f"{data} holds only videos, which can only be labelled. Use --mode inverse_dynamics."
        )
    candidates = [mode for mode in possible if requested in (mode, None)]
    for mode in candidates:
        if mode in model.modes:
            return mode
    raise InputError(
        f"{policy_name} was trained in the mode {' and '.join(model.modes)}, and not in {candidates[0]}. "
        f"Train on from it with --model, and --set 'policy.modes={{policy: 1, {candidates[0]}: 1}}'."
    )


def _choose_robot(policy: StoredPolicy, models: Mapping[int, WorldModel], data: Dataset | Source) -> int:
    """Return the index of the policy's robot that the data shows."""
    robots = policy.spec.robots
    if isinstance(data, Dataset):
        fix = "Give a data set of its robot, or train on this one first."
        index, _ = matching_robot(policy.name, policy.embodiments, str(data.root), data.embodiment, fix)
    else:
        index, *others = models
        if any(robots[other].convention != robots[index].convention for other in others):
            names = ", ".join(robot.name for robot in robots)
            raise InputError(f"{policy.name} knows {names}. Say which the videos show, with --embodiment.")
        if models[index].reads_state:
            raise InputError(
                f"{policy.name} reads the robot's state, and the videos in {data} have none. Train a "
                "model with --set policy.robot.state_row=false --set policy.robot.relative_poses=false."
            )
    if not models[index].cameras:
        raise InputError(
            f"{policy.name} was trained without a camera, so it knows no video. Train it with one."
        )
    return index


def list_tasks(
    policy: StoredPolicy, source: EpisodeSource, limit: int | None
) -> tuple[str | None, list[ImagineTask]]:
    """Return what kind of episodes are scored, if any, and a task for each episode to roll out.

    Held-out episodes are scored and never written, so that training on the output leaves them unseen.
    """
    record = records.of_policy(EvalPolicy(policy.name, policy.identity, policy.step, {}, policy))
    scored_on: str | None = None
    scorable: list[int] = []
    held_out: set[int] = set()
    if isinstance(source, DatasetSource):
        dataset = source.dataset
        scored_on, scorable = unseen_episodes(record, dataset)
        held_out = exposure(record.trainings(), dataset).held_out.union(dataset.edits.having("held_out"))
        if scored_on == "held_out":
            scorable = [episode for episode in scorable if episode in held_out]
    written = [episode for episode in source.episodes if episode not in held_out][:limit]
    scored = scorable[:limit]
    shown = {*scored[:_SCORED_EPISODES_SHOWN], *written[:_WRITTEN_EPISODES_SHOWN]}
    scored_set = set(scored)
    tasks = [
        ImagineTask(
            episode, written=episode not in held_out, scored=episode in scored_set, shown=episode in shown
        )
        for episode in dict.fromkeys([*scored, *written])
    ]
    if not scored:
        return None, tasks
    return scored_on, tasks


def notes(plan: ImaginePlan, scored_on: str | None) -> list[str]:
    """Return what a reader of the scores, or a user of the episodes, could otherwise get wrong."""
    robot = plan.robot
    model = plan.world_model()
    lines = []
    if plan.state == "recorded" and model.reads_state:
        lines.append(
            f"The model was told the recorded state at the start of each chunk of {model.chunk} steps."
        )
    if plan.state == "commanded":
        lines.append("After the first frame, the state is where the previous action told the robot to go.")
    if stops_after_one_chunk(plan.mode, robot, model):
        lines.append(
            f"Episodes end after one chunk of {model.chunk} steps, as the next needs a state that nothing "
            "predicts. A policy trained with policy.robot.state_row=false goes on."
        )
    if plan.state == "absent" and robot.state:
        lines.append("The episodes have no state, as the model predicts none.")
    lines.append(_NOTES_ON_SCORING[scored_on])
    return lines
