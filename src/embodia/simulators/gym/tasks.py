"""This module works out which environment an id names, and what is known about it without starting it."""

import importlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from embodia.datasets.readers.lerobot_simulated import KNOWN_TASKS, META_WORLD_CARD
from embodia.errors import InputError, unknown_name
from embodia.platform import plugins
from embodia.platform.config import settings
from embodia.simulators import opengl
from embodia.simulators.gym.options import MetaWorldPictures, Options

_META_WORLD = re.compile(r"meta-?world[/-](?P<task>.+)", re.IGNORECASE)
_CHOICE = r"(#(?P<choice>.+))?"
_HUB = re.compile(rf"envhub/(?P<repository>[^#]+){_CHOICE}")
_INTEGRATION = re.compile(rf"lerobot/(?P<type>\w+)/(?P<task>[^#]*){_CHOICE}")
_KNOWN_MODULES = {name.partition("/")[0] for name in KNOWN_TASKS}
_BLOCK_SIZE = 5


@dataclass(frozen=True)
class Task:
    """A task says how to make an environment, and gives the defaults of the options."""

    make: Callable[[], Any]
    package: str  # the module that defines the environment, whose version goes into the results
    card: str | None = None  # the name of a built-in one. All tasks that have one end at their first success
    instruction: str | None = None
    block_size: int = _BLOCK_SIZE
    has_expert: bool = False  # the environment has the method `expert_action`


def find(name: str, options: Options) -> Task:
    """Return the task that follows `gym:` in an address, or raise `InputError` if there is none."""
    meta_world = _META_WORLD.fullmatch(name)
    if meta_world:
        return _of_meta_world(meta_world["task"], options)
    hub = _HUB.fullmatch(name)
    if hub:
        return _of_hub(hub["repository"], hub["choice"], options)
    integration = _INTEGRATION.fullmatch(name)
    if integration:
        return _of_lerobot(integration["type"], integration["task"], integration["choice"], options.kwargs)
    return _registered(name, options)


def _registered(name: str, options: Options) -> Task:
    """Return a task of Gymnasium's registry. Its MODULE: or else its namespace is imported to register it."""
    import gymnasium
    from gymnasium.envs.registration import load_env_creator

    module, _, env_id = name.rpartition(":")
    if not module and env_id not in gymnasium.registry:
        module = env_id.rpartition("/")[0]  # LeRobot's packages are named like their namespaces
    if module:
        _import(module)
    if env_id not in gymnasium.registry:
        known_ids = {*gymnasium.registry, *KNOWN_TASKS}
        lacks_namespace = [known_id for known_id in known_ids if known_id.endswith(f"/{env_id}")]
        raise InputError(
            f"{unknown_name('Gymnasium environment', env_id, lacks_namespace or known_ids)} One that a "
            "module registers is gym:MODULE:ID, and a task of Meta-World is gym:metaworld/TASK."
        )
    entry_point = gymnasium.spec(env_id).entry_point
    package = entry_point if isinstance(entry_point, str) else entry_point.__module__
    known = KNOWN_TASKS.get(env_id)

    def make() -> Any:
        creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        arguments: dict[str, Any] = {"disable_env_checker": True}
        if known:
            arguments |= {"obs_type": "pixels_agent_pos", "max_episode_steps": known.steps}
        if "rgb_array" in getattr(creator, "metadata", {}).get("render_modes", ()):
            arguments["render_mode"] = "rgb_array"
        arguments |= options.kwargs
        if options.steps:
            arguments["max_episode_steps"] = options.steps
        return gymnasium.make(env_id, **arguments)

    return Task(make, package, known.card, known.instruction) if known else Task(make, package)


def _import(module: str) -> None:
    if module in _KNOWN_MODULES:
        plugins.require_extra("gym", module, "This environment")
    try:
        importlib.import_module(module)
    except (ImportError, TypeError) as error:
        raise InputError(
            f"The module {module} cannot be imported: {error}. Install it, or add its folder to PYTHONPATH. "
            "If another module registers the environment, write gym:MODULE:ID."
        ) from error


def _of_meta_world(name: str, options: Options) -> Task:
    plugins.require_extra("gym", "metaworld", "Meta-World")
    opengl.select()
    from lerobot.sim.integrations.metaworld import TASK_DESCRIPTIONS

    from embodia.simulators.gym.meta_world import MetaWorld

    if name not in TASK_DESCRIPTIONS:
        raise unknown_name("Meta-World task", name, TASK_DESCRIPTIONS)
    pictures = settings.validate(dict(options.kwargs), {}, MetaWorldPictures, lambda _: "simulator.kwargs")
    make = partial(MetaWorld, name, options.steps, pictures)
    return Task(make, "metaworld", META_WORLD_CARD, TASK_DESCRIPTIONS[name], has_expert=True)


def _of_hub(repository: str, choice: str | None, options: Options) -> Task:
    if not options.trust_remote_code:
        raise InputError(
            f"The environment {repository} is a program, which would run with all your rights. Read it, pin "
            "the commit that you read as USER/REPOSITORY@COMMIT, and add "
            "--set simulator.trust_remote_code=true"
        )
    arguments = {"hub_path": repository, "trust_remote_code": True, "make_env_kwargs": options.kwargs}
    return _of_lerobot("envhub", "", choice, arguments)


def _of_lerobot(type: str, task: str, choice: str | None, arguments: Mapping[str, Any]) -> Task:
    """Return a task of one of LeRobot's integrations. `choice` is SUITE/NUMBER, where there are several."""
    module = f"lerobot.sim.integrations.{type}"
    if not find_spec(module):
        raise InputError(f"LeRobot has no simulator '{type}'. Name a module of lerobot.sim.integrations.")

    def make() -> Any:
        from gymnasium.wrappers import TransformObservation

        integration = importlib.import_module(module)
        if not hasattr(integration, "env_fns"):
            raise InputError(f"LeRobot's {type} steps only whole batches. Score it through `embodia serve`.")
        factories = {
            f"{suite}/{number}": factories[0]
            for suite, tasks in integration.env_fns(task=task, n_envs=1, **arguments).items()
            for number, factories in tasks.items()
        }
        chosen = next(iter(factories)) if choice is None and len(factories) == 1 else choice
        if chosen not in factories:
            raise InputError(f"End the id with one of its tasks: #{', #'.join(factories)}")
        env = factories[chosen]()
        # A hub's observations get LeRobot's names from `Environment`, which also takes those that are flat.
        return env if type == "envhub" else TransformObservation(env, integration.canonical_observation, None)

    # Some of these simulators are large, and some allow only one environment in a process.
    return Task(make, "lerobot", block_size=1)
