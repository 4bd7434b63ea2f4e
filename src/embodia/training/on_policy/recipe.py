"""This module defines the keys of a recipe for reinforcement learning, and loads one for a policy."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, SerializeAsAny, field_validator, model_validator

from embodia.checkpoints.policy_ref import PlannedPolicy, StoredPolicy
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.platform.config import settings
from embodia.platform.config.inputs import Inputs
from embodia.platform.config.settings import LocatedOverrides
from embodia.policies import PolicySpec, inference
from embodia.policies.exploring import check_improvable
from embodia.policies.workload import ReinforceWorkload
from embodia.schema import Schema, stable_dump
from embodia.training.on_policy import workload
from embodia.training.recipe import OptimizerSettings, Recipe
from embodia.training.reinforcement.config import ReinforcementSettings

_MOST_EPISODES = 100_000


class RolloutSettings(Schema):
    """These settings are the `rollout` section of a recipe, which says how episodes are played."""

    episodes: int = Field(gt=0, le=_MOST_EPISODES)
    """The number of episodes in a round, over all tasks and variations. It must be a multiple of
    `objective.group_size`."""

    overlap: bool = True
    """Whether the workers play the next round during an update. Their policy is then one update behind the
    learner's."""

    block: PositiveInt | None = None
    """The most episodes that a worker plays at once. By default, the simulator decides."""

    eval_episodes: int | None = Field(None, ge=0, le=_MOST_EPISODES)
    """The number of episodes of each task and variation in each evaluation. By default, that is the suite's
    `episodes`. With 0, there are no evaluations."""

    ALWAYS_STORED = ()


class OnPolicyOptimizerSettings(OptimizerSettings):
    """These settings configure AdamW as in imitation, but by default only rewards move the weights."""

    weight_decay: NonNegativeFloat = 0
    ema: bool = False


class ReinforceRecipe(Recipe):
    """This recipe says how to improve a policy. Its `batch` counts decisions, and not windows."""

    objective: SerializeAsAny[ReinforcementSettings]
    """The algorithm, PPO or GRPO, and its own keys."""

    optimizer: OnPolicyOptimizerSettings
    rollout: RolloutSettings
    """How episodes are played. This section is what makes a recipe one for `embodia reinforce`."""

    plan_recipe: str | None = None
    """The recipe whose policy `embodia plan` assumes when it is given no `--model`."""

    @field_validator("objective", mode="before")
    @classmethod
    def _require_type(cls, values: Any) -> Any:
        """Name the choices, where a section without a type would be read as one of imitation."""
        has_type = isinstance(values, dict) and values.get("type", "imitation") != "imitation"
        if not (has_type or isinstance(values, ReinforcementSettings)):
            raise ValueError("give a section whose `type` is ppo or grpo, as in {type: ppo}")
        return values

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.rollout.episodes % self.objective.group_size:
            raise ValueError(
                f"`rollout.episodes` is {self.rollout.episodes}. It must be a multiple of "
                f"`objective.group_size`, which is {self.objective.group_size}"
            )
        return self

    def essentials(self) -> Inputs:
        """Return the keys that a resumed run must keep. How the policy acts decides what it learns."""
        rollout = {"episodes": self.rollout.episodes, "overlap": self.rollout.overlap}
        acting = inference.inference_values(self.policy)
        shared = super().essentials()
        del shared["model"]  # the stage binds a run to the model's identity, so that the model may move
        more = {key.removeprefix(inference.PREFIX): value for key, value in acting.items()}
        return shared.plus({"rollout": rollout, "acting": more})

    def workload(self, model: str | PolicySpec, data: Sequence[Windows] | Embodiment) -> ReinforceWorkload:
        """Estimate what learning from one robot's decisions costs."""
        assert isinstance(data, Embodiment)
        return workload.estimate(self, self.objective, model, data)


def load_recipe(
    name: str | Path, overrides: Mapping[str, Any], start: StoredPolicy | PlannedPolicy | None = None
) -> ReinforceRecipe:
    """Load a recipe. What it does not say of the policy, the precision and the data comes from `start`."""
    if start is None:
        return settings.load("recipe", name, ReinforceRecipe, overrides)
    written, _ = settings.read(settings.locate("recipe", name))
    for_policy, others = inference.split_overrides(overrides)
    written_for_policy, _ = inference.split_overrides(written)
    kind = start.settings if isinstance(start, PlannedPolicy) else start.spec.kind
    policy = check_improvable(kind, written_for_policy | for_policy)
    inherited = {key: value for key, value in _inherited(start).items() if key not in written}
    values = inherited | others | {"model": start.name, "policy": stable_dump(policy)}
    if isinstance(others, LocatedOverrides):
        values = LocatedOverrides(values, others.places)
    return settings.load("recipe", name, ReinforceRecipe, values)


def _inherited(start: StoredPolicy | PlannedPolicy) -> dict[str, Any]:
    """Return the keys that a recipe takes from the training of its starting policy."""
    if isinstance(start, PlannedPolicy):
        return {}
    training = start.checkpoint.manifest.training if start.checkpoint else None
    return {"precision": start.precision} | ({"data": dict(training.recipe["data"])} if training else {})
