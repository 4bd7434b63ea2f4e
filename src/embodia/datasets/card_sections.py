"""This module defines the sections of a card: its cameras, its parts, and its rules for time and success."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from embodia.datasets.episode import BadEpisode
from embodia.embodiment import Camera, Part
from embodia.errors import suggestion
from embodia.schema import Schema

BLANK = "FILL_IN"  # what a draft card holds where the files do not tell
FLIPPED_AXES = {"vertical": (0,), "horizontal": (1,), "both": (0, 1)}


class Fillable(Schema):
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

    colour: Literal["rgb", "bgr"] | None = None
    """The order in which the recordings store the colour channels. None keeps what the format usually means.
    A picture that states its own order, as a ROS message with `bgr8` does, is read by that.
    """

    rotate: Literal[0, 90, 180, 270] | None = None
    """Turns the pictures clockwise by this many degrees, after any turn that the file itself asks for, and
    before `flip` and `height`.
    """

    flip: Literal["none", "vertical", "horizontal", "both"] | None = None
    """Flips the pictures after `rotate`: `vertical` reverses the rows, `horizontal` the columns, and `both`
    does both. On a camera, `none` overrules a flip in `pictures`.
    """

    height: PositiveInt | None = None
    """Pictures that are taller than this many pixels after `rotate` are scaled down to it, and keep their
    proportions. None keeps the recorded size.
    """

    shift: int | None = None
    """Frame t takes picture t + `shift`, which makes up for a camera that lags. Frames that are left without
    a picture are cut off.
    """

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

    source: str
    """The stream that holds the pictures, such as a bag's topic. `embodia inspect` lists the streams."""

    ALWAYS_STORED = ("view", "colour", "flip", "height", "shift")


class CardPart(Fillable, Part):
    """A card's part is a part of the state or the action, with the columns of the stream that it comes from.

    The columns are given either by `start` and `size`, or by `names`, which implies the size.
    """

    source: str
    """The stream of numbers that holds the part's columns. `embodia inspect` lists the streams."""

    start: NonNegativeInt = 0
    """The part's first column in the stream, counted from 0. With `size`, it picks the columns by position.
    """

    names: tuple[str, ...] = ()
    """Picks the part's columns by their names, in any letter case, in place of `start` and `size`. Either
    way, the data set keeps the names that the source gives the columns.
    """

    shift: int = 0
    """Frame t takes row t + `shift`. If no commands were recorded, 1 makes an action of the next state.
    Frames that are left without a row are cut off.
    """

    hold: bool = False
    """Set this for a stream that is sent only when it changes. Each value then holds until the next one, and
    is not interpolated.
    """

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
    """A success rule reads from one stream whether an episode succeeded."""

    source: str
    """The stream that tells the outcome. Without `contains`, it holds numbers, and the episode succeeded if
    its first column ends above zero.
    """

    contains: str | None = None
    """If this is given, `source` is a text, and the episode succeeded if the text contains these characters.
    """

    ALWAYS_STORED = ("contains",)


class TimeColumn(Fillable):
    """A time column is the column of a numeric stream that says when each row was recorded."""

    source: str
    """The stream of numbers that holds each row's time."""

    name: str | None = None
    """The name of the column with the times. None takes the stream's first column."""

    unit: Literal["s", "ms", "us", "ns"]
    """The unit of the times, from seconds to nanoseconds. It does not apply to a column of dates or clock
    times.
    """

    ALWAYS_STORED = ("name",)


class Encoding(Schema):
    """An encoding holds the H.264 settings for the videos that cannot be copied as they are."""

    crf: int = Field(18, ge=0, le=51)
    """H.264's constant rate factor. A lower one gives better pictures and larger files."""

    preset: Literal["ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow"] = "veryfast"
    """The encoder's preset. A slower one gives smaller files."""

    keyframe_every: PositiveInt = 8
    """The number of frames from one keyframe to the next. Training decodes from the keyframe before each
    window, so a small number makes training faster and the files larger.
    """

    ALWAYS_STORED = ("crf", "preset", "keyframe_every")
