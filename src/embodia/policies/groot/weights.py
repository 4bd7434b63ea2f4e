"""This module reads the network's tensors from a folder in either layout, and from our checkpoints."""

import re
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn

from embodia.errors import InputError
from embodia.policies.groot import folders
from embodia.policies.groot.convention import Layout
from embodia.policies.toolkit import say
from embodia.policies.torch_toolkit import TensorFiles

_PREFIXES = {"nvidia": "", "lerobot": "_groot_model."}
_RENAMED = {
    "backbone.vision.": "backbone.eagle_model.vision_model.vision_model.",
    "backbone.projector.": "backbone.eagle_model.mlp1.0.",
    "backbone.language.": "backbone.eagle_model.language_model.model.",
}
_PROJECTORS = ("action_head.state_encoder.", "action_head.action_encoder.", "action_head.action_decoder.")
_EMBEDDING = "backbone.language.embed_tokens.weight"
_TIED_TO_EMBEDDING = "backbone.eagle_model.language_model.lm_head.weight"  # a file may have either, or both
_LANGUAGE_LAYER = re.compile(r"language_model\.model\.layers\.")  # those after the last kept one are unused


def is_projector(name: str) -> bool:
    """Tell whether the original stacks this tensor, transposed, with those of the other embodiments."""
    return name.startswith(_PROJECTORS)


class Weights:
    """These weights are a model's, under the trained tensors in `overlays`, which come oldest first."""

    def __init__(self, folder: Path, layout: Layout, slot: int = 0, overlays: Sequence[Path] = ()) -> None:
        self._folder = folder
        self._prefix = _PREFIXES[layout]
        self._slot = slot
        self._base = TensorFiles(folders.weight_files(folder))
        self._overlays = [TensorFiles(overlay.glob("*.safetensors")) for overlay in reversed(overlays)]

    @property
    def trained_names(self) -> set[str]:
        """The names of the tensors that any overlay has."""
        return {name for overlay in self._overlays for name in overlay.names}

    def stored_names(self, name: str) -> list[str]:
        """Return the names under which the model's files hold one of the network's tensors."""
        return [stored for stored in self._original_names(name) if stored in self._base]

    def _original_names(self, name: str) -> list[str]:
        tied = [_TIED_TO_EMBEDDING] if name == _EMBEDDING else []
        if is_projector(name):
            name = name.replace(".weight", ".W").replace(".bias", ".b")
        for ours, theirs in _RENAMED.items():
            name = name.replace(ours, theirs)
        return [self._prefix + one for one in (name, *tied)]

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Return the newest version of a tensor's `rows`."""
        for overlay in self._overlays:
            if name in overlay:
                return overlay.read(name, rows)
        stored = self.stored_names(name)[0]
        if is_projector(name):
            return self._base.read(stored, slice(self._slot, self._slot + 1))[0].t()[rows]
        return self._base.read(stored, rows)

    def check(self, network: nn.Module, embodiments: int) -> None:
        """Refuse files that lack a tensor or have another shape, and warn of tensors that nothing reads."""
        unused = set(self._base.names)
        for name, parameter in network.named_parameters():
            stored = self.stored_names(name)
            if not stored:
                raise InputError(
                    f"{self._folder} lacks the tensor {self._original_names(name)[0]}. Copy it again; if it "
                    "was trained with LoRA, merge the adapter first."
                )
            shape = (embodiments, *parameter.shape[::-1]) if is_projector(name) else tuple(parameter.shape)
            if self._base.shape(stored[0]) != shape:
                raise InputError(
                    f"{self._folder}: {stored[0]} has the shape {self._base.shape(stored[0])}, and the "
                    f"configuration implies {shape}. Check its config.json, and policy.eagle."
                )
            unused -= set(stored)
        unused = {name for name in unused if not _LANGUAGE_LAYER.search(name)}
        if unused:
            say(
                f"warning: GR00T N1.5 has no use for {len(unused)} of the tensors in {self._folder}, such as "
                f"{min(unused)}. If changed code trained it, it will not act here as it did there."
            )
