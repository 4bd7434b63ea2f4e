"""Exports of data sets, and exports to the hub through its real client."""

import shutil

import pytest
from huggingface_hub import DatasetCard, ModelCard, constants

import embodia
from embodia.datasets.dataset import Dataset
from embodia.lineage import splits
from tests import hub, teleop
from tests.datasets.helpers import numbers_shown, open_in_lerobot
from tests.lineage.test_splits import trained_on

MARKUP = "[click](http://example.com) <b>now</b>"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    data = teleop.ingest(teleop.record(folder / "raw", range(4), frames=6), folder / "data")
    embodia.edit(data, episodes=0, drop=True)
    embodia.edit(data, episodes=1, trim="2:5")
    embodia.edit(data, episodes=2, task=MARKUP)
    embodia.edit(data, episodes=2, outcome="failure")
    embodia.edit(data, episodes=3, hold_out=True)
    return data


@pytest.fixture
def data(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


@pytest.fixture
def repos(monkeypatch):
    with hub.hub() as (address, repos):
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield repos


def download(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_lerobot_sees_the_edits_carried_out(data, tmp_path):
    summary = embodia.export(data, tmp_path / "plain")
    assert (summary["episodes"], summary["frames"]) == (3, 15)
    plain = open_in_lerobot(tmp_path / "plain")
    assert numbers_shown(plain, "front") == [2, 3, 4, *range(6), *range(6)]
    assert [plain[frame]["task"] for frame in (0, 3, 9)] == [teleop.TASK, MARKUP, teleop.TASK]
    assert plain.meta.features["action"]["names"] == ["pan_goal", "lift_goal"]
    assert plain.meta.episodes["success"][1] is False
    # A policy that was trained on the original is scored on the same episode in the copy.
    assert splits.unseen_episodes(trained_on(Dataset(data), 0), Dataset(tmp_path / "plain")) == (
        "held_out",
        [2],
    )
    assert Dataset(tmp_path / "plain").edits.having("held_out") == [2]

    assert embodia.export(data, tmp_path / "plain") == summary
    embodia.edit(data, episodes=1, drop=True)
    with pytest.raises(embodia.InputError, match="other edits"):
        embodia.export(data, tmp_path / "plain")
    with pytest.raises(embodia.InputError, match="did not make it"):
        embodia.export(tmp_path / "plain", data)


def test_an_episode_is_known_again_after_a_later_trim(data, tmp_path):
    policy = trained_on(Dataset(data), 0)
    embodia.edit(data, episodes="1-3", trim="1:")
    embodia.export(data, tmp_path / "trimmed")
    embodia.export(tmp_path / "trimmed", tmp_path / "again")
    assert splits.unseen_episodes(policy, Dataset(tmp_path / "again")) == ("held_out", [2])


def test_a_data_set_goes_to_a_private_repository_and_replaces_its_earlier_self(data, repos, tmp_path):
    assert embodia.export(data, "hf://datasets/lab/cubes")["private"]
    repo = repos["datasets", "lab/cubes"]
    card = DatasetCard(repo.files["README.md"].decode())
    assert repo.private and "LeRobot" in card.data.tags and "3 episodes and 15 frames" in card.text
    assert "<b>" not in card.text and "](" not in card.text.replace(r"\](", "")

    embodia.edit(data, episodes=1, drop=True)
    embodia.export(data, "hf://datasets/lab/cubes")
    files = repo.tags["v3.0"]
    assert len([name for name in files if name.endswith(".mp4")]) == 2
    assert not any(name.startswith(".embodia") for name in files)
    assert numbers_shown(open_in_lerobot(download(files, tmp_path / "copy")), "front") == [
        *range(6),
        *range(6),
    ]


def test_a_policy_goes_to_the_hub_with_a_card(trained, repos, tmp_path):
    embodia.export(trained, "hf://lab/policy", public=True)
    repo = repos["models", "lab/policy"]
    card = ModelCard(repo.files["README.md"].decode())
    assert not repo.private and card.data.pipeline_tag == "robotics" and "Robot: panda" in card.text
    assert embodia.load_policy(download(repo.files, tmp_path / "copy")).embodiment.robot == "panda"


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("hf://datasets/lab/open", "is public. Add --public"),
        ("hf://datasets/lab/theirs", "did not export"),
        ("hf://datasets/other/cubes", "hf auth login"),
        ("hf://lab/cubes", "goes to hf://datasets/OWNER/NAME"),
    ],
)
def test_nothing_is_published_or_overwritten_unasked(data, repos, out, message):
    repos["datasets", "lab/open"] = hub.Repo(private=False, files={})
    repos["datasets", "lab/theirs"] = hub.Repo(private=True, files={"data/a.parquet": b"x"})
    with pytest.raises(embodia.InputError, match=message):
        embodia.export(data, out)
    assert [list(repo.files) for repo in repos.values()] == [[], ["data/a.parquet"]]
