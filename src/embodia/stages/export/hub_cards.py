"""This module writes the card that the Hugging Face Hub shows for an exported data set or policy."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from embodia.datasets import layout, subtasks
from embodia.datasets.dataset import Dataset
from embodia.datasets.language_column import LANGUAGE
from embodia.embodiment import Embodiment
from embodia.platform.storage.files import read_stored
from embodia.platform.storage.hub import has_hub_form
from embodia.policies import Exported
from embodia.policies.planner_types import PLANNER

_TASKS_SHOWN = 20


def of_dataset(folder: Path, name: str) -> str:
    """Return the card of the data set in `folder`, which is to be the repository `name`."""
    dataset = Dataset(folder)
    frames = int(dataset.lengths.sum())
    tasks = [task for task in dataset.tasks.values() if task]
    lines = [
        f"This LeRobot v3.0 data set has {len(dataset.lengths):,} episodes and {frames:,} frames, "
        f"which last {frames / dataset.embodiment.fps / 60:,.1f} minutes. Embodia exported it.",
        "",
        *_robot_lines(dataset.embodiment),
        "## Tasks",
        "",
        *(f"- {_as_text(task)}" for task in tasks[:_TASKS_SHOWN]),
    ]
    if len(tasks) > _TASKS_SHOWN:
        lines.append(f"- `{layout.TASKS}` has the other {len(tasks) - _TASKS_SHOWN:,}.")
    counts = subtasks.count_by_credit(map(dataset.subtasks, dataset.kept.tolist()))
    if counts:
        lines += ["", f"The column `{LANGUAGE}` holds subtasks: {subtasks.describe_credits(counts)}."]
    lines += ["", "## Use", "", "```", f"embodia ingest hf://datasets/{name} data", "```", ""]
    lines.append(f'In LeRobot, it opens as `LeRobotDataset("{name}")`.')
    metadata = {
        "task_categories": ["robotics"],
        "tags": ["LeRobot", "embodia"],
        "configs": [{"config_name": "default", "data_files": "data/*/*.parquet"}],
    }
    return _card(name, metadata, lines)


def of_policy(folder: Path, name: str, library: str) -> str:
    """Return the card of the policy in `folder`, which is to be the repository `name`."""
    exported = read_stored(folder / Exported.FILE, Exported)
    is_planner = exported.settings.get("type") == PLANNER
    tag = "image-text-to-text" if is_planner else "robotics"
    metadata: dict[str, Any] = {"pipeline_tag": tag, "library_name": library, "tags": ["embodia"]}
    kind = "planner of a robot's subtasks" if is_planner else "robot policy"
    lines = [f"Embodia trained this {kind} for {exported.step:,} steps, and exported it for {library}."]
    base = exported.checkpoint.base if exported.checkpoint else None
    if base and has_hub_form(base.location):
        metadata["base_model"] = base.location
        lines.append(f"It is fine-tuned from {base.location}, whose licence applies to it too.")
    training = exported.checkpoint.training if exported.checkpoint else None
    if training and training.suite:
        recipe = _as_text(Path(training.recipe_name).stem)
        tasks = _as_text(", ".join(training.suite["tasks"]))
        lines.append(f"The recipe was {recipe}, which improved it by reinforcement learning in {tasks}.")
    elif training:
        episodes = sum(data.episodes for data in training.data)
        recipe = _as_text(Path(training.recipe_name).stem)
        lines.append(
            f"The recipe was {recipe}, and the data had {episodes:,} episodes before any were left out."
        )
    lines.append("")
    for robot in exported.robots:
        lines += _robot_lines(robot.embodiment)
    lines += ["## Use", "", "```", f"embodia serve {name}", "```"]
    return _card(name, metadata, lines)


def _robot_lines(embodiment: Embodiment) -> Iterator[str]:
    yield from (f"## Robot: {_as_text(embodiment.robot)}", "", f"- Rate: {embodiment.fps:g} Hz")
    cameras = [
        f"{camera.name} ({', '.join(filter(None, [camera.view, camera.orientation]))})"
        for camera in embodiment.cameras
    ]
    yield f"- Cameras: {_as_text(', '.join(cameras) or 'none')}"
    for title, parts in (("State", embodiment.state), ("Action", embodiment.action)):
        described = "; ".join(f"{part.name}: {part}" for part in parts)
        yield f"- {title}: {_as_text(described or 'none')}"
    yield ""


def _card(name: str, metadata: dict[str, Any], lines: list[str]) -> str:
    return "\n".join(
        ["---", yaml.safe_dump(metadata).strip(), "---", "", f"# {_as_text(name)}", "", *lines, ""]
    )


def _as_text(text: str) -> str:
    """Escape a user's text, so that Markdown shows it on one line as it was written."""
    return re.sub(r"[\\`*_\[\]<>&#|~$!:@]", r"\\\g<0>", " ".join(text.split()))
