"""The closed loop: a policy drives a block of episodes."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from embodia.embodiment import Embodiment, Observation, Situation, gripper_conversion
from embodia.rollout.disturbances import Conditions
from embodia.simulators import Scenes

# To each episode's next actions, [steps, width]. None at all end the episode.
Act = Callable[[Sequence[Situation]], Sequence[np.ndarray] | np.ndarray]

_NOISE_STREAM = 2**31  # a policy draws from (seed, step), and no step reaches this
_MOST_FRAMES = 100


@dataclass
class Trajectory:
    seed: int
    actions: list[np.ndarray] = field(default_factory=list)  # as the simulator took them
    first_success: int | None = None
    success_at_end: bool = False
    invalid_action: bool = False
    over: bool = False


def collect(
    scenes: Scenes, seeds: Sequence[int], act: Act, past: int, conditions: Conditions
) -> list[Trajectory]:
    """The policy's batch is the block's running episodes and no others.

    A batch's shape changes how sums are rounded, so it must not depend on what else is running.
    """
    episodes, reach = [Trajectory(seed) for seed in seeds], past + conditions.delay
    plans: list[deque[np.ndarray]] = [deque() for _ in seeds]
    seen: list[deque[Observation]] = [deque(maxlen=reach + 1) for _ in seeds]
    noises = [np.random.default_rng([seed, _NOISE_STREAM]) for seed in seeds]

    def situation(i: int) -> Situation:
        return Situation(
            scenes.instructions[i], tuple(seen[i])[: past + 1], seeds[i], len(episodes[i].actions)
        )

    while running := [i for i, episode in enumerate(episodes) if not episode.over]:
        if looking := [i for i in running if len(plans[i]) <= reach]:  # no other picture would be used
            for i, now in zip(looking, scenes.observe(looking), strict=True):
                seen[i].extend([now] * (1 if seen[i] else reach + 1))
        if asking := [i for i in running if not plans[i]]:
            for i, chunk in zip(asking, act([situation(i) for i in asking]), strict=True):
                plans[i].extend(chunk)
                episodes[i].invalid_action = not np.isfinite(chunk).all()
                episodes[i].over = episodes[i].invalid_action or not len(chunk)
                episodes[i].success_at_end &= not episodes[i].invalid_action
        if not (running := [i for i in running if not episodes[i].over]):
            break
        actions = np.array([plans[i].popleft() for i in running], np.float32)
        if conditions.noise is not None:
            actions += [noises[i].normal(0, conditions.noise) for i in running]
        for i, action, status in zip(running, actions, scenes.step(running, actions.copy()), strict=True):
            episode = episodes[i]
            episode.actions.append(action)
            episode.success_at_end, episode.over = bool(status.success), bool(status.over)
            if status.success and episode.first_success is None:
                episode.first_success = len(episode.actions)
    return episodes


def converting(act: Act, trained: Embodiment, simulated: Embodiment) -> Act:
    """The policy, speaking the simulator's conventions."""
    state_in = gripper_conversion(simulated.state, trained.state)
    action_out = gripper_conversion(trained.action, simulated.action)
    cameras = [camera.name for camera in trained.cameras]

    def translate(seen: Observation) -> Observation:
        return Observation({name: seen.pictures[name] for name in cameras}, state_in(seen.state))

    def converted(situations: Sequence[Situation]) -> list[np.ndarray]:
        translated = [replace(s, history=list(map(translate, s.history))) for s in situations]
        return list(map(action_out, act(translated)))

    return converted


def film(scenes: Scenes, actions: Mapping[int, np.ndarray]) -> tuple[dict[int, list[np.ndarray]], int]:
    """Takes some episodes' actions again. Returns their pictures, and how many steps lie between two."""
    longest = max(map(len, actions.values()))
    every, frames = max(-(-longest // _MOST_FRAMES), 1), {i: list[np.ndarray]() for i in actions}
    for step in range(longest + 1):
        shown = [
            i for i, its in actions.items() if step == len(its) or (step < len(its) and not step % every)
        ]
        for i, seen in zip(shown, scenes.observe(shown) if shown else [], strict=True):
            frames[i].append(np.concatenate(list(_same_height(seen)), axis=1))
        if running := [i for i, its in actions.items() if step < len(its)]:
            scenes.step(running, np.stack([actions[i][step] for i in running]))
    return frames, every


def _same_height(seen: Observation) -> Iterator[np.ndarray]:
    """And of even sizes, without which browsers play no video."""
    height = max(len(picture) + len(picture) % 2 for picture in seen.pictures.values())
    for picture in seen.pictures.values():
        yield np.pad(picture, [(0, height - len(picture)), (0, picture.shape[1] % 2), (0, 0)])
