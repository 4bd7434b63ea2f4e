"""What lies in a file's place is named, with the way to get the file itself."""

import shutil
import zipfile
from pathlib import Path

import pytest

from embodia import checkpoints
from embodia.datasets.dataset import Dataset
from embodia.errors import InputError
from embodia.platform.storage import Source
from embodia.platform.tensors import TensorFiles
from embodia.policies.base_model import BaseModelRef
from tests.datasets.helpers import convert, reasons, write_aloha
from tests.lerobot_v3 import write_v3

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
LFS = "Git LFS pointer.*`git lfs pull`"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write_v3(tmp_path_factory.mktemp("v3"), episodes=1, frames=4)


@pytest.fixture
def clone(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "served")


@pytest.mark.parametrize("pattern", ["meta/info.*", "meta/tasks.*", "meta/*/*/*", "data/*/*", "videos/*/*/*"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_any_file_of_a_data_set_may_be_a_pointer(tmp_path, clone, server, pattern, is_remote):
    [file] = clone.glob(pattern)
    file.write_text(POINTER)
    with pytest.raises(InputError, match=f"{file.relative_to(clone)} is a {LFS}"):
        convert(server.url if is_remote else clone, tmp_path / "out")


@pytest.mark.parametrize("pattern", ["meta/info.*", "meta/tasks.*", "meta/*/*/*", "data/*/*"])
def test_training_names_a_pointer_too(clone, tmp_path, pattern):
    data = convert(clone, tmp_path / "out").out
    [file] = data.glob(pattern)
    file.write_text(POINTER)
    with pytest.raises(InputError, match=LFS):
        Dataset(data).check_rows()


@pytest.mark.parametrize("name", ["episode_0.hdf5", "take.mcap", "bag/bag_0.db3", "take.bag"])
def test_a_pointer_is_named_before_the_format_is_known(tmp_path, name):
    file = tmp_path / "clone" / name
    file.parent.mkdir(parents=True)
    file.write_text(POINTER)
    with pytest.raises(InputError, match=LFS):
        convert(tmp_path / "clone", tmp_path / "out")


def test_a_pointer_is_never_taken_for_text(tmp_path):
    (tmp_path / "task.txt").write_text(POINTER)
    with pytest.raises(InputError, match=LFS):
        Source(tmp_path).read("task.txt")


def test_an_episode_that_was_a_pointer_is_added_once_it_is_pulled(tmp_path):
    write_aloha(tmp_path / "clone/episode_0.hdf5")
    (tmp_path / "clone/episode_1.hdf5").write_text(POINTER)
    [reason] = reasons(convert(tmp_path / "clone", tmp_path / "out"))
    assert "git lfs pull" in reason
    write_aloha(tmp_path / "clone/episode_1.hdf5", seed=1)
    assert convert(tmp_path / "clone", tmp_path / "out").summary["episodes"] == 2


def test_weights_may_be_pointers(tmp_path):
    (tmp_path / "model.safetensors").write_text(POINTER)
    with pytest.raises(InputError, match=LFS):
        BaseModelRef.find(str(tmp_path), ["*.safetensors"])
    with pytest.raises(InputError, match=LFS):
        TensorFiles([tmp_path / "model.safetensors"])


@pytest.mark.slow
def test_a_checkpoint_may_hold_pointers(trained, tmp_path):
    checkpoint = checkpoints.of_run(shutil.copytree(trained, tmp_path / "clone"))[-1]
    for file in checkpoint.path.rglob("*.safetensors"):
        file.write_text(POINTER)
    with pytest.raises(InputError, match=LFS):
        checkpoint.verify()


@pytest.mark.parametrize(
    ("leave", "message"),
    [
        (lambda file: file.symlink_to("../.git/annex/objects/Xk/SHA256E-s9--4d.mp4"), "git annex get"),
        (lambda file: file.write_text("/annex/objects/SHA256E-s9--4d.mp4\n"), "git annex get"),
        (lambda file: file.symlink_to("../blobs/4d"), r"is a link to \.\./blobs/4d, which does not exist"),
        (lambda file: Path(f"{file}.dvc").write_text("outs:\n"), "dvc pull"),
        (lambda file: (file.parent.rmdir(), Path(f"{file.parent}.dvc").write_text("outs:\n")), "dvc pull"),
        (lambda file: file.touch(), "is empty"),
        (lambda file: file.write_text("\n<!DOCTYPE html><title>Sign in</title>"), "is a web page"),
        (lambda file: file.write_text('<?xml version="1.0"?>\n<Error><Code>Denied'), "is a web page"),
    ],
)
def test_the_kin_of_a_pointer(tmp_path, clone, leave, message):
    [video] = clone.glob("videos/*/*/*")
    video.unlink()
    leave(video)
    with pytest.raises(InputError, match=message):
        convert(clone, tmp_path / "out")


def test_an_archive_is_to_be_unpacked(tmp_path):
    (tmp_path / "download").mkdir()
    with zipfile.ZipFile(tmp_path / "download/demos.zip", "w") as archive:
        archive.writestr("episode_0.hdf5", "")
    for source in ("download", "download/demos.zip"):
        with pytest.raises(InputError, match=r"demos\.zip is an archive\. Unpack it"):
            convert(tmp_path / source, tmp_path / "out")


def test_a_file_that_may_not_be_read_is_not_called_damaged(tmp_path, clone, monkeypatch):
    open_file = Path.open

    def refuse_videos(path, *arguments, **options):  # a file's mode would not stop root
        if path.suffix == ".mp4":
            raise PermissionError(13, "Permission denied")
        return open_file(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", refuse_videos)
    with pytest.raises(InputError, match=r"file-000\.mp4 may not be read"):
        convert(clone, tmp_path / "out")
