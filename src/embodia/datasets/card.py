"""A card says which streams of a source make up an embodiment."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from pydantic.functional_validators import field_validator

from embodia.datasets.episode import ACTION, STATE, BadEpisode
from embodia.embodiment import Camera, Embodiment, Part
from embodia.errors import suggestion
from embodia.platform.config import settings
from embodia.schema import Schema

BLANK = "FILL_IN"  # what a draft holds where the files do not tell


class _Fillable(Schema):
    @field_validator("*", mode="before")
    @classmethod
    def _refuse_blanks(cls, value: Any) -> Any:
        if value in (BLANK, [BLANK]):
            raise ValueError(f"replace {BLANK} with a value; the comments in the card list what was found")
        return value


class Treatment(Schema):
    """How stored pictures become upright RGB that is in step with the numbers."""

    colour: Literal["rgb", "bgr"] | None = None  # as stored
    flip: Literal["none", "vertical", "horizontal", "both"] | None = None
    height: PositiveInt | None = None  # taller pictures are scaled down to it
    shift: int | None = None  # frame t takes picture t + shift
    ALWAYS_STORED: ClassVar[tuple[str, ...]] = ("colour", "flip", "height", "shift")

    @property
    def changes_pixels(self) -> bool:
        return self.colour == "bgr" or self.flip not in (None, "none") or self.height is not None


class CardCamera(Treatment, Camera):
    source: str
    ALWAYS_STORED = ("view", "colour", "flip", "height", "shift")


class CardPart(_Fillable, Part):
    source: str
    start: NonNegativeInt = 0  # its first column in the source's stream
    names: tuple[str, ...] = ()  # or else its columns by name
    shift: int = 0  # frame t takes row t + shift
    hold: bool = False  # it is sent only when it changes, so each value holds until the next
    ALWAYS_STORED = ("unit", "rotation", "open", "closed", "start", "names", "shift", "hold")

    @model_validator(mode="before")
    @classmethod
    def _count_names(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(names := values.get("names"), list | tuple) and names:
            if values.get("size", len(names)) != len(names):
                raise ValueError(f"its size is {values['size']}, and it has {len(names)} names")
            return values | {"size": len(names)}
        return values

    def positions(self, width: int, labels: Sequence[str]) -> list[int]:
        """Which columns of its stream it takes."""
        if not self.names:
            if width < (needed := self.start + self.size):
                held = "one value" if width == 1 else f"{width} values"
                raise BadEpisode(f"'{self.source}' has {held} a row, and the card needs {needed}.")
            return list(range(self.start, needed))
        if not labels:
            raise BadEpisode(
                f"the {width} columns of '{self.source}' have no names. Give `start` and `size`."
            )
        known = {label.casefold(): position for position, label in enumerate(labels)}
        for name in self.names:
            if name.casefold() not in known:
                raise BadEpisode(f"'{self.source}' has no column '{name}'. {suggestion(name, labels)}")
        return [known[name.casefold()] for name in self.names]


class SuccessRule(Schema):
    """An episode succeeded if the text `source` contains `contains`, or if those numbers end above zero."""

    source: str
    contains: str | None = None
    ALWAYS_STORED = ("contains",)


class TimeColumn(_Fillable):
    """When each row was recorded."""

    source: str
    name: str | None = None  # the column, where the stream has several
    unit: Literal["s", "ms", "us", "ns"]
    ALWAYS_STORED = ("name",)


class Encoding(Schema):
    """H.264's settings. Training reads windows from anywhere, and decodes from the keyframe before each."""

    crf: int = Field(18, ge=0, le=51)
    preset: Literal["ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow"] = "veryfast"
    keyframe_every: PositiveInt = 8
    ALWAYS_STORED = ("crf", "preset", "keyframe_every")


class Card(_Fillable):
    format: str
    robot: str
    fps: PositiveFloat
    cameras: tuple[CardCamera, ...] = ()
    state: tuple[CardPart, ...] = ()
    action: tuple[CardPart, ...] = Field(min_length=1)
    task: tuple[str, ...] = ()  # the streams that hold its wordings
    success: SuccessRule | None = None
    time: TimeColumn | None = None
    pictures: Treatment = Treatment()  # for what a camera does not set itself
    encoding: Encoding = Encoding()
    droid_labels: str | None = None  # the folder with DROID's keep ranges and annotations
    assumed: dict[str, str] = Field(default_factory=dict)  # by key: what the files do not confirm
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
    def _streams_only(cls, names: Any) -> Any:
        if isinstance(names, str):
            raise ValueError(
                "list the streams that hold the instruction, in brackets. For a text, use --task"
            )
        return names

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({camera.name for camera in self.cameras}) < len(self.cameras):
            raise ValueError("two cameras have the same name")
        return self

    @property
    def embodiment(self) -> Embodiment:
        def plain(parts: tuple[CardPart, ...]) -> tuple[Part, ...]:
            return tuple(Part(**part.model_dump(include=set(Part.model_fields))) for part in parts)

        cameras = tuple(Camera(name=camera.name, view=camera.view) for camera in self.cameras)
        return Embodiment(
            robot=self.robot,
            fps=self.fps,
            cameras=cameras,
            state=plain(self.state),
            action=plain(self.action),
        )

    @property
    def vectors(self) -> dict[str, tuple[CardPart, ...]]:
        return {key: parts for key, parts in {ACTION: self.action, STATE: self.state}.items() if parts}

    def treatment(self, camera: CardCamera) -> Treatment:
        own = camera.model_dump(include=set(Treatment.model_fields), exclude_none=True)
        return self.pictures.model_copy(update=own)

    def columns(
        self, numbers: Mapping[str, np.ndarray], labels: Mapping[str, Sequence[str]] | None = None
    ) -> dict[str, np.ndarray]:
        """The action and state, from numeric streams that pair row by row. No shift is applied."""

        def take(part: CardPart) -> np.ndarray:
            if part.source not in numbers:
                raise BadEpisode(f"it has no stream '{part.source}'. {suggestion(part.source, numbers)}")
            stream = numbers[part.source]
            stream = stream.reshape(len(stream), int(np.prod(stream.shape[1:])))
            return stream[:, part.positions(stream.shape[1], (labels or {}).get(part.source, ()))]

        return {
            key: np.concatenate([take(part) for part in parts], axis=1, dtype=np.float32)
            for key, parts in self.vectors.items()
        }

    def doubts(self) -> list[str]:
        """What is assumed or unknown, in sentences."""
        lines = [f"Assumed ({key}): {text}" for key, text in self.assumed.items()]
        parts = {f"{kind}.{p.name}": p for kind in ("state", "action") for p in getattr(self, kind)}
        unknown = {
            "unit": [key for key, part in parts.items() if part.unit == "unknown"],
            "gripper sense": [key for key, p in parts.items() if p.meaning == "gripper" and p.open is None],
        }
        return lines + [
            f"Unknown: the {what} of {', '.join(keys)}." for what, keys in unknown.items() if keys
        ]

    def overridden(self, overrides: Mapping[str, Any]) -> "Card":
        card = settings.overridden("card", self, overrides)
        return card.model_copy(
            update={"assumed": {k: v for k, v in card.assumed.items() if k not in overrides}}
        )


def load_card(name: str) -> Card:
    return settings.load("card", name, Card)


def side_by_side(source: str, parts: Sequence[Mapping[str, Any]], shift: int = 0) -> tuple[CardPart, ...]:
    """Parts that follow one another in one stream."""
    starts = np.cumsum([0] + [part["size"] for part in parts]).tolist()
    return tuple(
        CardPart(**part, source=source, start=start, shift=shift)
        for part, start in zip(parts, starts, strict=False)
    )


def camera(name: str, source: str) -> CardCamera:
    """A camera that a reader found. Its name is all that tells where it is mounted."""
    name = "".join(c if c.isalnum() else "_" for c in name).strip("_") or "camera"
    wrist = any(word in name.lower() for word in ("wrist", "hand", "gripper"))
    head = any(word in name.lower() for word in ("head", "ego"))
    return CardCamera(name=name, source=source, view="wrist" if wrist else "head" if head else "exterior")


def whole(name: str, source: str, size: int) -> tuple[CardPart, ...]:
    """A stream of which nothing is known but its width."""
    return (CardPart(name=name, meaning="other", size=size, source=source),)
