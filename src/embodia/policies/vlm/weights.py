"""This module reads a model's tensors under the names and in the layout that transformers gives them.

Its own loader cannot fill a model that is already sharded: it cuts a stored tensor before it swaps the axes
of the experts. So this reader follows its rules, and reads only the rows that a rank holds.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from embodia.errors import InputError
from embodia.platform.tensors import TensorFiles
from embodia.policies.base_model import BaseModelRef, FinetunedWeights
from embodia.policies.vlm import folders, lora

_ALL = slice(None)


class Finetunes:
    """This class reads the tensors of the checkpoints that were trained over a base model, oldest first."""

    def __init__(self, overlays: Sequence[FinetunedWeights]) -> None:
        self._overlays = overlays
        self.files = [TensorFiles(overlay.folder().glob("*.safetensors")) for overlay in overlays]

    def refuse_unknown(self, names: Collection[str]) -> None:
        """Refuse a trained tensor that belongs to none of a model's `names`, as it would be left out."""
        for overlay, files in zip(self._overlays, self.files, strict=True):
            for name in files.names:
                if lora.weight_of(name) not in names:
                    raise InputError(
                        f"{overlay.location} has the trained tensor {name}, and this version of transformers "
                        "has no such name in the model. Export the run with the version that trained it, and "
                        "use the export."
                    )

    def applied(self, name: str, value: Tensor, rows: slice = _ALL) -> Tensor:
        """Return the newest version of a tensor's `rows`, given the base model's. LoRA is merged in."""
        layer = name.removesuffix("weight")
        for files in self.files:
            if name in files:
                value = files.read(name, rows)
            elif layer + lora.DOWN in files:
                update = lora.update(files.read(layer + lora.DOWN), files.read(layer + lora.UP, rows))
                value = value + update.to(value.device)
        return value


@dataclass(frozen=True)
class _Stored:
    """This tensor lies in the files as it is, or with two axes swapped. Its rows can be read alone."""

    key: str
    swapped: tuple[int, int] | None = None

    def swap(self, value: Tensor) -> Tensor:
        return value.transpose(*self.swapped) if self.swapped else value


@dataclass(eq=False)
class _Converted:
    """These tensors are made from others, as when experts are stored one by one. They are read whole."""

    converter: Any
    names: list[str]
    sources: list[tuple[str, str]] = field(default_factory=list)  # stored keys, each with its pattern


class Weights:
    """This class reads a base model's tensors, with its fine-tunes applied. It refuses a missing one."""

    def __init__(self, base: BaseModelRef, dtype: torch.dtype) -> None:
        self._location = base.location
        config = folders.config_of(base)
        if getattr(config, "quantization_config", None):
            raise InputError(f"{base.location} is quantised, and cannot train. Give the model in bfloat16.")
        self.model = folders.empty_model(config, dtype)
        self._state = self.model.state_dict(keep_vars=True)
        self._finetunes = Finetunes(base.overlays)
        self._finetunes.refuse_unknown(self._state)
        self._files: dict[str, Any] = {}  # by stored key
        for path in folders.weight_files(base.folder()):
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} is missing or damaged ({error}). Download it again.") from error
            self._files |= dict.fromkeys(file.keys(), file)
        self._sources = self._find_sources()
        # Tied tensors have several names, of which training uses the first and the files may use any.
        by_tensor = defaultdict(list)
        for name, tensor in self._state.items():
            by_tensor[id(tensor)].append(name)
        self._aliases = {name: names for names in by_tensor.values() for name in names}
        self._check()

    def __contains__(self, name: str) -> bool:
        return name in self._state

    def read(self, name: str, rows: slice = _ALL) -> Tensor:
        """Return some rows of one of the model's tensors, by default all."""
        aliases = self._aliases[name]
        stored = next(alias for alias in aliases if alias in self._sources)
        return self._finetunes.applied(aliases[0], self._read_base(stored, rows), rows)

    def as_stored(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yield the model's tensors in `dtype`, with the keys and the layout of the base model's files."""

        def read(name: str) -> Tensor:
            value = self.read(name)
            is_parameter = isinstance(self._state[name], torch.nn.Parameter)
            return value.to(dtype) if is_parameter else value

        for name, source in self._sources.items():
            if isinstance(source, _Stored):
                yield source.key, source.swap(read(name))
            elif name == source.names[0]:
                yield from revert_weight_conversion(
                    self.model, {one: read(one) for one in source.names}
                ).items()

    def _find_sources(self) -> dict[str, _Stored | _Converted]:
        rules = get_model_conversion_mapping(self.model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        prefix = self.model.base_model_prefix
        sources: dict[str, Any] = {}
        for key in sorted(self._files, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, self._state)
            if name not in self._state:
                name, pattern = key, None
            if name not in self._state:  # such as a tensor of Cosmos3's generator
                continue
            if pattern is None:
                sources[name] = _Stored(key)
                continue
            converter = by_pattern[pattern]
            first, *others = converter.operations
            if isinstance(first, Transpose) and not others and first.dim0 > 0 and first.dim1 > 0:
                fits = first.check_dims and self._stored_shape(key) == self._state[name].shape
                sources[name] = _Stored(key, None if fits else (first.dim0, first.dim1))
                continue
            if name not in sources:
                targets = converter.target_patterns
                converted = _Converted(converter, [name.replace(targets[0], target) for target in targets])
                sources |= dict.fromkeys(converted.names, converted)
            sources[name].sources.append((key, pattern))
        return sources

    def _stored_shape(self, key: str) -> torch.Size:
        return torch.Size(self._files[key].get_slice(key).get_shape())

    def _check(self) -> None:
        for name in self._state:
            stored = [alias for alias in self._aliases[name] if alias in self._sources]
            if not stored:
                raise InputError(f"{self._location} lacks the tensor {name}. Download the model again.")
            source = self._sources[stored[0]]
            if isinstance(source, _Stored):
                shape = source.swap(torch.empty(self._stored_shape(source.key), device="meta")).shape
                self._check_shape(name, shape)
            if len(stored) > 1 and not torch.equal(*(self._read_base(one, slice(8)) for one in stored[:2])):
                raise InputError(
                    f"{self._location}: {folders.CONFIG} ties {stored[0]} to {stored[1]}, and their values "
                    "differ. Set its tie_word_embeddings to false."
                )

    def _check_shape(self, name: str, shape: torch.Size) -> None:
        expected = self._state[name].shape
        if shape != expected:
            raise InputError(
                f"{self._location}: {name} has the shape {tuple(shape)}, and {folders.CONFIG} implies "
                f"{tuple(expected)}. Download the model again."
            )

    def _read_base(self, name: str, rows: slice) -> Tensor:
        source = self._sources[name]
        if isinstance(source, _Stored):
            file = self._files[source.key]
            return source.swap(
                file.get_tensor(source.key) if rows == _ALL else file.get_slice(source.key)[rows]
            )
        converter = copy.deepcopy(source.converter)
        for key, pattern in source.sources:
            converter.add_tensor(source.names[0], key, pattern, partial(self._files[key].get_tensor, key))
        value = converter.convert(source.names[0], model=self.model, config=self.model.config)[name]
        value = value[0] if isinstance(value, list) else value
        self._check_shape(name, value.shape)
        return value[rows]
