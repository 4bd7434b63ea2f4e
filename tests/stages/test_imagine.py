import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import embodia
from embodia import checkpoints
from embodia.datasets import corrections, layout
from embodia.datasets.copies import CopyOf
from embodia.datasets.dataset import Dataset
from embodia.datasets.held_out import Split, split_for
from embodia.datasets.mix import DataSettings, Mix, split
from embodia.datasets.video import encoding
from embodia.datasets.windows import Span, WindowShape
from embodia.embodiment import Part
from embodia.errors import InputError
from embodia.lineage import records
from embodia.lineage.splits import unseen_episodes
from embodia.platform.storage import Source
from embodia.platform.tracking import mlflow_store
from embodia.stages.imagine import Imagine, worker
from embodia.stages.imagine.sources import videos_by_episode
from embodia.stages.ingest import Ingest
from tests import robots, support

SIZE, FRAMES, CAMERAS = (32, 48), 10, ["wrist", "exterior_1", "exterior_2"]
SHAPE = WindowShape(past=0, future=4, actions=4, padded=False)
KEYS = {
    "steps": 1,
    "policy__chunk": 4,
    "policy__modes": {"policy": 1, "forward_dynamics": 1, "inverse_dynamics": 1},
    "policy__robot": {"canvas": [48, 48]},
    "data__held_out": 0.34,
    "held_out_windows": 1,
}
NO_STATE = KEYS | {"policy__robot": {"canvas": [48, 48], "state_row": False}}


def episodes_of(windows):
    return sorted({window.episode for window in windows.spread(1000)})


def pictures(dataset, episode, camera):
    return Span(dataset, episode, 0, dataset.lengths[episode] - 1).pictures(camera).astype(int)


def rows(dataset, key, episode):
    return dataset.rows[key][dataset.first_rows[episode] :][: dataset.lengths[episode]]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return Dataset(
        robots.make_dataset(tmp_path_factory.mktemp("data") / "real", robots.DROID, 6, FRAMES, SIZE)
    )


@pytest.fixture(scope="module")
def halves(real):
    """The episodes that training sees, and those that it holds out."""
    return [episodes_of(half) for half in split(real, DataSettings(held_out=0.34), SHAPE)]


@pytest.fixture(scope="module")
def run(one_rank, models, real, tmp_path_factory):
    return support.train(support.job(tmp_path_factory.mktemp("run"), models["qwen"], [real.root], **KEYS))


@pytest.fixture(scope="module")
def labeller(one_rank, models, real, tmp_path_factory):
    return support.train(support.job(tmp_path_factory.mktemp("run"), models["qwen"], [real.root], **NO_STATE))


@pytest.fixture(scope="module")
def forward(run, real, tmp_path_factory):
    return Imagine(run, real.root).run(tmp_path_factory.mktemp("out") / "forward")


def test_lerobot_opens_the_episodes_with_their_origin(forward, real, run, halves):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    theirs = LeRobotDataset("local/imagined", root=forward.out, video_backend="pyav")
    assert (theirs.num_episodes, len(theirs)) == (4, 4 * FRAMES)
    checkpoint = checkpoints.find(run)[-1]
    for number, episode in enumerate(halves[0]):
        assert theirs.meta.episodes[number]["generated"] == {
            "mode": "forward_dynamics",
            "checkpoint": str(checkpoint.path),
            "identity": checkpoint.identity,
            "data": str(real.root),
            "fingerprint": real.fingerprint,
            "episode": episode,
            "state": "recorded",
        }
        first, later = theirs[number * FRAMES], theirs[number * FRAMES + 7]
        for key in ("action", "observation.state"):
            np.testing.assert_array_equal(later[key], rows(real, key, episode)[7])
        for camera in CAMERAS:
            shown = [
                255 * one[f"observation.images.{camera}"].permute(1, 2, 0).numpy() for one in (first, later)
            ]
            truth = pictures(real, episode, camera)
            assert np.abs(shown[0] - truth[0]).mean() < 6 < np.abs(shown[1] - truth[7]).mean()


def test_held_out_episodes_are_scored_shown_and_recorded(forward, halves):
    [row] = forward.summary["scores"]
    assert (forward.summary["scored_on"], row["of"], row["episodes"]) == ("held_out", "video", 2)
    assert "told the recorded state" in forward.summary["notes"][0]
    page = (forward.out / "report.html").read_text()
    assert [episode for episode in range(6) if f"Episode {episode}, held out" in page] == halves[1]
    client, experiment = mlflow_store.open_store()
    [recorded] = client.search_runs([experiment], f"params.out = '{forward.out}'")
    assert recorded.data.metrics["video_error"] == pytest.approx(row["error"])


def test_a_perfect_model_has_no_error_and_the_baselines_have_theirs(run, real, halves, tmp_path, monkeypatch):
    def perfect(predict, mode, robot, transform, reals, roll=worker.episodes.roll):
        return [
            replace(one, pictures=np.stack(list(truth.composed_frames(transform))), actions=truth.actions)
            for one, truth in zip(roll(predict, mode, robot, transform, reals), reals, strict=True)
        ]

    monkeypatch.setattr(worker.episodes, "roll", perfect)
    result = Imagine(run, real.root, mode="policy", limit=1).run(tmp_path)
    scores = {(row["of"], row["baseline"]): row for row in result.summary["scores"]}
    assert all(row["error"] < 1e-6 and row["wins"] == 1 for row in scores.values())
    actions, states = (rows(real, key, halves[1][0]) for key in ("action", "observation.state"))
    wrist, *others = (pictures(real, halves[1][0], camera) for camera in CAMERAS)
    halved = np.concatenate([other.reshape(FRAMES, 16, 2, 24, 2, 3).mean((2, 4)) for other in others], axis=2)
    canvas = np.concatenate([wrist, halved], axis=1)
    for key, gap in {
        ("video", "first_frame"): canvas[1:] - canvas[0],
        ("action", "mean_action"): actions - real.rows["action"].mean(axis=0),
        ("action.gripper", "standing_still"): (actions - states[0])[:, 7],
    }.items():
        assert scores[key]["baseline_error"] == pytest.approx(np.sqrt(np.square(gap).mean()), rel=0.01)
    made = Dataset(result.out)
    for camera in CAMERAS:
        assert np.abs(pictures(made, 0, camera) - pictures(real, halves[0][0], camera)).mean() < 8


def test_a_policy_is_told_nothing_after_the_first_frame(run, tmp_path):
    """Two data sets that start alike, of which one has its gripper the other way round."""
    turned = (robots.DROID.action[0], Part(name="gripper", size=1, meaning="gripper", open=1, closed=0))
    start = robots.episode(robots.DROID, FRAMES, SIZE, "fold the towel", np.random.default_rng(1))
    cameras, made = {name: [next(footage)] * FRAMES for name, footage in start.cameras.items()}, []
    for sense, parts in enumerate([robots.DROID.action, turned]):
        columns = {key: values.copy() for key, values in start.columns.items()}
        for values in columns.values():
            values[1:] += sense
            values[:, 7] = 1 - values[:, 7] if sense else values[:, 7]
        embodiment = robots.DROID.model_copy(update={"state": parts, "action": parts})
        data = robots.write(
            tmp_path / f"{sense}", embodiment, [replace(start, columns=columns, cameras=cameras)]
        )
        result = Imagine(run, data, mode="policy").run(tmp_path / f"out{sense}")
        assert (result.summary["scored_on"], result.summary["state"]) == ("other_data", "commanded")
        made.append(Dataset(result.out).rows)
    np.testing.assert_allclose(made[0]["observation.state"][1:], made[0]["action"][:-1], atol=1e-5)
    for key in ("action", "observation.state"):
        made[1][key][:, 7] = 1 - made[1][key][:, 7]
        np.testing.assert_allclose(made[0][key], made[1][key], atol=1e-3)


def test_training_mixes_them_in_and_holds_out_neither_them_nor_their_sources(forward, real, models, tmp_path):
    made, settings = Dataset(forward.out), DataSettings(held_out=0.67)
    (seen, held), (generated, none) = (split(one, settings, SHAPE) for one in (real, made))
    assert (len(episodes_of(held)), len(none)) == (4, 0)
    drawn = [
        window.episode for source, window in Mix([seen, generated], settings, 0).take(range(200)) if source
    ]
    assert sorted({layout.generated(made.episodes)[n].episode for n in drawn}) == episodes_of(seen)
    job = support.job(tmp_path, models["qwen"], [real.root, made.root], **KEYS)
    assert len(job.spec.robots) == 1
    assert np.isfinite(support.metrics(support.train(job))).all()


@pytest.mark.parametrize(
    ("mode", "kept"), [("forward_dynamics", [(0, "Reach"), (3, "Lift")]), ("policy", [])]
)
def test_subtasks_stay_where_the_actions_are_the_recorded_ones(run, tmp_path, mode, kept):
    data = robots.make_dataset(tmp_path / "data", robots.DROID, 1, FRAMES - 3, SIZE)
    embodia.edit(data, episodes=0, subtask=["0:Reach", "5:Lift"])
    embodia.edit(data, episodes=0, trim="2:")
    made = Dataset(Imagine(run, data, mode=mode).run(tmp_path / "out").out)
    assert [(own.start, own.text) for own in made.subtasks(0)] == kept


def test_corrections_stay_marked_and_a_copy_counts_as_its_held_out_original(run, tmp_path):
    rng, by_person = np.random.default_rng(1), np.arange(6)[:, None] >= 3
    episodes = [robots.episode(robots.DROID, 6, SIZE, "Lift", rng) for _ in range(2)]
    for one in episodes:
        one.columns["intervention"] = by_person
        one.cameras.update({camera: list(footage) for camera, footage in one.cameras.items()})
    originals = Dataset(robots.write(tmp_path / "originals", robots.DROID, episodes))
    named = {"mode": "background", "data": str(originals.root), "fingerprint": originals.fingerprint}
    swapped = [replace(episodes[n], copy_of=CopyOf(episode=n, checksum=n, **named)) for n in (1, 0)]
    copies = Dataset(robots.write(tmp_path / "copies", robots.DROID, swapped))

    def trained_on(source, real, held_out):
        made = Dataset(Imagine(run, source.root).run(tmp_path / f"from {source.name}").out)
        assert corrections.driven_by_person(made) == [[(3, 6)]] * 2
        sides = [Split((held_out,), (held_out,)), Split((), ())]
        sources = [
            split(one, DataSettings(), SHAPE, its)[0] for one, its in zip((real, made), sides, strict=True)
        ]
        return episodes_of(Mix(sources, DataSettings(), 0, sides).sources[1])

    assert trained_on(copies, originals, held_out=1) == [1]
    assert trained_on(originals, copies, held_out=1) == [1]


def test_ingest_keeps_the_mark(forward, tmp_path):
    made = Dataset(forward.out)
    assert layout.generated(
        Dataset(Ingest(forward.out).run(tmp_path / "again").out).episodes
    ) == layout.generated(made.episodes)


def test_it_resumes_grows_and_overwrites_nothing(forward, run, real, tmp_path, monkeypatch):
    assert Imagine(run, real.root, limit=1).run(tmp_path).summary["episodes"] == 1
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "embodia.datasets.convert.metadata.info", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        Imagine(run, real.root).run(tmp_path)
    monkeypatch.setattr(worker, "PolicyCache", None)
    assert [Imagine(run, real.root).run(tmp_path).reused for _ in range(2)] == [False, True]
    for episode in range(4):
        ours, at_once = (pictures(Dataset(out), episode, "wrist") for out in (tmp_path, forward.out))
        assert np.abs(ours - at_once).mean() < 3
    for options, message in [({"limit": 1}, "holds 6 episodes"), ({"mode": "policy"}, "its mode was")]:
        with pytest.raises(InputError, match=message):
            Imagine(run, real.root, **options).run(tmp_path)


def film(folder, name, frames, fps, cameras=CAMERAS):
    (folder / name).mkdir(parents=True)
    for camera in cameras:
        levels = (np.full((64, 96, 3), 20 + 8 * step, np.uint8) for step in range(frames))
        encoding.encode(folder / name / f"{camera}.mp4", levels, fps)


def test_plain_videos_get_actions_and_train_the_real_robots_heads(labeller, real, models, tmp_path):
    videos = tmp_path / "videos"
    film(videos, "fast", 21, 30)
    film(videos, "half", 11, 15, CAMERAS[:2])
    film(videos, "slow", 11, 5)
    film(videos, "torn", 11, 15)
    (videos / "torn/wrist.mp4").write_bytes(b"no video")
    (videos / "fast/task.txt").write_text("wipe the <b>table\n")
    with pytest.raises(InputError, match="half has no instruction"):
        Imagine(labeller, videos).run(tmp_path / "out")
    result = Imagine(labeller, videos, task="tidy up").run(tmp_path / "out")
    reasons = [rejection["reason"] for rejection in result.summary["rejected"]]
    assert all(part in why for part, why in zip(["exterior_2", "15 frames", "damaged"], reasons, strict=True))
    assert (result.summary["mode"], result.summary["scores"]) == ("inverse_dynamics", [])
    assert "wipe the &lt;b&gt;table" in (result.out / "report.html").read_text()
    made = Dataset(result.out)
    assert (made.tasks, made.embodiment.state, made.rows["action"].shape) == (
        {0: "wipe the <b>table"},
        (),
        (10, 8),
    )
    np.testing.assert_allclose(pictures(made, 0, "wrist").mean((1, 2, 3)), 20 + 16 * np.arange(10), atol=4)

    job = support.job(tmp_path / "run", models["qwen"], [made.root, real.root], **NO_STATE)
    assert job.spec.robots[0].convention == job.spec.robots[1].convention
    assert np.isfinite(support.metrics(support.train(job))).all()
    reads_state = support.job(tmp_path / "other", models["qwen"], [made.root, real.root], **KEYS)
    assert len({robot.convention["domain"] for robot in reads_state.spec.robots}) == 2


@pytest.mark.parametrize(
    ("cameras", "expected"),
    [
        (["eye"], {"a": {"eye": "a.mp4"}, "day/b": {"eye": "day/b.MOV"}}),
        (["left", "wrist_left"], {"1": {"left": "1_left.mp4", "wrist_left": "1_wrist_left.mp4"}}),
        (["left", "right"], {"": {"left": "left.mp4", "right": "right.mp4"}}),
    ],
)
def test_videos_are_told_apart_by_their_names(cameras, expected, tmp_path):
    (tmp_path / "day").mkdir()
    for files in expected.values():
        for name in files.values():
            (tmp_path / name).touch()
    assert videos_by_episode(Source(tmp_path), cameras) == expected


def test_what_a_parent_saw_is_not_held_out(run, real):
    """The parent held out two episodes, and its child holds out four."""
    parent = checkpoints.find(run)[-1].record
    data = (records.of_dataset(real, split_for(real, 0.67)),)
    more = parent.training.model_copy(update={"data": data, "parent": parent})
    trained_on = parent.model_copy(update={"training": more})
    assert unseen_episodes(trained_on, real) == unseen_episodes(parent, real)
    assert unseen_episodes(parent.model_copy(update={"training": None}), real) == ("unknown", list(range(6)))


def test_bad_requests_are_refused_before_any_work(run, trained, forward, real, libero, tmp_path):
    film(tmp_path / "videos", "one", 5, 15)
    (tmp_path / "empty").mkdir()
    other = shutil.copytree(checkpoints.find(run)[-1].path, tmp_path / "other")
    manifest = json.loads((other / "checkpoint.json").read_text())
    manifest["policy"] |= {"type": "lerobot", "settings": {"type": "lerobot", "name": "act"}}
    (other / "checkpoint.json").write_text(json.dumps(manifest))
    for policy, data, mode, message in [
        (trained, real.root, "inverse_dynamics", "trained in the mode policy, and not in inverse_dynamics"),
        (run, real.root, "forward", "forward_dynamics"),
        (other, real.root, None, "is a lerobot policy"),
        (run, libero, None, "does not fit .* the rate is 15 Hz against 20 Hz"),
        (run, forward.out, None, "holds generated episodes"),
        (run, tmp_path / "empty", None, "neither a LeRobot v3 data set nor a folder of videos"),
        (run, tmp_path / "videos", "policy", "can only be labelled"),
        (run, tmp_path / "videos", None, "state_row=false"),
    ]:
        with pytest.raises(InputError, match=message):
            Imagine(policy, data, mode=mode).run(tmp_path / "out")
        assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="lies inside --data"):
        Imagine(run, real.root).run(real.root / "more")


@pytest.mark.slow
def test_the_command_on_ray_makes_the_same_episodes_in_s3(forward, run, real, s3):
    out = f"{s3}/imagined"
    summary = support.embodia_json("imagine", run, "--data", real.root, "--out", out, "--workers", 2)
    assert summary["scores"][0]["error"] == pytest.approx(forward.summary["scores"][0]["error"], rel=1e-3)
    for episode in range(4):
        ours, here = (pictures(Dataset(root), episode, "wrist") for root in (out, forward.out))
        assert np.abs(ours - here).mean() < 3
