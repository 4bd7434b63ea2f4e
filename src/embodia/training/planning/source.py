"""This module holds the sample source of a planner, which draws questions from a mix of data sets."""

from typing import Any, cast

import numpy as np

from embodia.datasets.windows import Window, Windows
from embodia.policies import Policy
from embodia.policies.planner_types import LearnsToPlan
from embodia.training.data_mix import DataMix, Draw
from embodia.training.job import TrainJob
from embodia.training.layout import Layout
from embodia.training.planning.moments import Moment, Moments, labelled
from embodia.training.planning_objective import PlanningSettings


class QuestionMix(DataMix):
    """This mix asks about the labelled episodes, and gives every rank about as many tokens in a step."""

    def __init__(self, job: TrainJob, layout: Layout, policy: Policy) -> None:
        super().__init__(job, layout, policy)
        self._planner = cast(LearnsToPlan, policy)
        settings = cast(PlanningSettings, job.recipe.objective)
        self.moments = [Moments(windows, settings) for windows in self.training]

    def _usable(self, windows: Windows) -> Windows:
        return labelled(windows)

    def _costs(self, positions: list[int]) -> list[float] | None:
        if self._layout.data_parallel * self._layout.accumulation == 1:
            return None
        costs: list[float] = []
        for position, (dataset, window) in zip(positions, self._mix.take(positions), strict=True):
            moment = self._moment(dataset, window, self._rng(position))
            costs.append(self._planner.sample_tokens(self._robots[dataset], moment.question, moment.answer))
        return costs

    def _prepare(self, draw: Draw) -> Any:
        moment = self._moment(draw.dataset, draw.window, self._rng(draw.position))
        robot = self._robots[draw.dataset]
        return self._planner.prepare_answer(robot, moment.window, moment.question, moment.answer)

    def _moment(self, dataset: int, window: Window, rng: np.random.Generator) -> Moment:
        return self.moments[dataset].to_train_on(window, rng)
