"""This module defines the clicks that show SAM 2 what to keep of a camera's pictures, and stores them.

Like a trim, a click counts frames as they were recorded, so no edit moves it to another picture.
"""

from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import Field, NonNegativeInt, StringConstraints, model_validator

from embodia.datasets.dataset import Dataset
from embodia.errors import InputError, suggestion
from embodia.platform.config import settings
from embodia.platform.storage.files import existing, read_stored, write_json
from embodia.schema import Schema

CLICKS = "meta/edits/clicks.json"  # beside the edits, and so outside the data set's fingerprint
_MOST_CLICKS = 200  # in one video

type _Fraction = Annotated[float, Field(ge=0, le=1)]
type _Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=40)]


class Click(Schema):
    """A click marks a point of one frame as part of an object, or as no part of it."""

    frame: NonNegativeInt
    """The frame's number as it was recorded, before any trim."""
    x: _Fraction
    """The point's distance from the left edge, as a share of the width."""
    y: _Fraction
    """The point's distance from the top edge, as a share of the height."""
    object: _Name = "robot"
    """A name of your choice for the object. Clicks with the same name describe one object."""
    inside: bool = True
    """Whether the point is part of the object. A frame needs such a click before one that is not."""


class ClickedVideo(Schema):
    """A clicked video holds the clicks on one camera's pictures in one episode."""

    episode: NonNegativeInt
    """The episode's number in the data set."""
    camera: str
    """The camera's name."""
    clicks: tuple[Click, ...] = Field(max_length=_MOST_CLICKS)
    """The clicks on this video."""
    shared: bool = True
    """Whether the clicks also serve the following episodes, up to the next shared ones. If not, they correct
    this episode alone."""

    @model_validator(mode="after")
    def _refuse_only_outside(self) -> Self:
        marked = {(click.object, click.frame) for click in self.clicks if click.inside}
        for click in self.clicks:
            if (click.object, click.frame) not in marked:
                raise ValueError(f"frame {click.frame} needs a click on '{click.object}' before one off it")
        return self


class ObjectClicks(NamedTuple):
    """These are the clicks by which one object is found, and the episode in which they were made."""

    episode: int
    clicks: tuple[Click, ...]


class Clicks(Schema):
    """These are all the clicks on one data set."""

    version: int = 1
    """Internal: the version of this file's format."""
    videos: tuple[ClickedVideo, ...] = ()
    """The clicked videos. Each is one camera in one episode."""

    @model_validator(mode="after")
    def _refuse_repeats(self) -> Self:
        seen = set()
        for video in self.videos:
            if (video.episode, video.camera) in seen:
                raise ValueError(f"camera {video.camera} of episode {video.episode} is given twice")
            seen.add((video.episode, video.camera))
        return self

    @classmethod
    def read(cls, root: Path) -> Self:
        """Return the clicks that `embodia view` stored in the data set at `root`. There may be none."""
        path = root / CLICKS
        return read_stored(path, cls) if path.exists() else cls()

    @classmethod
    def from_file(cls, file: str | Path) -> Self:
        """Return the clicks in a user's YAML or JSON file."""
        path = existing(file, "a file of clicks")
        values, tree = settings.read(path)
        return settings.validate(values, {}, cls, lambda keys: f"{path}, line {settings.line_of(tree, keys)}")

    def write(self, root: Path) -> None:
        """Store these as the clicks of the data set at `root`. The caller holds the data set's lock."""
        write_json(root / CLICKS, self)

    def replacing(self, new: ClickedVideo) -> Self:
        """Return these clicks with other ones for one video. A video without clicks is left out."""
        videos = {(video.episode, video.camera): video for video in (*self.videos, new)}
        return type(self)(videos=tuple(videos[key] for key in sorted(videos) if videos[key].clicks))

    def own(self, episode: int, camera: str) -> ClickedVideo | None:
        """Return the clicks that were made in this very video, if there are any."""
        return next((video for video in self._of(camera) if video.episode == episode), None)

    def shared_with(self, episode: int, camera: str) -> ClickedVideo | None:
        """Return the camera's last shared clicks up to an episode. The first also serve earlier episodes."""
        shared = [video for video in self._of(camera) if video.shared]
        so_far = [video for video in shared if video.episode <= episode]
        return so_far[-1] if so_far else next(iter(shared), None)

    def objects(self, episode: int, camera: str) -> dict[str, ObjectClicks]:
        """Return the clicks for each object in a video, by its name. The video's own clicks win."""
        objects = {}
        for video in filter(None, (self.shared_with(episode, camera), self.own(episode, camera))):
            for name in dict.fromkeys(click.object for click in video.clicks):
                clicks = tuple(click for click in video.clicks if click.object == name)
                objects[name] = ObjectClicks(video.episode, clicks)
        return objects

    def check(self, recorded: Dataset, origin: str | Path) -> None:
        """Refuse clicks on a camera, an episode or a frame that a data set without its edits lacks."""
        cameras = [camera.name for camera in recorded.embodiment.cameras]
        for video in self.videos:
            if video.camera not in cameras:
                raise InputError(
                    f"{origin} has clicks on the camera '{video.camera}', which {recorded.name} lacks. "
                    f"{suggestion(video.camera, cameras)}"
                )
            if video.episode >= len(recorded.lengths):
                raise InputError(
                    f"{origin} has clicks in episode {video.episode}, and {recorded.name} has episodes 0 to "
                    f"{len(recorded.lengths) - 1}. Remove those clicks."
                )
            last = max((click.frame for click in video.clicks), default=0)
            if last >= recorded.lengths[video.episode]:
                raise InputError(
                    f"{origin} has a click on frame {last} of episode {video.episode}, which has "
                    f"{recorded.lengths[video.episode]} frames. Remove that click."
                )

    def _of(self, camera: str) -> list[ClickedVideo]:
        videos = (video for video in self.videos if video.camera == camera and video.clicks)
        return sorted(videos, key=lambda video: video.episode)
