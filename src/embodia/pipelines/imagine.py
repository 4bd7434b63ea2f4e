"""The imagine stage: Cosmos3 as a world model makes episodes, and is scored on those that it never saw."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, cast

import jinja2
import torch

from embodia.checkpoints import loading
from embodia.checkpoints.loading import Stored
from embodia.datasets import staging, writer
from embodia.datasets.dataset import Dataset
from embodia.datasets.layout import Rejection, SideFile
from embodia.datasets.mix import DataSettings, held_out_episodes
from embodia.errors import InputError, Unfinished, unknown_name
from embodia.eval.entrants import Entrant
from embodia.pipelines import imagine_scores, lineage
from embodia.pipelines.imagine_sources import Recorded, Videos, open_data
from embodia.pipelines.imagine_worker import (
    OUTCOMES,
    SECONDS_PER_PASS,
    Imaginer,
    Job,
    Order,
    Outcome,
    outcome_file,
    staged_folder,
)
from embodia.pipelines.output import StageResult, claim, scratch
from embodia.platform import cluster, crew, progress, tracking
from embodia.platform.files import each, location, read_stored, remove, replacing, write_json
from embodia.platform.storage import Source
from embodia.policies.cosmos3 import Cosmos3Settings, rollout
from embodia.policies.cosmos3.convention import Adapter, Convention
from embodia.policies.cosmos3.settings import Mode
from embodia.policies.lineage import PolicyRecord
from embodia.policies.remote.client import is_address
from embodia.schema import Schema

MODES: tuple[Mode, ...] = ("forward_dynamics", "policy", "inverse_dynamics")
SUMMARY = "imagined.json"  # written last
REPORT = "report.html"

_TEMPLATE = Path(__file__).with_name("imagine_page.html")
_EPISODES_PER_PASS = 16  # at most
_HELD_OUT_SHOWN, _WRITTEN_SHOWN = 8, 3


class Summary(Schema):
    version: int = 1
    checkpoint: str
    mode: str
    data: str
    state: rollout.State
    episodes: int
    frames: int
    rejected: list[Rejection]
    scored_on: str | None
    scores: list[dict[str, Any]]
    notes: list[str]


def imagine(
    policy: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    mode: str | None = None,
    limit: int | None = None,
    task: str | None = None,
    seed: int = 0,
    workers: int | None = None,
    embodiment: str | None = None,
    card: str | None = None,
) -> StageResult:
    """Of a run, the last checkpoint is taken. A higher `limit` adds to what a lower one made."""
    stored, opened, out = (
        _world_model(str(policy), card, embodiment),
        open_data(str(data), card),
        location(out),
    )
    chosen, robot = _mode(mode, stored, opened), _robot(stored, opened)
    adapter = Adapter(stored.spec.robots[robot], cast(Cosmos3Settings, stored.spec.kind).chunk)
    source = (
        Recorded(opened, task)
        if isinstance(opened, Dataset)
        else Videos(opened, stored.spec.robots[robot], task)
    )
    if f"{out}/".startswith(f"{source.location}/"):
        raise InputError(f"{out} lies inside --data, which is never written. Choose a folder outside it.")
    state = rollout.state_column(chosen, stored.embodiments[robot], isinstance(source, Recorded))
    its = source.embodiment
    cameras = tuple(
        c for c in its.cameras if chosen == "inverse_dynamics" or c.name in adapter.convention.cameras
    )
    made = its.model_copy(update={"cameras": cameras, "state": () if state == "absent" else its.state})
    order = Order(stored, robot, chosen, seed, source.location, card, task, state, made, out)
    record = lineage.of_entrant(Entrant(stored.name, stored.identity, stored.step, {}, stored))
    scored_on, jobs = _jobs(record, source, limit)

    request = {"checkpoint": stored.identity, "embodiment": robot, "data fingerprint": source.fingerprint}
    request |= {"mode": chosen, "seed": seed, "task": task}
    with claim(out, "imagine", request):
        done = {int(file.stem) for file in (out / OUTCOMES).glob("*.json")}
        if done - {job.episode for job in jobs}:
            raise InputError(f"{out} holds {len(done)} episodes already. Choose another folder for fewer.")
        todo = [job for job in jobs if job.episode not in done]
        reused = not todo and (out / SUMMARY).exists()
        if not reused:
            names = {"policy": stored.name, "data": source.location, "out": out, "limit": limit}
            with tracking.run("imagine", request | names) as run:
                if isinstance(source, Recorded):
                    lineage.log_data(run, [lineage.of_dataset(source.dataset)], "generation")
                write_json(scratch(out) / "begun.json", {})  # from now on the folder is bound to this request
                (out / SUMMARY).unlink(missing_ok=True)
                with progress.bar("imagine", len(jobs)) as report:
                    finished = len(done)
                    for count in _spread(order, source, _blocks(todo, adapter), workers):
                        report(finished := finished + count)
                summary = _finish(order, source, jobs, scored_on, _notes(order, adapter, scored_on))
                run.log_metrics([(0, _metrics(summary))])
                run.log_file(out / REPORT)
        summary = read_stored(out / SUMMARY, Summary)
        return StageResult(
            out, reused, summary.model_dump(exclude={"version"}) | {"report": str(out / REPORT)}
        )


def _world_model(policy: str, card: str | None, embodiment: str | None) -> Stored:
    if is_address(policy):
        raise InputError(f"{policy} is a server, which gives only actions. Give a Cosmos3 checkpoint.")
    stored = cast(Stored, loading.resolve(policy, card=card, embodiment=embodiment)[-1])
    if stored.spec.type != "cosmos3":
        raise InputError(
            f"{stored.name} is a {stored.spec.type} policy, which predicts no video. Give a Cosmos3 one."
        )
    return stored


def _mode(asked: str | None, policy: Stored, data: Dataset | Source) -> Mode:
    if asked and asked not in MODES:
        raise unknown_name("mode", asked, MODES)
    possible = MODES if isinstance(data, Dataset) else ("inverse_dynamics",)
    if asked and asked not in possible:
        raise InputError(
            f"{data} holds only videos, which can only be labelled. Use --mode inverse_dynamics."
        )
    wanted = [mode for mode in possible if asked in (mode, None)]
    trained = cast(Cosmos3Settings, policy.spec.kind).modes
    if mode := next((mode for mode in wanted if mode in trained), None):
        return mode
    raise InputError(
        f"{policy.name} was trained in the mode {' and '.join(trained)}, and not in {wanted[0]}. "
        f"Train on from it with --model, and --set 'policy.modes={{policy: 1, {wanted[0]}: 1}}'."
    )


def _robot(policy: Stored, data: Dataset | Source) -> int:
    """Which of the policy's embodiments the data shows."""
    robots = policy.spec.robots
    conventions = {number: Convention(**robots[number].convention) for number in policy.embodiments}
    if isinstance(data, Dataset):
        misfits = {number: its.misfits(data.embodiment) for number, its in policy.embodiments.items()}
        number = min(misfits, key=lambda number: len(misfits[number]))
        if misfits[number]:
            raise InputError(
                f"{policy.name} does not fit {data.root}: {'; '.join(misfits[number])}. "
                "Give a data set of its robot, or train on this one first."
            )
    else:
        number, *others = conventions
        if any(conventions[other] != conventions[number] for other in others):
            names = ", ".join(robot.name for robot in robots)
            raise InputError(f"{policy.name} knows {names}. Say which the videos show, with --embodiment.")
        if conventions[number].reads_state:
            raise InputError(
                f"{policy.name} reads the robot's state, and the videos in {data} have none. Train a "
                "model with --set policy.robot.state_row=false --set policy.robot.relative_poses=false."
            )
    if not conventions[number].cameras:
        raise InputError(
            f"{policy.name} was trained without a camera, so it knows no video. Train it with one."
        )
    return number


def _jobs(policy: PolicyRecord, source: Recorded | Videos, limit: int | None) -> tuple[str | None, list[Job]]:
    """What kind of episodes are scored, and the work. Held-out episodes are scored and never written."""
    scored_on, scored = _unseen(policy, source.dataset) if isinstance(source, Recorded) else (None, [])
    held_out = set(scored if scored_on == "held_out" else ())
    written, scored = (
        [episode for episode in range(len(source)) if episode not in held_out][:limit],
        scored[:limit],
    )
    shown = {*scored[:_HELD_OUT_SHOWN], *written[:_WRITTEN_SHOWN]}
    episodes = dict.fromkeys([*scored, *written])
    scoring = set(scored)
    jobs = [
        Job(episode, episode not in held_out, episode in scoring, episode in shown) for episode in episodes
    ]
    return scored_on if scored else None, jobs


def _unseen(policy: PolicyRecord, dataset: Dataset) -> tuple[str, list[int]]:
    """The episodes that neither its training saw, nor that of a checkpoint which it started from."""
    trainings = [one.training for one in policy.ancestry() if one.training]
    uses = [(data, training.recipe["data"]) for training in trainings for data in training.data]
    held = [
        set(held_out_episodes(dataset, DataSettings(**settings)).tolist())
        for data, settings in uses
        if data.fingerprint == dataset.fingerprint
    ]
    if held:
        return "held_out", sorted(set.intersection(*held))
    changed = any(data.location == str(dataset.root) for data, _ in uses)
    return "other_data" if trainings and not changed else "unknown", list(range(len(dataset.lengths)))


def _notes(order: Order, adapter: Adapter, scored_on: str | None) -> list[str]:
    """What a reader of the scores, or a user of the episodes, could otherwise get wrong."""
    robot, notes = order.policy.embodiments[order.robot], []
    if order.state == "recorded" and adapter.convention.reads_state:
        notes.append(
            f"The model was told the recorded state at the start of each chunk of {adapter.chunk} steps."
        )
    if order.state == "commanded":
        notes.append("After the first frame, the state is where the previous action told the robot to go.")
    if rollout.stops_after_one_chunk(order.mode, robot, adapter):
        notes.append(
            f"Episodes end after one chunk of {adapter.chunk} steps, as the next needs a state that nothing "
            "predicts. A policy trained with policy.robot.state_row=false goes on."
        )
    if order.state == "absent" and robot.state:
        notes.append("The episodes have no state, as the model predicts none.")
    return [
        *notes,
        {
            "held_out": "The errors are of episodes that training held out, which the new data set lacks.",
            "other_data": "The checkpoint was not trained on this data set, so any episode can be scored.",
            "unknown": "Training may have seen the episodes that are scored: the checkpoint does not name "
            "its data, or the data set has changed since.",
            None: "Nothing is scored. That takes a data set with episodes that training never saw, as the "
            "recipe's data.held_out keeps.",
        }[scored_on],
    ]


def _blocks(jobs: Sequence[Job], adapter: Adapter) -> list[tuple[Job, ...]]:
    return list(batched(jobs, min(adapter.clips_per_pass, _EPISODES_PER_PASS)))


def _spread(
    order: Order, source: Recorded | Videos, blocks: Sequence[tuple[Job, ...]], workers: int | None
) -> Iterator[int]:
    """Yields the size of each block that is finished."""
    if not blocks:
        return
    if workers is None and cluster.is_private() and min(len(blocks), torch.accelerator.device_count()) <= 1:
        yield from map(Imaginer(order, source), blocks)
        return
    gpus = cluster.count("GPU")
    size = min(workers or gpus, gpus) if gpus else workers or cluster.count("CPU")
    with closing(crew.Crew(partial(Imaginer, order), size, patience=SECONDS_PER_PASS)) as team:
        for block, answer in team.run(blocks):
            if not isinstance(answer, crew.Fault):
                yield answer
                continue
            problem = f"A worker failed at {source.name(block[0].episode)}: {answer.reason}."
            if answer.final:
                raise Unfinished(f"{problem} Repeat the command to go on.")
            progress.say(f"{problem} Trying again.")


def _finish(
    order: Order, source: Recorded | Videos, jobs: Sequence[Job], scored_on: str | None, notes: list[str]
) -> Summary:
    """Writes the data set, the page and the summary from what the workers left."""
    out = order.out
    found = each(lambda job: read_stored(outcome_file(out, job.episode), Outcome), jobs, out)
    outcomes = {job: outcome for job, outcome in zip(jobs, found, strict=True) if not outcome.refusal}
    rejected = [
        Rejection(source=source.name(job.episode), reason=outcome.refusal)
        for job, outcome in zip(jobs, found, strict=True)
        if outcome.refusal
    ]
    if not (folders := [staged_folder(out, job.episode) for job in outcomes if job.written]):
        remove(out / OUTCOMES)  # nothing was made, so the folder is free for another attempt
        remove(scratch(out))
        raise InputError(
            f"No episode of {source.location} can be used. {rejected[0].source}: {rejected[0].reason}"
        )
    episodes = cast(list[staging.Staged], each(staging.staged, folders, out))
    side_file = SideFile(embodiment=order.made, rejected=tuple(rejected))
    writer.assemble(out, list(zip(folders, episodes, strict=True)), side_file)
    summary = Summary(
        checkpoint=order.policy.name,
        mode=order.mode,
        data=source.location,
        state=order.state,
        episodes=len(episodes),
        frames=sum(episode.length for episode in episodes),
        rejected=rejected,
        scored_on=scored_on,
        scores=imagine_scores.scores((outcome.steps, outcome.errors) for outcome in outcomes.values()),
        notes=notes,
    )
    shown = [
        (job, source.name(job.episode), one) for job, one in outcomes.items() if job.shown and one.preview
    ]
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(_TEMPLATE.read_text("utf-8"))
    with replacing(out / REPORT) as page:
        text = template.render(summary.model_dump(), shown=shown, baselines=imagine_scores.BASELINES)
        page.write_text(text, "utf-8", errors="replace")
    write_json(out / SUMMARY, summary)
    return summary


def _metrics(summary: Summary) -> dict[str, float]:
    metrics: dict[str, float] = {"episodes": summary.episodes, "frames": summary.frames}
    for row in summary.scores:
        name = row["of"].replace(".", "/")
        metrics |= {
            f"{name}_error": row["error"],
            f"{name}_error_of_{row['baseline']}": row["baseline_error"],
        }
    return metrics
