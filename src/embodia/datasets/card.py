"""This module defines the card, which says which streams of a source make up an embodiment."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from pydantic.functional_validators import field_validator

from embodia.datasets.episode import ACTION, STATE, BadEpisode
from embodia.embodiment import REVERSED_AXES, Camera, Embodiment, Orientation, Part, Parts
from embodia.errors import suggestion
from embodia.platform.config import settings
from embodia.schema import Schema

BLANK = "FILL_IN"  # what a draft card holds where the files do not tell
FLIPPED_AXES = {"vertical": (0,), "horizontal": (1,), "both": (0, 1)}

# These say how a simulator's recordings lie, so that a card which flips them need not.
_UPRIGHT_FORMATS = ("maniskill", "robotwin")
_LIBERO_CAMERAS = (("robomimic", "obs/agentview_rgb"), ("robomimic", "obs/eye_in_hand_rgb"))


class _Fillable(Schema):
    """This schema refuses a value that the user has yet to fill in."""

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_blanks(cls, value: Any) -> Any:
        if value in (BLANK, [BLANK]):
            raise ValueError(f"replace {BLANK} with a value; the comments in the card list what was found")
        return value


class Treatment(Schema):
    """A treatment turns stored pictures into upright RGB ones that are in step with the numbers.

    A key that is None changes nothing. On a camera, it takes its value from the card's `pictures`.
    """

    colour: Literal["rgb", "bgr"] | None = None  # the order in which the channels are stored
    rotate: Literal[0, 90, 180, 270] | None = None  # degrees clockwise, before `flip` and `height` apply
    flip: Literal["none", "vertical", "horizontal", "both"] | None = None  # the flip that sets them upright
    height: PositiveInt | None = None  # taller pictures are scaled down to this many pixels
    shift: int | None = None  # frame t takes picture t + shift
    ALWAYS_STORED: ClassVar[tuple[str, ...]] = ("colour", "flip", "height", "shift")

    def for_size(self, width: int, height: int) -> Self:
        """Return the treatment without its `height`, if pictures of this size need no scaling to meet it."""
        turned_height = width if self.rotate in (90, 270) else height
        if self.height and turned_height <= self.height:
            return self.model_copy(update={"height": None})
        return self

    @property
    def changes_pixels(self) -> bool:
        """Whether the pictures may change, so that a video cannot simply be copied."""
        is_turned = bool(self.rotate) or self.flip not in (None, "none")
        return is_turned or self.colour == "bgr" or self.height is not None


class CardCamera(Treatment, Camera):
    """A card's camera is a camera of the embodiment, with the stream that it comes from and its treatment.

    Its `orientation` is that of the recorded pictures, before the treatment.
    """

    source: str  # a key of the recording's `pictures`
    ALWAYS_STORED = ("view", "colour", "flip", "height", "shift")


class CardPart(_Fillable, Part):
    """A card's part is a part of the state or the action, with the columns of the stream that it comes from.

    The columns are given either by `start` and `size`, or by `names`, which implies the size.
    """

    source: str  # a key of the recording's `numbers`
    start: NonNegativeInt = 0  # the part's first column in the stream
    names: tuple[str, ...] = ()  # the part's columns among the stream's labels, in any letter case
    shift: int = 0  # frame t takes row t + shift
    hold: bool = False  # the stream is sent only when it changes, so each value holds until the next
    ALWAYS_STORED = ("unit", "rotation", "open", "closed", "start", "names", "shift", "hold")

    @model_validator(mode="before")
    @classmethod
    def _take_size_from_names(cls, values: Any) -> Any:
        names = values.get("names") if isinstance(values, dict) else None
        if not isinstance(names, list | tuple) or not names:
            return values
        if values.get("size", len(names)) != len(names):
            raise ValueError(f"its size is {values['size']}, and it has {len(names)} names")
        return values | {"size": len(names)}

    def positions(self, width: int, labels: Sequence[str]) -> list[int]:
        """Return the indices of this part's columns in its stream, or raise `BadEpisode` if it lacks any.

        The stream has `width` columns. `labels` holds their names, and is empty if they have none.
        """
        if not self.names:
            stop = self.start + self.size
            if width < stop:
                held = "one value" if width == 1 else f"{width} values"
                raise BadEpisode(f"'{self.source}' has {held} a row, and the card needs {stop}.")
            return list(range(self.start, stop))
        if not labels:
            raise BadEpisode(
                f"the {width} columns of '{self.source}' have no names. Give `start` and `size`."
            )
        position_of = {label.casefold(): position for position, label in enumerate(labels)}
        for name in self.names:
            if name.casefold() not in position_of:
                raise BadEpisode(f"'{self.source}' has no column '{name}'. {suggestion(name, labels)}")
        return [position_of[name.casefold()] for name in self.names]


class SuccessRule(Schema):
    """A success rule reads from one stream whether an episode succeeded.

    If `contains` is given, `source` is a text that must contain it. Otherwise `source` is a numeric stream,
    whose first column must end above zero.
    """

    source: str
    contains: str | None = None
    ALWAYS_STORED = ("contains",)


class TimeColumn(_Fillable):
    """A time column is the column of a numeric stream that says when each row was recorded."""

    source: str  # a key of the recording's `numbers`
    name: str | None = None  # the column's label. By default it is the stream's first column
    unit: Literal["s", "ms", "us", "ns"]
    ALWAYS_STORED = ("name",)


class Encoding(Schema):
    """An encoding holds the H.264 settings for the videos that cannot be copied as they are."""

    crf: int = Field(18, ge=0, le=51)  # lower is better and larger
    preset: Literal["ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow"] = "veryfast"
    # This many frames is few, as training reads windows anywhere and decodes from the keyframe before each.
    keyframe_every: PositiveInt = 8
    ALWAYS_STORED = ("crf", "preset", "keyframe_every")


class Card(_Fillable):
    """A card describes an embodiment, and says where in a recording each camera and each part is found.

    Users write cards as YAML. A reader may build one for its format's usual layout.
    """

    format: str  # the name of the reader
    robot: str  # the name of the hardware
    # Streams that have times are resampled to this rate. Others are only labelled with it.
    fps: float = Field(ge=0.001, le=10_000)
    cameras: tuple[CardCamera, ...] = ()
    state: tuple[CardPart, ...] = ()
    action: tuple[CardPart, ...] = Field(min_length=1)
    task: tuple[str, ...] = ()  # the text streams that hold wordings of the instruction
    success: SuccessRule | None = None  # by default, the recording's own `success` is kept
    time: TimeColumn | None = None  # by default, the recording's own `times` are used, if it has any
    pictures: Treatment = Treatment()  # the default for each key that a camera does not set itself
    encoding: Encoding = Encoding()
    droid_labels: str | None = None  # the folder with DROID's keep ranges and annotations
    # For a dotted key of this card whose value the files do not confirm, this says what was assumed.
    assumed: dict[str, str] = Field(default_factory=dict)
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
