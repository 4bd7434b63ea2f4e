"""This module defines the card, which says which streams of a source make up an embodiment."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from embodia.datasets.card_sections import (
    BLANK,
    FLIPPED_AXES,
    CardCamera,
    CardPart,
    Encoding,
    Fillable,
    SuccessRule,
    TimeColumn,
    Treatment,
)
from embodia.datasets.episode import ACTION, STATE, BadEpisode
from embodia.embodiment import REVERSED_AXES, Camera, Embodiment, Orientation, Part, Parts
from embodia.errors import suggestion
from embodia.platform.config import settings

# Plug-ins and other packages import a card's sections from this module.
__all__ = [
    "BLANK",
    "FLIPPED_AXES",
    "Card",
    "CardCamera",
    "CardPart",
    "Encoding",
    "SuccessRule",
    "TimeColumn",
    "Treatment",
    "guess_camera",
    "load_card",
    "side_by_side",
    "unlabelled_part",
]

# These say how a simulator's recordings lie, so that a card which flips them need not.
_UPRIGHT_FORMATS = ("maniskill", "robotwin")
_LIBERO_CAMERAS = (("robomimic", "obs/agentview_rgb"), ("robomimic", "obs/eye_in_hand_rgb"))


class Card(Fillable):
    """A card describes an embodiment, and says where in a recording each camera and each part is found.

    Users write cards as YAML. A reader may build one for its format's usual layout.
    """

    format: str
    """The reader for the recordings, such as `lerobot`, `ros2`, `folder` or `rlds`."""

    robot: str
    """A name for the hardware, such as `ur5`. A policy fits only a robot of the same name."""

    fps: float = Field(ge=0.001, le=10_000)
    """The data set's frames per second. Streams with timestamps are resampled to this rate. Rows without
    timestamps are all kept, and are only labelled with it.
    """

    cameras: tuple[CardCamera, ...] = ()
    """The cameras to store. Any other stream of pictures is left out, with a note."""

    state: tuple[CardPart, ...] = ()
    """The parts of the state, in the order in which they are stored side by side. Leave it out if the robot
    reports none.
    """

    action: tuple[CardPart, ...] = Field(min_length=1)
    """The parts of the action, in the order in which they are stored side by side."""

    task: tuple[str, ...] = ()
    """The names of the text streams that hold the instruction, besides one called `task`. Several wordings
    are joined by a vertical bar. To give the instruction itself, use `--task`.
    """

    success: SuccessRule | None = None
    """Says which stream tells whether an episode succeeded. None keeps the outcome that the format itself
    stores, if it has one.
    """

    time: TimeColumn | None = None
    """Names a column with each row's time, by which streams of different rates are paired. None uses the
    format's own timestamps, or else pairs the streams row by row.
    """

    pictures: Treatment = Treatment()
    """How the pictures of all cameras are set right. A camera may override each of these keys."""

    encoding: Encoding = Encoding()
    """The H.264 settings for the videos that cannot be copied as they are."""

    droid_labels: str | None = None
    """The folder or URL with DROID's keep ranges and language annotations. None uses those that lie in the
    source, if there are any.
    """

    assumed: dict[str, str] = Field(default_factory=dict)
    """These sentences say what was assumed, one for each dotted key of this card whose value the files do
    not confirm. `ingest` prints these, and `--set` on such a key removes its sentence.
    """

    ALWAYS_STORED = (
        "cameras",
        "state",
        "task",
        "success",
        "time",
        "pictures",
        "encoding",
        "droid_labels",
        "assumed",
    )

    @field_validator("task", mode="before")
    @classmethod
    def _refuse_text_as_task(cls, names: Any) -> Any:
        if isinstance(names, str):
            raise ValueError(
                "list the streams that hold the instruction, in brackets. For a text, use --task"
            )
        return names

    @model_validator(mode="after")
    def _check_camera_names(self) -> Self:
        if len({camera.name for camera in self.cameras}) < len(self.cameras):
            raise ValueError("two cameras have the same name")
        return self

    @property
    def embodiment(self) -> Embodiment:
        """The embodiment that this card describes, without anything about the source."""
        return Embodiment(
            robot=self.robot,
            fps=self.fps,
            cameras=tuple(
                Camera(name=camera.name, view=camera.view, orientation=self._orientation(camera))
                for camera in self.cameras
            ),
            state=_without_sources(self.state),
            action=_without_sources(self.action),
        )

    def _orientation(self, camera: CardCamera) -> Orientation | None:
        """Return how a camera's pictures lie after their treatment, or None if that is unknown."""
        treatment = self.treatment(camera)
        reversed_axes = set(FLIPPED_AXES.get(treatment.flip or "none", ()))
        if treatment.rotate == 180:
            reversed_axes ^= REVERSED_AXES["rotated_180"]
        recorded = camera.orientation
        if recorded is None and reversed_axes:
            if self.format in _UPRIGHT_FORMATS:
                recorded = "upright"
            elif (self.format, camera.source) in _LIBERO_CAMERAS:
                recorded = "upside_down"
        if recorded is None or treatment.rotate in (90, 270):
            return None
        reversed_axes ^= REVERSED_AXES[recorded]
        return next(name for name, axes in REVERSED_AXES.items() if axes == reversed_axes)

    @property
    def vectors(self) -> dict[str, tuple[CardPart, ...]]:
        """The parts of the action, and of the state if there is one, under `ACTION` and `STATE`."""
        return {key: parts for key, parts in {ACTION: self.action, STATE: self.state}.items() if parts}

    def treatment(self, camera: CardCamera) -> Treatment:
        """Return a camera's treatment, with the card's `pictures` for each key that it does not set."""
        set_by_camera = camera.model_dump(include=set(Treatment.model_fields), exclude_none=True)
        return self.pictures.model_copy(update=set_by_camera)

    def columns(
        self, numbers: Mapping[str, np.ndarray], labels: Mapping[str, Sequence[str]] | None = None
    ) -> dict[str, np.ndarray]:
        """Gather the action and the state from numeric streams, each [rows, ...], that pair row by row.

        Returns float32 [rows, width] under the keys of `vectors`. No `shift` is applied.
        """
        labels_by_stream = labels or {}

        def values_of(part: CardPart) -> np.ndarray:
            if part.source not in numbers:
                raise BadEpisode(f"it has no stream '{part.source}'. {suggestion(part.source, numbers)}")
            stream = numbers[part.source]
            width = int(np.prod(stream.shape[1:]))
            positions = part.positions(width, labels_by_stream.get(part.source, ()))
            return stream.reshape(len(stream), width)[:, positions]

        return {
            key: np.concatenate([values_of(part) for part in parts], axis=1, dtype=np.float32)
            for key, parts in self.vectors.items()
        }

    def doubts(self) -> list[str]:
        """Return sentences that tell the user what this card assumes, and what it leaves unknown."""
        sentences = [f"Assumed ({key}): {text}" for key, text in self.assumed.items()]
        parts = {f"state.{part.name}": part for part in self.state}
        parts |= {f"action.{part.name}": part for part in self.action}
        without_unit = [key for key, part in parts.items() if part.unit == "unknown"]
        if without_unit:
            sentences.append(f"Unknown: the unit of {', '.join(without_unit)}.")
        without_sense = [
            key for key, part in parts.items() if part.meaning == "gripper" and part.open is None
        ]
        if without_sense:
            sentences.append(f"Unknown: the gripper sense of {', '.join(without_sense)}.")
        return sentences

    def overridden(self, overrides: Mapping[str, Any]) -> "Card":
        """Return this card with the dotted keys of --set changed. Those keys no longer count as assumed."""
        card = settings.overridden("card", self, overrides)
        still_assumed = {key: text for key, text in card.assumed.items() if key not in overrides}
        return card.model_copy(update={"assumed": still_assumed})


def _without_sources(parts: Sequence[CardPart]) -> Parts:
    return tuple(Part(**part.model_dump(include=set(Part.model_fields))) for part in parts)


def load_card(name: str) -> Card:
    """Load a built-in card by its name, or a YAML file by its path."""
    return settings.load("card", name, Card)


def side_by_side(source: str, parts: Sequence[Mapping[str, Any]], shift: int = 0) -> tuple[CardPart, ...]:
    """Return parts that follow one another in the stream `source`, given the keys of a `Part` for each."""
    starts = np.cumsum([0] + [part["size"] for part in parts]).tolist()
    return tuple(
        CardPart(**part, source=source, start=start, shift=shift)
        for part, start in zip(parts, starts, strict=False)
    )


def guess_camera(name: str, source: str) -> CardCamera:
    """Describe a camera that a reader found. Its name is all that tells where it is mounted."""
    name = "".join(character if character.isalnum() else "_" for character in name)
    name = name.strip("_") or "camera"
    if any(word in name.lower() for word in ("wrist", "hand", "gripper")):
        return CardCamera(name=name, source=source, view="wrist")
    if any(word in name.lower() for word in ("head", "ego")):
        return CardCamera(name=name, source=source, view="head")
    return CardCamera(name=name, source=source, view="exterior")


def unlabelled_part(name: str, source: str, size: int) -> tuple[CardPart, ...]:
    """Return a single part that covers a stream of which nothing is known but its width."""
    return (CardPart(name=name, meaning="other", size=size, source=source),)
