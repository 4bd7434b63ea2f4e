"""A pipeline's data set may be an augmented copy of another."""

import pytest

from embodia.datasets.dataset import Dataset
from embodia.errors import InputError
from embodia.pipeline import running as pipeline
from embodia.stages.augment.background import BackgroundSettings
from tests.stages.test_augment import LeftHalf

COPIES = ("eval=null", "data.copies={augment: line, mode: background, copies: 2}")


@pytest.mark.slow
def test_the_copies_are_made_once_and_again_when_their_masks_change(job, monkeypatch):
    masks = LeftHalf("eye")
    monkeypatch.setattr(BackgroundSettings, "_masks", lambda *_: masks)
    assert job.ran(*COPIES) == ["ingest-line", "augment-copies", "train", "eval-line", "eval-copies"]
    assert len(Dataset(job.out / "augment-copies").kept) == 6
    assert job.ran(*COPIES) == []
    masks.clicks = {1: "new"}
    assert job.ran(*COPIES, unsure=True) == ["augment-copies-2"]  # the same pictures train nothing anew


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"augment": "pushcub", "mode": "background"}, "augments 'pushcub', which is no data set above it"),
        ({"augment": "pushcube"}, "say in which `mode`"),
        ({"augment": "pushcube", "mode": "background", "set": {"picture": "."}}, "Did you mean 'pictures'"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_recorded(entry, message, tmp_path):
    with pytest.raises(InputError, match=message):
        pipeline.run("demo", tmp_path / "out", dry_run=True, overrides={"data.copies": entry})
