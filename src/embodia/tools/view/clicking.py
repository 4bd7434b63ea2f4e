"""This module stores the clicks that the page sends, and tells it which clicks serve an episode."""

from typing import Any

from pydantic import ValidationError

from embodia.datasets.clicks import CLICKS, Click, ClickedVideo, Clicks
from embodia.datasets.dataset import Dataset
from embodia.errors import InputError
from embodia.platform.storage.output import locked, writing
from embodia.schema import Schema


class ClickChange(Schema):
    """This change adds or removes one click on a camera, or says whether other episodes share its clicks."""

    camera: str
    add: Click | None = None
    remove: Click | None = None
    shared: bool | None = None


def describe(recorded: Dataset, episode: int) -> list[dict[str, Any]]:
    """Return each camera's own clicks in an episode, and the episode whose clicks mark each object."""
    clicks = Clicks.read(recorded.root)
    described = []
    for camera in recorded.embodiment.cameras:
        own = clicks.own(episode, camera.name)
        objects = clicks.objects(episode, camera.name)
        described.append(
            {
                "camera": camera.name,
                "clicks": [click.model_dump() for click in own.clicks] if own else [],
                "shared": bool(own and own.shared),
                "objects": [{"name": name, "episode": marks.episode} for name, marks in objects.items()],
            }
        )
    return described


def change(recorded: Dataset, episode: int, wanted: ClickChange) -> None:
    """Change an episode's clicks. A camera's first clicks are shared, and later ones are corrections."""
    with locked(recorded.root), writing(recorded.root):
        clicks = Clicks.read(recorded.root)
        own = clicks.own(episode, wanted.camera)
        points = [click for click in (own.clicks if own else ()) if click != wanted.remove]
        if wanted.add:
            points.append(wanted.add)
        shared = own.shared if own else not clicks.shared_with(episode, wanted.camera)
        try:
            video = ClickedVideo(
                episode=episode,
                camera=wanted.camera,
                clicks=tuple(points),
                shared=shared if wanted.shared is None else wanted.shared,
            )
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"The clicks stay as they were: {cause}.") from error
        if wanted.add:  # a click that no longer fits the data set must stay removable
            Clicks(videos=(video,)).check(recorded, recorded.root / CLICKS)
        clicks.replacing(video).write(recorded.root)
