"""This module finds and loads RDT's two frozen encoders, which its checkpoints do not hold."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from embodia.errors import InputError
from embodia.policies.base_model import BaseModelRef
from embodia.policies.rdt.architecture import CONFIG, TEXT_FOLDER, VISION_FOLDER
from embodia.policies.toolkit import read_json

type Named = str | BaseModelRef | None  # the value of policy.text_encoder or policy.vision_encoder

_SAFE_FILES = "model*.safetensors*"
_PICKLED_FILES = "pytorch_model*.bin*"


@cache  # because each look at a model on the hub asks its server, and shows a progress bar
def folder_of(source: BaseModelRef) -> Path:
    """Return an encoder's folder on this node."""
    return source.folder()


@dataclass(frozen=True)
class Encoder:
    """This describes one of the two encoders."""

    key: str  # in a recipe, which is also its folder in a model that brings its own
    published: str  # the one that the authors trained with
    model_types: tuple[str, ...]  # that its config.json may give
    files: tuple[str, ...]  # besides the weights

    def find(self, named: Named, base: BaseModelRef | None) -> BaseModelRef:
        """Return the encoder that is named, or else the base model's own, or else the authors'."""
        if isinstance(named, BaseModelRef):
            return named
        name = self.name(named, base)
        found = BaseModelRef.find(name, (*self.files, _SAFE_FILES))
        if not any(folder_of(found).glob(_SAFE_FILES)):  # a model that has both is not downloaded twice
            found = BaseModelRef.find(name, (*self.files, _PICKLED_FILES))
        return found

    def name(self, named: Named, base: BaseModelRef | None) -> str:
        """Return the folder or the name on the hub that `find` takes, without downloading it."""
        if isinstance(named, BaseModelRef):
            return named.location
        if named is None and base and self.lies_in(base.folder()):
            return str(base.folder() / self.key)
        return named or self.published

    def lies_in(self, model: Path) -> bool:
        """Tell whether a model's folder brings this encoder."""
        return (model / self.key / CONFIG).is_file()

    def check_type(self, folder: Path, origin: str) -> None:
        """Refuse a folder that holds another kind of model."""
        model_type = read_json(folder / CONFIG).get("model_type")
        if model_type not in self.model_types:
            raise InputError(
                f"{origin} is a {model_type} model, and policy.{self.key} must be a {self.model_types[0]} "
                f"one. Give one such as {self.published}."
            )

    def load(self, kind: Any, source: BaseModelRef, config: Any, dtype: torch.dtype) -> Any:
        """Load transformers' class `kind` on the CPU. Refuse weights that would leave a part of it random."""
        with self.reading(source):
            model, report = kind.from_pretrained(
                folder_of(source), config=config, dtype=dtype, weights_only=True, output_loading_info=True
            )
        if report["missing_keys"]:
            missing = min(report["missing_keys"])
            raise InputError(f"{source.location} lacks the tensor {missing}. Download it again.")
        return model.requires_grad_(False).eval()

    @contextmanager
    def reading(self, source: BaseModelRef) -> Iterator[None]:
        """Let transformers read the encoder quietly, and turn its failure into a message."""
        try:
            with quiet_transformers():
                yield
        except (OSError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{source.location} cannot be loaded as policy.{self.key} ({cause}). Download it again."
            ) from error


TEXT = Encoder(
    key=TEXT_FOLDER,
    published="google/t5-v1_1-xxl",
    model_types=("t5",),
    files=(CONFIG, "tokenizer*.json", "special_tokens_map.json", "spiece.model"),
)
VISION = Encoder(
    key=VISION_FOLDER,
    published="google/siglip-so400m-patch14-384",
    model_types=("siglip", "siglip_vision_model"),
    files=(CONFIG, "preprocessor_config.json"),
)
ENCODERS = (TEXT, VISION)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bars, and its list of the tensors of the half that RDT does not use."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
