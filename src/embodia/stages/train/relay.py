"""The ranks write to files. This passes what one start of them writes on to the terminal and to MLflow."""

import math
import time
from contextlib import suppress
from typing import Any

from embodia.platform import progress, tracking
from embodia.platform.redaction import redacted
from embodia.training.job import TrainJob


class Relay:
    def __init__(self, job: TrainJob, run: tracking.Run, report: progress.Report) -> None:
        self._job, self._run, self._report = job, run, report
        self._metrics, self._events = job.metrics, job.events
        self._events.rewrite(earlier := self._events.unread())
        self._events.unread()
        self._failures = sum(event["event"] == "failure" for event in earlier)
        self.started: dict[str, Any] = {}  # the event
        self.step = 0  # the last that this start took
        self.last_heard = job.asked_at

    def poll(self) -> None:
        with suppress(OSError):  # the ranks may well outlast the store's outage
            self._poll()

    def _poll(self) -> None:
        for event in self._events.unread():
            self._announce(event)
        if not self.started:  # until then, the metrics may still be cut back to a checkpoint
            return
        if rows := [row for row in self._metrics.unread() if row["step"] > self.started["step"]]:
            self.step, loss, rate = (rows[-1][key] for key in ("step", "loss", "samples_per_second"))
            self.last_heard = time.time()
            self._report(self.step, f"loss {math.nan if loss is None else loss:.3f}, {rate:.3g} samples/s")
            self._run.log_metrics((row.pop("step"), row) for row in rows)

    def record_failure(self, cause: str) -> None:
        cause = redacted(cause)
        self._events.rewrite(self._job.events.unread())  # a kill may have left half a line
        self._events.append(
            {"event": "failure", "time": round(time.time(), 1), "step": self.step, "cause": cause}
        )
        self._events.unread()
        self._run.log_metrics([(self.step, {"failures": self._failures + 1})])
        progress.say(f"The ranks failed ({cause.rstrip('.')}). They start again from the last checkpoint.")

    def _announce(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "first_step":
                self._run.log_metrics([(event["step"], {k: v for k, v in event.items() if "seconds" in k})])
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
            case "started":
                self.started = event
                _say_started(event)


def _say_started(event: dict[str, Any]) -> None:
    if obstacle := event["compile_obstacle"]:
        progress.say(f"warning: {obstacle} Training runs eagerly, which is slower and takes more memory.")
    layout, ranks = event["layout"], event["ranks"]
    progress.say(
        f"Training {event['trainable_parameters']:,} parameters from step {event['step']}, "
        f"sharded with FSDP2 over {ranks} {event['device']} rank{'s' * (ranks > 1)}"
        + (f" as {layout['replicas']} replicas" if layout["replicas"] > 1 else "")
        + f", in {layout['accumulation']} x {layout['micro_batch']} windows each, "
        + ("compiled; the first step compiles." if event["compiled"] else "not compiled.")
    )
