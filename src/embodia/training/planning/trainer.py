"""This module extends the trainer by a planner's accuracy on held-out episodes, before and after tuning."""

from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from embodia.errors import InputError
from embodia.platform.cluster.ranks import from_all_ranks, from_first_rank
from embodia.platform.storage.files import read_json, write_json
from embodia.policies import planning
from embodia.policies.planner_types import LearnsToPlan
from embodia.training import held_out, unreadable
from embodia.training.planning.moments import Moment
from embodia.training.planning.source import QuestionMix
from embodia.training.prefetch import prefetched, thread_count
from embodia.training.trainer import Trainer
from embodia.wording import counted

ANSWERS = "answers"  # a folder in the run

_SPARE_TOKENS = 4  # for quotes or a full stop; a reply that is longer still cannot be right
_NOTHING_TO_SCORE = (
    "warning: No held-out episode has subtasks, so accuracy is not measured. For that, hold some labelled "
    "episodes out with `embodia edit --hold-out`, and train into a new folder."
)


class _HeldOut(NamedTuple):
    """This is one of the questions that accuracy is counted on."""

    number: int
    robot: int
    moment: Moment

    def described(self) -> dict[str, Any]:
        window = self.moment.window
        return {
            "dataset": window.dataset.name,
            "episode": window.episode,
            "frame": window.frame,
            "goal": self.moment.question.goal,
            "so_far": list(self.moment.question.so_far),
            "expected": self.moment.answer,
        }


class PlannerTrainer(Trainer):
    """This trainer lets the planner write its answers, and keeps them in the run's folder."""

    source: QuestionMix

    def _after_loading(self) -> None:
        """Score the starting weights, unless an earlier start has done so on the same questions."""
        self._untuned: dict[str, float] = {}
        questions = self._questions()
        if not questions:
            if self.recipe.data.held_out:
                self.job.report("notice", message=_NOTHING_TO_SCORE)
            return
        rows = from_first_rank(self._stored_untuned(questions) if dist.get_rank() == 0 else None)
        if rows is None:
            message = f"Asking the untuned model {counted('held-out question', len(questions))}."
            self.job.report("notice", message=message)
            rows = self._answer(questions, step=0)
        self._untuned = {f"untuned_{name}": value for name, value in _accuracies(questions, rows).items()}

    def measure_held_out(self) -> dict[str, float]:
        """Return the accuracy beside the untuned model's. Between checkpoints, only the latter is known."""
        step = self.optimizer.done
        if not self._untuned or not self.recipe.saves_at(step):
            return self._untuned
        questions = self._questions()
        accuracies = _accuracies(questions, self._answer(questions, step))
        return accuracies | self._untuned | {"held_out_questions": len(questions)}

    def _questions(self) -> list[_HeldOut]:
        """Return questions that are evenly spaced over the held-out frames, and the same at every step."""
        found = [
            (robot, moments.to_score(window))
            for (robot, windows), moments in zip(self.source.held_out, self.source.moments, strict=True)
            for window in windows.spread(self.recipe.held_out_windows)
        ]
        return [_HeldOut(number, robot, moment) for number, (robot, moment) in enumerate(found)]

    def _stored_untuned(self, questions: Sequence[_HeldOut]) -> list[dict[str, Any]] | None:
        with suppress(InputError, OSError):
            stored = read_json(self._answers_file(0))
            rows = stored.get("answers", [])
            asked = [question.described() for question in questions]
            same_questions = len(rows) == len(asked) and all(
                a.items() <= b.items() for a, b in zip(asked, rows, strict=True)
            )
            if same_questions and stored.get("model") == self._starting_model():
                return rows
        return None

    def _starting_model(self) -> list[Any]:
        """Return what tells the starting model. A run that has saved nothing may start again from another."""
        base = self.job.spec.base
        fingerprints = [base.fingerprint, *(overlay.fingerprint for overlay in base.overlays)]
        return [*fingerprints, self.job.spec.settings]

    def _answers_file(self, step: int) -> Path:
        return self.job.run / ANSWERS / f"step-{step:08d}.json"

    def _answer(self, questions: Sequence[_HeldOut], step: int) -> list[dict[str, Any]]:
        """Have the ranks answer their shares of the questions, and return a row for each question."""
        with self.groups.long_timeout():
            by_rank = from_all_ranks(self._local_replies(questions))
        self.sharding.drop_gathered_weights()
        self._forward_time.read()  # this resets it, so that the next step is not charged for the scoring
        replies = {number: reply for own in by_rank for number, reply in own.items()}
        rows = []
        for question in questions:
            reply = replies[question.number]
            named = planning.parse(reply, question.moment.question)
            is_right = named is not None and planning.is_same(named, question.moment.answer)
            rows.append(question.described() | {"answer": reply.text, "right": is_right})
        if dist.get_rank() == 0:
            write_json(self._answers_file(step), {"model": self._starting_model(), "answers": rows})
        return rows

    @torch.no_grad()
    def _local_replies(self, questions: Sequence[_HeldOut]) -> dict[int, planning.Reply]:
        planner = cast(LearnsToPlan, self.policy)
        longest = max(map(planner.answer_tokens, {question.moment.answer for question in questions}))
        # An answer that would be cut short while the planner acts must not count as right here.
        max_tokens = min(longest + _SPARE_TOKENS, planning.ANSWER_TOKENS)

        def prepare(question: _HeldOut) -> tuple[int, Any]:
            moment = question.moment
            window = moment.window.until_now()  # a copy, so that the question holds no decoded pictures
            return question.number, planner.prepare_answer(
                question.robot, window, moment.question, moment.answer
            )

        micro_batches, weights = held_out.local_micro_batches(questions, self.layout)
        replies: dict[int, planning.Reply] = {}
        with closing(prefetched(prepare, micro_batches, thread_count(self.recipe), id)) as prepared:
            for weight in weights:
                with unreadable.agreeing():
                    numbers, samples = zip(*next(prepared), strict=True)
                written = planner.replies(self.policy.encode(samples), max_tokens)
                if weight:
                    replies.update(zip(numbers, written, strict=True))
        return replies


def _accuracies(questions: Sequence[_HeldOut], rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Return the share of right answers, and that among the questions whose answer is a new subtask."""
    at_changes = [row["right"] for one, row in zip(questions, rows, strict=True) if one.moment.is_change]
    accuracies = {"accuracy": fmean(row["right"] for row in rows)}
    return accuracies | ({"accuracy_at_changes": fmean(at_changes)} if at_changes else {})
