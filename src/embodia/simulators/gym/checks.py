"""This module refuses an environment that cannot be scored, and a card that does not fit its environment."""

import json

import numpy as np

from embodia.datasets.card import BLANK, Card, guess_camera
from embodia.datasets.episode import ACTION, IMAGES, STATE, BadEpisode
from embodia.errors import InputError, suggestion
from embodia.platform import progress
from embodia.simulators.gym.environment import Environment
from embodia.simulators.gym.scenes import success_stream

_SEED = 0
_LONGEST_EPISODE = 10_000  # steps, after which an environment that declares no limit is taken to have none
_RATE_TOLERANCE = 0.01  # Gymnasium's `render_fps` is often rounded to a whole number
_SCENE_TOLERANCE = 1e-5


def check(task: str, environment: Environment, card: Card | None) -> Card:
    """Try out the environment of `task`, and return the card if the two can run an evaluation."""
    _check_action_space(task, environment)
    environment.reset(_SEED)
    if card is None:
        raise _ask_for_card(f"{task} needs a card that says what its numbers mean.", environment)
    misfit = _misfit(environment, card)
    if misfit:
        raise _ask_for_card(f"The card does not fit {task}: {misfit}", environment)
    first_scene = _scene(environment)
    _check_ending(task, environment, success_stream(card))
    environment.reset(_SEED)
    if not np.allclose(first_scene, _scene(environment), atol=_SCENE_TOLERANCE, equal_nan=True):
        raise InputError(
            f"{task} gave two different scenes for one seed, so policies cannot be compared in it. Have its "
            "`reset` call `super().reset(seed=seed)`, draw from `self.np_random`, and keep nothing of the "
            "episode before."
        )
    rate = environment.env.metadata.get("render_fps")
    if rate and not np.isclose(rate, card.fps, rtol=_RATE_TOLERANCE):
        progress.say(
            f"warning: The card says {card.fps:g} Hz, and the `render_fps` of {task} is {rate:g}. Each "
            "action takes one step of the environment, so check that the card has the rate of those steps."
        )
    return card


def _check_action_space(task: str, environment: Environment) -> None:
    from gymnasium.spaces import Box

    space = environment.env.action_space
    if not isinstance(space, Box) or space.dtype.kind != "f":
        raise InputError(
            f"The actions of {task} are {space}, and a policy gives real numbers. Register the environment "
            "with an `ActionWrapper` that takes a `Box` of floats."
        )


def _misfit(environment: Environment, card: Card) -> str | None:
    """Return a sentence on the first thing that the card asks for, and the environment lacks."""
    for camera in card.cameras:
        if camera.source not in environment.cameras:
            return f"it has no picture '{camera.source}'. {suggestion(camera.source, environment.cameras)}"
    if {part.source for part in card.action} != {ACTION} or ACTION in {part.source for part in card.state}:
        return f"the parts of the action, and no others, must have the source '{ACTION}'."
    try:
        places = environment.columns(card)[ACTION][0]
    except BadEpisode as error:
        return str(error)
    if sorted(places) != list(range(environment.action_width)):
        return f"its action has {environment.action_width} values, and the card must name each of them once."
    return None


def _scene(environment: Environment) -> np.ndarray:
    """Return the observation as one vector. Pictures count only if they are all, as renderers may vary."""
    streams = environment.numbers or environment.pictures
    return np.concatenate([values.ravel() for values in streams.values()], dtype=float)


def _check_ending(task: str, environment: Environment, success: str) -> None:
    """Step an idle robot until the environment has shown a stream of success and a time limit."""
    space = environment.env.action_space
    idle = np.clip(0, space.low, space.high)
    has_success = False
    has_limit = environment.step_limit is not None
    for _ in range(environment.step_limit or _LONGEST_EPISODE):
        status = environment.step(idle)
        has_success |= success in environment.numbers | environment.outcome
        has_limit |= status.truncated
        if status.over or (has_success and has_limit):
            break
    if not has_success:
        raise InputError(
            f"{task} does not report '{success}', so it cannot be scored. Have its `step` put `is_success` "
            "into `info`, or name in the card a stream that is above 0 when the task is solved, as in "
            f"`success: {{source: next.terminated}}`. It has: {', '.join(environment.outcome)}."
        )
    if not has_limit:
        raise InputError(f"{task} has no time limit. Give it one, as in --set simulator.steps=500")


def _ask_for_card(cause: str, environment: Environment) -> InputError:
    """Return an error that shows a card to start from, which knows the streams but not what they mean."""
    numbers = environment.numbers
    state = {STATE: numbers[STATE]} if STATE in numbers else numbers
    rate = environment.env.metadata.get("render_fps") or BLANK
    widths = {name: len(values) for name, values in numbers.items()}
    lines = [
        f"{cause} Save the card below as card.yaml, correct it, and add --set simulator.card=card.yaml",
        "",
        f"# The observation's numbers, with their widths: {json.dumps(widths)}",
        "format: lerobot",
        "robot: unknown",
        f"fps: {rate}",
        *_section("cameras", [_camera(source) for source in environment.cameras]),
        "# Split each part into those that mean one thing, such as joint_position or gripper.",
        *_section("state", [_part(source, len(values)) for source, values in state.items()]),
        *_section("action", [_part(ACTION, environment.action_width)]),
    ]
    return InputError("\n".join(lines))


def _section(key: str, items: list[str]) -> list[str]:
    return [f"{key}:", *(f"  - {{{item}}}" for item in items)] if items else []


def _short_name(source: str) -> str:
    return source.removeprefix(IMAGES).removeprefix("observation.")


def _camera(source: str) -> str:
    camera = guess_camera(_short_name(source), source)
    return f"name: {json.dumps(camera.name)}, source: {json.dumps(source)}, view: {camera.view}"


def _part(source: str, size: int) -> str:
    name = json.dumps(_short_name(source))
    columns = f"source: {json.dumps(source)}, start: 0, size: {size}"
    return f"name: {name}, {columns}, meaning: other, unit: unknown"
