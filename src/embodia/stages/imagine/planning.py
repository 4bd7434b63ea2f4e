"""Settles what `imagine` is to do. Whatever can be refused is refused here, before any work."""

from collections.abc import Mapping

from embodia.checkpoints.policy_ref import StoredPolicy
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import DataSettings, held_out_episodes
from embodia.errors import InputError, unknown_name
from embodia.eval.eval_policy import EvalPolicy, fitting
from embodia.lineage import records
from embodia.platform.storage import Source
from embodia.policies import PredictionMode, WorldModel
from embodia.policies.lineage import PolicyRecord
from embodia.stages.imagine.episodes import state_column, stops_after_one_chunk
from embodia.stages.imagine.sources import Recorded, Videos, open_data
from embodia.stages.imagine.worker import ImagineTask, Order, world_model_of

MODES: tuple[PredictionMode, ...] = ("forward_dynamics", "policy", "inverse_dynamics")

_HELD_OUT_SHOWN, _WRITTEN_SHOWN = 8, 3
_SCORED_ON = {
    "held_out": "The errors are of episodes that training held out, which the new data set lacks.",
    "other_data": "The checkpoint was not trained on this data set, so any episode can be scored.",
    "unknown": "Training may have seen the episodes that are scored: the checkpoint does not name "
    "its data, or the data set has changed since.",
    None: "Nothing is scored. That takes a data set with episodes that training never saw, as the "
    "recipe's data.held_out keeps.",
}


def settle(
    policy: StoredPolicy,
    data: str,
    *,
    mode: str | None,
    seed: int,
    task: str | None,
    card: str | None,
) -> tuple[Order, Recorded | Videos]:
    models = {index: world_model_of(policy, index) for index in policy.embodiments}
    opened = open_data(data, card)
    chosen = _mode(mode, policy.name, next(iter(models.values())), opened)
    number = _robot(policy, models, opened)
    robot = policy.spec.robots[number]
    is_recorded = isinstance(opened, Dataset)
    if isinstance(opened, Dataset):
        source: Recorded | Videos = Recorded(opened, task)
    else:
        source = Videos(opened, robot.embodiment, models[number], task)
    made, state = source.embodiment, state_column(chosen, robot.embodiment, is_recorded)
    if state == "absent":
        made = made.model_copy(update={"state": ()})
    if chosen != "inverse_dynamics":
        drawn = models[number].cameras
        made = made.model_copy(update={"cameras": tuple(c for c in made.cameras if c.name in drawn)})
    return Order(policy, number, chosen, seed, source.location, card, task, state, made), source


def _mode(asked: str | None, name: str, model: WorldModel, data: Dataset | Source) -> PredictionMode:
    if asked and asked not in MODES:
        raise unknown_name("mode", asked, MODES)
    possible = MODES if isinstance(data, Dataset) else ("inverse_dynamics",)
    if asked and asked not in possible:
        raise InputError(
            f"{data} holds only videos, which can only be labelled. Use --mode inverse_dynamics."
        )
    wanted = [mode for mode in possible if asked in (mode, None)]
    trained = model.modes
    if mode := next((mode for mode in wanted if mode in trained), None):
        return mode
    raise InputError(
        f"{name} was trained in the mode {' and '.join(trained)}, and not in {wanted[0]}. "
        f"Train on from it with --model, and --set 'policy.modes={{policy: 1, {wanted[0]}: 1}}'."
    )


def _robot(policy: StoredPolicy, models: Mapping[int, WorldModel], data: Dataset | Source) -> int:
    """Which of the policy's embodiments the data shows."""
    robots = policy.spec.robots
    if isinstance(data, Dataset):
        fix = "Give a data set of its robot, or train on this one first."
        number, _ = fitting(policy.name, policy.embodiments, str(data.root), data.embodiment, fix)
    else:
        number, *others = models
        if any(robots[other].convention != robots[number].convention for other in others):
            names = ", ".join(robot.name for robot in robots)
            raise InputError(f"{policy.name} knows {names}. Say which the videos show, with --embodiment.")
        if models[number].reads_state:
            raise InputError(
                f"{policy.name} reads the robot's state, and the videos in {data} have none. Train a "
                "model with --set policy.robot.state_row=false --set policy.robot.relative_poses=false."
            )
    if not models[number].cameras:
        raise InputError(
            f"{policy.name} was trained without a camera, so it knows no video. Train it with one."
        )
    return number


def list_jobs(
    policy: StoredPolicy, source: Recorded | Videos, limit: int | None
) -> tuple[str | None, list[ImagineTask]]:
    """What kind of episodes are scored, and the work. Held-out episodes are scored and never written."""
    record = records.of_policy(EvalPolicy(policy.name, policy.identity, policy.step, {}, policy))
    scored_on, scored = unseen(record, source.dataset) if isinstance(source, Recorded) else (None, [])
    held_out = set(scored if scored_on == "held_out" else ())
    written, scored = (
        [episode for episode in range(len(source)) if episode not in held_out][:limit],
        scored[:limit],
    )
    shown = {*scored[:_HELD_OUT_SHOWN], *written[:_WRITTEN_SHOWN]}
    episodes = dict.fromkeys([*scored, *written])
    scoring = set(scored)
    jobs = [
        ImagineTask(episode, episode not in held_out, episode in scoring, episode in shown)
        for episode in episodes
    ]
    return scored_on if scored else None, jobs


def unseen(policy: PolicyRecord, dataset: Dataset) -> tuple[str, list[int]]:
    """The episodes that neither its training saw, nor that of a checkpoint which it started from."""
    trainings = [one.training for one in policy.ancestry() if one.training]
    uses = [(data, training.recipe["data"]) for training in trainings for data in training.data]
    held = [
        set(held_out_episodes(dataset, DataSettings(**settings)).tolist())
        for data, settings in uses
        if data.fingerprint == dataset.fingerprint
    ]
    changed = any(d.location == str(dataset.root) and d.fingerprint != dataset.fingerprint for d, _ in uses)
    if held and not changed:
        return "held_out", sorted(set.intersection(*held))
    return "other_data" if trainings and not changed else "unknown", list(range(len(dataset.lengths)))


def notes(order: Order, scored_on: str | None) -> list[str]:
    """What a reader of the scores, or a user of the episodes, could otherwise get wrong."""
    robot, model, said = order.policy.embodiments[order.robot], order.world_model(), []
    if order.state == "recorded" and model.reads_state:
        said.append(
            f"The model was told the recorded state at the start of each chunk of {model.chunk} steps."
        )
    if order.state == "commanded":
        said.append("After the first frame, the state is where the previous action told the robot to go.")
    if stops_after_one_chunk(order.mode, robot, model):
        said.append(
            f"Episodes end after one chunk of {model.chunk} steps, as the next needs a state that nothing "
            "predicts. A policy trained with policy.robot.state_row=false goes on."
        )
    if order.state == "absent" and robot.state:
        said.append("The episodes have no state, as the model predicts none.")
    return [*said, _SCORED_ON[scored_on]]
