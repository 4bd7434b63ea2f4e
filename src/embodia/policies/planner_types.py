"""This module defines what training and loading ask of a planner. `planning` has its question and answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from embodia.policies.protocols import PolicySettings, PolicySpec, Precision

if TYPE_CHECKING:
    from embodia.datasets.windows import Window
    from embodia.embodiment import Embodiment
    from embodia.policies.planning import Planner, Question, Reply

PLANNER = "planner"  # the `policy.type` of a planner's recipe


class PlannerSettings(PolicySettings):
    """These settings are the `policy` section of a planner's recipe. Its `build` gives a `LearnsToPlan`."""

    def describe(self, model: str) -> PolicySpec:
        """Return the spec of a model as it is, from its folder or from its name on the hub."""
        raise NotImplementedError

    def load(self, spec: PolicySpec, precision: Precision | None) -> Planner:
        """Load the planner onto this process's device. With no `precision`, its files decide."""
        raise NotImplementedError

    def seen_by(self, embodiment: Embodiment) -> Embodiment:
        """Return the embodiment with only the cameras that the planner looks through, in their order."""
        raise NotImplementedError


class LearnsToPlan(Protocol):
    """A planner in training has these methods in place of a policy's `prepare` and those for acting.

    A `question` comes without pictures, which the planner takes from the window.
    """

    def prepare_answer(self, robot: int, window: Window, question: Question, answer: str) -> Any:
        """Turn a question and its right answer into a sample on the host, in a loader thread."""

    def sample_tokens(self, robot: int, question: Question, answer: str) -> int:
        """Count the tokens of such a sample, without reading its pictures."""

    def answer_tokens(self, answer: str) -> int:
        """Count the tokens of an answer, with the one that ends it."""

    def replies(self, encoded: Sequence[Any], max_tokens: int) -> list[Reply]:
        """Answer the questions of samples from `Policy.encode`. All ranks call this together."""
