"""LeRobot's reader judges the subtasks that we write, and its annotation writer makes those that we read."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Edit, Edits
from embodia.datasets.mix import DataSettings, Mix, split
from embodia.datasets.subtasks import Subtask
from embodia.datasets.windows import WindowShape
from embodia.platform.storage import Source
from embodia.stages.export import hub_cards
from embodia.stages.record import replaying
from embodia.stages.train.subtasks import say_for_policy
from tests import robots, support
from tests.datasets import helpers
from tests.datasets.lerobot_sets import DATA, EPISODES, declare, edit_table, read_info, v2_table, write_set
from tests.datasets.readers.test_folder import CARD, write_episode
from tests.datasets.readers.test_lerobot import write_with_lerobot
from tests.datasets.readers.test_simulator_files import write_trajectory

ONE_FRAME = WindowShape(past=0, future=0, actions=1, padded=False)


def listed(root):
    data = Dataset(root)
    return [[(own.start, own.text, own.by) for own in data.subtasks(episode)] for episode in data.kept]


def ours(root):
    data = Dataset(root)
    found = [
        data.subtask_at(episode, frame) for episode in data.kept for frame in range(data.lengths[episode])
    ]
    return [own and own.text for own in found]


def lerobots(root):
    """Each frame's subtask, as LeRobot's recipes resolve it."""
    from lerobot.datasets.language_render import active_at

    data = helpers.open_in_lerobot(root)
    frames = (data[index] for index in range(len(data)))
    rows = [
        active_at(frame["timestamp"].item(), persistent=frame["language_persistent"], style="subtask")
        for frame in frames
    ]
    return [row and row["content"] for row in rows]


def annotate(root, rows_by_episode):
    """What `lerobot-annotate` does once its model has answered."""
    from lerobot.annotations.steerable_pipeline.executor import Executor
    from lerobot.annotations.steerable_pipeline.reader import iter_episodes
    from lerobot.annotations.steerable_pipeline.staging import EpisodeStaging
    from lerobot.annotations.steerable_pipeline.writer import LanguageColumnsWriter

    staging = root.with_name(f"{root.name}-staging")
    for episode, rows in rows_by_episode.items():
        rows = [
            {"role": "assistant", "style": style, "timestamp": t, "content": text} for style, t, text in rows
        ]
        EpisodeStaging(staging, episode).write("plan", rows)
    LanguageColumnsWriter().write_all(list(iter_episodes(root)), staging, root)
    Executor._ensure_annotation_metadata_in_info(root)


@pytest.fixture(scope="module")
def annotated(tmp_path_factory):
    """At 15 Hz. The second episode's subtask starts between two frames, and the third has none."""
    root = tmp_path_factory.mktemp("annotated") / "data"
    write_with_lerobot(root, [8, 6, 4])
    first = [("subtask", 0, "reach"), ("plan", 0, "1. reach"), ("subtask", 4 / 15, "抓住 <it>")]
    annotate(root, {0: [*first, ("subtask", 7 / 15, "reach")], 1: [("subtask", 0.14, "lift")]})
    return root


ANNOTATED = ["reach"] * 4 + ["抓住 <it>"] * 3 + ["reach"] + [None] * 3 + ["lift"] * 3 + [None] * 4


def test_each_tool_reads_the_subtasks_that_the_other_wrote(annotated, convert):
    result = convert(annotated)
    assert lerobots(annotated) == ours(annotated) == ANNOTATED
    assert lerobots(result.out) == ours(result.out) == ANNOTATED
    assert listed(result.out)[1:] == [[(3, "lift", "source")], []]
    assert "only the subtasks are kept, and not: plan" in " ".join(result.summary["notes"])
    assert convert(annotated).reused


def test_edits_and_labellers_survive_an_export(annotated, convert, tmp_path):
    root = shutil.copytree(annotated, tmp_path / "edited")
    set_ones = (Subtask(start=0, text="wait", by="person"), Subtask(start=2, text="go", by="model"))
    edits = {0: Edit(trim=(5, 7)), 1: Edit(dropped=True), 2: Edit(subtasks=set_ones, trim=(1, 4))}
    Edits(episodes=edits).write(root)
    expected = [[(0, "抓住 <it>", "source")], [(0, "wait", "person"), (1, "go", "model")]]
    out = convert(root).out
    assert listed(root) == listed(out) == listed(convert(out, "again").out) == expected
    assert lerobots(out) == ["抓住 <it>"] * 2 + ["wait", "go", "go"]
    assert "1 model-labelled" in hub_cards.of_dataset(out, "owner/name")

    annotate(out, {1: [("subtask", 0, "wait"), ("subtask", 1 / 15, "leave")]})
    assert listed(out) == [[], [(0, "wait", "person"), (1, "leave", "source")]]


def test_a_data_set_without_subtasks_has_no_trace_of_them(tmp_path, convert):
    out = convert(write_set(tmp_path / "rec")).out
    assert listed(out) == [[], []]
    stored = [*pq.read_schema(out / DATA).names, *pq.read_schema(out / EPISODES).names]
    texts = [json.dumps(read_info(out)), *(file.read_text() for file in out.rglob("episode.json")), *stored]
    assert not [text for text in texts if '"subtasks' in text or "language_" in text or "labelled_" in text]


def with_indices(root):
    edit_table(root / DATA, {"subtask_index": [-1, 1, 1, 0, -1, 0] + [-1] * 6})
    declare(root, "subtask_index", dtype="int64", shape=[1])
    pd.DataFrame({"subtask_index": [0, 1]}, index=["drop", "grab"]).to_parquet(root / "meta/subtasks.parquet")


def with_sarm_lists(root):
    coarse = {"sparse_subtask_names": [["all"], None], "sparse_subtask_start_frames": [[0], None]}
    fine = {"dense_subtask_names": [["grab", "drop"], None], "dense_subtask_start_frames": [[1, 3], None]}
    edit_table(root / EPISODES, coarse | fine)


def with_texts(root):
    edit_table(root / DATA, {"subtask": ["", "grab", "grab", "drop", "drop", "drop"] + [None] * 6})
    declare(root, "subtask", dtype="string", shape=[1])


@pytest.mark.parametrize("add", [with_indices, with_sarm_lists, with_texts])
def test_lerobots_other_forms(tmp_path, convert, add):
    add(root := write_set(tmp_path / "rec"))
    result = convert(root)
    assert listed(root) == listed(result.out) == [[(1, "grab", "source"), (3, "drop", "source")], []]
    assert ("holds until the next" in " ".join(result.summary["notes"])) == (add is with_indices)


def test_several_tasks_in_one_episode_are_its_subtasks(tmp_path, convert):
    root = write_set(tmp_path / "rec", version="v2.1")
    edit_table(v2_table(root, 0), {"task_index": [0, 0, 0, 0, 1, 1]})
    listing = root / "meta/episodes.jsonl"
    listing.write_text(listing.read_text().replace('["pick"]', '["pick", "place"]', 1))
    out = convert(root).out
    assert listed(root) == listed(out) == [[(0, "pick", "source"), (4, "place", "source")], []]
    assert [Dataset(out).goal(episode) for episode in (0, 1)] == ["pick, then place", "pick"]

    (out / "meta/stats.json").unlink()
    notes = " ".join(convert(root).summary["notes"])
    assert "Mended" in notes and "changed outside" not in notes and "corrected" not in notes
    tasks = out / "meta/tasks.parquet"
    sound = tasks.read_bytes()
    pd.read_parquet(tasks).rename(index={"place": "put"}).to_parquet(tasks)
    assert "episode 0 has several tasks" in " ".join(convert(root).summary["notes"])
    tasks.write_bytes(sound)

    Edits(episodes={0: Edit(task="tidy up")}).write(out)
    exported = convert(out, "exported").out
    assert (Dataset(exported).goal(0), listed(exported)) == ("tidy up", listed(root))


@pytest.mark.parametrize(
    ("header", "task_file", "goal"),
    [
        ("subtask", "Tidy up", "Tidy up"),
        ("task", "Tidy up", "Tidy up"),
        ("task", None, "Grab it, then Drop it"),
    ],
)
def test_a_tables_column_gives_the_subtasks_at_the_cards_rate(tmp_path, convert, header, task_file, goal):
    texts = ["Grab it."] + [""] * 3 + ["Drop it"] * 5
    lines = [f"{row / 20},0,0,{row},{text}" for row, text in enumerate(texts)]
    write_episode(tmp_path / "rec/1", "\n".join([f"time,q1,q2,cmd,{header}", *lines]), frames=5)
    if task_file:
        (tmp_path / "rec/1/task.txt").write_text(task_file)
    (tmp_path / "card.yaml").write_text(CARD + "time: {source: table, name: time, unit: s}")
    result = convert(tmp_path / "rec", card=str(tmp_path / "card.yaml"))
    assert helpers.column(result.out, "action").tolist() == pytest.approx([0, 2, 4, 6, 8])
    assert listed(result.out) == [[(0, "Grab it.", "source"), (2, "Drop it", "source")]]
    assert Dataset(result.out).goal(0) == goal
    assert "Only the first" not in " ".join(result.summary["notes"])


def test_the_experts_subtasks_reach_a_data_set_and_a_replay(tmp_path, convert):
    root = write_trajectory(tmp_path / "demos", {"actions": np.arange(24.0).reshape(3, 8)})
    about = json.loads((root / "run.json").read_text())
    steps = [{"start": 0, "text": "Reach"}, {"start": 2, "text": "Lift", "by": "model"}]
    about["episodes"][0] |= {"episode_seed": 7, "embodia_subtasks": steps}
    (root / "run.json").write_text(json.dumps(about))
    out = convert(root).out
    expected = [(0, "Reach", "expert"), (2, "Lift", "model")]
    assert listed(out) == [expected]
    for source in (root, out):
        _, [take] = replaying._read_demonstrations(Source(source), "maniskill:PickCube-v1")
        assert [(own.start, own.text, own.by) for own in take.subtasks] == expected


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_a_share_of_the_samples_gets_the_subtask(annotated, share):
    settings = DataSettings(subtasks=share)
    windows = split(Dataset(annotated), settings, ONE_FRAME)[0]
    drawn = [window for _, window in Mix([windows], settings, seed=3).take(range(900))]
    told = []
    for window in drawn:
        subtask = ANNOTATED[int(window.actions[0, 0])]
        assert window.task in (subtask, f"task {window.episode}")
        assert window.task in windows.texts and window.until_now().task == window.task
        told += [window.task == subtask] if subtask else []
    assert np.mean(told) == pytest.approx(share, abs=0.06 if share % 1 else 0)
    resumed = Mix([windows], settings, seed=3).take(range(450, 900))
    assert [window.task for _, window in resumed] == [window.task for window in drawn[450:]]
    assert ("lift" in windows.texts) == (share > 0)


def test_cosmos3_trains_on_subtasks_from_its_cache_of_prompts(one_rank, models, tmp_path, capsys):
    episode = robots.episode(robots.DROID, 24, (32, 48), robots.TASKS[0], np.random.default_rng(0))
    steps = (Subtask(start=0, text=robots.TASKS[1], by="model"),)
    data = robots.write(tmp_path / "data", robots.DROID, [replace(episode, subtasks=steps)])
    keys = {"steps": 1, "policy__chunk": 4, "policy__prompt_dropout": 0}
    job = support.job(tmp_path / "steps", models["qwen"], [data], data__subtasks=1, **keys)
    say_for_policy([training for training, _ in job.windows(ONE_FRAME)])
    assert "1 model-labelled" in capsys.readouterr().err

    Edits(episodes={0: Edit(task=robots.TASKS[1])}).write(
        retold := shutil.copytree(data, tmp_path / "retold")
    )
    as_task = support.job(tmp_path / "task", models["qwen"], [retold], **keys)
    assert support.metrics(support.train(job)) == pytest.approx(
        support.metrics(support.train(as_task)), rel=1e-6
    )
