"""This module passes what the ranks write to a run's journals on to the terminal and to MLflow."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from typing import Any

from embodia.platform import progress, tracking
from embodia.platform.redaction import redacted
from embodia.training.job import TrainJob

SECONDS_BETWEEN_POLLS = 1

# The time left goes by the median of recent steps, as one that compiles or saves takes far longer.
_FEWEST_STEPS_TIMED = 3
_MOST_STEPS_TIMED = 200
_MOST_ROUNDS_TIMED = 20


class Relay:
    """A relay follows the events and the metrics of one start of the ranks."""

    def __init__(self, job: TrainJob, run: tracking.Run, report: progress.Report) -> None:
        self._job = job
        self._run = run
        self._report = report
        self._metrics = job.metrics
        self._events = job.events
        earlier = self._events.unread()
        self._events.rewrite(earlier)  # a kill may have left half a line
        self._events.unread()  # skip them, as they are not of this start
        self._failures = len([event for event in earlier if event["event"] == "failure"])
        self._rates: deque[float] = deque(maxlen=_MOST_STEPS_TIMED)  # samples a second
        self._held_out = ""  # the latest score on held-out episodes, in words
        self._rounds: deque[dict[str, Any]] = deque(maxlen=_MOST_ROUNDS_TIMED)  # the first row of each
        self._warned_of_no_success = False
        self.started: dict[str, Any] = {}  # the event "started", once the ranks have written it
        self.step = 0  # the last that this start took
        self.last_heard = job.asked_at  # by the wall clock

    def poll(self) -> None:
        """Pass on what the ranks have written since the last call."""
        with suppress(OSError):  # the ranks may well outlast the store's outage
            for event in self._events.unread():
                self._announce(event)
            if self.started:  # until then, the metrics may still be cut back to a checkpoint
                self._pass_on_metrics()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Poll in the background during the block, for a thread that itself trains."""
        done = Event()

        def follow() -> None:
            while not done.wait(SECONDS_BETWEEN_POLLS):
                self.poll()
            self.poll()

        follower = Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            done.set()
            follower.join()

    def record_failure(self, cause: str) -> None:
        """Note a failure of the ranks in the run's events, in MLflow and on the terminal."""
        cause = redacted(cause)
        self._events.rewrite(self._job.events.unread())  # a kill may have left half a line
        self._events.append(
            {"event": "failure", "time": round(time.time(), 1), "step": self.step, "cause": cause}
        )
        self._events.unread()
        self._run.log_metrics([(self.step, {"failures": self._failures + 1})])
        progress.say(f"The ranks failed ({cause.rstrip('.')}). They start again from the last checkpoint.")

    def _pass_on_metrics(self) -> None:
        rows = [row for row in self._metrics.unread() if row["step"] > self.started["step"]]
        if not rows:
            return
        latest = rows[-1]
        self.step = latest["step"]
        self.last_heard = time.time()
        facts = self._facts_of_rounds(rows) if "seconds" in latest else self._facts_of_imitation(rows)
        self._report(self.step, ", ".join(facts))
        self._run.log_metrics((row.pop("step"), row) for row in rows)

    def _facts_of_rounds(self, rows: list[dict[str, Any]]) -> list[str]:
        """Describe reinforcement learning. Its time goes mostly to the few steps that wait for a round."""
        self._rounds.extend(dict(row) for row in rows if "round" in row)
        first = self._rounds[0]
        last = self._rounds[-1]
        facts = [f"{last['episodes']:,} episodes", f"success {last['success']:.0%} in round {last['round']}"]
        steps_left = self._job.recipe.steps - self.step
        if steps_left and len(self._rounds) >= _FEWEST_STEPS_TIMED:
            seconds_per_step = (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])
            facts.append(f"{_as_duration(steps_left * seconds_per_step)} left")
        return facts

    def _facts_of_imitation(self, rows: list[dict[str, Any]]) -> list[str]:
        latest = rows[-1]
        loss = math.nan if latest["loss"] is None else latest["loss"]
        facts = [f"loss {loss:.3f}", f"{latest['samples_per_second']:.3g} samples/s"]
        self._rates.extend(row["samples_per_second"] for row in rows)
        for row in rows:
            if row.get("action_error") is not None:
                self._held_out = f"held-out error {row['action_error']:.3g} at step {row['step']}"
            if "accuracy" in row:
                untuned = f"untuned {row['untuned_accuracy']:.0%}"
                self._held_out = f"held-out accuracy {row['accuracy']:.0%} at step {row['step']} ({untuned})"
        if self._held_out:
            facts.append(self._held_out)
        samples_left = (self._job.recipe.steps - self.step) * self._job.recipe.batch
        if samples_left and len(self._rates) >= _FEWEST_STEPS_TIMED:
            facts.append(f"{_as_duration(samples_left / statistics.median(self._rates))} left")
        return facts

    def _announce(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "first_step":
                durations = {name: value for name, value in event.items() if "seconds" in name}
                self._run.log_metrics([(event["step"], durations)])
            case "skipped":
                progress.say(f"Step {event['step']} was skipped: its loss or gradient is not finite.")
            case "waiting_for_data":
                progress.say(
                    f"warning: Steps wait for data {event['share']:.0%} of the time, with loader_threads="
                    f"{event['loader_threads']}. If that outlasts the first pass over the data, give each "
                    "GPU more cores, put the data and EMBODIA_HOME on a local disk with room for the "
                    "caches, or raise data.windows_per_span in a new run."
                )
            case "stopped":
                progress.say(f"Training stops with a checkpoint of step {event['step']}.")
            case "damaged":
                progress.say(
                    f"warning: {event['cause']} That checkpoint is damaged, and was moved to "
                    f"{self._job.run / 'damaged'}. Training falls back to step {event['step']}."
                )
            case "notice":
                progress.say(event["message"])
            case "evaluated":
                self._announce_evaluation(event["step"], event["successes"], event["episodes"])
            case "no_success" if not self._warned_of_no_success:
                self._warned_of_no_success = True
                progress.say(
                    f"warning: None of the first {event['episodes']:,} episodes succeeded, and until one "
                    "does there is nothing to learn from. Raise objective.noise, start from a better policy "
                    "or an easier suite, or give --set objective.reward=simulator."
                )
            case "started":
                self.started = event
                _say_started(event, self._job.SAMPLES)

    def _announce_evaluation(self, step: int, successes: int, episodes: int) -> None:
        progress.say(f"At step {step}, {successes} of {episodes} episodes without noise succeed.")
        if step == self.started["step"]:  # any later one is among the metrics of its step
            self._run.log_metrics([(step, {"eval_success": successes / episodes})])


def _as_duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min" if seconds >= 90 else f"{seconds:.0f} s"


def _say_started(event: dict[str, Any], samples: str) -> None:
    obstacle = event["compile_obstacle"]
    if obstacle:
        progress.say(f"warning: {obstacle} Training runs eagerly, which is slower and takes more memory.")
    layout = event["layout"]
    ranks = f"{event['ranks']} {event['device']} {'ranks' if event['ranks'] > 1 else 'rank'}"
    if layout["replicas"] > 1:
        ranks += f" as {layout['replicas']} replicas"
    if layout["expert_parallel"] > 1:
        ranks += f" with the experts spread over {layout['expert_parallel']}"
    compiled = "compiled; the first step compiles" if event["compiled"] else "not compiled"
    progress.say(
        f"Training {event['trainable_parameters']:,} parameters from step {event['step']}, "
        f"sharded with FSDP2 over {ranks}, "
        f"in {layout['accumulation']} x {layout['micro_batch']} {samples} each, {compiled}."
    )
