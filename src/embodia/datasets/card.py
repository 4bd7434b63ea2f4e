"""A card says which streams of a source make up an embodiment."""

from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from embodia.datasets.episode import ACTION, CAPTION_SEPARATOR, STATE, BadEpisode, Episode
from embodia.embodiment import Camera, Embodiment, Part
from embodia.errors import suggestion
from embodia.schema import Schema


class CardCamera(Camera):
    source: str


class CardPart(Part):
    source: str
    start: NonNegativeInt = 0  # its first column in the source's stream


class SuccessRule(Schema):
    """An episode succeeded if the text `source` contains `contains`."""

    source: str
    contains: str


class Card(Schema):
    format: str
    robot: str
    fps: PositiveFloat
    cameras: tuple[CardCamera, ...] = ()
    state: tuple[CardPart, ...] = ()
    action: tuple[CardPart, ...] = Field(min_length=1)
    task: tuple[str, ...] = ()  # the streams that hold its wordings
    success: SuccessRule | None = None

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

    def columns(self, numbers: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The action and state, from the source's numeric streams."""
        vectors = {ACTION: self.action, STATE: self.state}
        return {key: _join(parts, numbers) for key, parts in vectors.items() if parts}

    def episode(
        self,
        numbers: Mapping[str, np.ndarray],
        pictures: Mapping[str, Iterable[np.ndarray]],
        texts: Mapping[str, str],
    ) -> Episode:
        """An episode from the source's streams, each under its own name."""
        wordings = dict.fromkeys(_stream(texts, source).strip() for source in self.task)
        return Episode(
            task=CAPTION_SEPARATOR.join(filter(None, wordings)),
            columns=self.columns(numbers),
            cameras={camera.name: _stream(pictures, camera.source) for camera in self.cameras},
            success=self.success.contains in _stream(texts, self.success.source) if self.success else None,
        )


def _stream[T](streams: Mapping[str, T], name: str) -> T:
    if name not in streams:
        raise BadEpisode(f"it has no stream '{name}', which the card names. {suggestion(name, streams)}")
    return streams[name]


def _join(parts: tuple[CardPart, ...], numbers: Mapping[str, np.ndarray]) -> np.ndarray:
    pieces = []
    for part in parts:
        stream = _stream(numbers, part.source)
        stream = stream.reshape(len(stream), int(np.prod(stream.shape[1:])))
        if stream.shape[1] < part.start + part.size:
            needed = part.start + part.size
            raise BadEpisode(f"'{part.source}' has {stream.shape[1]} columns, and the card needs {needed}.")
        pieces.append(stream[:, part.start : part.start + part.size])
    if len({len(piece) for piece in pieces}) > 1:
        lengths = ", ".join(
            f"'{part.source}' {len(piece)}" for part, piece in zip(parts, pieces, strict=True)
        )
        raise BadEpisode(f"its streams disagree in length: {lengths}.")
    return np.concatenate(pieces, axis=1, dtype=np.float32)
