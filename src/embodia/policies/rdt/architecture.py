"""This module reads an RDT model's `config.json`, and knows the sizes of the published models."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from embodia.errors import InputError
from embodia.policies import Exported
from embodia.policies.toolkit import read_json

TINY = "tiny"  # the built-in model
CONFIG = "config.json"
PICKLED_WEIGHTS = "pytorch_model.bin"
SAFE_WEIGHTS = "model.safetensors"
TEXT_FOLDER = "text_encoder"  # a model may bring its own encoders in these two folders
VISION_FOLDER = "vision_encoder"
FILES = (CONFIG, PICKLED_WEIGHTS, SAFE_WEIGHTS, f"{TEXT_FOLDER}/*", f"{VISION_FOLDER}/*", Exported.FILE)

SLOTS = 128  # the length of the vector that holds any robot's state or action
LEADING_TOKENS = 3  # the noise level, the control rate and the state come before the actions
LONGEST_CHUNK = 4096
LONGEST_HISTORY = 64

AdaptorName = Annotated[str, Field(pattern=r"^(linear|mlp[1-9]x_gelu)$")]


class _Section(BaseModel):
    """A section of `config.json` keeps the keys that are not read here, so that an export has them too."""

    model_config = ConfigDict(extra="allow", frozen=True)


class TransformerSizes(_Section):
    """These sizes are those of the transformer's blocks."""

    hidden_size: PositiveInt
    depth: int = Field(ge=2, le=1024)  # with fewer, no block would see the pictures
    num_heads: PositiveInt


class NoiseSchedule(_Section):
    """The schedule says how much noise each level has, and what the model predicts."""

    num_train_timesteps: int = Field(gt=0, le=100_000)
    num_inference_timesteps: int = Field(gt=0, le=1000)
    beta_schedule: Literal["squaredcos_cap_v2", "linear", "scaled_linear"]
    prediction_type: Literal["sample", "epsilon"]


class PictureGrid(NamedTuple):
    """The picture tokens come by moment, then by camera, then by patch."""

    history: int
    cameras: int
    patches: int


class Architecture(_Section):
    """An architecture is the content of `config.json`, under the authors' keys."""

    rdt: TransformerSizes
    noise_scheduler: NoiseSchedule
    pred_horizon: int = Field(gt=0, le=LONGEST_CHUNK)
    action_dim: Literal[128]
    state_token_dim: Literal[128]
    lang_token_dim: PositiveInt
    img_token_dim: PositiveInt
    max_lang_cond_len: PositiveInt
    img_cond_len: PositiveInt
    img_pos_embed_config: tuple[tuple[Literal["image"], tuple[int, int, int]]]
    lang_adaptor: AdaptorName
    img_adaptor: AdaptorName
    state_adaptor: AdaptorName

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rdt.hidden_size % self.rdt.num_heads:
            raise ValueError("hidden_size is no multiple of num_heads")
        if math.prod(self.grid) != self.img_cond_len or self.grid.history > LONGEST_HISTORY:
            raise ValueError("img_pos_embed_config does not go with img_cond_len")
        return self

    @property
    def grid(self) -> PictureGrid:
        """The layout of the picture tokens. The signs in the file concern only the first weights."""
        [(_, sizes)] = self.img_pos_embed_config
        return PictureGrid(*map(abs, sizes))

    @classmethod
    def read(cls, folder: Path, origin: str) -> Self:
        """Read a model's `config.json`. `origin` names the folder in messages."""
        if not is_model(folder):
            raise InputError(
                f"{origin} is not an RDT model: it has no {CONFIG} with the keys rdt and pred_horizon. Give "
                f"the folder that holds {PICKLED_WEIGHTS}, or a name such as {next(iter(PUBLISHED))}."
            )
        try:
            return cls.model_validate(read_json(folder / CONFIG))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "its sizes"
            raise InputError(
                f"{origin}/{CONFIG} is not one of RDT-1B's family ({where}: {first['msg']}). Copy it again."
            ) from None

    @classmethod
    def of(
        cls, sizes: TransformerSizes, chunk: int, grid: PictureGrid, text_width: int, picture_width: int
    ) -> Self:
        """Return an architecture that has these sizes, and is otherwise as the published ones."""
        longest_text = 1024
        # A negative size is an axis without position embeddings. The authors' code fails if all are so.
        patches = -grid.patches if max(grid.history, grid.cameras) > 1 else grid.patches
        values: dict[str, Any] = {
            "rdt": sizes,
            "noise_scheduler": {
                "num_train_timesteps": 1000,
                "num_inference_timesteps": 5,
                "beta_schedule": "squaredcos_cap_v2",
                "prediction_type": "sample",
                "clip_sample": False,
            },
            "pred_horizon": chunk,
            "action_dim": SLOTS,
            "state_token_dim": SLOTS,
            "lang_token_dim": text_width,
            "img_token_dim": picture_width,
            "max_lang_cond_len": longest_text,
            "img_cond_len": math.prod(grid),
            "lang_pos_embed_config": [["lang", -longest_text]],
            "img_pos_embed_config": [["image", [grid.history, grid.cameras, patches]]],
            "lang_adaptor": "mlp2x_gelu",
            "img_adaptor": "mlp2x_gelu",
            "state_adaptor": "mlp3x_gelu",
        }
        return cls.model_validate(values)


def is_model(folder: Path) -> bool:
    """Tell whether `folder` has the configuration of an RDT model."""
    return (folder / CONFIG).is_file() and {"rdt", "pred_horizon"} <= read_json(folder / CONFIG).keys()


def _published(hidden_size: int, depth: int) -> Architecture:
    sizes = TransformerSizes(hidden_size=hidden_size, depth=depth, num_heads=32)
    return Architecture.of(sizes, chunk=64, grid=PictureGrid(2, 3, 729), text_width=4096, picture_width=1152)


# These serve only to plan a job without a download. Training reads the model's own file.
PUBLISHED = {
    "robotics-diffusion-transformer/rdt-1b": _published(hidden_size=2048, depth=28),
    "robotics-diffusion-transformer/rdt-170m": _published(hidden_size=1024, depth=14),
}
